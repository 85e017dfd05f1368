"""The last step of a replay, which changes Python's state. No other thread runs between its checks and its changes."""

from typing import Annotated

from smallops.compiler.primitives import on_stack, scalar_loops
from smallops.compiler.structs import WORD, Object, Pointer, Struct, Trailing
from smallops.native.abi import cpython
from smallops.native.abi.plan import DECLINED, DONE, FAILED, Frame, Words
from smallops.native.runtime import guards, journal, replay, steps

NOTHING, ANYTHING = 0, -1  # instead of a slot: the call found no object there, or did not look


class Commit(Struct):
    """All that a replay changes.

    `locations` are those in Python's state that it changes. Each is the slot of what the call read there, and a
    `replay.Binding` that says where it is. `calls` lists the effects. Each is a function, a count and that many
    operands. An operand is an object's address, or else minus a slot.
    """

    single_thread_flag: Object  # the plan's `journal.Flag`, to set at a conflict, or null
    guard_count: int
    guards: Annotated[Pointer[guards.PackedGuard], Trailing]
    location_count: int
    locations: Annotated[Pointer[int], Trailing]
    gradient_count: int
    gradients: Annotated[Pointer[int], Trailing]  # pairs of slots: a tensor, and its `.grad`
    call_count: int
    calls: Annotated[Pointer[int], Trailing]


LOCATION_WORDS = 1 + replay.Binding.nbytes // WORD


def commit(frame: Frame, words: Pointer[int], grad: Object, _: Object) -> int:
    """Make a replay's changes, or decline if another thread has changed something that the call read and changes.

    `grad` is the string "grad". The last operand is passed only so that the plan keeps it alive.
    """
    changes = Commit(words.address)
    # Freeing an object may run a finalizer or let other threads run, so all that waits until the changes are made.
    collecting = cpython.pause_collector()
    replaced = cpython.new_list(0)
    status = _keep_replaced(frame, changes, grad, replaced) if replaced else FAILED
    if status == DONE and not frame.settled and not _is_unchanged(frame, changes):
        status = DECLINED
        if changes.single_thread_flag:
            journal.flag_of(changes.single_thread_flag).is_set = True
    if status == DONE:
        steps.count_writes(frame)
        frame.settled = 1
        status = _apply(frame, changes, grad)
    cpython.resume_collector(collecting)
    cpython.decref(replaced)
    return status


@scalar_loops
def _keep_replaced(frame: Frame, changes: Commit, grad: Object, replaced: Object) -> int:
    failures = 0
    for index in range(changes.gradient_count):
        failures |= _keep(replaced, cpython.get_attribute(frame.slots[changes.gradients[2 * index]].object, grad))
        cpython.clear_error()
    for index in range(changes.location_count):
        failures |= _keep(replaced, _fetch(frame, changes, index))
    return FAILED if failures else DONE


def _keep(replaced: Object, item: Object) -> int:
    failed = cpython.list_append(replaced, item) if item else 0
    cpython.decref(item)
    return failed


@scalar_loops
def _is_unchanged(frame: Frame, changes: Commit) -> bool:
    same = True
    cells = on_stack(Words).items
    for index in range(changes.guard_count):
        same = same and guards.holds(changes.guards[index], frame, guards.Table(0), cells)
    for index in range(changes.location_count):
        expected = changes.locations[index * LOCATION_WORDS]
        if same and expected != ANYTHING:
            found = _fetch(frame, changes, index)
            same = guards.is_same(found, frame.slots[expected].object if expected != NOTHING else 0)
            cpython.decref(found)
    return same


def _fetch(frame: Frame, changes: Commit, index: int) -> Object:
    return replay.fetch(replay.Binding((changes.locations + index * LOCATION_WORDS + 1).address), frame)


@scalar_loops
def _apply(frame: Frame, changes: Commit, grad: Object) -> int:
    for index in range(changes.gradient_count):
        holder = frame.slots[changes.gradients[2 * index]]
        value = frame.slots[changes.gradients[2 * index + 1]]
        if cpython.set_attribute(holder.object, grad, value.object):
            return FAILED
    call = changes.calls
    for _ in range(changes.call_count):
        for index in range(call[1]):
            operand = call[2 + index]
            frame.temporary[index] = operand if operand > 0 else frame.slots[-operand].object
        result = cpython.vectorcall(call[0], frame.temporary, call[1], 0)
        if not result:
            return FAILED
        cpython.decref(result)
        call += 2 + call[1]
    return DONE
