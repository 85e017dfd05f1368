"""`smallops bench`: torch, NumPy and smallops side by side on this machine."""

import argparse
import platform
import statistics
from typing import Any

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from smallops.native import runtime
from smallops.ops import OPS
from smallops.tuning import grid, headline, timing


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time smallops against torch and NumPy")
    parser.add_argument("--all", action="store_true", help="time every op against torch, at several sizes")
    parser.add_argument("--quick", action="store_true", help="take a few rough measurements only")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    console = Console(highlight=False)
    torch.set_num_threads(1)
    rounds, turn = (3, 0.001) if options.quick else (21, 0.01)
    with console.status("Starting (the first run compiles for some seconds)"):
        mode = runtime.mode()
    console.print(
        f"torch {torch.__version__}, NumPy {np.__version__}, Python {platform.python_version()}, "
        f"one thread, {mode.name} mode" + (f" ({mode.reason})" if mode.reason else ""),
        markup=False,
    )
    if options.all:
        _print_grid(console, min(rounds, 9), turn / 3)
        return 0
    console.print(_headline_table(console, rounds, turn))
    console.print(f"a, b and c hold five float32 values. Medians of {rounds} interleaved rounds.")
    console.print("The RL loop's results were checked against torch's.")
    return 0


def _headline_table(console: Console, rounds: int, turn: float) -> Table:
    table = _table("case", "torch", "NumPy", "smallops", "vs torch", "vs NumPy")
    for name, rivals in headline.CASES.items():
        with console.status(f"Timing {name}"):
            seconds = timing.race(rivals(), rounds, turn)
        times = [
            _duration(seconds[library]) if library in seconds else "" for library in ("torch", "numpy", "smallops")
        ]
        ratios = [
            _ratio(seconds[rival] / seconds["smallops"]) if rival in seconds else "" for rival in ("torch", "numpy")
        ]
        table.add_row(name, *times, *ratios)
    return table


def _print_grid(console: Console, rounds: int, turn: float) -> None:
    table, typical = _table("op", *(header for size in grid.SIZES for header in (f"{size:,}", "vs torch"))), {}
    for name, op in track(sorted(OPS.items()), "Timing", console=console, transient=True, auto_refresh=False):
        races = {size: grid.race_op(name, size, rounds, turn) for size in grid.SIZES}
        speedups = {size: seconds["torch"] / seconds["smallops"] for size, seconds in races.items()}
        table.add_row(
            name, *(cell for size in races for cell in (_duration(races[size]["smallops"]), _ratio(speedups[size])))
        )
        if not op.functional:
            typical |= {f"{name} at {size}": speedups[size] for size in grid.TYPICAL_SIZES}
    console.print(table)
    console.print("The time of smallops for each op's typical call, by the elements of its largest operand.")
    lowest = ", ".join(f"{case} {_ratio(typical[case])}" for case in sorted(typical, key=typical.__getitem__)[:8])
    mean = _ratio(statistics.geometric_mean(typical.values()))
    console.print(
        f"Up to {max(grid.TYPICAL_SIZES)} elements, in-place forms aside: geometric mean {mean}. Lowest: {lowest}."
    )


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for header in others:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _duration(seconds: float) -> str:
    return f"{seconds * 1e9:,.0f} ns" if seconds < 1e-5 else f"{seconds * 1e6:,.0f} us"


def _ratio(speedup: float) -> str:
    return f"{speedup:.1f}x" if speedup >= 2 else f"{speedup:.2f}x" if speedup >= 1 else f"[red]{speedup:.2f}x[/red]"
