"""The error with which a recording stops."""

from typing import NamedTuple


class UnrecordableError(RuntimeError):
    """A call cannot be fused. The message says why."""


class Obstacle(NamedTuple):
    reason: str
    place: tuple[str, int] | None = None  # the file and the line of the user's code that is to blame
