"""The steps by which a plan runs some of its own steps many times, as a *subroutine*."""

from typing import Annotated

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Pointer, Struct
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.plan import DONE, Frame, PackedPlan, Words
from smallops.native.runtime.memory import Bytes, copy_run
from smallops.native.runtime.steps import take_step


class Transfer(Struct):
    """A copy of some runs of adjacent bytes between two places that have the same strides.

    Its `dims` are pairs of a size and a stride in bytes. Only so many as its `rank` lie in the plan.
    """

    target_slot: int
    target_offset: int
    source_slot: int
    source_offset: int
    run: int
    rank: int
    dims: Annotated[Pointer[int], Inline(2 * MAX_RANK)]


def skip(frame: Frame, count: int) -> None:
    frame.next_step += count


@scalar_loops
def call(frame: Frame, back: int, count: int, transfers: Pointer[int], in_count: int, out_count: int) -> int:
    """Run the `count` steps that begin `back` steps before this one, with some transfers before and some after."""
    resumption = frame.next_step
    frame.next_step -= back + 1
    end = frame.next_step + count
    after = _transfer(frame, transfers.address, in_count)
    status = DONE
    while status == DONE and frame.next_step < end:
        frame.next_step += 1
        status = take_step(PackedPlan(frame.plan), frame.next_step - 1, frame)
    frame.next_step = resumption
    _transfer(frame, after, out_count if status == DONE else 0)
    return status


def transfer(frame: Frame, transfers: Pointer[int], count: int) -> None:
    _transfer(frame, transfers.address, count)


@out_of_line
@scalar_loops
def _transfer(frame: Frame, address: int, count: int) -> int:
    """Make the transfers at an address, and return the address after them."""
    position = on_stack(Words).items
    for _ in range(count):
        copy = Transfer(address)
        target = Bytes(frame.slots[copy.target_slot].data + copy.target_offset).items
        source = Bytes(frame.slots[copy.source_slot].data + copy.source_offset).items
        for dim in range(copy.rank):
            position[dim] = 0
        offset = 0
        while offset >= 0:
            copy_run(target + offset, source + offset, copy.run)
            offset = _next_run(position, copy, offset)
        address = (copy.dims + 2 * copy.rank).address
    return address


@scalar_loops
def _next_run(position: Pointer[int], copy: Transfer, offset: int) -> int:
    """Move a position to the next run and return its offset, or -1 after the last."""
    for dim in range(copy.rank):
        position[dim] += 1
        if position[dim] < copy.dims[2 * dim]:
            return offset + copy.dims[2 * dim + 1]
        offset -= (position[dim] - 1) * copy.dims[2 * dim + 1]
        position[dim] = 0
    return -1
