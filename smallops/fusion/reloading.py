"""How code that is replaced in place, as by IPython's `%autoreload`, reaches a decorated function."""

import inspect
import sys
import types
from collections.abc import Callable


def _passed_on(name: str) -> property:
    """Return a property that sets an attribute of the wrapped function."""
    # It has no getter. Otherwise tools would take the wrapper for a function, and write to its memory as if it were.
    return property(fset=lambda wrapper, value: setattr(inspect.unwrap(wrapper), name, value))


class Reloadable:
    """A wrapper that passes assignments to `__code__` and to the defaults on to its function."""

    __slots__ = ()
    __code__, __defaults__, __kwdefaults__ = map(_passed_on, ("__code__", "__defaults__", "__kwdefaults__"))


def show_to_reloaders(decorated: Callable[..., object]) -> None:
    """Bind a decorated function to a private name in its module, since the wrapper will take the function's name.

    A reloader patches each of a module's old functions with the new one of that name, and passes over other objects.
    """
    function = inspect.unwrap(decorated)
    if type(function) is not types.FunctionType:
        return
    name = function.__code__.co_qualname
    namespace = function.__globals__
    is_reloadable = namespace.get("__name__") != "__main__" and "<" not in name  # lambdas share one name
    if is_reloadable and _is_being_run(namespace):
        namespace[f"_smallops_{name}"] = function


def _is_being_run(namespace: dict[str, object]) -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame and not (frame.f_globals is namespace and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame is not None
