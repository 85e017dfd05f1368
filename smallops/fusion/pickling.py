"""How a decorated function is pickled."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any


def reduced(wrapper: object, function: Callable[..., object], option: bool) -> Any:
    """Return the `__reduce__` of what a decorator made of a function, by calling its class with one option."""
    name = getattr(wrapper, "__qualname__", "")
    if name and _look_up(wrapper.__module__, name) is wrapper:
        if wrapper.__module__ != "__main__" or not isinstance(function, types.FunctionType):
            return name
        # Ray's workers have another `__main__`, so cloudpickle must get to copy the function. pickle finds it by this.
        function.__qualname__ = f"{name}.__wrapped__"
    return type(wrapper), (function, option)


def _look_up(module: str, name: str) -> object:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
