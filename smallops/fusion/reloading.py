"""How code that is replaced in place, as by IPython's `%autoreload`, reaches a decorated function."""

import inspect
import sys
import types
from collections.abc import Callable


def _passed_on(name: str) -> property:
    """It cannot be read, or tools would take the wrapper for a function, and write to its memory as to one's."""
    return property(fset=lambda wrapper, value: setattr(inspect.unwrap(wrapper), name, value))


class Reloadable:
    """A wrapper that notices when its function's code or defaults are replaced. Assigning to its own does that."""

    __slots__ = ()
    __code__, __defaults__, __kwdefaults__ = map(_passed_on, ("__code__", "__defaults__", "__kwdefaults__"))


def show_to_reloaders(decorated: Callable[..., object]) -> None:
    """Give a function that a module is defining a private name there, since the wrapper will take its own.

    A reloader patches each of a module's old functions with the new one of that name, and passes over other objects.
    """
    function = inspect.unwrap(decorated)
    if type(function) is not types.FunctionType:
        return
    name = function.__code__.co_qualname
    namespace = function.__globals__
    is_reloadable = namespace.get("__name__") != "__main__" and "<" not in name  # a lambda's name is not its alone
    if is_reloadable and _is_being_run(namespace):
        namespace[f"_smallops_{name}"] = function


def _is_being_run(namespace: dict[str, object]) -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame and not (frame.f_globals is namespace and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame is not None
