"""Hands the GIL to a thread that waits for it. torch lets go of it in every op, and a plan never does."""

from smallops.compiler.primitives import call_address, on_stack, out_of_line
from smallops.compiler.structs import Struct
from smallops.native.abi import cpython
from smallops.native.abi.gil import GIL

_MIN_TURN = 100_000  # nanoseconds; with shorter turns, busy threads would spend their time on switching
_MAX_WAIT = 1_000_000  # nanoseconds to wait for the other thread to wake


class Time(Struct):
    seconds: int
    nanoseconds: int


def let_others_run() -> None:
    if GIL.waiters[0] >= GIL.one_waiter:
        _end_turn_if_due()


@out_of_line
def _end_turn_if_due() -> None:
    now = _now()
    turn = GIL.switches[0]
    if turn == GIL.turn:
        if now - GIL.turn_began < _MIN_TURN:
            return
        thread = cpython.release_gil()
        while GIL.switches[0] == turn and _now() - now < _MAX_WAIT:  # or this thread would win the race for it
            call_address(GIL.sched_yield)
        cpython.take_gil(thread)
        now = _now()
    GIL.turn = GIL.switches[0]
    GIL.turn_began = now


def _now() -> int:
    time = on_stack(Time)
    call_address(GIL.clock_gettime, GIL.clock, time)
    return time.seconds * 1_000_000_000 + time.nanoseconds
