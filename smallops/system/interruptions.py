"""Forks, signals and garbage collections, any of which can come in the middle of smallops' own work."""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` is slow, since it makes enums
import contextlib
import gc
import itertools
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def fork_safe_lock() -> "threading.RLock":
    """Return a lock that a fork waits for, so that the child never finds it held or the guarded work half done."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def raise_if_from_a_signal(error: BaseException | None) -> None:
    """Pass on what the program's signal handler raised, such as a time-out, rather than take it for our failure."""
    handlers = {getattr(handler, "__code__", None) for handler in python_handlers().values()}
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        # The second test also finds a handler that is not a plain function, or has since removed itself.
        if any(frame.f_code in handlers or _is_given(frame, below) for below, frame in itertools.pairwise(frames)):
            raise error
        error = error.__cause__


def _is_given(frame: FrameType, interrupted: FrameType) -> bool:
    """Return whether a frame has the frame below it as an argument, as every signal handler's does."""
    values = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount + 1]]
    starred = [item for value in values if type(value) is tuple for item in value]
    return any(value is interrupted for value in values + starred)


def python_handlers() -> dict[int, Any]:
    return {number: handler for number in range(1, signal.NSIG) if callable(handler := _signal.getsignal(number))}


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
