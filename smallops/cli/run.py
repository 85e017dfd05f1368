"""`smallops run`: starts Python or a command, with a hook that every Python below it inherits."""

import argparse
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from smallops.cli.errors import CommandError

_USAGE = "smallops run [-h] [--profile] [--no-record] (what you would give python | COMMAND [ARGUMENT ...])"
_FLAGS = {
    "--profile": "end with what went fast, what did not, and why",
    "--no-record": "do not record the methods of modules",
}
_HOOK_FOLDER = Path(__file__).parents[1] / "patching" / "hook"
_SWITCHES = re.compile(r"(-[bBdEiIOPqRsSuvx]+)m?")  # Python's options that take no value


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("run", usage=_USAGE, help="run a program with accelerate() on")
    for flag, meaning in _FLAGS.items():
        parser.add_argument(flag, action="append_const", const=flag, dest="flags", default=[], help=meaning)
    parser.add_argument("program", nargs=argparse.REMAINDER, help="such as train.py, -u -m trainer or torchrun ...")
    parser.set_defaults(run=run)


def separated(arguments: list[str]) -> list[str]:
    """Put `--` after the flags of `run` itself, since `argparse` would take Python's for unknown ones."""
    own = list(itertools.takewhile([*_FLAGS, "-h", "--help"].__contains__, arguments))
    rest = arguments[len(own) :]
    return [*own, *(rest if rest[:1] == ["--"] else ["--", *rest])]


def run(options: argparse.Namespace) -> int:
    arguments = options.program[1:]  # after the `--`
    if not arguments:
        raise CommandError(f"name a program to run: {_USAGE}")
    command = _as_command(*arguments) or _as_python(arguments)
    path = os.pathsep.join(filter(None, [str(_HOOK_FOLDER), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, "SMALLOPS_RUN_FLAGS": " ".join(options.flags)}
    if sys.platform == "win32":  # which cannot replace a process
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=variables)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    return os.execve(command[0], command, variables)


def _as_command(name: str, *arguments: str) -> list[str] | None:
    """Return a command line, or None if `name` is an argument for Python.

    A command beside this Python comes before one on the `PATH`.
    """
    is_a_script = Path(name).suffix == ".py" or (os.path.exists(name) and not os.path.dirname(name))
    found = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    return [found, *arguments] if found and not is_a_script else None


def _as_python(arguments: list[str]) -> list[str]:
    """Return a command line for Python. It keeps this Python's own options, as in `python -u -m smallops run`."""
    given = [each for each in sys.orig_argv[1 : -len(sys.argv)] if each != "-m"]
    given = [match[1] if (match := _SWITCHES.fullmatch(each)) else each for each in given]
    for option in (*_switches_in(given), *_switches_in(arguments)):
        if set(option) & set("EIS"):
            raise CommandError(f"with {option}, Python would skip the hook: call smallops.accelerate() in the program")
    return [sys.executable, *given, *arguments]


def _switches_in(arguments: list[str]) -> Iterator[str]:
    """Yield Python's own options that take no value, up to the program."""
    rest = iter(arguments)
    for each in rest:
        if each in ("-W", "-X"):
            next(rest, None)
        elif _SWITCHES.fullmatch(each):
            yield each
        elif not each.startswith(("-W", "-X")):
            return
