"""Which recordable calls are declined all the same, and how the user hears of a refusal."""

import warnings
from collections.abc import Callable, Sequence

from smallops.capture.arguments import Arguments
from smallops.dispatch.obstacles import Obstacle, SourceLine
from smallops.fusion.outcomes import Captured


class Policy:
    """The policy of `fuse`: it declines nothing, and warns of each refusal. `unasked` has that of `accelerate`."""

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
        """Warn once that the function runs as written, and why. A strict one raises `RuntimeError`."""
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
