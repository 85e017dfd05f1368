"""Overhears the warnings that one call of torch's compiled code gives, whatever the filters would do with them.

`catch_warnings` would affect every thread, and make warnings that have been shown come again. Instead the call is made
from a frame with its own globals. Python looks up `__warningregistry__` there for each warning, and that lookup
adds a filter which takes the one warning.
"""

import os
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from torch.overrides import handle_torch_function

from smallops.dispatch.trees import Args, Kwargs

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))


class Overheard(NamedTuple):
    message: str
    category: type[Warning]

    def give(self) -> None:
        """Give the warning after all, from the program's present line."""
        warn_as_the_program(self.message, self.category)


class _Thread(threading.local):
    heard: list[Overheard]


_THREAD = _Thread()


class _Filter:
    """A warnings filter that takes this thread's next warning. It is its entry's message pattern and category."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._filters = cast(list[object], warnings.filters)
        self._entry = "ignore", self, self, None, 0
        self._message = ""
        self._filters.insert(0, self._entry)

    def match(self, message: str) -> bool:
        if is_ours := threading.get_ident() == self._thread:
            self._message = message
        return is_ours

    def __subclasscheck__(self, category: type[Warning]) -> bool:
        if is_ours := threading.get_ident() == self._thread:
            self._filters.remove(self._entry)
            _THREAD.heard.append(Overheard(self._message, category))
        return is_ours


class _RegistryKey(str):
    """A key of the globals that adds a `_Filter` whenever Python looks it up."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        _Filter()
        return True


def _call(function: Callable[..., object], args: Args, kwargs: Kwargs) -> Any:
    return function(*args, **kwargs)


CALLING = _call.__code__
_GLOBALS = {"__name__": __name__, "__builtins__": __builtins__, _RegistryKey("__warningregistry__"): None}
_call_apart = types.FunctionType(CALLING, _GLOBALS)


def listening(function: Callable[..., object], on_warning: Callable[[Overheard], object]) -> Callable[..., Any]:
    """Return a function that makes a call, and then passes on its warnings instead of giving them."""

    def listened(*args: object, **kwargs: object) -> object:
        outer = getattr(_THREAD, "heard", [])
        _THREAD.heard = []
        has_failed = True
        try:
            result = _call_apart(function, args, kwargs)
            has_failed = False
            return result
        finally:
            heard = _THREAD.heard
            _THREAD.heard = outer
            for each in heard:
                try:
                    on_warning(each)
                except Warning:  # the filters make it an error, which in torch gives way to the call's own
                    if not has_failed:
                        raise
                    traceback.print_exc(chain=False)

    return listened


def program_frames() -> Iterator[types.FrameType]:
    """Yield the frames that the stack would have without smallops and its modes, the innermost first."""
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code is handle_torch_function.__code__:
            frame = frame.f_back or frame  # the mode has called this function again
        elif not frame.f_code.co_filename.startswith(PACKAGE_FOLDER + os.sep):
            yield frame
        frame = frame.f_back


def warn_as_the_program(message: Any, category: Any, stacklevel: int = 1, source: object = None) -> None:
    """Do as `warnings.warn`, counting only the `program_frames`."""
    blamed = next((each for level, each in enumerate(program_frames(), 1) if level >= stacklevel), None)
    level = 1
    frame = cast(types.FrameType | None, sys._getframe())
    while frame and frame is not blamed:
        level += 1
        frame = frame.f_back
    del frame  # it may be this function's own, which would make a cycle
    warnings.warn(message, category, level, source)
