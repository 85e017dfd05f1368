"""Turns a call with nested arguments into a function that takes only the leaves which change."""

import functools
import keyword
from collections.abc import Callable
from typing import Any

from smallops.dispatch.trees import Args, Kwargs, rebuilt


def flat_call(
    function: Callable[..., object], args: Args, kwargs: Kwargs, changes: Callable[[object], bool]
) -> tuple[Callable[..., object], list[Any]]:
    """Return a function that makes the call, and the leaves to pass it: those for which `changes` is true."""
    if not kwargs and all(map(changes, args)):
        return function, list(args)
    operands: list[object] = []
    constants: list[object] = [function]

    def constant(value: object) -> str:
        constants.append(value)
        return f"c{len(constants) - 1}"

    def source(value: Any) -> str:
        if changes(value):
            operands.append(value)
            return f"x{len(operands) - 1}"
        if type(value) is slice:
            return f"slice({source(value.start)}, {source(value.stop)}, {source(value.step)})"
        if not isinstance(value, tuple | list | dict):
            return constant(value)
        items = "".join(f"{source(item)}, " for item in (value.values() if isinstance(value, dict) else value))
        if type(value) in (tuple, list):
            return f"({items})" if type(value) is tuple else f"[{items}]"
        blank = dict.fromkeys(value) if isinstance(value, dict) else rebuilt(value, [0] * len(value))
        return f"{constant(rebuilt)}({constant(blank)}, ({items}))"

    given = list(map(source, args))
    for name, value in kwargs.items():
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        given.append(f"{name}={source(value)}" if is_plain else f"**{{{constant(name)}: {source(value)}}}")
    call = _binder(len(constants), len(operands), ", ".join(given))(*constants)
    call.__name__ = getattr(function, "__name__", "call")
    return call, operands


@functools.lru_cache(maxsize=1024)
def _binder(constant_count: int, operand_count: int, arguments: str) -> Callable[..., Any]:
    """Compile a function that takes the constants and returns the flat function.

    Walking the arguments at each call would be slow. The text has no values in it, so few are ever compiled.
    """
    constants = ", ".join(f"c{n}" for n in range(constant_count))
    operands = ", ".join(f"x{n}" for n in range(operand_count))
    return eval(compile(f"lambda {constants}: lambda {operands}: c0({arguments})", __file__, "eval"))
