"""The steps by which a recording follows one path through its function, and takes back what it did on a wrong one.

A *turn* is a number that stands for all of a path up to and including one of its checks.
"""

from typing import Annotated, Any

from smallops.native.abi import cpython
from smallops.native.abi.plan import DONE, FAILED, SCRATCH_SLOT, STALE, Frame
from smallops.native.abi.state import STATE
from smallops.native.compiler.primitives import out_of_line
from smallops.native.compiler.structs import Inline, Pointer, Struct, UInt8


class Backup(Struct):
    """Some bytes of an input, and where in scratch memory their values from before a write are."""

    slot: int
    offset: int
    copy: int
    size: int


class Bytes(Struct):
    items: Annotated[Pointer[UInt8], Inline(1)]


def skip_if_wrong(frame: Frame, turns: Pointer[int], count: int) -> int:
    """Do not start on a path that another plan has found the call to leave."""
    for index in range(count):
        if turns[index] == frame.wrong_turn:
            return STALE
    return DONE


def back_up(frame: Frame, backup: Pointer[Any]) -> None:
    _copy(frame, Backup(backup.address), False)


def expect_flag(frame: Frame, flag: Pointer[bool], expected: int, turn: int, undo: Pointer[int]) -> int:
    return DONE if flag[0] == (expected != 0) else _leave(frame, turn, undo)


def expect_numbers(frame: Frame, source: int, turn: int, undo: Pointer[int]) -> int:
    return DONE if frame.slots[source].object != STATE.none else _leave(frame, turn, undo)


@out_of_line
def _leave(frame: Frame, turn: int, undo: Pointer[int]) -> int:
    """`undo` has the slot of a function that rewinds the generators or else zero, a count, and so many `Backup`s."""
    frame.wrong_turn = turn
    for index in range(undo[1]):
        _copy(frame, Backup((undo + 2).address + index * BACKUP_BYTES), True)
    if undo[0]:
        rewound = cpython.vectorcall(frame.slots[undo[0]].object, 0, 0, 0)
        if not rewound:
            return FAILED
        cpython.decref(rewound)
    return STALE


def _copy(frame: Frame, backup: Backup, restores: bool) -> None:
    original, copy = frame.slots[backup.slot].data + backup.offset, frame.slots[SCRATCH_SLOT].data + backup.copy
    source, target = Bytes(copy if restores else original).items, Bytes(original if restores else copy).items
    for index in range(backup.size):
        target[index] = source[index]


BACKUP_BYTES = Backup.nbytes
