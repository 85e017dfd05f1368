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
    SKIPPED = enum.auto()  # with the library code that it calls of its own accord
    SKIPPED_FOR_LIBRARIES = enum.auto()  # but observed if the program calls it
    OPAQUE = enum.auto()  # skipped with all that it calls


_declared: dict[str, Trust] = {}  # by the start of "file:qualified name."


def declare(file: str, trust: Trust) -> None:
    """Set the trust in a module, given its `__file__`. That of an `__init__.py` holds for its whole package."""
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
