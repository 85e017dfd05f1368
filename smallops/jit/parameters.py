"""How the arguments of a call are put in the order of a kernel's parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from smallops.dispatch.trees import Args, Kwargs, getter


class Parameters:
    """The names and defaults of a function's parameters, as they were when this was made."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise TypeError(f"kernel(): {function.__name__} must not take *args or **kwargs")
        self.names = [each.name for each in parameters]
        self._defaults = [each.default for each in parameters]
        self._pickers = functools.cache(self._picker)

    def in_order(self, args: Args, kwargs: Kwargs) -> tuple[object, ...]:
        return self._pickers(len(args), *kwargs)((*args, *kwargs.values(), *self._defaults))

    def _picker(self, count: int, *keywords: str) -> Callable[[Args], Any]:
        """Return a getter that orders a call's arguments followed by the defaults. Binding at each call is slow."""
        bound = self._signature.bind(*range(count), **{name: at for at, name in enumerate(keywords, count)})
        return getter([bound.arguments.get(name, at) for at, name in enumerate(self.names, count + len(keywords))])
