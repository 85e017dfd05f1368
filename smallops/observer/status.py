"""Whether a call is still being recorded, and if not, why."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from smallops.dispatch.obstacles import Code, Obstacle, SourceLine, UnrecordableError
from smallops.observer.libraries import library_entered, recorded_frames, user_line

_MAX_OTHERS = 10


class Outlook(enum.Enum):
    """Whether the next call will meet the same obstacle."""

    PASSING = enum.auto()
    SUSPECT = enum.auto()  # once may be a lazy initialisation, but twice in a row is what the function does
    LASTING = enum.auto()
    UNAFFORDABLE = enum.auto()  # it passes once the process's allowance has grown enough


class _Handling(NamedTuple):
    """A context manager that reports an error. Each op enters several, and a class is quicker than a generator."""

    kind: type[Exception]
    on_error: Callable[..., None]
    is_handled: bool

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, self.kind):
            return False
        self.on_error(error)
        return self.is_handled


class Status:
    """Notes a capture's obstacles. From the first one on, the call runs as written.

    After a lasting obstacle, a *survey* may go on observing the call, so that one warning can list them all.

    Attributes:
        obstacle, outlook: The first obstacle, and whether it will recur.
        others: The obstacles that the survey has found.
        on_failure: A function to call at the first obstacle.
        pinned_at, branched_at: Where the call first relied on a symbolic number's value, and on a tensor's.
        attempt: A context manager that gives up on an `UnrecordableError`, and swallows it.
        noting_errors: A context manager for making an op, which notes the op's error as an obstacle.
    """

    is_rehearsal = False

    def __init__(self, is_asked: bool = True, is_strict: bool = False, is_trial: bool = False) -> None:
        """A strict call raises at a lasting obstacle, and a trial at any. An unasked call gets no survey."""
        self.is_asked = is_asked
        self.is_trial = is_trial
        self._is_strict = is_strict
        self.obstacle: Obstacle | None = None
        self.outlook = Outlook.LASTING
        self.is_surveying = False
        self.others: list[Obstacle] = []
        self.on_failure: Callable[[], None] = lambda: None
        self.pinned_at: SourceLine | None = None
        self.branched_at: SourceLine | None = None
        self.attempt = _Handling(UnrecordableError, lambda error: self.give_up(error.obstacle), is_handled=True)
        self.noting_errors = _Handling(Exception, self._on_error, is_handled=False)

    def give_up(self, obstacle: Obstacle, outlook: Outlook = Outlook.LASTING) -> None:
        self.note(obstacle, outlook)
        if self.is_trial or (self._is_strict and outlook is Outlook.LASTING):
            raise UnrecordableError(obstacle.code, obstacle.reason)

    def give_up_in_python(self, obstacle: Obstacle) -> None:
        """Give up, but let a strict call go on: only its end tells whether this was a lazy initialisation."""
        self._is_strict = False
        if entered := library_entered():
            obstacle = obstacle._replace(reason=f"{obstacle.reason}, by way of `{entered}`")
        self.give_up(obstacle._replace(stack=tuple(frame.f_code for frame in recorded_frames())))

    def note(self, obstacle: Obstacle, outlook: Outlook = Outlook.LASTING) -> None:
        """Give up without raising."""
        if not self.obstacle:
            self.obstacle = obstacle._replace(line=obstacle.line or user_line())
            self.outlook = outlook
            self.is_surveying = self.is_asked and outlook is Outlook.LASTING and obstacle.code is not Code.TOO_MANY_OPS
            self.on_failure()

    def survey(self, check: Callable[..., object], *args: object) -> None:
        try:
            if self.is_surveying:
                check(*args)
        except UnrecordableError as error:
            self.add_another(error.obstacle)

    def add_another(self, obstacle: Obstacle) -> None:
        """Add a survey's obstacle, unless its line has one already, of which this is most likely a part."""
        line = user_line()
        if len(self.others) < _MAX_OTHERS and all(each and each.line != line for each in (self.obstacle, *self.others)):
            self.others.append(obstacle._replace(line=line))

    def on_pin(self) -> None:
        self.pinned_at = self.pinned_at or (None if self.obstacle else user_line())

    def _on_error(self, error: Exception) -> None:
        """Give up at an op's error. The function may catch it, and would then have branched on values."""
        if not isinstance(error, UnrecordableError):
            self.note(Obstacle(Code.ERROR, "it catches an error of an op"))
