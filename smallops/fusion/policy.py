"""What `fuse` declines beyond what it must, which is nothing, and how it tells the user."""

import warnings
from collections.abc import Callable, Sequence

from smallops.capture.arguments import Arguments
from smallops.dispatch.obstacles import Obstacle, SourceLine
from smallops.fusion.outcomes import Captured


class Policy:
    """That of a function which the user has asked to be fused."""

    is_asked = True

    def __init__(self, name: str, first_line: Callable[[], SourceLine], is_strict: bool) -> None:
        self.is_strict = is_strict
        self._name = name
        self._first_line = first_line
        self._complaints: set[tuple[str, str]] = set()

    def vet_arguments(self, arguments: Arguments) -> Obstacle | None:
        """Return why a call is not to be recorded, if it is not."""
        return None

    def vet(self, captured: Captured) -> None:
        """Raise `UnrecordableError` to have calls like a recorded one run as written."""

    def complain(self, first: Obstacle, others: Sequence[Obstacle] = (), when: str = "") -> None:
        """Say once what the function does instead of being replayed, and why."""
        since = f"since {self._shown(first)}" + "".join(f";\nand {self._shown(each)}" for each in others)
        if self.is_strict:
            raise RuntimeError(f"smallops.{self._name} cannot be recorded, {since}")
        if (key := (when, self._shown(first))) not in self._complaints:
            self._complaints.add(key)
            message = f"smallops.{self._name} runs as written{when}, {since}"
            warnings.warn_explicit(message, RuntimeWarning, *first.line or self._first_line())

    def _shown(self, obstacle: Obstacle) -> str:
        file, line = obstacle.line or self._first_line()
        return f"{obstacle.reason} ({file}, line {line}) [{obstacle.code}]"
