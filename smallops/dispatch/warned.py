"""Tells whether a call of torch's compiled code gives a warning, whatever the filters do with that.

Python takes a warning's file, line and registry from the calling frame. So the call is made from a frame that has the
program's own. `catch_warnings` would affect every thread, and make warnings that have been shown come again.
"""

import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.overrides import handle_torch_function

_SMALLOPS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_REGISTRY, _NAME = "__warningregistry__", "<smallops>"

_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__  # one line, which is its first


class _RegistryKey(str):
    """Python compares it with the real name whenever a warning is given."""

    __hash__ = str.__hash__
    on_lookup: Callable[[], None]

    def __eq__(self, other: object) -> bool:
        self.on_lookup()
        return str.__eq__(self, other)


def listening(function: Callable[..., object], on_warning: Callable[[], None]) -> Callable[..., Any]:
    """Return a function that makes a call as if from the program's present line."""
    frame = next(program_frames(sys._getframe(1)), None)
    if frame is None:
        return function
    key, theirs = _RegistryKey(_REGISTRY), frame.f_globals
    namespace: dict[str, object] = {"__name__": theirs.get("__name__", "<string>"), key: None}
    namespace["__builtins__"] = frame.f_builtins  # compiled code may import something
    call = types.FunctionType(_code_at(frame.f_code.co_filename, frame.f_lineno or 1), namespace)

    def on_lookup() -> None:
        namespace[key] = theirs.setdefault(_REGISTRY, {})
        on_warning()

    def listened(*args: object, **kwargs: object) -> object:
        key.on_lookup = on_lookup
        try:
            return call(function, args, kwargs)
        finally:
            del key.on_lookup  # which closes a cycle

    return listened


def is_stand_in(code: types.CodeType) -> bool:
    """Return whether some code is that from which `listening` makes a call."""
    return code.co_name == _NAME


def program_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """Yield those that there would be without smallops and its modes, from one outwards."""
    while frame:
        code = frame.f_code
        if code is handle_torch_function.__code__:
            frame = frame.f_back or frame  # the mode has called this function again
        elif not (code.co_filename.startswith(_SMALLOPS) or is_stand_in(code)):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _code_at(file: str, line: int) -> types.CodeType:
    return _CALL.replace(co_filename=file, co_firstlineno=line, co_name=_NAME, co_qualname=_NAME)
