"""The console output and the options that several commands share."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from smallops.cli.errors import CommandError
from smallops.dispatch.op import Op
from smallops.dispatch.threshold_file import DTYPES_BY_NAME, check_name
from smallops.native import startup
from smallops.ops import OPS

T = TypeVar("T")
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"  # noqa: SLF001 - it has no public name

NO_KERNELS = "none of those ops has a kernel for those dtypes"


def new_console() -> Console:
    return Console(highlight=False, soft_wrap=True)


def start(console: Console, must_be_native: bool = False) -> startup.Mode:
    with console.status("Starting (the first run compiles for some seconds)"):
        try:
            mode = startup.mode()
        except ValueError as error:
            raise CommandError(str(error)) from error
    if must_be_native and mode.name != "native":
        raise CommandError(f"this needs native mode, but smallops is in {mode.name} mode: {mode.reason}")
    return mode


def with_progress(console: Console, description: str, items: Sequence[T]) -> Iterable[T]:
    # Without `auto_refresh`, since a thread that drew the bar would disturb the timings.
    return track(items, description, console=console, transient=True, auto_refresh=False)


def new_table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for header in others:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def print_whole(console: Console, table: Table) -> None:
    """Let a table run past the edge, since rich would shorten the names of ops until they looked alike."""
    table.width = console.measure(table, options=console.options.update_width(sys.maxsize)).maximum
    console.print(table)


def add_selection(parser: argparse.ArgumentParser, dtypes: str) -> None:
    """Add `--ops` and `--dtypes`. `dtypes` describes the default, for the help."""
    parser.add_argument("--ops", nargs="+", metavar="OP", help="such as mul or functional.linear (default: all)")
    parser.add_argument("--dtypes", nargs="+", metavar="DTYPE", choices=DTYPES_BY_NAME, help=f"(default: {dtypes})")


def selected_ops(options: argparse.Namespace) -> list[Op]:
    names = [name for text in options.ops or OPS for name in text.lower().split(",") if name]
    try:
        return [OPS[check_name("op", name, OPS)] for name in dict.fromkeys(names)]
    except ValueError as error:
        raise CommandError(f"--ops: {error}") from error


def selected_dtypes(options: argparse.Namespace, op: Op) -> list[torch.dtype]:
    return [dtype for dtype in op.dtypes if not options.dtypes or dtype in map(DTYPES_BY_NAME.get, options.dtypes)]
