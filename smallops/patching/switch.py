"""`accelerate` itself."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from smallops.dispatch.function import connect_callbacks
from smallops.native import startup
from smallops.patching import backward, children, functions, hot_methods, methods, module_walks, optimizers, restarts
from smallops.patching.patches import Patches
from smallops.system.interruptions import fork_safe_lock

F = TypeVar("F", bound=Callable[..., Any])

# The first has trials, which use torch's own methods.
_FAMILIES = (module_walks, optimizers, methods, functions, backward, restarts)

_lock = fork_safe_lock()
_users: list["accelerate"] = []  # once for each open block
_patches, _recording = Patches(), Patches()


class accelerate(contextlib.AbstractContextManager[None]):
    """Speed up torch code without editing it: its ops, its modules' hot methods, its backward passes and optimizers.

    >>> with accelerate():
    ...     doubled = 2 * torch.ones(5)

    It takes effect when it is called, in every thread. Used in a `with` block or as a decorator, it restores
    torch when the last such block or call ends. Otherwise it stays on. Outside native mode it does nothing.

    Args:
        record: Whether to record the methods of modules that are called often, as `fuse` would. While any block
            that says no is open, none is recorded or replayed.
    """

    def __init__(self, *, record: bool = True) -> None:
        if not isinstance(record, bool):
            raise TypeError(f"accelerate(): record must be a bool, not {type(record).__name__}")
        self.record = record
        self._turn_on()
        self._awaits_block = True  # the first block takes over from the call

    def __enter__(self) -> None:
        with _lock:
            if not self._awaits_block:
                self._turn_on()
            self._awaits_block = False

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._awaits_block = False
            if self in _users:
                _users.remove(self)
            _follow_users()

    def __call__(self, function: F) -> F:
        self.__exit__()

        @functools.wraps(function)
        def accelerated(*args: object, **kwargs: object) -> Any:
            with accelerate(record=self.record):
                return function(*args, **kwargs)

        return cast(F, accelerated)

    def _turn_on(self) -> None:
        with _lock:
            _users.append(self)
            try:
                _follow_users()
            except BaseException:
                _users.remove(self)
                _follow_users()
                raise


def _records() -> bool:
    return bool(_users) and all(each.record for each in _users)


def _follow_users() -> None:
    """Make or take back the patches, as the open blocks ask."""
    if not _records():
        _recording.undo()
    if not _users:
        _patches.undo()
    elif startup.mode().entry:
        if not _patches.are_made:
            connect_callbacks()
            restarts.start_counting()
            for family in _FAMILIES:
                family.install(_patches)
            children.install(_patches, _records)
        if _records() and not _recording.are_made:
            hot_methods.install(_recording)
