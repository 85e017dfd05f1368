"""Keeps the memory of a call's tensors from being freed while the call has let go of the GIL.

Holding a tensor is not enough, since another thread may resize it or assign to its `.data`. So each storage's deleter
is exchanged for one that puts off freeing memory which is *leased*. The GIL guards all of this.
"""

from typing import Annotated

from smallops.compiler.primitives import call_address, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.deleters import ALLOCATED, BORROWED, DELETERS, Owner
from smallops.native.abi.libtorch import PyTensor
from smallops.native.abi.plan import FIRST_ARGUMENT, MAX_SLOTS, Frame

_UNKNOWN = -1  # instead of a kind of memory


class Lease(Struct):
    tensor: Object
    context: int
    overdue: int  # the deleter that has been put off, or null


class Leases(Struct):
    """The leases of one call, on its thread's stack."""

    next: "Leases"
    count: int
    items: Annotated[Pointer[Lease], Inline(MAX_SLOTS)]


class AllLeases(Struct):
    next: Leases  # the first of a list. It lies where a `Leases` has that field, so it can be taken for one.


ALL_LEASES = AllLeases.singleton()


@scalar_loops
def take(leases: Leases, frame: Frame) -> bool:
    """Lease the arguments' memory. Return False, and lease none, if some is of another kind, such as shared memory."""
    leases.count = 0
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        slot = frame.slots[index]
        if slot.impl and slot.end != slot.data:
            owner = Owner(slot.impl.storage.address)
            if _kind_of(owner) == _UNKNOWN:
                return False
            added = leases.items[leases.count]
            added.tensor = slot.object
            added.context = owner.context
            added.overdue = 0
            leases.count += 1
    for index in range(leases.count):
        _set_deleter(leases.items[index], DELETERS.deferring)
    leases.next = ALL_LEASES.next
    ALL_LEASES.next = leases
    return True


@scalar_loops
def end(leases: Leases) -> None:
    """Give back the deleters, and free what is overdue. The tensors must be alive. Any code may run meanwhile."""
    before = Leases(ALL_LEASES.address)
    while before.next.address != leases.address:
        before = before.next
    before.next = leases.next
    for index in range(leases.count):
        ending = leases.items[index]
        remaining = _find(ending.context)
        if remaining:
            remaining.overdue |= ending.overdue
        elif ending.overdue:
            call_address(ending.overdue, ending.context)
        else:
            _set_deleter(ending, DELETERS.usual)


def delete_allocated(context: int) -> int:
    return _delete_unless_leased(DELETERS.usual[ALLOCATED], context)


def delete_borrowed(context: int) -> int:
    return _delete_unless_leased(DELETERS.usual[BORROWED], context)


def _delete_unless_leased(deleter: int, context: int) -> int:
    if cpython.is_initialized():  # or a daemon thread may still be using the memory, and can never end its lease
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


def _set_deleter(leased: Lease, deleters: Pointer[int]) -> None:
    """Change the deleter of a lease's memory, if its tensor still has that. A deferring one that stays does no harm."""
    owner = Owner(PyTensor(leased.tensor).impl.storage.address)
    kind = _kind_of(owner) if owner and owner.context == leased.context else _UNKNOWN
    if kind != _UNKNOWN:
        owner.deleter = deleters[kind]


@out_of_line
@scalar_loops
def _find(context: int) -> Lease:
    leases = ALL_LEASES.next
    while leases:
        for index in range(leases.count):
            if leases.items[index].context == context:
                return leases.items[index]
        leases = leases.next
    return Lease(0)
