"""`smallops bench`: torch, NumPy and smallops side by side on this machine."""

import argparse
import platform
import statistics

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from smallops.cli import common
from smallops.ops import OPS
from smallops.ops.routine import Routine
from smallops.tuning import grid, headline, timing
from smallops.tuning.crossover import torch_threads


def add_parser(commands: common.Commands) -> None:
    parser = commands.add_parser("bench", help="time smallops against torch and NumPy")
    parser.add_argument("--all", action="store_true", help="time every op against torch, at several sizes")
    parser.add_argument("--quick", action="store_true", help="take a few rough measurements only")
    parser.set_defaults(run=run)


@torch_threads(1)
def run(options: argparse.Namespace) -> int:
    console = common.new_console()
    rounds, turn = (3, 0.001) if options.quick else (21, 0.01)
    mode = common.start(console)
    console.print(
        f"torch {torch.__version__}, NumPy {np.__version__}, Python {platform.python_version()}, "
        f"one thread, {mode.name} mode" + (f" ({mode.reason})" if mode.reason else ""),
        markup=False,
    )
    if options.all:
        _print_grid(console, min(rounds, 9), turn / 3)
        return 0
    common.print_whole(console, _headline_table(console, rounds, turn))
    console.print(f"a, b and c hold five float32 values. Medians of {rounds} interleaved rounds.")
    console.print("The RL loop's results were checked against torch's.")
    return 0


def _headline_table(console: Console, rounds: int, turn: float) -> Table:
    table = common.new_table("case", "torch", "NumPy", "smallops", "vs torch", "vs NumPy")
    for name, rivals in common.with_progress(console, "Timing", list(headline.CASES.items())):
        seconds = timing.race(rivals(), rounds, turn)
        times = [_duration(seconds[each]) if each in seconds else "" for each in ("torch", "numpy", "smallops")]
        ratios = [_ratio(seconds[each] / seconds["smallops"]) if each in seconds else "" for each in ("torch", "numpy")]
        table.add_row(name, *times, *ratios)
    return table


def _print_grid(console: Console, rounds: int, turn: float) -> None:
    typical: dict[str, float] = {}
    table = common.new_table("op", *(header for size in grid.SIZES for header in (f"{size:,}", "")))
    for name, op in common.with_progress(console, "Timing", sorted(OPS.items())):
        races = {size: grid.race_op(name, size, rounds, turn) for size in grid.SIZES}
        speedups = {size: seconds["torch"] / seconds["smallops"] for size, seconds in races.items()}
        cells = ((_duration(races[size]["smallops"]), _ratio(speedups[size])) for size in races)
        table.add_row(name, *(cell for pair in cells for cell in pair))
        if not (op.functional or isinstance(op, Routine) or name.startswith("aten.")):
            typical |= {f"{name} at {size}": speedups[size] for size in grid.TYPICAL_SIZES}
    common.print_whole(console, table)
    console.print("Each op's typical call, by the elements of its largest operand: its time, and speed-up over torch.")
    lowest = ", ".join(f"{case} {_ratio(typical[case])}" for case in sorted(typical, key=typical.__getitem__)[:8])
    mean = _ratio(statistics.geometric_mean(typical.values()))
    console.print(
        f"Up to {max(grid.TYPICAL_SIZES)} elements, without in-place forms, aten, rl and optim: "
        f"geometric mean {mean}. Lowest: {lowest}."
    )


def _duration(seconds: float) -> str:
    return f"{seconds * 1e9:,.0f} ns" if seconds < 1e-5 else f"{seconds * 1e6:,.0f} us"


def _ratio(speedup: float) -> str:
    return f"{speedup:.1f}x" if speedup >= 2 else f"{speedup:.2f}x" if speedup >= 1 else f"[red]{speedup:.2f}x[/red]"
