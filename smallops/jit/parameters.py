"""How the arguments of a call are put in the order of a kernel's parameters."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from smallops.dispatch.trees import Args, Kwargs, getter, tensors_in
from smallops.native.abi.jit import JitVersion


class Parameters:
    """The names and defaults of a function's parameters, as they were when this was made."""

    def __init__(self, function: Callable[..., object], decorator: str = "kernel") -> None:
        self._name = function.__name__
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise TypeError(f"{decorator}(): {function.__name__} must not take *args or **kwargs")
        self.names = [each.name for each in parameters]
        self._interned = tuple(map(sys.intern, self.names))
        self._defaults = tuple(self._interned if each.default is each.empty else each.default for each in parameters)
        self._pickers = functools.cache(self._picker)

    def describe(self, version: JitVersion) -> None:
        kinds = [each.kind for each in self._signature.parameters.values()]
        version.names = id(self._interned)
        version.defaults = id(self._defaults)
        version.positional_only = kinds.count(inspect.Parameter.POSITIONAL_ONLY)
        version.positional = len(kinds) - kinds.count(inspect.Parameter.KEYWORD_ONLY)

    def tensors(self, args: Args) -> list[tuple[str, torch.Tensor]]:
        """Return each tensor among some arguments in order, with the name of its parameter."""
        return [(name, each) for name, value in zip(self.names, args, strict=True) for each in tensors_in([value])]

    def in_order(self, args: Args, kwargs: Kwargs) -> tuple[object, ...]:
        return self._pickers(len(args), *kwargs)((*args, *kwargs.values(), *self._defaults))

    def _picker(self, count: int, *keywords: str) -> Callable[[Args], Any]:
        """Return a getter that orders a call's arguments followed by the defaults. Binding at each call is slow."""
        try:
            bound = self._signature.bind(*range(count), **{name: at for at, name in enumerate(keywords, count)})
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        return getter([bound.arguments.get(name, at) for at, name in enumerate(self.names, count + len(keywords))])
