"""Reads a kernel's call into a frame, and writes down its *form*: all that decides which overload Numba compiles.

The parameters take the first slots, in order, and the items of tuples and lists follow.
"""

from smallops.compiler.primitives import on_stack, scalar_loops
from smallops.compiler.structs import WORD, Object, Pointer
from smallops.native.abi import cpython, tags
from smallops.native.abi.cpython import PyArray, PyBytes, PyList, PyObject, PyTuple, PyType
from smallops.native.abi.jit import JitVersion
from smallops.native.abi.libtorch import TensorImpl
from smallops.native.abi.plan import MAX_ARGUMENT_SLOTS, Frame, Slot
from smallops.native.abi.state import STATE
from smallops.native.runtime.arguments import read_tensor
from smallops.native.runtime.signature import is_tensor

NOT_A_SEQUENCE = -1  # in a slot's `end`. A sequence has its length there, and its first item's slot in `data`.

_ANY_SIZE = 1 << 62
_LAST_NUMERIC = 16  # of NumPy's numbers for dtypes. The later ones have parameters.
_LAYOUT_FLAGS = cpython.C_CONTIGUOUS | cpython.F_CONTIGUOUS | cpython.ALIGNED | cpython.WRITEABLE


@scalar_loops
def bind(version: JitVersion, arguments: Pointer[Object], count: int, keywords: Object, frame: Frame) -> bool:
    """Put each parameter's value in its slot. Return False if the call is an error, or is unusual."""
    names = PyTuple(version.names)
    if count > version.positional or names.length > MAX_ARGUMENT_SLOTS:
        return False
    for index in range(names.length):
        frame.slots[index].object = arguments[index] if index < count else 0
    for keyword in range(PyTuple(keywords).length if keywords else 0):
        index = max(count, version.positional_only)
        while index < names.length and names.items[index] != PyTuple(keywords).items[keyword]:  # most are interned
            index += 1
        if index == names.length:
            return False
        frame.slots[index].object = arguments[count + keyword]
    for index in range(count, names.length):
        if not frame.slots[index].object:
            frame.slots[index].object = PyTuple(version.defaults).items[index]
            if frame.slots[index].object == version.names:
                return False
    return True


@scalar_loops
def read(frame: Frame, count: int, grad_mode: int) -> bool:
    """Read the objects in the first `count` slots. Return whether all are of kinds that native code knows."""
    frame.argument_end = count
    for index in range(count):
        frame.slots[index].parameter = index
    index = 0
    while index < frame.argument_end:
        slot = frame.slots[index]
        word = _of_tensor(slot, grad_mode) if is_tensor(slot.object) else _of_other(slot, frame)
        if word < 0:
            return False
        frame.signature[index] = word
        index += 1
    return True


@scalar_loops
def matches(frame: Frame, form: Object) -> bool:
    if PyTuple(form).length != frame.argument_end * WORD:  # bytes keep their length where a tuple does
        return False
    differing = 0
    for index in range(frame.argument_end):
        differing |= PyBytes(form).content[index] ^ frame.signature[index]
    return not differing


def form_of(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """Return the form of some arguments as bytes, which are empty if it has none. This is a builtin for Python."""
    frame = on_stack(Frame)
    has_form = read_positional(frame, arguments, count)
    return cpython.new_bytes(frame.signature, frame.argument_end * WORD if has_form else 0)


@scalar_loops
def read_positional(frame: Frame, arguments: Pointer[Object], count: int) -> bool:
    """Like `read`, for arguments that are in order, whatever the grad mode."""
    for index in range(min(count, MAX_ARGUMENT_SLOTS)):
        frame.slots[index].object = arguments[index]
    return count <= MAX_ARGUMENT_SLOTS and read(frame, count, 0)


@scalar_loops
def _of_tensor(slot: Slot, grad_mode: int) -> int:
    if read_tensor(slot, _ANY_SIZE, grad_mode) < 0 or not slot.impl.numel:
        return -1
    impl = slot.impl
    by_rows = by_columns = True
    row_stride = column_stride = 1
    for dim in range(impl.rank):
        back = impl.rank - 1 - dim
        by_rows &= (impl.sizes[back] == 1) | (impl.strides[back] == row_stride)
        by_columns &= (impl.sizes[dim] == 1) | (impl.strides[dim] == column_stride)
        row_stride *= impl.sizes[back]
        column_stride *= impl.sizes[dim]
    layout = cpython.C_CONTIGUOUS if by_rows else cpython.F_CONTIGUOUS if by_columns else 0
    return _word(tags.TENSOR, (impl.dtype * 8 + impl.rank) * 4 + layout)


@scalar_loops
def _of_other(slot: Slot, frame: Frame) -> int:
    item = slot.object
    kind = PyObject(item).type
    slot.impl = TensorImpl(0)
    slot.end = NOT_A_SEQUENCE
    if kind == STATE.int_type:
        frame.temporary[0] = 0
        cpython.int_value(item, frame.temporary)
        return -1 if frame.temporary[0] else _word(tags.OBJECT, kind)
    is_pythons = kind == STATE.float_type or kind == STATE.bool_type or kind == STATE.str_type or item == STATE.none
    is_numpys = kind == STATE.numpy_float64_type or kind == STATE.numpy_float32_type or kind == STATE.numpy_int64_type
    if is_pythons or is_numpys:
        return _word(tags.OBJECT, kind)
    if kind == STATE.array_type:
        array = PyArray(item)
        if array.descriptor.number > _LAST_NUMERIC or array.descriptor.byte_order == cpython.BIG_ENDIAN:
            return -1
        return _word(tags.ARRAY, (array.descriptor.number * 256 + array.rank) << 16 | array.flags & _LAYOUT_FLAGS)
    if kind == STATE.list_type:
        return _of_sequence(slot, frame, PyList(item).items, PyList(item).length)
    if PyType(kind).flags & cpython.TUPLE_SUBCLASS:
        return _of_sequence(slot, frame, PyTuple(item).items, PyTuple(item).length)
    return -1


@scalar_loops
def _of_sequence(slot: Slot, frame: Frame, items: Pointer[Object], length: int) -> int:
    if frame.argument_end + length > MAX_ARGUMENT_SLOTS:
        return -1
    slot.data = frame.argument_end
    slot.end = length
    for index in range(length):
        frame.slots[slot.data + index].object = items[index]
        frame.slots[slot.data + index].parameter = slot.parameter
    frame.argument_end += length
    return _word(tags.TUPLE, PyObject(slot.object).type // WORD * (MAX_ARGUMENT_SLOTS + 1) + length)


def _word(kind: int, detail: int) -> int:
    return detail << 3 | kind
