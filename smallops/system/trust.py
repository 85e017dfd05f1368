"""How the observer treats smallops' own code. Each package, module or function declares that for itself.

Code without a declaration is observed, like the program's. The most specific declaration holds.
"""

import enum
import os
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Trust(enum.Enum):
    """Whether the observer looks at the instructions of some code."""

    OBSERVED = enum.auto()
    SKIPPED = enum.auto()  # together with the library code that it calls for its own purposes
    SKIPPED_FOR_LIBRARIES = enum.auto()  # skipped when a library calls it, and observed when the program does
    OPAQUE = enum.auto()  # skipped together with everything that it calls


_declared: dict[str, Trust] = {}  # by the start of "file:qualified name."


def declare(file: str, trust: Trust) -> None:
    """Set the trust in a module, given its `__file__`. For an `__init__.py`, it holds for the whole package."""
    _declared[file.removesuffix("__init__.py") if os.path.basename(file) == "__init__.py" else f"{file}:"] = trust


def trusted(trust: Trust) -> Callable[[F], F]:
    """Return a decorator that sets the trust in a function, and in those defined within it."""

    def decorate(function: F) -> F:
        _declared[_name_of(function.__code__)] = trust
        return function

    return decorate


def declared_for(code: CodeType) -> Trust | None:
    name = _name_of(code)
    return _declared.get(max(filter(name.startswith, list(_declared)), key=len, default=""))


def _name_of(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_qualname}."
