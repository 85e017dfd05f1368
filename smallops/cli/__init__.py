"""The `smallops` command."""

import argparse
from collections.abc import Sequence

from smallops.cli import bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="smallops", description="torch's small operations without its overhead")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    bench.add_parser(commands)
    options = parser.parse_args(argv)
    try:
        return options.run(options)
    except KeyboardInterrupt:
        return 130
