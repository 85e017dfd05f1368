"""The steps that only a recording has: checking that it still holds, and handling whole tensors. Native code."""

from typing import Annotated, Any

from smallops.native import cpython, steps
from smallops.native.arguments import locate, read_tensor
from smallops.native.cpython import NumpyScalar, PyBytes, PyDict, PyFloat, PyList, PyObject, PyTuple, hold, release
from smallops.native.function import Function
from smallops.native.libtorch import MAX_RANK, PyTensor, TensorImpl
from smallops.native.plan import DECLINED, DONE, FAILED, STALE, Frame
from smallops.native.primitives import out_of_line, to_bits
from smallops.native.state import STATE
from smallops.native.structs import Inline, Object, Pointer, Struct

# What a guard looks at in its holder.
ENTRY = 0  # a dict's value at a position, where the key must be too
DICT_LENGTH = 1  # to be `position`
TYPE = 2
ATTRIBUTE = 3  # one that C code stores, such as a cell's contents; expected is null if there is none
LOOKUP = 4  # a dict's value for a string; expected is null if there is none
LIST_LENGTH = 5
ITEM = 6  # of a list whose length has been checked
ARGUMENT = 7  # the object in the slot `position`
SAME_ARGUMENTS = 8  # whether the slots `position` and `key` hold one object is `expected`


class Guard(Struct):
    """One thing that a recording relies on. The value found must be `expected`, or an equal number or string."""

    kind: int
    holder: Object
    key: Object
    position: int
    expected: Object


class Binding(Struct):
    """A tensor that is not among the arguments, and the form that it must have."""

    holder: Object
    attribute: Object  # null if the holder is the tensor
    tag: int
    dtype: int
    rank: int
    sizes: Annotated[Pointer[int], Inline(MAX_RANK)]
    strides: Annotated[Pointer[int], Inline(MAX_RANK)]


def check_guards(frame: Frame, guards: Pointer[Any], count: int) -> int:
    for index in range(count):
        if not _holds(Guard(guards.address + index * GUARD_BYTES), frame):
            return STALE
    return DONE


def _holds(guard: Guard, frame: Frame) -> bool:
    kind, holder, cells = guard.kind, guard.holder, frame.temporary
    if kind == DICT_LENGTH:
        return PyDict(holder).length == guard.position
    if kind == ENTRY:
        cells[0] = guard.position
        if not cpython.dict_next(holder, cells, cells + 1, cells + 2) or cells[1] != guard.key:
            return False
        found = cells[2]
    elif kind == TYPE:
        found = PyObject(holder).type
    elif kind == ATTRIBUTE:
        found = cpython.get_attribute(holder, guard.key)
        if not found:
            cpython.clear_error()
        same = found == guard.expected or _is_equal(found, guard.expected)
        cpython.decref(found)
        return same
    elif kind == LOOKUP:
        found = cpython.dict_get(holder, guard.key)
    elif kind == LIST_LENGTH:
        return PyList(holder).length == guard.position
    elif kind == ITEM:
        found = PyList(holder).items[guard.position]
    elif kind == ARGUMENT:
        found = frame.slots[guard.position].object
    else:
        return (frame.slots[guard.position].object == frame.slots[guard.key].object) == (guard.expected != 0)
    return found == guard.expected or _is_equal(found, guard.expected)


@out_of_line
def _is_equal(a: Object, b: Object) -> bool:
    if not a or not b or PyObject(a).type != PyObject(b).type:
        return False
    kind = PyObject(a).type
    if kind == STATE.float_type or kind == STATE.numpy_float64_type:  # by bits, since zeros have two signs
        return to_bits(PyFloat(a).value) == to_bits(PyFloat(b).value)
    if kind == STATE.numpy_float32_type:
        return to_bits(NumpyScalar(a).float32) == to_bits(NumpyScalar(b).float32)
    by_value = kind == STATE.int_type or kind == STATE.str_type or kind == STATE.numpy_int64_type
    return by_value and cpython.compare(a, b, cpython.EQUAL) == 1


def bind(frame: Frame, function: int, bindings: Pointer[Any], count: int) -> int:
    """Add tensors to the arguments."""
    for index in range(count):
        binding, slot = Binding(bindings.address + index * BINDING_BYTES), frame.slots[frame.argument_end]
        if binding.attribute:
            slot.object = cpython.get_attribute(binding.holder, binding.attribute)
            if not slot.object:
                return FAILED
        else:
            slot.object = binding.holder
            hold(slot.object)
        kind = PyObject(slot.object).type
        if kind != STATE.tensor_type and kind != STATE.parameter_type:
            return STALE
        if read_tensor(Function(function), slot, 0) != binding.tag or not _has_form(slot.impl, binding):
            return STALE
        frame.argument_end += 1
    return DONE


def _has_form(impl: TensorImpl, form: Binding) -> bool:
    same = impl.rank == form.rank and impl.dtype == form.dtype
    for dim in range(form.rank):
        same &= (impl.sizes[dim] == form.sizes[dim]) & (impl.strides[dim] == form.strides[dim])
    return same


def check_apart(frame: Frame, pairs: Pointer[int], count: int) -> int:
    for index in range(count):
        first, second = frame.slots[pairs[2 * index]], frame.slots[pairs[2 * index + 1]]
        if first.data < second.end and second.data < first.end:
            return STALE
    return DONE


def use_numbers(frame: Frame, source: int) -> int:
    """Point a slot at the `NumberForms` that are the first item of its tuple. None means that they will not do."""
    slot = frame.slots[source]
    if slot.object == STATE.none:
        return STALE
    slot.data = PyBytes(PyTuple(slot.object).items[0]).content.address
    return DONE


def adopt(frame: Frame, target: int, source: int, place: int, form: Pointer[Any], addressed: int) -> int:
    """Put one of the tensors that a Python step returned in a slot. Decline if it is not of the recorded form."""
    slot = frame.slots[target]
    slot.object = PyTuple(frame.slots[source].object).items[place]
    hold(slot.object)
    if not addressed:
        return DONE
    if PyObject(slot.object).type != STATE.tensor_type:
        return DECLINED
    slot.impl = PyTensor(slot.object).impl
    return DONE if _has_form(slot.impl, Binding(form.address)) and locate(slot) == 0 else DECLINED


def put_object(frame: Frame, target: int, item: Object) -> None:
    hold(item)
    frame.slots[target].object = item


def drop(frame: Frame, target: int) -> None:
    item, frame.slots[target].object = frame.slots[target].object, 0
    if item:  # a rescue may have skipped the step that makes it
        release(item)


def set_attribute(frame: Frame, holder: Object, name: Object, source: int) -> int:
    return FAILED if cpython.set_attribute(holder, name, frame.slots[source].object) else DONE


def require_true(flag: Pointer[bool]) -> int:
    return DONE if flag[0] else DECLINED


def decline() -> int:
    return DECLINED


def rescue(frame: Frame, target: int, function: Object, slots: Pointer[int], errors: Object) -> int:
    """Call a function with the frame's address, through the one slot in `slots`. Decline unless it returns True."""
    status = steps.box_address(frame, slots[0], frame)
    if status == DONE:
        status = steps.call_python(frame, target, function, 1, slots, errors)
    if status == DONE and not cpython.is_true(frame.slots[target].object):
        status = DECLINED
    drop(frame, slots[0])
    drop(frame, target)
    return status


GUARD_BYTES, BINDING_BYTES = Guard.nbytes, Binding.nbytes
