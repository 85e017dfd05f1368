"""`freeze`, for a program that must never pause to plan, record or compile."""

import contextlib
import weakref
from typing import Protocol

from smallops.native.abi.state import STATE
from smallops.system.interruptions import fork_safe_lock

_lock = fork_safe_lock()


class Preparing(Protocol):
    def prepare_to_freeze(self) -> None:
        """Compile what later calls may need."""


TO_PREPARE = weakref.WeakSet[Preparing]()


class freeze(contextlib.AbstractContextManager[None]):
    """Stop all planning, recording and compiling. Call it once a server has warmed up.

    >>> with freeze():
    ...     doubled = smallops.mul(torch.ones(5), 2)

    Calls that have a plan stay fast, and the others go to torch. A `kernel` or a `vectorize` function has no other way
    to run, so one that would have to be compiled raises `RuntimeError`. It takes effect when it is called, in every
    thread. Used in a `with` block, it ends with the block. Otherwise it stays on.
    """

    def __init__(self) -> None:
        self._is_in_force = False
        self.__enter__()

    def __enter__(self) -> None:
        for each in () if is_frozen() else list(TO_PREPARE):
            each.prepare_to_freeze()
        self._set(True)

    def __exit__(self, *_: object) -> None:
        self._set(False)

    def _set(self, is_in_force: bool) -> None:
        with _lock:
            STATE.freezes += is_in_force - self._is_in_force
            self._is_in_force = is_in_force


def is_frozen() -> bool:
    return bool(STATE.freezes)
