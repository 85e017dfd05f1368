"""Runs a *stretch*, which is a series of steps that touch no Python object. A long one runs without the GIL."""

from smallops.compiler.primitives import call_address, on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.clock import now
from smallops.native.abi.plan import DECLINED, DONE, STALE, Frame, PackedPlan
from smallops.native.runtime import journal, leases, steps

LONG = 100_000  # nanoseconds. Getting the GIL back from a busy thread takes far longer, so a short stretch keeps it.


class PackedStretch(Struct):
    """A stretch, in a plan's constants. It has taken the place of its first step, whose two fields it keeps."""

    kernel: int
    first_argument: int
    end: int  # the index of the step that follows it
    duration: int  # in nanoseconds, when it was last timed; at first an estimate


def run_stretch(frame: Frame, words: Pointer[int], errors: Object) -> int:
    stretch = PackedStretch(words.address)
    # Putting a backup back would also undo what other threads had written meanwhile.
    if PackedPlan(frame.plan).keeps_gil or (frame.has_backups and not frame.settled) or not journal.has_other_threads():
        return _run_steps(frame, stretch)
    leased = on_stack(leases.Leases)
    if stretch.duration < LONG or not leases.take(leased, frame):
        return _run_timed(frame, stretch)
    if not frame.has_released_gil:  # the entry lets go of these, so an argument outlives being taken out of its list
        steps.hold_arguments(frame)
        frame.has_released_gil = 1
    steps.hold_arguments(frame)
    thread = cpython.release_gil()
    status = _run_timed(frame, stretch)
    cpython.take_gil(thread)
    leases.end(leased)
    if steps.are_intact(frame):
        return status
    plan = PackedPlan(frame.plan)
    plan.keeps_gil = 1
    if plan.has_fallback and not frame.settled:  # a replay, which can still be taken back
        return STALE
    return DECLINED if frame.next_step <= plan.harmless_step_count else steps.give_up(frame, status, errors)


def _run_timed(frame: Frame, stretch: PackedStretch) -> int:
    began = now()
    status = _run_steps(frame, stretch)
    stretch.duration = now() - began
    return status


@out_of_line
@scalar_loops
def _run_steps(frame: Frame, stretch: PackedStretch) -> int:
    plan = PackedPlan(frame.plan)
    status = call_address(stretch.kernel, plan.arguments + stretch.first_argument, frame.slots)
    index = frame.next_step
    while status == DONE and index < stretch.end:
        status = steps.take_step(plan, index, frame)
        index += 1
    frame.next_step = index
    return status
