"""Keeps the memory of a call's tensors from being freed while the call has let go of the GIL.

Holding a tensor is not enough, since another thread may resize it or assign to its `.data`. So each storage's deleter
is exchanged for one that puts off freeing memory which is *pinned*. The GIL guards all of this.
"""

from typing import Annotated

from smallops.compiler.primitives import call_address, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.deleters import ALLOCATED, BORROWED, DELETERS, Owner
from smallops.native.abi.libtorch import PyTensor
from smallops.native.abi.plan import FIRST_ARGUMENT, MAX_SLOTS, Frame

_UNKNOWN = -1  # instead of a kind of memory


class Pin(Struct):
    tensor: Object
    context: int
    overdue: int  # the deleter that has been put off, or null


class Pins(Struct):
    """The pins of one call, on its thread's stack."""

    next: "Pins"
    count: int
    items: Annotated[Pointer[Pin], Inline(MAX_SLOTS)]


class AllPins(Struct):
    next: Pins  # the first of a list. It lies where a `Pins` has that field, so it can be taken for one.


ALL_PINS = AllPins.singleton()


@scalar_loops
def pin(pins: Pins, frame: Frame) -> bool:
    """Pin the arguments' memory. Return False, and pin none, if some is of another kind, such as shared memory."""
    pins.count = 0
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        slot = frame.slots[index]
        if slot.impl and slot.end != slot.data:
            owner = Owner(slot.impl.storage.address)
            if _kind_of(owner) == _UNKNOWN:
                return False
            added = pins.items[pins.count]
            added.tensor = slot.object
            added.context = owner.context
            added.overdue = 0
            pins.count += 1
    for index in range(pins.count):
        _set_deleter(pins.items[index], DELETERS.deferring)
    pins.next = ALL_PINS.next
    ALL_PINS.next = pins
    return True


@scalar_loops
def unpin(pins: Pins) -> None:
    """Give back the deleters, and free what is overdue. The tensors must be alive. Any code may run meanwhile."""
    before = Pins(ALL_PINS.address)
    while before.next.address != pins.address:
        before = before.next
    before.next = pins.next
    for index in range(pins.count):
        ending = pins.items[index]
        remaining = _find(ending.context)
        if remaining:
            remaining.overdue |= ending.overdue
        elif ending.overdue:
            call_address(ending.overdue, ending.context)
        else:
            _set_deleter(ending, DELETERS.usual)


def delete_allocated(context: int) -> int:
    return _delete_unless_pinned(DELETERS.usual[ALLOCATED], context)


def delete_borrowed(context: int) -> int:
    return _delete_unless_pinned(DELETERS.usual[BORROWED], context)


def _delete_unless_pinned(deleter: int, context: int) -> int:
    if cpython.is_initialized():  # or a daemon thread may still be using the memory, and can never unpin it
        had_gil = cpython.ensure_gil()
        found = _find(context)
        if found:
            found.overdue = deleter
        cpython.restore_gil(had_gil)
        if not found:
            call_address(deleter, context)
    return 0


def _kind_of(owner: Owner) -> int:
    for kind in range(ALLOCATED, BORROWED + 1):
        if owner.deleter == DELETERS.usual[kind] or owner.deleter == DELETERS.deferring[kind]:
            return kind
    return _UNKNOWN


def _set_deleter(pinned: Pin, deleters: Pointer[int]) -> None:
    """Change the deleter of a pin's memory, if its tensor still has that. A deferring one that stays does no harm."""
    owner = Owner(PyTensor(pinned.tensor).impl.storage.address)
    kind = _kind_of(owner) if owner and owner.context == pinned.context else _UNKNOWN
    if kind != _UNKNOWN:
        owner.deleter = deleters[kind]


@out_of_line
@scalar_loops
def _find(context: int) -> Pin:
    pins = ALL_PINS.next
    while pins:
        for index in range(pins.count):
            if pins.items[index].context == context:
                return pins.items[index]
        pins = pins.next
    return Pin(0)
