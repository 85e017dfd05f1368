"""Tells the user what a fused function does instead of replaying, and why."""

import warnings
from collections.abc import Sequence

from smallops.fusion.capture.errors import Obstacle
from smallops.fusion.capture.python.libraries import Place


class Complaints:
    """Each is made once."""

    def __init__(self, name: str, first_line: Place, strict: bool) -> None:
        self._name, self._first_line, self._strict = name, first_line, strict
        self._made: set[tuple[str, str]] = set()

    def make(self, first: Obstacle, others: Sequence[Obstacle] = (), when: str = "") -> None:
        since = f"since {self._located(first)}" + "".join(f";\nand {self._located(each)}" for each in others)
        if self._strict:
            raise RuntimeError(f"smallops.{self._name} cannot be recorded, {since}")
        if (key := (when, self._located(first))) not in self._made:
            self._made.add(key)
            message = f"smallops.{self._name} runs as written{when}, {since}"
            warnings.warn_explicit(message, RuntimeWarning, *first.place or self._first_line)

    def _located(self, obstacle: Obstacle) -> str:
        return "{} ({}, line {})".format(obstacle.reason, *obstacle.place or self._first_line)
