"""The steps by which a recording follows one path through its function.

A *turn* is a number that stands for all of a path up to and including one of its checks.
"""

from smallops.compiler.structs import Pointer
from smallops.native.abi.plan import DONE, STALE, Frame
from smallops.native.abi.state import STATE


def skip_if_wrong(frame: Frame, turns: Pointer[int], count: int) -> int:
    """Skip this plan if it has the turn at which an earlier plan has just failed."""
    for index in range(count):
        if turns[index] == frame.wrong_turn:
            return STALE
    return DONE


def expect_flag(frame: Frame, flag: Pointer[bool], expected: int, turn: int) -> int:
    return DONE if flag[0] == (expected != 0) else _leave(frame, turn)


def expect_numbers(frame: Frame, source: int, turn: int) -> int:
    return DONE if frame.slots[source].object != STATE.none else _leave(frame, turn)


def _leave(frame: Frame, turn: int) -> int:
    frame.wrong_turn = turn
    return STALE
