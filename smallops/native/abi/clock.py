"""The system's monotonic clock, for native code. It decides only where work runs, which changes no result."""

import time

from smallops.compiler.primitives import call_address, compiled, on_stack
from smallops.compiler.structs import Struct
from smallops.native.abi.search import python_symbol


class Clock(Struct):
    read: int  # the C function `clock_gettime`, which not every system has
    id: int


class Time(Struct):
    seconds: int
    nanoseconds: int


CLOCK = Clock.singleton()


def probe() -> None:
    """Fill in `CLOCK`, or raise `ProbeError`."""
    CLOCK.read = python_symbol("clock_gettime")
    CLOCK.id = time.CLOCK_MONOTONIC


@compiled
def now() -> int:
    """Return the time in nanoseconds."""
    reading = on_stack(Time)
    call_address(CLOCK.read, CLOCK.id, reading)
    return reading.seconds * 1_000_000_000 + reading.nanoseconds
