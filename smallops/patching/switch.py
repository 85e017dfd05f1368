"""`accelerate` itself."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from smallops.native import startup
from smallops.native.interruptions import fork_safe_lock
from smallops.patching import distributions, layers, methods, optimizers
from smallops.patching.patches import Patches

F = TypeVar("F", bound=Callable[..., Any])

_lock = fork_safe_lock()
_users: list["accelerate"] = []  # once for each open block
_patches = Patches()


class accelerate(contextlib.AbstractContextManager[None]):
    """Speed up torch code without editing it: tensors' operators and methods, stock layers, optimizers and more.

    >>> with accelerate():
    ...     doubled = 2 * torch.ones(5)

    It takes effect when it is called, in every thread. Used in a `with` block or as a decorator, it restores
    torch when the last such block or call ends. Otherwise it stays on. Outside native mode it does nothing.
    """

    def __init__(self) -> None:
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
            if not _users:
                _patches.undo()

    def __call__(self, function: F) -> F:
        self.__exit__()

        @functools.wraps(function)
        def accelerated(*args: object, **kwargs: object) -> Any:
            with accelerate():
                return function(*args, **kwargs)

        return cast(F, accelerated)

    def _turn_on(self) -> None:
        with _lock:
            if startup.mode().entry and not _users:
                try:
                    for family in (layers, distributions, optimizers, methods):  # the trials use torch's own methods
                        family.install(_patches)
                except BaseException:
                    _patches.undo()
                    raise
            _users.append(self)
