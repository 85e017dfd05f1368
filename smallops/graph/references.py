"""How a graph and its guards refer to the program's objects without keeping them alive."""

from collections.abc import Callable
from typing import Any


class Reference:
    """Refers to an object that a recording has found. It keeps the object alive only until the `Table` is made.

    Attributes:
        source: The expression by which the code reached the object.
        get: Returns the object, or None if it is gone.
        cell: The address of the table's word for it. The word is valid from the guards' check until Python next runs.
        is_kept: Whether the table keeps it alive after all, so that the word is always valid.
    """

    __slots__ = ("cell", "get", "is_kept", "source")

    def __init__(self, item: object, source: str) -> None:
        self.source = source
        self.get: Callable[[], Any] = lambda: item
        self.cell = 0
        self.is_kept = False

    def __repr__(self) -> str:
        return self.source


def resolved(value: object) -> Any:
    return value.get() if type(value) is Reference else value
