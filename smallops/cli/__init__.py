"""The `smallops` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from smallops import __version__
from smallops.cli import run
from smallops.cli.errors import CommandError

_COMMANDS = ("bench", "tune", "doctor", "warmup", "run")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="smallops", description="torch's small operations without its overhead")
    parser.add_argument("--version", action="version", version=f"smallops {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv[:1] == ["run"]:  # the others import torch
        run.add_parser(commands)
        argv[1:] = run.separated(argv[1:])
    else:
        for name in _COMMANDS:
            importlib.import_module(f"smallops.cli.{name}").add_parser(commands)
    options = parser.parse_args(argv)
    try:
        return options.run(options)
    except (CommandError, OSError) as error:
        print(f"smallops: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
