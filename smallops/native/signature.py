"""Reads a call's arguments into a frame, and writes down its signature. Native code.

A signature is a list of words: a header, a tag for each argument (breadth first through lists
and tuples), and then the sizes and strides of each tensor. `dispatch.signature` reads it back.

No Python code runs here, so what is read stays true until the plan has run.
"""

import numpy as np

from smallops.native import cpython, libtorch
from smallops.native.cpython import PyFloat, PyList, PyObject, PyTuple
from smallops.native.function import Function
from smallops.native.libtorch import MAX_RANK, PyTensor, TensorImpl
from smallops.native.plan import FIRST_ARGUMENT, MAX_SLOTS, Frame, Slot
from smallops.native.primitives import out_of_line, to_bits
from smallops.native.state import STATE
from smallops.native.structs import Object, Pointer

HEADER_LENGTH = 3  # the function's identity, the epoch, and the thread's tag

# The kinds of tag, and what their fields hold.
THREAD = 0  # the default dtype, GRAD | INFERENCE | SIZELESS, the number of arguments
TENSOR = 1  # its dtype, GRAD | INFERENCE, its rank
BOOL, INT, FLOAT = 2, 3, 4  # its magnitude, or BY_VALUE with the value in the next word
WORD = 5  # its place in the function's vocabulary
TUPLE, LIST = 6, 7  # nothing, nothing, its length

GRAD, INFERENCE, SIZELESS, BY_VALUE = 1, 2, 4, 8
FITS_ANY, FITS_32_BITS, FITS_64_BITS = range(3)  # a number's magnitude
FLOAT32_MAX = float(np.finfo(np.float32).max)

# Why a call goes to torch without a plan. `dispatch.reasons` puts these into words.
(
    WATCHED,
    UNKNOWN_TYPE,
    UNKNOWN_WORD,
    UNUSUAL_TENSOR,
    UNUSUAL_DTYPE,
    UNUSUAL_STORAGE,
    NEEDS_GRAD,
    FORWARD_AD,
    TOO_LARGE,
    TOO_MANY_DIMENSIONS,
    TOO_MANY_ARGUMENTS,
    HUGE_INTEGER,
    OVERLAP,
    PLANNED_FOR_TORCH,
) = range(-2, -16, -1)

LAST_PARAMETER = 62  # later positions share its bit of `Function.number_parameters`


def tag(kind: int, detail: int, flags: int, count: int) -> int:
    return kind | detail << 8 | flags << 16 | count << 24


def named(word: int, keyword: int) -> int:
    """Add to a tag the place of its keyword in the vocabulary, counted from one."""
    return word | keyword << 48


def split_tag(word: int) -> tuple[int, int, int, int, int]:
    """Undo `tag` and `named`."""
    return word & 0xFF, word >> 8 & 0xFF, word >> 16 & 0xFF, word >> 24 & 0xFFFFFF, word >> 48


def read_call(function: Function, arguments: Pointer[Object], positional: int, keywords: Object, frame: Frame) -> int:
    """Fill in the frame. Return zero, or why the call must go to torch."""
    thread = _read_thread()
    if thread < 0:
        return thread
    count = positional + (PyTuple(keywords).length if keywords else 0)
    if FIRST_ARGUMENT + count > MAX_SLOTS:
        return TOO_MANY_ARGUMENTS
    frame.argument_end = FIRST_ARGUMENT + count
    frame.inference = thread & INFERENCE != 0
    frame.model = TensorImpl(0)

    length, index, one_shape = HEADER_LENGTH, 0, function.sizeless != 0
    while FIRST_ARGUMENT + index < frame.argument_end:  # the items of a list are added at the end
        slot, keyword = frame.slots[FIRST_ARGUMENT + index], 0
        if index < count:
            slot.object, slot.parameter = arguments[index], index
            if index >= positional:
                slot.parameter = _find_word(function, PyTuple(keywords).items[index - positional])
                if slot.parameter < 0:
                    return UNKNOWN_WORD
                keyword = slot.parameter + 1
        kind = PyObject(slot.object).type
        if kind == STATE.tensor_type or kind == STATE.parameter_type:
            word = _read_tensor(function, slot, thread)
            one_shape = one_shape and word >= 0 and _fits_model(frame, slot.impl)
        else:
            word = _read_other(function, frame, slot, frame.signature + (length + 1))
        if word < 0:
            return word
        frame.signature[length] = named(word, keyword)
        length += 2 if word & tag(0, 0, BY_VALUE, 0) else 1
        index += 1

    if one_shape and frame.model:
        thread |= SIZELESS
        frame.length = frame.model.numel
    else:
        frame.length = 0
        length = _write_layouts(frame, length)
    frame.signature[0] = function.identity
    frame.signature[1] = STATE.epoch
    frame.signature[2] = tag(THREAD, libtorch.default_dtype(), thread, count)
    frame.signature_length = length
    return 0


def _read_thread() -> int:
    # Dispatch modes, tracing, autocast and function transforms all change the thread's keys.
    state = libtorch.thread_state()
    inference = state.modes & STATE.inference_bit != 0
    usual = STATE.keys[int(inference)]
    if state.included_keys != usual.included or state.excluded_keys != usual.excluded:
        return WATCHED
    if libtorch.function_mode_enabled():
        return WATCHED
    return (GRAD if state.modes & STATE.grad_bit else 0) | (INFERENCE if inference else 0)


def _read_tensor(function: Function, slot: Slot, thread: int) -> int:
    impl = slot.impl = PyTensor(slot.object).impl
    flags = INFERENCE if impl.keys == STATE.keys[1].tensor else 0
    if (not flags and impl.keys != STATE.keys[0].tensor) or impl.flags & STATE.wrapped_number_bit:
        return UNUSUAL_TENSOR
    if impl.autograd:
        if libtorch.requires_grad(impl):
            if thread & GRAD:
                return NEEDS_GRAD
            flags |= GRAD
        # A dual tensor looks like any other, and a view can take its tangent from its base.
        if cpython.dict_get(STATE.forward_ad_globals, STATE.forward_ad_level) != STATE.no_forward_ad:
            return FORWARD_AD
    if impl.numel > function.max_numel:
        return TOO_LARGE
    refusal = locate(slot)
    return refusal if refusal else tag(TENSOR, impl.dtype, flags, impl.rank)


def locate(slot: Slot) -> int:
    """Find the memory of the slot's tensor. Return zero, or why it may not be touched."""
    impl = slot.impl
    itemsize, storage = STATE.itemsizes[impl.dtype & 0xFF], impl.storage
    if itemsize == 0:
        return UNUSUAL_DTYPE
    if impl.rank > MAX_RANK:
        return TOO_MANY_DIMENSIONS
    if not storage or storage.guarded:
        return UNUSUAL_STORAGE
    slot.data = slot.end = storage.data + impl.offset * itemsize
    if impl.numel == 0:
        return 0
    extent, signs = 1, impl.offset
    for dim in range(impl.rank):
        extent += (impl.sizes[dim] - 1) * impl.strides[dim]
        signs |= impl.strides[dim]
    misplaced = signs < 0 or storage.data == 0 or slot.data & (itemsize - 1) != 0
    if misplaced or (impl.offset + extent) * itemsize > storage.capacity:
        return UNUSUAL_STORAGE
    slot.end += extent * itemsize
    return 0


def _fits_model(frame: Frame, impl: TensorImpl) -> bool:
    """Return whether a tensor is 0-dim, or has the strides of a new tensor and the others' shape."""
    if impl.rank == 0:
        return True
    if not frame.model:
        frame.model = impl
    model, stride = frame.model, 1
    if impl.rank != model.rank or impl.numel == 0:
        return False
    dim = impl.rank
    while dim:
        dim -= 1
        if impl.strides[dim] != stride or impl.sizes[dim] != model.sizes[dim]:
            return False
        stride *= impl.sizes[dim]
    return True


def _write_layouts(frame: Frame, length: int) -> int:
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        impl = frame.slots[index].impl
        for dim in range(impl.rank if impl else 0):
            frame.signature[length] = impl.sizes[dim]
            frame.signature[length + 1] = impl.strides[dim]
            length += 2
    return length


def _read_other(function: Function, frame: Frame, slot: Slot, value: Pointer[int]) -> int:
    slot.impl = TensorImpl(0)
    item, number = slot.object, slot.number[0]
    python_type = PyObject(item).type
    if python_type == STATE.float_type or python_type == STATE.numpy_float_type:
        real = PyFloat(item).value
        number.double, number.single, number.truth = real, real, real != 0
        kind, bits = FLOAT, to_bits(real)
        magnitude = FITS_64_BITS if FLOAT32_MAX < abs(real) < np.inf else FITS_32_BITS
    elif python_type == STATE.int_type or python_type == STATE.bool_type:
        frame.temporary[0] = 0
        bits = cpython.int_value(item, frame.temporary)
        if frame.temporary[0]:
            return HUGE_INTEGER
        number.integer, number.double, number.single, number.truth = bits, bits, bits, bits != 0
        kind = INT if python_type == STATE.int_type else BOOL
        magnitude = FITS_ANY if 0 <= bits < 256 else FITS_32_BITS if -(2**31) <= bits < 2**31 else FITS_64_BITS
    else:
        return _read_constant_or_sequence(function, frame, slot)
    if function.number_parameters >> min(slot.parameter, LAST_PARAMETER) & 1:
        slot.data = number.address
        return tag(kind, magnitude, 0, 0)
    value[0] = bits
    return tag(kind, 0, BY_VALUE, 0)


@out_of_line
def _read_constant_or_sequence(function: Function, frame: Frame, slot: Slot) -> int:
    python_type = PyObject(slot.object).type
    if python_type == STATE.tuple_type:
        kind, count, items = TUPLE, PyTuple(slot.object).length, PyTuple(slot.object).items
    elif python_type == STATE.list_type:
        kind, count, items = LIST, PyList(slot.object).length, PyList(slot.object).items
    else:
        place = _find_word(function, slot.object)
        if place >= 0:
            return tag(WORD, place, 0, 0)
        return UNKNOWN_WORD if python_type == STATE.str_type else UNKNOWN_TYPE
    if frame.argument_end + count > MAX_SLOTS:
        return TOO_MANY_ARGUMENTS
    for index in range(count):
        added = frame.slots[frame.argument_end + index]
        added.object, added.parameter = items[index], slot.parameter
    frame.argument_end += count
    return tag(kind, 0, 0, count)


def _find_word(function: Function, item: Object) -> int:
    words = PyTuple(function.vocabulary)
    for place in range(words.length):
        if words.items[place] == item:
            return place
    if PyObject(item).type == STATE.str_type:  # one built at run time is equal, but not the same
        for place in range(words.length):
            word = words.items[place]
            if PyObject(word).type == STATE.str_type and cpython.compare(word, item, cpython.EQUAL) == 1:
                return place
    return -1
