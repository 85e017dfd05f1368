"""`smallops tune`: measure this machine's crossovers and save them."""

import argparse
import importlib.util
import os
from pathlib import Path

import torch
from rich.console import Console

from smallops.cli import common
from smallops.cli.errors import CommandError
from smallops.dispatch import machine, offload, threshold_file, thresholds
from smallops.dispatch.threshold_file import Contents, Key
from smallops.dispatch.values import dtype_name
from smallops.ops import OPS
from smallops.tuning import asv_results, crossover


def add_parser(commands: common.Commands) -> None:
    parser = commands.add_parser("tune", help="measure where each route is fastest on this machine, and save that")
    parser.add_argument("--quick", action="store_true", help="measure roughly, in under a minute")
    common.add_selection(parser, "each op's usual one")
    parser.add_argument("--threads", nargs="+", type=int, metavar="N", help="(default: 1 and torch's own count)")
    parser.add_argument("--cuda", action="store_true", help="also measure, and so turn on, the cuda route")
    parser.add_argument(
        "--from-asv",
        nargs="?",
        const=".asv/results",
        type=Path,
        metavar="FOLDER",
        help="take what asv recorded instead",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="(default: the file that smallops reads at start-up)"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw time against size for each route")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    console = common.new_console()
    path = options.output or thresholds.user_path()
    _check(options, path)
    old, unusable = thresholds.to_build_on(path)
    thresholds.choose(old.entries)  # for the table of changes
    curves: list[crossover.Curve] = []
    if options.from_asv:
        new = _from_asv(options)
    else:
        common.start(console, must_be_native=True)
        curves = _measure(console, options)
        new = Contents(
            {key: work for curve in curves for key, work in _entries(curve).items()},
            machine.hardware() | machine.versions() | (machine.gpu() if options.cuda else {}),
        )
    if not new.entries:
        raise CommandError("asv recorded none of those cases" if options.from_asv else common.NO_KERNELS)
    if not options.output and (other := thresholds.other_hardware(new)):
        raise CommandError(f"asv's results are from another machine ({other}): name a file with --output")
    _print_changes(console, new.entries)

    if os.path.exists(path) and (unusable or (thresholds.other_hardware(new) and old.entries)):
        reason = unusable or "it is for another machine"
        console.print(f"The old file is kept as {thresholds.back_up(path)}, since {reason}.", markup=False)
        old = Contents()
    # A measured route replaces the old entry, and with --cuda so does finding that the GPU never wins.
    stale = {Key(curve.threads, curve.dtype, "cuda", curve.op.name) for curve in curves if options.cuda}
    kept = {key: work for key, work in old.entries.items() if key not in stale}
    threshold_file.write(path, Contents(kept | new.entries, new.machine))
    console.print(f"Saved {path}", markup=False)
    if path.resolve() != thresholds.user_path().resolve():
        console.print(f"To use it, set SMALLOPS_THRESHOLDS={path}", markup=False)
    if options.plot:
        from smallops.tuning import plot

        plot.draw(curves, options.plot)
        console.print(f"Drew {options.plot}", markup=False)
    return 0


def _check(options: argparse.Namespace, path: Path) -> None:
    """Find what would go wrong now, rather than after minutes of measuring."""
    common.selected_ops(options)
    if options.from_asv and (options.plot or options.cuda or options.quick):
        raise CommandError("--from-asv measures nothing, so it does not go with --plot, --cuda or --quick")
    if options.threads and min(options.threads) < 1:
        raise CommandError("--threads must be positive")
    if options.cuda and not offload.available():
        raise CommandError("--cuda needs a GPU, and torch finds none")
    if options.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise CommandError("--plot needs matplotlib: install smallops with its `plot` extra")
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise CommandError("--plot takes a file ending in .png, .svg or .pdf")
    for file in filter(None, (path, options.plot)):
        file.parent.mkdir(parents=True, exist_ok=True)
        if (file.exists() and not file.is_file()) or not os.access(file.parent, os.W_OK):
            raise CommandError(f"cannot write {file}")


def _from_asv(options: argparse.Namespace) -> Contents:
    try:
        recorded = asv_results.read(options.from_asv)
    except ValueError as error:
        raise CommandError(str(error)) from error
    wanted = {(op.name, dtype) for op in common.selected_ops(options) for dtype in common.selected_dtypes(options, op)}
    entries = {
        key: work
        for key, work in recorded.entries.items()
        if (key.op, key.dtype) in wanted and key.threads in (options.threads or [key.threads])
    }
    return Contents(entries, recorded.machine)


def _measure(console: Console, options: argparse.Namespace) -> list[crossover.Curve]:
    cases = [
        (threads, op, dtype)
        for threads in sorted(set(options.threads or (1, torch.get_num_threads())))
        for op in common.selected_ops(options)
        for dtype in common.selected_dtypes(options, op)[: None if options.dtypes else 1]
    ]
    curves = []
    for threads, op, dtype in common.with_progress(console, "Measuring", cases):
        cuda = options.cuda and op.offloads and dtype.is_floating_point
        effort = crossover.QUICK if options.quick and not cuda else crossover.THOROUGH
        with crossover.torch_threads(threads):
            curves.append(crossover.measure_typical(op, dtype, effort, cuda))
    return [curve for curve in curves if curve]


def _entries(curve: crossover.Curve) -> dict[Key, int]:
    """Return a curve's thresholds. A route that still won at the largest size keeps its old one, if that is larger."""
    old = thresholds.crossovers(curve.op, curve.dtype, curve.threads)
    entries = curve.entries()
    for key, work in entries.items():
        last = curve.last_timed(key.route)
        if key.route in ("numba", "numpy") and (last is None or last.work <= work):
            entries[key] = max(work, getattr(old, key.route))
    return entries


def _print_changes(console: Console, entries: dict[Key, int]) -> None:
    table = common.new_table("op", "dtype", "threads", "route", "old", "new")
    for key in sorted(entries, key=lambda key: (key.op, str(key.dtype), key.threads, key.route)):
        old = getattr(thresholds.crossovers(OPS[key.op], key.dtype, key.threads or 1), key.route)
        before = f"{old:,}" if old is not None else "off" if key.route == "cuda" else "timed"
        table.add_row(key.op, dtype_name(key.dtype), str(key.threads), key.route, before, f"{entries[key]:,}")
    common.print_whole(console, table)
