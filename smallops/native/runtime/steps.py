"""The steps that deal in Python objects rather than elements."""

from typing import Any

import numpy as np

from smallops.compiler.primitives import call_address, copy_bytes, scalar_loops
from smallops.compiler.structs import WORD, Object, Pointer
from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyArray, PyObject, PyTuple
from smallops.native.abi.libtorch import MAX_RANK, PyTensor, TensorImpl
from smallops.native.abi.plan import DECLINED, DONE, FAILED, FIRST_ARGUMENT, Frame, PackedPlan, Result, Slot, Write
from smallops.native.abi.state import STATE
from smallops.native.runtime import loans, pool
from smallops.native.runtime.arguments import locate
from smallops.native.runtime.hashing import mix


def take_step(plan: PackedPlan, index: int, frame: Frame) -> int:
    step = plan.steps[index]
    return call_address(step.kernel, plan.arguments + step.first_argument, frame.slots)


def box_float(frame: Frame, target: int, value: Pointer[Any]) -> int:
    return _put(frame, target, cpython.new_float(np.float64(value[0])))


def box_integer(frame: Frame, target: int, value: Pointer[Any]) -> int:
    return _put(frame, target, cpython.new_int(value[0]))


def box_bool(frame: Frame, target: int, value: Pointer[Any]) -> int:
    return _put(frame, target, cpython.new_bool(value[0]))


def box_address(frame: Frame, target: int, pointer: Any) -> int:
    return _put(frame, target, cpython.new_int(pointer.address))


def none(frame: Frame, target: int) -> int:
    cpython.hold(STATE.none)
    return _put(frame, target, STATE.none)


def new_tensor(frame: Frame, target: int, layout: Pointer[Any]) -> int:
    """Make the tensor that a `Result` describes."""
    tensor = pool.take(Result(layout.address), frame)
    if tensor:
        frame.slots[target].data = PyTensor(tensor).impl.storage.data
    return _put(frame, target, tensor)


def new_array(frame: Frame, target: int, empty: Object, arguments: Object) -> int:
    """Make a NumPy array by calling `numpy.empty`, which runs no Python code."""
    collecting = cpython.pause_collector()
    array = cpython.vectorcall(empty, PyTuple(arguments).items, PyTuple(arguments).length, 0)
    cpython.resume_collector(collecting)
    if array:
        frame.slots[target].data = PyArray(array).data
    return _put(frame, target, array)


def result_with_rows(frame: Frame, target: int, layout: Pointer[Any], rows: Pointer[int]) -> int:
    """Make a tensor like a `Result` of one row, but with a number of rows that a step has counted."""
    result = Result(frame.temporary.address + WORD)  # the first word is `pool.take`'s
    copy_bytes(Result(layout.address), result)
    result.sizes[0] = rows[0]
    result.numel *= rows[0]
    return new_tensor(frame, target, frame.temporary + 1)


def decline_if(question: Object) -> int:
    """Decline the call if a C function of no arguments, which must run no Python code, returns True."""
    answer = cpython.vectorcall(question, 0, 0, 0)
    if not answer:
        return FAILED
    status = DECLINED if cpython.is_true(answer) else DONE
    cpython.decref(answer)
    return status


def count_writes(frame: Frame) -> None:
    """Move the version counters of the arguments that the plan writes, once."""
    plan = PackedPlan(frame.uncounted)
    frame.uncounted = 0
    if plan:
        move_versions(frame, plan.writes, plan.write_count, 1)


@scalar_loops
def move_versions(frame: Frame, writes: Pointer[Write], count: int, direction: int) -> None:
    for index in range(count):
        write = writes[index]
        impl = frame.slots[write.slot].impl
        if impl and impl.counter:
            impl.counter.version += direction * write.version_bumps


def _put(frame: Frame, target: int, item: Object) -> int:
    frame.slots[target].object = item
    return DONE if item else FAILED


def pack(frame: Frame, target: int, tuple_type: Object, count: int, slots: Pointer[int]) -> int:
    """Put the objects of several slots into a tuple, or one of torch's named tuples."""
    collecting = cpython.pause_collector()
    packed = cpython.new_tuple(count) if tuple_type == STATE.tuple_type else cpython.new_named_tuple(tuple_type)
    cpython.resume_collector(collecting)
    if not packed:
        return FAILED
    for index in range(count):
        item = PyTuple(packed).items[index] = frame.slots[slots[index]].object
        cpython.incref(item)
    frame.slots[target].object = packed
    return DONE


def call_python(frame: Frame, target: int, function: Object, count: int, slots: Pointer[int], errors: Object) -> int:
    """Call a Python function with the objects of several slots."""
    for index in range(count):
        frame.temporary[index] = frame.slots[slots[index]].object
    hold_arguments(frame)
    loan = loans.lend()
    result = frame.slots[target].object = cpython.vectorcall(function, frame.temporary, count, 0)
    loans.take_back(loan)
    return find_arguments_again(frame, DONE if result else FAILED, errors)


def drop(frame: Frame, target: int, errors: Object) -> int:
    item = frame.slots[target].object
    frame.slots[target].object = 0
    if not item:  # a fallback may have skipped the step that makes it
        return DONE
    if PyObject(item).references > 1 or not _may_free_a_tensor(item):
        cpython.release(item)
        return DONE
    hold_arguments(frame)  # torch lets other threads run while it frees a tensor
    cpython.release(item)
    return find_arguments_again(frame, DONE, errors)


def _may_free_a_tensor(item: Object) -> bool:
    """Return False for a tuple whose one item outlives it. Most steps that call torch return such a tuple."""
    if PyObject(item).type != STATE.tuple_type or PyTuple(item).length != 1:
        return True
    return PyObject(PyTuple(item).items[0]).references == 1


def hold_arguments(frame: Frame) -> None:
    """Prepare for a time in which other threads may run. `find_arguments_again` or `are_intact` must follow."""
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        slot = frame.slots[index]
        cpython.hold(slot.object)  # a list may lose its items
        if slot.impl:
            slot.number[0].integer = _hash_of_form(slot.impl)


def find_arguments_again(frame: Frame, status: int, errors: Object) -> int:
    """Pass on a status, or raise `errors[0](errors[1])` if a tensor no longer has the form that the plan needs."""
    return status if are_intact(frame) else give_up(frame, status, errors)


@scalar_loops
def are_intact(frame: Frame) -> bool:
    """Find each tensor's memory again, and let go of the arguments. Return whether all still have their forms."""
    intact = True
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        slot = frame.slots[index]
        intact = intact and (not slot.impl or _is_intact(slot))
        cpython.release(slot.object)
    return intact


@scalar_loops
def give_up(frame: Frame, status: int, errors: Object) -> int:
    frame.journal = 0  # its backups are of memory that may be gone
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        frame.slots[index].impl = TensorImpl(0)
    if status != FAILED:
        cpython.raise_error(PyTuple(errors).items[0], PyTuple(errors).items[1])
    return FAILED


def _is_intact(slot: Slot) -> bool:
    if PyObject(slot.object).references == 1 or PyTensor(slot.object).impl.address != slot.impl.address:
        return False
    return locate(slot) == 0 and _hash_of_form(slot.impl) == slot.number[0].integer


@scalar_loops
def _hash_of_form(impl: TensorImpl) -> int:
    """Hash a tensor's dtype, sizes and strides. The slot of a tensor has room for that where a number would be."""
    hashed = mix(impl.dtype << 8, impl.rank)
    for dim in range(min(impl.rank, MAX_RANK)):
        hashed = mix(mix(hashed, impl.sizes[dim]), impl.strides[dim])
    return hashed
