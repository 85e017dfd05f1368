"""Views a `kernel`'s tensors as NumPy arrays, in the usual case. Python deals with any other."""

from typing import Annotated

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi import cpython, tags
from smallops.native.abi.cpython import PyArray, PyObject, PyTuple
from smallops.native.abi.plan import Slot, Words
from smallops.native.abi.state import STATE
from smallops.native.runtime.arguments import read_tensor
from smallops.native.runtime.hashing import mix
from smallops.native.runtime.signature import is_tensor, read_thread

MAX_ARGUMENTS = 62
_ANY_SIZE = 1 << 62


class ArraySlots(Struct):
    items: Annotated[Pointer[Slot], Inline(MAX_ARGUMENTS)]


def for_a_call(masks: Object, arguments: Pointer[Object], count: int) -> Object:
    """Return a tuple of the arguments for Numba, or None if they or the thread's modes are unusual.

    `masks` is a dict. Its keys are hashes of the arguments' types, and its values have a bit for each argument that
    is written. If it lacks this call's key, the key is returned instead. Python calls this through `startup.builtin`.
    """
    thread = read_thread()
    return _none() if thread < 0 else _arrays(masks, arguments, count, thread, True)


def for_a_step(masks: Object, arguments: Pointer[Object], count: int) -> Object:
    """Do as `for_a_call` within a plan, which has checked the modes, and counts the writes itself."""
    return _arrays(masks, arguments, count, ~tags.GRAD, False)


@out_of_line
@scalar_loops
def _arrays(masks: Object, arguments: Pointer[Object], count: int, thread: int, counts_writes: bool) -> Object:
    if count > MAX_ARGUMENTS:
        return _none()
    arrays = cpython.new_tuple(count)  # first, since a collection could change the tensors
    if not arrays:
        return 0
    slots = on_stack(ArraySlots).items
    hashed = thread
    for index in range(count):
        slots[index].object = arguments[index]
        word = _read(slots[index], thread & tags.GRAD)
        if word < 0:
            cpython.decref(arrays)
            return _none()
        hashed = mix(mix(hashed, word), hashed >> 32)
    key = cpython.new_int(hashed)
    mask = cpython.find_in_dict(masks, key) if key else 0
    if not mask:
        cpython.decref(arrays)
        return key
    cpython.decref(key)
    written = cpython.int_bits(mask)
    for index in range(count):
        slot = slots[index]
        is_written = written >> index & 1
        cpython.incref(slot.object)
        item = PyTuple(arrays).items[index] = _view(slot, is_written) if is_tensor(slot.object) else slot.object
        if not item:
            cpython.decref(arrays)
            return 0
        if is_written and counts_writes and is_tensor(slot.object) and slot.impl.counter:
            slot.impl.counter.version += 1
    return arrays


def _read(slot: Slot, grad_mode: int) -> int:
    """Return all that Numba's choice of branches can depend on, or else a negative number."""
    kind = PyObject(slot.object).type
    if is_tensor(slot.object):
        word = read_tensor(slot, _ANY_SIZE, grad_mode)
        return word if slot.impl.numel else -1
    if kind == STATE.array_type:
        return (kind + PyArray(slot.object).descriptor.number) * 64 + PyArray(slot.object).rank
    is_pythons = kind == STATE.float_type or kind == STATE.int_type or kind == STATE.bool_type or kind == STATE.str_type
    is_numpys = kind == STATE.numpy_float64_type or kind == STATE.numpy_float32_type or kind == STATE.numpy_int64_type
    return kind if is_pythons or is_numpys or slot.object == STATE.none else -1


@scalar_loops
def _view(slot: Slot, is_writable: int) -> Object:
    """Return an array that has taken over a reference to the slot's tensor, or null."""
    impl = slot.impl
    strides = on_stack(Words).items
    for dim in range(impl.rank):
        strides[dim] = impl.strides[dim] * STATE.itemsizes[impl.dtype & 0xFF]
    descriptor = STATE.descriptors[impl.dtype & 0xFF]
    flags = cpython.WRITEABLE * is_writable
    cpython.incref(descriptor)
    array = cpython.new_array(STATE.array_type, descriptor, impl.rank, impl.sizes, strides, slot.data, flags, 0)
    if array:
        cpython.set_array_base(array, slot.object)
    else:
        cpython.decref(slot.object)
    return array


def _none() -> Object:
    cpython.incref(STATE.none)
    return STATE.none
