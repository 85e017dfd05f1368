"""`accelerate` itself."""

import contextlib
import threading
from typing import Any

from smallops.native import runtime
from smallops.patching import distributions, layers, methods, optimizers
from smallops.patching.patches import Patches

_lock = threading.RLock()
_users: set["accelerate"] = set()
_patches = Patches()


class accelerate(contextlib.AbstractContextManager[None]):
    """Speed up torch code without editing it: tensors' operators and methods, stock layers, optimizers and more.

    >>> with accelerate():
    ...     doubled = 2 * torch.ones(5)

    It takes effect when it is called, in every thread. Used in a `with` block, it restores torch when the last
    such block ends. Otherwise it stays on. Outside native mode it does nothing.
    """

    def __init__(self) -> None:
        self.__enter__()

    def __enter__(self) -> None:
        with _lock:
            if runtime.mode().entry and not _users:
                try:
                    for family in (methods, layers, distributions, optimizers):
                        family.install(_patches)
                except BaseException:
                    _patches.undo()
                    raise
            _users.add(self)

    def __exit__(self, *_: Any) -> None:
        with _lock:
            _users.discard(self)
            if not _users:
                _patches.undo()
