"""How a decorated function is pickled."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from smallops import migrations


def reduced(wrapper: object, decorator: str, function: Callable[..., object], **options: object) -> Any:
    """Return the `__reduce__` value of a wrapper that `smallops.<decorator>` made of a function.

    A wrapper that can be imported is pickled by name, like any function. Any other is made again when it is loaded.
    """
    name = getattr(wrapper, "__qualname__", "")
    if name and _look_up(wrapper.__module__, name) is wrapper:
        if wrapper.__module__ != "__main__" or not isinstance(function, types.FunctionType):
            return name
        # Ray's workers have another `__main__`, so cloudpickle must copy the function. Plain pickle needs a name
        # that leads to it, and its own now leads to the wrapper.
        function.__qualname__ = f"{name}.__wrapped__"
    return migrations.load_decorated, (migrations.PICKLE_VERSION, decorator, function, options)


def _look_up(module: str, name: str) -> object:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
