"""A replay is a transaction: it keeps a *journal* of how to take back each write and draw, until it is *settled*.

The entries lie in scratch memory, each with a link to the one before.
"""

from typing import Annotated, Any

from smallops.compiler.primitives import call_address, like, out_of_line
from smallops.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.plan import DECLINED, DONE, FAILED, Frame, PackedPlan
from smallops.native.runtime.steps import move_versions


class Entry(Struct):
    """The start of an entry. `undo` takes the frame, the entry and the plan's status, and returns the status."""

    previous: "Entry"
    undo: int


def add(frame: Frame, address: int, undo: int) -> None:
    entry = Entry(address)
    entry.previous = Entry(frame.journal)
    entry.undo = undo
    frame.journal = address


class Call(Struct):
    """An entry that is taken back by calling an object, which must run no Python code."""

    entry: Annotated[Pointer[int], Inline(Entry.nbytes // WORD)]
    function: Object


def add_call(frame: Frame, memory: Pointer[Any], undo: int, slot: int) -> None:
    Call(memory.address).function = frame.slots[slot].object
    add(frame, memory.address, undo)


def call(frame: Frame, entry: Call, status: int) -> int:
    if status == FAILED:  # no call may be made while an exception is set
        return status
    result = cpython.vectorcall(entry.function, 0, 0, 0)
    cpython.decref(result)
    return status if result else FAILED


def settle(frame: Frame, writes: Pointer[int], count: int) -> None:
    """Settle the replay. If it fails later, nothing is taken back, and these `Write`s count as made."""
    frame.settled = 1
    frame.made_writes = writes.address
    frame.made_write_count = count


def settle_if_alone(frame: Frame, writes: Pointer[int], count: int) -> None:
    """Settle the replay unless there are other threads, with which its commit could still conflict."""
    if frame.settled or not has_other_threads():
        settle(frame, writes, count)


@out_of_line
def abandon(plan: PackedPlan, frame: Frame, status: int) -> int:
    """Leave no trace of a replay that has not reached its end, or if it is settled, count the writes that it made."""
    are_counted = not frame.uncounted
    frame.uncounted = 0
    if frame.settled:
        if not are_counted:
            move_versions(frame, like(plan.writes, frame.made_writes), frame.made_write_count, 1)
        return status
    if are_counted:
        move_versions(frame, plan.writes, plan.write_count, -1)
    entry = Entry(frame.journal)
    while entry:
        status = call_address(entry.undo, frame, entry, status)
        entry = entry.previous
    return status


def admit(single_thread_flag: Object) -> int:
    """Decline while there are other threads, if the plan's flag is set."""
    return DECLINED if flag_of(single_thread_flag).is_set and has_other_threads() else DONE


class Flag(Struct):
    is_set: bool  # whether the plan's calls must run as written while there are other threads


def flag_of(memory: Object) -> Flag:
    return Flag(cpython.bytes_in(memory))


def has_other_threads() -> bool:
    own = cpython.current_thread().address
    return cpython.first_thread(cpython.current_interpreter()) != own or cpython.next_thread(own) != 0
