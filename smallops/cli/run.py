"""`smallops run`: a program under `accelerate`."""

import argparse
import builtins
import contextlib
import io
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from smallops.cli import common
from smallops.cli.report import Report
from smallops.dispatch.decisions import counted_in
from smallops.patching.switch import accelerate

_USAGE = "smallops run [-h] [--profile] [--no-record] (SCRIPT | -m MODULE) [ARGUMENT ...]"
_run_module_as_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls


def add_parser(commands: common.Commands) -> None:
    parser = commands.add_parser("run", usage=_USAGE, help="run a program with accelerate() on")
    parser.add_argument("--profile", action="store_true", help="end with what went fast, what did not, and why")
    parser.add_argument("--no-record", action="store_true", help="do not record the methods of modules")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, as for python -m")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a file, and all that follows it is its arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    arguments = options.module + options.script if is_module else options.script
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not arguments:
        raise common.CommandError(f"name a program to run: {_USAGE}")
    start = _as_module(arguments[0]) if is_module else _as_script(arguments[0])
    try:
        accelerate(record=not options.no_record)
    except ValueError as error:
        raise common.CommandError(str(error)) from error

    sys.argv, sys.modules["__main__"] = arguments, types.ModuleType("__main__")
    with counted_in(Report()) if options.profile else contextlib.nullcontext() as counts:
        try:
            start()
        except (Exception, KeyboardInterrupt) as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename == __file__:
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        finally:
            if counts:
                sys.stdout.flush()
                print(f"\n{counts}", file=sys.stderr)
    return 0


def _as_module(name: str) -> Callable[[], object]:
    _search_first(os.getcwd())
    return lambda: _run_module_as_main(name)


def _as_script(path: str) -> Callable[[], object]:
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        _search_first(os.path.abspath(path))
        return lambda: _run_module_as_main("__main__", False)
    with io.open_code(path := os.path.abspath(path)) as file:
        source = file.read()
    _search_first(os.path.dirname(os.path.realpath(path)))

    def start() -> None:
        variables = vars(sys.modules["__main__"])
        variables.update(__file__=path, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path))
        exec(compile(source, path, "exec", dont_inherit=True), variables)

    return start


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder
