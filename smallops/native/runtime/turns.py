"""Hands the GIL to a thread that waits for it. torch lets go of it in every op, and a short plan never does."""

from smallops.compiler.primitives import call_address, out_of_line
from smallops.native.abi import cpython
from smallops.native.abi.clock import now
from smallops.native.abi.gil import GIL

_MIN_TURN = 100_000  # nanoseconds; with shorter turns, busy threads would spend their time on switching
_MAX_WAIT = 1_000_000  # nanoseconds to wait for the other thread to wake


def let_others_run() -> None:
    if GIL.waiters[0] >= GIL.one_waiter:
        _end_turn_if_due()


@out_of_line
def _end_turn_if_due() -> None:
    time = now()
    turn = GIL.switches[0]
    if turn == GIL.turn:
        if time - GIL.turn_began < _MIN_TURN:
            return
        thread = cpython.release_gil()
        while GIL.switches[0] == turn and now() - time < _MAX_WAIT:  # or this thread would win the race for it
            call_address(GIL.sched_yield)
        cpython.take_gil(thread)
        time = now()
    GIL.turn = GIL.switches[0]
    GIL.turn_began = time
