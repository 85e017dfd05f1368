"""Which of the function's own `try` and `with` blocks would hear of an error in an op."""

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from smallops.fusion.capture.python import bytecode, objects
from smallops.fusion.capture.python.bytecode import Clause
from smallops.fusion.capture.python.frames import Slots
from smallops.fusion.capture.python.libraries import is_library, library_path, recorded_frames


class EnclosingBlocks(NamedTuple):
    """The blocks around an op.

    Attributes:
        reacts: Code that would run after its error may do otherwise than it does after its success.
        cleans_up: The same code runs after either.
        is_cleanup: It is itself part of such code.
    """

    reacts: bool
    cleans_up: bool
    is_cleanup: bool


def enclosing_blocks() -> EnclosingBlocks:
    frames = recorded_frames()
    own = [frame for frame in frames if frame.f_code.co_exceptiontable and not is_library(frame.f_code)]
    direct = [(frame, each) for frame in own for each in bytecode.handlers(frame.f_code).get(frame.f_lasti, ())]
    reactions = [reacts for frame, each in direct for reacts in _reactions(frame, each)]
    is_cleanup = any(frame.f_code.co_name == "__exit__" for frame in frames)
    is_cleanup |= any(frame.f_lineno in _finally_lines(frame.f_code) for frame in own)
    return EnclosingBlocks(any(reactions), bool(reactions), is_cleanup)


def _reactions(frame: FrameType, handler: bytecode.Handler) -> Iterator[bool]:
    """Yield, for each piece of the program's code that a handler leads to, whether it can tell of an error."""
    if handler.clause is not Clause.WITH:
        yield handler.clause is Clause.EXCEPT or handler.branches
        return
    manager = Slots(frame)[handler.top - 1]
    if issubclass(type(manager), types.MethodType | types.BuiltinMethodType):
        manager = manager.__self__
    leave: object = objects.class_attribute(type(manager), "__exit__")
    if issubclass(type(manager), contextlib._GeneratorContextManager):
        inner = manager.gen.gi_frame
        for each in () if is_library(inner.f_code) else bytecode.handlers(inner.f_code).get(inner.f_lasti, ()):
            yield from _reactions(inner, each)
    elif type(leave) is types.FunctionType and not (library_path(leave.__code__.co_filename) or "").startswith(
        "torch/"
    ):
        yield _reads_the_error(leave.__code__)


@functools.lru_cache(maxsize=1024)
def _reads_the_error(code: CodeType) -> bool:
    loads = (each.argval for each in dis.get_instructions(code) if each.opname.startswith("LOAD_FAST"))
    used = {name for each in loads for name in (each if isinstance(each, tuple) else [each])} | set(code.co_cellvars)
    return not used.isdisjoint(code.co_varnames[1 : bytecode.parameter_count(code)])


@functools.lru_cache(maxsize=1024)
def _finally_lines(code: CodeType) -> frozenset[int]:
    handlers = {each for covering in bytecode.handlers(code).values() for each in covering}
    return frozenset(line for each in handlers if each.clause is Clause.FINALLY for line in each.lines)
