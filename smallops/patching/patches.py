"""Changes to other code's classes and modules, which can be undone exactly."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from smallops.dispatch.function import unseen_by_dynamo
from smallops.dispatch.modes import is_traced
from smallops.native import startup
from smallops.native.abi import raw
from smallops.system.trust import Trust, trusted
from smallops.torch_internals import eval_frame

_ABSENT = object()


class Patches:
    """A group of changes that are undone together, the latest first."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()
        self._in_force = [True]  # shared with the shortcuts. It is a list so that torch.compile can trace them
        self.are_made = False

    def undo(self) -> None:
        self._in_force[0] = False
        self._in_force = [True]
        self.are_made = False
        self._undoing.close()

    def on_undo(self, function: Callable[..., object], *args: object) -> None:
        """Have `undo` call a function, after it has undone all later patches."""
        self._undoing.callback(function, *args)
        self.are_made = True

    def set(self, owner: object, name: str, value: object) -> None:
        self.on_undo(_restore, owner, name, value, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def set_word(self, field: raw.Word, value: int) -> None:
        self.on_undo(_restore_word, field, value, field.value)
        field.value = value

    def shortcut(self, quick: Callable[..., object], original: Callable[..., object], kind: type | None = None) -> Any:
        """Return a function that calls `quick`, and the original if that returns `NotImplemented`.

        It goes straight to the original for a subclass of `kind`, while something watches torch's calls, and
        once the patches are undone, since a program may have kept it.
        """
        in_force = self._in_force

        def attempt(*args: object, **kwargs: object) -> object:
            if is_compiled_or_traced() or not in_force[0] or (kind and not (args and type(args[0]) is kind)):
                return original(*args, **kwargs)
            result = quick(*args, **kwargs)
            return original(*args, **kwargs) if result is NotImplemented else result

        return in_place_of(original, attempt)


def in_place_of(original: Callable[..., object], function: Callable[..., object]) -> Any:
    """Return a wrapper of `function` that looks like `original`, and uses none of the program's recursion limit."""
    startup.lend_levels(unseen_by_dynamo(function))

    @functools.wraps(original)
    @unseen_by_dynamo
    def patched(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)  # Python 3.11 would inline a plain call, and so skip `lend_levels`

    return patched


@unseen_by_dynamo
@trusted(Trust.SKIPPED)  # under a compiler, no recording is made or replayed
def is_compiled_or_traced() -> bool:
    """Return whether a compiler, a tracer or a mode expects to see torch's own code make its calls."""
    if is_dynamo_compiling():
        return True
    # Ask by setting Dynamo's callback: in some releases, the getter gives away a reference that it does not have.
    if (callback := eval_frame.set_eval_frame(None)) is not None:
        eval_frame.set_eval_frame(callback)
    return bool(callback) or is_traced()


def _restore(owner: object, name: str, ours: object, before: object) -> None:
    if vars(owner).get(name) is not ours:
        return  # the program has since put in something of its own
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _restore_word(field: raw.Word, ours: int, before: int) -> None:
    if field.value == ours:
        field.value = before
