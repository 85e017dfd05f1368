"""Reads one argument into its slot. Each reader returns its tag, or why torch must get the call.

Each accepts only the exact types and states that it knows.
"""

import numpy as np

from smallops.compiler.primitives import out_of_line, scalar_loops, to_bits
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi import cpython, libtorch, tags
from smallops.native.abi.cpython import NumpyScalar, PyArray, PyDict, PyFloat, PyList, PyObject, PySlice, PyTuple
from smallops.native.abi.function import Function
from smallops.native.abi.libtorch import MAX_RANK, PyTensor, TensorImpl
from smallops.native.abi.plan import MAX_ARGUMENT_SLOTS, Frame, Slot
from smallops.native.abi.state import ARRAY_DTYPES, STATE
from smallops.native.abi.tags import tag

FLOAT32_MAX = float(np.finfo(np.float32).max)
LAST_PARAMETER = 62  # later positions share its bit of `Function.number_parameters`


def read_tensor(slot: Slot, max_numel: int, grad_mode: int) -> int:
    impl = slot.impl = PyTensor(slot.object).impl
    flags = tags.INFERENCE if impl.keys == STATE.keys[1].tensor else 0
    if (not flags and impl.keys != STATE.keys[0].tensor) or impl.flags & STATE.wrapped_number_bit:
        return tags.UNUSUAL_TENSOR
    if impl.autograd:
        if libtorch.requires_grad(impl):
            if grad_mode:
                return tags.NEEDS_GRAD
            flags |= tags.GRAD
        # A dual tensor looks like any other, and a view can take its tangent from its base.
        if cpython.dict_get(STATE.forward_ad_globals, STATE.forward_ad_level) != STATE.no_forward_ad:
            return tags.FORWARD_AD
    if impl.numel > max_numel:
        return tags.TOO_LARGE
    refusal = locate(slot)
    return refusal or tag(tags.TENSOR, impl.dtype, flags, impl.rank)


@scalar_loops
def locate(slot: Slot) -> int:
    """Find the memory of the slot's tensor. Return zero, or why it may not be touched."""
    impl = slot.impl
    itemsize = STATE.itemsizes[impl.dtype & 0xFF]
    storage = impl.storage
    rank = impl.rank
    if itemsize == 0:
        return tags.UNUSUAL_DTYPE
    if rank > MAX_RANK:
        return tags.TOO_MANY_DIMENSIONS
    if not storage or storage.guarded:
        return tags.UNUSUAL_STORAGE
    start = storage.data + impl.offset * itemsize
    extent = 0
    signs = impl.offset
    if impl.numel:
        extent = 1
        for dim in range(rank):
            extent += (impl.sizes[dim] - 1) * impl.strides[dim]
            signs |= impl.strides[dim]
        misplaced = signs < 0 or storage.data == 0 or start & (itemsize - 1) != 0
        if misplaced or (impl.offset + extent) * itemsize > storage.capacity:
            return tags.UNUSUAL_STORAGE
    slot.data = start
    slot.end = start + extent * itemsize
    return 0


def read_other(function: Function, frame: Frame, slot: Slot, nested: bool, payload: Pointer[int]) -> int:
    slot.impl = TensorImpl(0)
    item = slot.object
    number = slot.number[0]
    python_type = PyObject(item).type
    integer = 0
    real = 0.0
    if python_type == STATE.float_type:
        kind = tags.FLOAT
        real = PyFloat(item).value
    elif python_type == STATE.int_type or python_type == STATE.bool_type:
        frame.temporary[0] = 0
        integer = cpython.int_value(item, frame.temporary)
        if frame.temporary[0]:
            return tags.HUGE_INTEGER
        kind = tags.INT if python_type == STATE.int_type else tags.BOOL
    elif python_type == STATE.numpy_float64_type:
        kind = tags.NUMPY_FLOAT64
        real = NumpyScalar(item).float64
    elif python_type == STATE.numpy_float32_type:
        kind = tags.NUMPY_FLOAT32
        real = np.float64(NumpyScalar(item).float32)
    elif python_type == STATE.numpy_int64_type:
        kind = tags.NUMPY_INT64
        integer = NumpyScalar(item).int64
    else:
        return _read_object(function, frame, slot, payload)

    if kind == tags.FLOAT or kind >= tags.NUMPY_FLOAT32:
        number.double = real
        number.single = real
        number.truth = real != 0
        bits = to_bits(real)
        magnitude = tags.FITS_64_BITS if FLOAT32_MAX < abs(real) < np.inf else tags.FITS_32_BITS
    else:
        number.integer = integer
        number.double = integer
        number.single = integer
        number.truth = integer != 0
        bits = integer
        magnitude = tags.FITS_32_BITS if -(2**31) <= integer < 2**31 else tags.FITS_64_BITS
        if 0 <= integer < 256 and not nested:  # or a list would have a signature for each mix of sizes
            magnitude = tags.FITS_ANY
    if function.number_parameters >> min(slot.parameter, LAST_PARAMETER) & 1:
        slot.data = number.address
        return tag(kind, magnitude, 0, 0)
    payload[0] = bits
    return tag(kind, 0, 0, 0) | 1 << tags.PAYLOAD_SHIFT


@out_of_line
@scalar_loops
def _read_object(function: Function, frame: Frame, slot: Slot, payload: Pointer[int]) -> int:
    item = slot.object
    python_type = PyObject(item).type
    payload_length = 0
    if function.recordings and cpython.PyType(python_type).flags & cpython.TUPLE_SUBCLASS:
        kind = tags.TUPLE
        count = PyTuple(item).length
        items = PyTuple(item).items
        payload[0] = python_type
        payload_length = 1
    elif function.recordings and python_type == STATE.dict_type:
        kind = tags.DICT
        count = 2 * PyDict(item).length
        items = frame.temporary + 1
        frame.temporary[0] = 0
        for index in range(0, min(count, MAX_ARGUMENT_SLOTS), 2):
            cpython.dict_next(item, frame.temporary, items + index, items + (index + 1))
    elif python_type == STATE.tuple_type or python_type == STATE.size_type:
        kind = tags.TUPLE
        count = PyTuple(item).length
        items = PyTuple(item).items
    elif python_type == STATE.list_type:
        kind = tags.LIST
        count = PyList(item).length
        items = PyList(item).items
    elif python_type == STATE.slice_type:
        kind = tags.SLICE
        count = 3
        items = PySlice(item).items
    elif python_type == STATE.array_type:
        return _read_array(function, slot, payload)
    elif python_type == STATE.generator_type:
        return tag(tags.GENERATOR, 0, 0, 0)
    else:
        index = find_word(function, item)
        if index >= 0:
            return tag(tags.WORD, index, 0, 0)
        return tags.UNKNOWN_WORD if python_type == STATE.str_type else tags.UNKNOWN_TYPE
    if frame.argument_end + count > MAX_ARGUMENT_SLOTS:
        return tags.TOO_MANY_ARGUMENTS
    for index in range(count):
        added = frame.slots[frame.argument_end + index]
        added.object = items[index]
        added.parameter = slot.parameter
    frame.argument_end += count
    return tag(kind, 0, 0, count) | payload_length << tags.PAYLOAD_SHIFT


@scalar_loops
def _read_array(function: Function, slot: Slot, layout: Pointer[int]) -> int:
    array = PyArray(slot.object)
    number = array.descriptor.number
    is_swapped = array.descriptor.byte_order == cpython.BIG_ENDIAN
    code = STATE.array_codes[number] if 0 <= number < ARRAY_DTYPES and not is_swapped else -1
    if code < 0 or array.rank > MAX_RANK or not array.flags & cpython.ALIGNED:
        return tags.UNUSUAL_ARRAY
    itemsize = STATE.itemsizes[code]
    extent = itemsize
    numel = 1
    for dim in range(array.rank):
        size, stride = array.sizes[dim], array.strides[dim]
        if stride < 0 or stride & (itemsize - 1):
            return tags.UNUSUAL_ARRAY
        layout[2 * dim] = size
        layout[2 * dim + 1] = stride
        extent += (size - 1) * stride
        numel *= size
    if numel > function.max_numel:
        return tags.TOO_LARGE
    slot.data = array.data
    slot.end = array.data + (extent if numel else 0)
    flags = 0 if array.flags & cpython.WRITEABLE else tags.READ_ONLY
    return tag(tags.ARRAY, code, flags, array.rank) | 2 * array.rank << tags.PAYLOAD_SHIFT


@scalar_loops
def find_word(function: Function, item: Object) -> int:
    """Return an object's index in the function's vocabulary, or -1."""
    words = PyTuple(function.vocabulary)
    for index in range(words.length):
        if words.items[index] == item:
            return index
    python_type = PyObject(item).type
    if python_type == STATE.str_type or python_type == STATE.device_type:  # these have equal copies
        for index in range(words.length):
            word = words.items[index]
            if PyObject(word).type == python_type and cpython.compare(word, item, cpython.EQUAL) == 1:
                return index
    return -1
