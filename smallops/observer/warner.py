"""The warnings of a captured call. A replay gives them again, unless they come from within an op."""

import functools
import itertools
import re
import warnings
from collections.abc import Callable
from typing import Any

from smallops.dispatch.obstacles import Code, Obstacle
from smallops.dispatch.warned import Overheard, listening, program_frames, warn_as_the_program
from smallops.observer import switches
from smallops.observer.libraries import recorded_frames
from smallops.observer.state import State
from smallops.observer.status import Outlook, Status
from smallops.observer.tracing import call_muted

_FROM_WITHIN_AN_OP = "(Triggered internally at"


class Warner:
    """Gives and records a capture's warnings. The filters are guarded, so a replay's are treated the same."""

    def __init__(self, state: State, status: Status) -> None:
        self._state = state
        self._status = status
        self._outer_filters = warnings.filters

    def listened_to(self, builtin: Callable[..., object]) -> Callable[..., object]:
        """Wrap a torch function, so that its warnings are noted."""
        return listening(builtin, functools.partial(call_muted, self._on_torchs))

    def of_arithmetic(self, function: Callable[..., object]) -> Callable[..., object]:
        """Wrap a function of symbolic numbers or changing arrays, so that a warning from it is an obstacle."""
        return listening(function, self._on_numpys)

    def _on_numpys(self, heard: Overheard) -> None:
        self._status.note(Obstacle(Code.WARNING, "its arithmetic gives a warning"), Outlook.SUSPECT)
        heard.give()

    def _on_torchs(self, heard: Overheard) -> None:
        """Pass torch's warning on. One from within an op is an obstacle: it may depend on values, or come only once."""
        if _FROM_WITHIN_AN_OP in heard.message:
            self._status.note(Obstacle(Code.WARNING, "it calls an op that gives a warning"), Outlook.SUSPECT)
        self.warn(*heard)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, source: object = None) -> None:
        """Stand in for `warnings.warn`, leaving the capture's own frames out of the `stacklevel`."""
        try:
            warn_as_the_program(message, category, stacklevel, source)
        except Warning:
            obstacle = Obstacle(Code.WARNING, "it gives a warning, which the filters make an error")
            self._status.give_up_in_python(obstacle)
            raise
        if self._status.obstacle:
            return
        before = switches.guard_settings(self._state, "python/warnings.py")
        if warnings.filters is self._outer_filters and switches.warning_filters() == before and source is None:
            self._state.warn(str(message), _repetition(message, category, stacklevel))
        elif not _is_ignored(message, category):
            self._status.give_up_in_python(Obstacle(Code.WARNING, "it gives a warning under filters of its own"))


def _repetition(message: Any, category: Any, stacklevel: int) -> Callable[[], None]:
    """Return a function that gives a warning again. It finds the blamed frame afresh if that is a caller's."""
    frames = list(itertools.islice(program_frames(), max(stacklevel, 1)))
    within = recorded_frames()
    if beyond := sum(each not in within for each in frames):
        return functools.partial(warnings.warn, message, category, beyond)
    frame = frames[-1]
    origin = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    return functools.partial(warnings.warn_explicit, message, category or UserWarning, *origin, registry)


def _is_ignored(message: object, category: Any) -> bool:
    category = type(message) if isinstance(message, Warning) else category or UserWarning
    for action, text, kind, module, line in switches.warning_filters():
        if issubclass(category, kind) and (text is None or re.match(text, str(message))):
            return bool(action == "ignore" and module is None and not line)
    return False
