"""The callable that `fuse` returns."""

import functools
import types
from collections.abc import Callable

from smallops.dispatch.function import NativeFunction
from smallops.fusion.dispatcher import FusedDispatcher
from smallops.fusion.pickling import reduced
from smallops.fusion.policy import Policy
from smallops.fusion.reloading import Reloadable, show_to_reloaders
from smallops.observer.libraries import first_line
from smallops.system import trust

trust.declare(__file__, trust.Trust.OBSERVED)  # it passes on the program's own calls and lookups


class Fused(NativeFunction, Reloadable):
    """A fused function. It passes attributes without a leading underscore on to the function that it wraps."""

    __smallops__: FusedDispatcher

    def __init__(self, function: Callable[..., object], strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        name = f"fuse({getattr(function, '__name__', type(function).__name__)})"
        policy = Policy(name, functools.partial(first_line, function), strict)
        super().__init__(FusedDispatcher(self, name, function, policy))
        show_to_reloaders(function)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        binds = instance is not None and isinstance(self._reference, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._reference, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._reference, name, value)

    def __reduce__(self) -> str | tuple[object, ...]:
        return reduced(self, "fuse", self._reference, strict=self.__smallops__.strict)

    def __repr__(self) -> str:
        return f"<fused {self._reference!r}>"
