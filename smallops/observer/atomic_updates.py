"""Keeps other threads out of an *update*, such as `stats["steps"] += 1`, while it is observed.

Python switches threads only at a call or a loop, so normally none runs between that read and that write. But the
observer is called at each instruction. A thread that has just been given the GIL keeps it for a whole switch interval.
So this module lengthens the interval, and releases the GIL once, just before the read.
"""

import _thread
import sys
import time
from collections.abc import Iterable, Iterator

from smallops.observer.bytecode import SUBSCRIPT, Instruction
from smallops.system.interruptions import fork_safe_lock

_LONG_INTERVAL = 0.05  # seconds
_PAUSE = 0.0002
_SWITCHING = ("CALL", "PRECALL", "JUMP_BACKWARD", "POP_JUMP_BACKWARD", "RESUME", "RETURN")
_NAMED_TARGETS = ("ATTR", "GLOBAL", "DEREF")


def updates_in(instructions: Iterable[tuple[int, Instruction]]) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each read and of a later write that may have the same target, with no switch between."""
    reads: dict[object, int] = {}
    for offset, each in instructions:
        verb, _, noun = each.name.partition("_")
        is_item = noun == "SUBSCR" or (each.name == "BINARY_OP" and each.number == SUBSCRIPT)
        target = (noun, each.argument) if noun in _NAMED_TARGETS else "item" if is_item else None
        if each.name.startswith(_SWITCHING):
            reads.clear()
        elif target and verb != "STORE":
            reads.setdefault(target, offset)
        elif target in reads:
            yield reads[target], offset


class _SwitchInterval:
    """Python's switch interval. It belongs to the process, and several threads may be capturing."""

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._threads: set[int] = set()
        self._usual = self._long = 0.0

    def lengthen(self) -> bool:
        """Return False if there is no other thread. Otherwise `restore` must follow."""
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

    def restore(self) -> None:
        with self._lock:
            self._threads.discard(_thread.get_ident())
            if not self._threads and sys.getswitchinterval() == self._long:  # else the program has set its own
                sys.setswitchinterval(self._usual + 1e-7)  # Python truncates it to whole microseconds


_INTERVAL = _SwitchInterval()


class AtomicUpdates:
    """Tracks the update that one capture is in the middle of, if any."""

    def __init__(self) -> None:
        self._frame = 0  # the id of the frame in which an update is under way
        self._offsets = range(0)

    @property
    def is_open(self) -> bool:
        return bool(self._frame)

    def reach(self, frame: int, offset: int, end: int | None) -> None:
        """Note that an instruction is about to run. If it begins an update, `end` is the offset of the last write."""
        if frame == self._frame and offset not in self._offsets:
            self.end()
        if end is not None and not self._frame and _INTERVAL.lengthen():
            self._frame = frame
            self._offsets = range(offset, end + 1)

    def end(self) -> None:
        if self._frame:
            self._frame = 0
            _INTERVAL.restore()
