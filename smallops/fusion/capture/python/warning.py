"""The warnings of a recorded call. A replay gives those of `warnings.warn` again. torch's own stop the recording."""

import functools
import itertools
import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from smallops.dispatch.obstacles import Code, Obstacle
from smallops.dispatch.warned import listening, program_frames
from smallops.fusion.capture.python import switches
from smallops.fusion.capture.python.libraries import recorded_frames
from smallops.fusion.capture.python.state import State
from smallops.fusion.capture.status import Status


class Warner:
    """The filters are guarded, so a warning that is no error now is none in a replay."""

    def __init__(self, state: State, status: Status) -> None:
        self._state = state
        self._status = status
        self._outer_filters = warnings.filters

    def listened_to(self, builtin: Callable[..., object]) -> Callable[..., object]:
        """Return what to call for a function of torch's. Not all of them come to the function mode."""
        return listening(builtin, self._status.on_warning)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, source: object = None) -> None:
        """Take the place of `warnings.warn`, for whose `stacklevel` the recording's own frames must not count."""
        frames = list(itertools.islice(program_frames(sys._getframe()), max(stacklevel, 1)))
        try:
            warnings.warn(message, category, _distance(sys._getframe(), frames[-1]) + 1, source)
        except Warning:
            self._status.give_up_in_python(
                Obstacle(Code.WARNING, "it gives a warning, which the filters make an error")
            )
            raise
        before = switches.guard_settings(self._state, "python/warnings.py")
        if warnings.filters is self._outer_filters and switches.warning_filters() == before and source is None:
            self._state.repeat(object(), _repetition(message, category, frames))
        elif not _is_ignored(message, category):
            self._status.give_up_in_python(Obstacle(Code.WARNING, "it gives a warning under filters of its own"))


def _repetition(message: Any, category: Any, frames: list[FrameType]) -> Callable[[], None]:
    """The last frame is the one that is blamed. If it lies outside the function, a replay must find it afresh."""
    within = recorded_frames()
    if beyond := sum(each not in within for each in frames):
        return functools.partial(warnings.warn, message, category, beyond)
    frame = frames[-1]
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    return functools.partial(warnings.warn_explicit, message, category or UserWarning, *place, registry)


def _is_ignored(message: object, category: Any) -> bool:
    category = type(message) if isinstance(message, Warning) else category or UserWarning
    for action, text, kind, module, line in switches.warning_filters():
        if issubclass(category, kind) and (text is None or re.match(text, str(message))):
            return bool(action == "ignore" and module is None and not line)
    return False


def _distance(inner: FrameType | None, outer: FrameType) -> int:
    count = 0
    while inner and inner is not outer:
        inner, count = inner.f_back, count + 1
    return count
