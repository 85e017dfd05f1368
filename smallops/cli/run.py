"""`smallops run`: starts Python or a command, with a hook that every Python below it inherits."""

import argparse
import json
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from smallops.cli.errors import CommandError
from smallops.cli.forwarding import wait_for
from smallops.profiling import report
from smallops.profiling.samples import FOLDER_VARIABLE, Samples
from smallops.system.files import replace_file

_USAGE = "smallops run [-h] [--profile] [--json FILE] [--no-record] (what you would give python | COMMAND ...)"
_FLAGS = {
    "--profile": "end with where the time went, and which changes would gain most",
    "--no-record": "do not record the methods of modules",
}
_HOOK_FOLDER = Path(__file__).parents[1] / "patching" / "hook"
_SWITCHES = re.compile(r"(-[bBdEiIOPqRsSuvx]+)m?")  # Python's options that take no value


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("run", usage=_USAGE, help="run a program with accelerate() on")
    for flag, meaning in _FLAGS.items():
        parser.add_argument(flag, action="append_const", const=flag, dest="flags", default=[], help=meaning)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write that profile to a file as well")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="such as train.py, -u -m trainer or torchrun ...")
    parser.set_defaults(run=run)


def separated(arguments: list[str]) -> list[str]:
    """Put `--` after the flags of `run` itself, since `argparse` would take Python's for unknown ones."""
    count = 0
    while count < len(arguments) and arguments[count].partition("=")[0] in (*_FLAGS, "--json", "-h", "--help"):
        count += 2 if arguments[count] == "--json" else 1
    own = arguments[:count]
    rest = arguments[count:]
    return [*own, *(rest if rest[:1] == ["--"] else ["--", *rest])]


def run(options: argparse.Namespace) -> int:
    arguments = options.program[1:]  # after the `--`
    if not arguments:
        raise CommandError(f"name a program to run: {_USAGE}")
    command = _as_command(*arguments) or _as_python(arguments)
    path = os.pathsep.join(filter(None, [str(_HOOK_FOLDER), os.environ.get("PYTHONPATH")]))
    flags = {*options.flags, "--profile"} if options.json else set(options.flags)
    variables = os.environ | {"PYTHONPATH": path, "SMALLOPS_RUN_FLAGS": " ".join(sorted(flags))}
    if "--profile" in flags:
        return _end_likewise(_profile(command, variables, options.json))
    if sys.platform == "win32":  # which cannot replace a process
        return wait_for(command, variables)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    return os.execve(command[0], command, variables)


def _profile(command: list[str], variables: dict[str, str], file: Path | None) -> int:
    """Run a command, report on all its processes, and return its status."""
    if file and (file.is_dir() or not os.access(file.parent, os.W_OK)):
        raise CommandError(f"cannot write {file}")
    with tempfile.TemporaryDirectory(prefix="smallops-profile-", ignore_cleanup_errors=True) as folder:
        status = wait_for(command, variables | {FOLDER_VARIABLE: folder})
        summary = report.summarize([Samples.read(each) for each in sorted(Path(folder).glob("*.json"))])
    print(f"\n{report.as_text(summary)}", file=sys.stderr)
    if file:
        replace_file(file, json.dumps(summary, indent=2).encode())
    return status


def _end_likewise(status: int) -> int:
    """Return a program's exit status, or die of the signal that it died of."""
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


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
