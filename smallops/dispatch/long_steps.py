"""Packs a program's steps. Those that may take long are put under steps that use threads or let go of the GIL."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator

from smallops.dispatch.program import CHANGED_DURING_CALL, FRAME, Program, Step
from smallops.native import startup
from smallops.native.abi import clock, deleters, openmp
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import leases, splits, stretches

_LEAST_STRETCH = 1 << 14  # elements; with fewer, it is not worth asking whether other threads wait
_ELEMENTS_PER_NANOSECOND = 4  # a guess, until a stretch has been timed

Packed = list[int]  # the words of a `PackedStep`


def wrap_long_steps(program: Program, packed: list[Packed], pack: Callable[[Step], Packed]) -> None:
    """Replace some of a program's packed steps, each by one that calls it. `pack` packs a further step."""
    for index, step in enumerate(program.steps):
        if step.split and openmp.is_usable():
            kernel, first_argument = packed[index]
            words = splits.PackedSplit.pack(
                kernel=kernel,
                first_argument=first_argument,
                argument_count=len(step.split.moves),
                take_chunks=startup.load(splits.take_chunks),
                **step.split._asdict(),
            )
            packed[index] = pack(Step.of(splits.run_split, (FRAME, words)))
    for start, end, elements in _stretches(program):
        if elements >= _LEAST_STRETCH and _can_lease():
            kernel, first_argument = packed[start]
            duration = elements // _ELEMENTS_PER_NANOSECOND
            words = stretches.PackedStretch.pack(
                kernel=kernel, first_argument=first_argument, end=end, duration=duration
            )
            packed[start] = pack(Step.of(stretches.run_stretch, (FRAME, words, CHANGED_DURING_CALL)))


def _stretches(program: Program) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the end and the elements of each stretch. None goes beyond where a dry call stops."""
    start = 0
    for part in (program.steps[: program.harmless], program.steps[program.harmless :]):
        for needs_gil, steps in itertools.groupby(part, lambda step: step.needs_gil):
            elements = [step.elements for step in steps]
            if not needs_gil:
                yield start, start + len(elements), sum(elements)
            start += len(elements)


@functools.cache
def _can_lease() -> bool:
    try:
        clock.probe()
        startup.in_new_thread(deleters.probe)
    except ProbeError:
        return False
    deleters.DELETERS.deferring[deleters.ALLOCATED] = startup.load(leases.delete_allocated)
    deleters.DELETERS.deferring[deleters.BORROWED] = startup.load(leases.delete_borrowed)
    # A forked child lacks the other threads, so it forgets their leases.
    os.register_at_fork(after_in_child=functools.partial(setattr, leases.ALL_LEASES, "next", 0))
    return True
