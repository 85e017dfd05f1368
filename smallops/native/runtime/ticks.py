"""The clock of `smallops run --profile`. It ticks in a thread without the GIL, so that no kind of work is favoured."""

from smallops.compiler.primitives import call_address
from smallops.compiler.structs import Object, Struct
from smallops.native.abi import cpython

_PERIOD = 1000  # microseconds


class Ticks(Struct):
    """What the clock, the entry and the sampler tell each other."""

    is_on: int
    is_due: int  # whether the main thread has been asked for a sample, and has yet to take it
    interrupt: int  # the address of a C function that has the main thread take a sample, and its two arguments
    first: int
    second: int
    native_calls: int
    torch_calls: int
    # The call during which the clock has ticked. `function` is null unless the entry is having it sampled.
    function: Object
    status: int
    nanoseconds: int


TICKS = Ticks.singleton()


def tick(lock: int) -> int:
    """Tick for ever, given a lock that is never released. A long call of C code is interrupted only once."""
    while not cpython.acquire_lock_timed(lock, _PERIOD, 0):
        if TICKS.is_on and not TICKS.is_due:
            TICKS.is_due = True
            call_address(TICKS.interrupt, TICKS.first, TICKS.second)
    return 0
