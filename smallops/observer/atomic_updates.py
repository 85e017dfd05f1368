"""Keeps other threads out of a statement such as `stats["steps"] += 1` while it is observed.

Python switches threads only at a call or a loop, so none gets between that read and that write. But the observer is
called at each instruction. A thread that has just been given the GIL keeps it for a whole switch interval. So this
lengthens the interval, and hands the GIL round once, before the read.
"""

import _thread
import sys
import time
from collections.abc import Iterable, Iterator

from smallops.observer.bytecode import SUBSCRIPT, Instruction
from smallops.system.interruptions import fork_safe_lock

_LONG_INTERVAL, _PAUSE = 0.05, 0.0002  # seconds
_SWITCHING = ("CALL", "PRECALL", "JUMP_BACKWARD", "POP_JUMP_BACKWARD", "RESUME", "RETURN")
_PLACES = ("ATTR", "GLOBAL", "DEREF")


def updates_in(instructions: Iterable[tuple[int, Instruction]]) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each read and of a write that may be to the same place, with no switch between."""
    reads: dict[object, int] = {}
    for offset, each in instructions:
        verb, _, noun = each.name.partition("_")
        is_item = noun == "SUBSCR" or (each.name == "BINARY_OP" and each.number == SUBSCRIPT)
        place = (noun, each.argument) if noun in _PLACES else "item" if is_item else None
        if each.name.startswith(_SWITCHING):
            reads.clear()
        elif place and verb != "STORE":
            reads.setdefault(place, offset)
        elif place in reads:
            yield reads[place], offset


class _Holds:
    """The interval is the process's, and several threads may be recording."""

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._threads: set[int] = set()
        self._usual = self._long = 0.0

    def begin(self) -> bool:
        """Return whether there is a need, in which case `end` must follow."""
        if not _thread._count():
            return False
        with self._lock:
            if not self._threads:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(max(self._usual, _LONG_INTERVAL))
                self._long = sys.getswitchinterval()
            self._threads.add(_thread.get_ident())
        time.sleep(_PAUSE)
        return True

    def end(self) -> None:
        with self._lock:
            self._threads.discard(_thread.get_ident())
            if not self._threads and sys.getswitchinterval() == self._long:  # or the program has set its own
                sys.setswitchinterval(self._usual + 1e-7)  # it is cut to whole microseconds


_HOLDS = _Holds()


class AtomicUpdates:
    """Those of one recording."""

    def __init__(self) -> None:
        self._frame = 0  # the id of the one in which an update is under way
        self._offsets = range(0)

    @property
    def is_open(self) -> bool:
        return bool(self._frame)

    def reach(self, frame: int, offset: int, end: int | None) -> None:
        """Be told of each instruction, with the offset of the last write if it begins an update."""
        if frame == self._frame and offset not in self._offsets:
            self.end()
        if end is not None and not self._frame and _HOLDS.begin():
            self._frame = frame
            self._offsets = range(offset, end + 1)

    def end(self) -> None:
        if self._frame:
            self._frame = 0
            _HOLDS.end()
