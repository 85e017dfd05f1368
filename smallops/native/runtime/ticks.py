"""The clock of `smallops run --profile`. It ticks in a thread without the GIL, so that no kind of work is favoured.

A tick is one of CPython's pending calls. A signal would cut `poll` short, and would fill asyncio's wake-up socket.
"""

from smallops.compiler.primitives import call_address
from smallops.compiler.structs import Int32, Object, Struct
from smallops.native.abi import cpython
from smallops.native.runtime.loans import call_untraced

PERIOD = 1000  # microseconds
_LEVELS_FOR_A_SAMPLE = 30  # of recursion


class Ticks(Struct):
    """What the clock, the entry and the sampler tell each other."""

    is_on: int
    is_due: int  # whether the main thread has been asked for a sample, and has yet to take it
    adding: int  # a lock that keeps a fork from copying CPython's queue of pending calls while that is locked
    sampler: Object
    take_sample: int  # the routine's address
    # Before Python 3.13, a running main thread overlooks a pending call from another, unless its `Breaker` is set.
    breaker: int
    main_thread: int
    running_thread: int  # the address of a C function that returns the state of the thread with the GIL, or null
    native_calls: int
    torch_calls: int
    # The call during which the clock has ticked. `function` is null unless the entry is having it sampled.
    function: Object
    status: int
    nanoseconds: int


class Breaker(Struct):
    """CPython's `eval_breaker`."""

    is_set: Int32


TICKS = Ticks.singleton()


def tick(lock: int) -> int:
    """Tick for ever, given a lock that is never released. A long call of C code is sampled only once."""
    while not cpython.acquire_lock_timed(lock, PERIOD, 0):
        if TICKS.is_on and not TICKS.is_due:
            TICKS.is_due = True
            cpython.acquire_lock_timed(TICKS.adding, -1, 0)
            is_full = cpython.add_pending_call(TICKS.take_sample, 0)
            cpython.release_lock(TICKS.adding)
            if is_full:
                TICKS.is_due = False
            elif TICKS.breaker:
                running = call_address(TICKS.running_thread)
                if not running or running == TICKS.main_thread:  # another would never clear it
                    Breaker(TICKS.breaker).is_set = 1
    return 0


def take_sample(_: int) -> int:
    """Call the sampler, out of sight of any tracer. It fails only if a signal's handler raises meanwhile."""
    status = 0
    if TICKS.is_on and cpython.current_thread().levels_left > _LEVELS_FOR_A_SAMPLE:
        status = 0 if call_untraced(TICKS.sampler, 0, 0) else -1
    TICKS.is_due = False
    return status
