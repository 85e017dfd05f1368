"""Forks, signals and garbage collections, any of which can come in the middle of smallops' own work."""

import _signal  # type: ignore[import-not-found]  # `signal` would make an enum of each of 64 answers
import contextlib
import ctypes
import gc
import itertools
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_SIGACTION_BYTES = 256  # more than any system's struct
_sigaction = getattr(ctypes.pythonapi, "sigaction", lambda *_: None)  # Windows has none


def fork_safe_lock() -> "threading.RLock":
    """Return a lock that a fork waits for, so that the child finds neither it taken nor its work half done."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def raise_if_from_a_signal(error: BaseException | None) -> None:
    """Pass on what the program's signal handler raised, such as a time-out, rather than take it for our failure."""
    handlers = {getattr(handler, "__code__", None) for handler in _python_handlers().values()}
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(frame.f_code in handlers or _is_given(frame, below) for below, frame in itertools.pairwise(frames)):
            raise error
        error = error.__cause__


def _is_given(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler of any kind, even one that has since removed itself, is called with the frame that it interrupts."""
    values = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount + 1]]
    starred = [item for value in values if type(value) is tuple for item in value]
    return any(value is interrupted for value in values + starred)


def _python_handlers() -> dict[int, Any]:
    return {number: handler for number in range(1, signal.NSIG) if callable(handler := _signal.getsignal(number))}


class Interruptions:
    """Makes Python's signal handlers and its collector wait until `deliver`, as they do during any one native call."""

    def __init__(self) -> None:
        self._handlers = _python_handlers() if threading.current_thread() is threading.main_thread() else {}
        self._pending: dict[int, FrameType | None] = {}
        self._is_deferring = False
        self._was_collecting = False

    def defer(self) -> None:
        self._is_deferring = True
        self._was_collecting = gc.isenabled()
        gc.disable()
        for number in self._handlers:
            _set_python_handler(number, self._on_signal)

    def raise_if_interrupted(self) -> None:
        """Ctrl-C need not wait, since its usual handler does nothing but raise."""
        if signal.SIGINT in self._pending and self._handlers[signal.SIGINT] is signal.default_int_handler:
            del self._pending[signal.SIGINT]
            raise KeyboardInterrupt

    def deliver(self) -> None:
        """Put the handlers back, and call each whose signal came meanwhile. Any of them may raise."""
        if self._was_collecting:
            self._was_collecting = False
            gc.enable()
        with contextlib.ExitStack() as steps:  # which takes them in reverse, and all of them
            for number in self._handlers if self._is_deferring else ():
                steps.callback(self._call_if_pending, number)
            steps.callback(setattr, self, "_is_deferring", False)
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._on_signal:  # or a module that was imported has set its own
                    steps.callback(_set_python_handler, number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._pending[number] = frame
        if not self._is_deferring:  # someone has kept this as the handler before theirs
            self._call_if_pending(number)

    def _call_if_pending(self, number: int) -> None:
        if number in self._pending:
            self._handlers[number](number, self._pending.pop(number))


def _set_python_handler(number: int, handler: object) -> None:
    """Leave alone what the system calls, which may be `faulthandler` or the like in front of Python."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the finalizers of unrelated garbage from running in the middle of a block."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
