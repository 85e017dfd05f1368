"""Forks and signals, either of which can come in the middle of smallops' own work."""

import os
import signal
import threading
import traceback


def fork_safe_lock() -> "threading.RLock":
    """Return a lock that a fork waits for, so that the child finds neither it taken nor its work half done."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def raise_if_from_a_signal(error: BaseException | None) -> None:
    """Pass on what the program's signal handler raised, such as a time-out, rather than take it for our failure."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in range(1, signal.NSIG)}
    while error is not None:
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error
        error = error.__cause__
