"""Tells from the main thread's stack what it is doing."""

import functools
import itertools
import os
import re
import sys
import textwrap
import traceback
from pathlib import PurePath
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from smallops.compiler.dependencies import nested
from smallops.dispatch.decisions import Reason
from smallops.native.abi.cpython import object_at
from smallops.native.abi.plan import DONE
from smallops.native.runtime.ticks import TICKS
from smallops.observer import bytecode
from smallops.observer.call_instructions import CALLS
from smallops.observer.frames import Slots
from smallops.observer.libraries import library_path
from smallops.profiling.samples import BACKWARD, COMMAND, COMPILING, IMPORTS, OWN_CODE, Activity, Kind, Line
from smallops.torch_internals import DisableTorchFunction

# The overhead of a call, in nanoseconds. Whatever else it takes counts as arithmetic.
_OVERHEAD = {Kind.NATIVE: 3_000, Kind.TORCH: 15_000}
_MAX_SMALL = 1 << 14  # elements
_NAMED_RESULTS = frozenset(id(each) for each in vars(torch.return_types).values() if isinstance(each, type))
_CAUSES = {each.status: each.name for each in Reason}
_COMPILING = ("smallops/compiler/backend.py", "smallops/jit/compiling.py")
_RECORDING = ("smallops/compiler/", "smallops/native/startup.py", "smallops/patching/hot_methods.py")
_PASSING_TO_TORCH = ("_run_backward", "listened", "_call")


class Moment(NamedTuple):
    activity: Activity
    overhead: float | None  # the share of its time that is not arithmetic, or None if that cannot be told


class _Origin(NamedTuple):
    """Where some code comes from. Both are empty for the program's own."""

    package: str
    path: str = ""  # within the package, if that is one which the observer knows


def moment_of(innermost: FrameType) -> Moment:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    origins = [_origin_of_code(each.f_code) for each in frames]
    own = [each for each, origin in zip(frames, origins, strict=True) if not origin.package]
    lines = tuple(Line(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in reversed(own))
    names = {(origin.package, each.f_code.co_name) for each, origin in zip(frames, origins, strict=True)}
    dispatcher = object_at(TICKS.function).__smallops__ if TICKS.function else None
    is_in_a_module = ("torch", "_call_impl") in names or bool(dispatcher and dispatcher.records)

    def moment(kind: Kind, name: str = "", overhead: float | None = 1, cause: str = "") -> Moment:
        return Moment(Activity(kind, name, cause, is_in_a_module, lines), overhead)

    if any(each.path.startswith(_COMPILING) for each in origins):
        return moment(Kind.RECORDING, COMPILING, 0)
    if ("smallops", "_on_miss") in names or any(each.path.startswith(_RECORDING) for each in origins):
        return moment(Kind.RECORDING, overhead=0)
    if ("python", "_find_and_load") in names:
        return moment(Kind.OTHER, IMPORTS, 0)
    is_backward = ("smallops", "_run_backward") in names
    if dispatcher:
        kind = Kind.NATIVE if TICKS.status == DONE else Kind.TORCH
        name = BACKWARD if is_backward else dispatcher.name
        return moment(kind, name, min(_OVERHEAD[kind] / max(TICKS.nanoseconds, 1), 1), _CAUSES.get(TICKS.status, ""))

    package = next((each.package for each in origins if each.package != "python"), "")
    if package == "smallops" and is_backward and innermost.f_code.co_name in _PASSING_TO_TORCH:
        return moment(Kind.TORCH, BACKWARD, None)
    if package == "smallops":
        return moment(Kind.NATIVE, BACKWARD * is_backward)
    elements = _elements_just_made(innermost)
    if package == "torch" or elements is not None:
        return moment(Kind.TORCH, BACKWARD * is_backward, float((elements or 0) <= _MAX_SMALL))
    return moment(Kind.OTHER, _blamed_among(frames, origins))


@functools.cache
def command() -> str:
    """Return the program's source if it was given by `-c`, and else nothing."""
    sources = (source for option, source in itertools.pairwise(sys.orig_argv) if re.fullmatch(r"-\w*c", option))
    return textwrap.dedent(next(sources, "")) if sys.argv[:1] == ["-c"] else ""


@functools.cache
def _functions_of_command() -> set[tuple[str, int]]:
    """Return the name and first line of each function of the command. Generated code has the same file name."""
    try:
        code = compile(command(), COMMAND, "exec")
    except SyntaxError:  # the program's own `-c` was taken for Python's, which was joined to the source
        return set()
    return {(each.co_qualname, each.co_firstlineno) for each in nested(code) if command()}


def _origin_of_code(code: CodeType) -> _Origin:
    is_in_command = code.co_filename == COMMAND and (code.co_qualname, code.co_firstlineno) in _functions_of_command()
    return _Origin("") if is_in_command else _origin_of(code.co_filename)


@functools.lru_cache(maxsize=4096)
def _origin_of(file: str) -> _Origin:
    if path := library_path(file):
        return _Origin(path.partition("/")[0], path)
    parts = PurePath(file).parts
    installed = [index for index, part in enumerate(parts[:-1]) if part in ("site-packages", "dist-packages")]
    if installed:
        return _Origin(parts[installed[-1] + 1].removesuffix(".py"))
    return _Origin("" if os.path.isfile(file) else "python")  # code without a file, such as a dataclass's `__init__`


def _blamed_among(frames: list[FrameType], origins: list[_Origin]) -> str:
    """Return the innermost library that the program has called. NumPy and Python's own modules work for others."""
    called = next((index for index, each in enumerate(origins) if not each.package), len(origins))
    packages = [
        each.package for each in origins[:called] if each.package not in ("python", "numpy", "torch", "smallops")
    ]
    if packages:
        return packages[0]
    if not called:
        return OWN_CODE
    module = str(frames[called - 1].f_globals.get("__name__", "__main__"))
    return OWN_CODE if module == "__main__" else module.partition(".")[0]


def _elements_just_made(frame: FrameType) -> int | None:
    """Return the size of the tensor that a frame's call of compiled code has just returned, if it has.

    Python makes a pending call right after such a call, when the result has taken the callable's place on the stack.
    """
    index = _results_of_calls(frame.f_code).get(frame.f_lasti)
    kind = None if index is None else (slots := Slots(frame)).class_address(index)
    if index is None or kind != id(torch.Tensor):
        return 0 if kind in _NAMED_RESULTS else None
    with DisableTorchFunction():
        return int(slots[index].numel())


@functools.lru_cache(maxsize=4096)
def _results_of_calls(code: CodeType) -> dict[int, int]:
    """Return the slot of each call's result, by the call's offset."""
    calls = bytecode.instructions(code).items()
    return {offset: each.top - _operand_count(each) for offset, each in calls if each.name in CALLS}


def _operand_count(call: bytecode.Instruction) -> int:
    if call.name == "CALL_FUNCTION_EX":
        return bytecode.starred_call_operands(call)
    is_counted_before = call.name == "CALL" and bytecode.HAS_PRECALL  # `dis` has `PRECALL` take the arguments
    return 2 + (call.name == "CALL_KW") + (0 if is_counted_before else call.number)
