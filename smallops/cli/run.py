"""`smallops run`: a program under `accelerate`. It leaves importing torch to the program."""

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
from multiprocessing import spawn
from typing import Any

from smallops.cli.errors import CommandError
from smallops.patching import children

_USAGE = "smallops run [-h] [--profile] [--no-record] (SCRIPT | -m MODULE) [ARGUMENT ...]"
_run_module_as_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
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
        raise CommandError(f"name a program to run: {_USAGE}")
    start = _as_module(arguments[0]) if is_module else _as_script(arguments[0])
    sys.argv, sys.modules["__main__"] = arguments, types.ModuleType("__main__")
    spawn.get_preparation_data = children.instructing(lambda: not options.no_record)  # type: ignore[assignment]
    with contextlib.ExitStack() as at_the_end:
        children.await_torch(not options.no_record, lambda: _profile(at_the_end) if options.profile else None)
        try:
            start()
        except (Exception, KeyboardInterrupt) as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename == __file__:
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _profile(at_the_end: contextlib.ExitStack) -> None:
    from smallops.cli.report import Report
    from smallops.dispatch.decisions import counted_in

    counts = at_the_end.enter_context(counted_in(Report()))
    at_the_end.callback(lambda: print(f"\n{counts}", file=sys.stderr))
    at_the_end.callback(lambda: sys.stdout.flush())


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
