"""The `smallops` command."""

import argparse
import sys
from collections.abc import Sequence

from smallops import __version__
from smallops.cli import bench, doctor, run, tune, warmup
from smallops.cli.common import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="smallops", description="torch's small operations without its overhead")
    parser.add_argument("--version", action="version", version=f"smallops {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (bench, tune, doctor, warmup, run):
        command.add_parser(commands)
    options = parser.parse_args(argv)
    try:
        return options.run(options)
    except (CommandError, OSError) as error:
        print(f"smallops: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
