"""The journal's entries for writes: copies of just the elements that a node is about to change."""

from typing import Annotated, Any

from smallops.compiler.primitives import out_of_line, scalar_loops
from smallops.compiler.structs import WORD, Inline, Pointer, Struct, UInt8
from smallops.native.abi.plan import Frame
from smallops.native.runtime import journal
from smallops.native.runtime.memory import Bytes, copy_run


class Backup(Struct):
    """A copy of some *runs* of adjacent bytes of an input.

    The offsets are followed by the runs as they were before the node, and in a *sealed* backup as they were after it.
    """

    entry: Annotated[Pointer[int], Inline(journal.Entry.nbytes // WORD)]
    slot: int
    run: int  # the length of each run
    count: int
    is_sealed: int
    offsets: Annotated[Pointer[int], Inline(1)]


def size_of(run: int, count: int, is_sealed: bool) -> int:
    """Return the bytes that a backup takes. Only Python calls this."""
    return Backup.nbytes + count * (WORD + run * (1 + is_sealed))


@scalar_loops
def back_up_view(
    frame: Frame, memory: Pointer[Any], undo: int, slot: int, run: int, start: int, dims: Pointer[int]
) -> None:
    """Back up the elements of a view. `dims` has pairs of a size and a stride in bytes, and then a zero."""
    if frame.settled:
        return
    backup = Backup(memory.address)
    count = 1
    backup.offsets[0] = start
    while dims[0]:
        for index in range(count, count * dims[0]):
            backup.offsets[index] = backup.offsets[index - count] + dims[1]
        count *= dims[0]
        dims += 2
    _save(frame, backup, undo, slot, run, count)


def back_up_window(
    frame: Frame, memory: Pointer[Any], undo: int, slot: int, run: int, start: Pointer[float], itemsize: int
) -> None:
    if not frame.settled:
        Backup(memory.address).offsets[0] = int(start[0]) * itemsize
        _save(frame, Backup(memory.address), undo, slot, run, 1)


@scalar_loops
def back_up_rows(
    frame: Frame,
    memory: Pointer[Any],
    undo: int,
    slot: int,
    run: int,
    start: int,
    rows: Pointer[int],
    row_count: int,
    leaves: int,
) -> None:
    """Back up rows, except negative ones. With `leaves`, they are leaves of a sum tree: back up their ancestors too."""
    if frame.settled:
        return
    backup = Backup(memory.address)
    count = 0
    for index in range(row_count):
        row = leaves + rows[index]
        levels = max(leaves, 1) if rows[index] >= 0 else 0
        while levels:
            backup.offsets[count] = start + row * run
            count += 1
            row >>= 1
            levels >>= 1
    _save(frame, backup, undo, slot, run, count)


def seal(frame: Frame, memory: Pointer[Any]) -> None:
    """Copy the runs again after the node, so that `restore` leaves alone the bytes which the node did not change."""
    if not frame.settled and journal.has_other_threads():
        backup = Backup(memory.address)
        _gather(frame, backup, _saved(backup) + backup.count * backup.run)
        backup.is_sealed = 1


def restore(frame: Frame, backup: Backup, status: int) -> int:
    run = backup.run
    before = _saved(backup)
    after = before + backup.count * run
    for index in range(backup.count):
        target = Bytes(frame.slots[backup.slot].data + backup.offsets[index]).items
        if backup.is_sealed:
            for at in range(run):
                if before[at] != after[at]:
                    target[at] = before[at]
        else:
            copy_run(target, before, run)
        before += run
        after += run
    return status


def _save(frame: Frame, backup: Backup, undo: int, slot: int, run: int, count: int) -> None:
    backup.slot = slot
    backup.run = run
    backup.count = count
    backup.is_sealed = 0
    _gather(frame, backup, _saved(backup))
    frame.has_backups = 1
    journal.add(frame, backup.address, undo)


def _saved(backup: Backup) -> Pointer[UInt8]:
    return Bytes((backup.offsets + backup.count).address).items


@out_of_line
def _gather(frame: Frame, backup: Backup, target: Pointer[UInt8]) -> None:
    data = frame.slots[backup.slot].data
    run = backup.run
    for index in range(backup.count):
        copy_run(target + index * run, Bytes(data + backup.offsets[index]).items, run)
