"""Checks that what a recording relied on is still so. Python calls this too."""

from typing import Annotated, Any

from smallops.native.abi import cpython
from smallops.native.abi.cpython import NumpyScalar, PyFloat, PyList, PyObject, PyTuple
from smallops.native.abi.plan import DONE, FAILED, STALE, Frame
from smallops.native.abi.state import STATE
from smallops.native.compiler.primitives import on_stack, out_of_line, to_bits
from smallops.native.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.runtime import steps

# What a guard looks at in its holder.
FIELD = 0  # the object that lies `position` bytes into it, such as its type or its instance dict
LENGTH = 1  # of a dict or a list, to be `position`
LOOKUP = 2  # a dict's value for a key that is hashed and compared without Python code
ENTRY = 3  # a dict's value at a position, where the key must be too
ITEM = 4  # of a list
CLASS_ATTRIBUTE = 5  # as it is stored in the class or a base
CLASS_ATTRIBUTES = 6  # those that the tuple `key` names, to be as in the dict `expected`
ATTRIBUTE = 7  # one that C code stores, such as a slot
CALL = 8  # what it returns for the tuple of arguments in `key`. Only this kind can run Python code.
KEY = 9  # like `ENTRY`, whatever the value

# What a guard looks at in the argument in the slot `position`.
ARGUMENT = 10
OTHER_ARGUMENT = 11  # to be any object but `expected`
SAME_ARGUMENTS = 12  # whether the slot `key` holds the same object is `expected`
ARGUMENT_ATTRIBUTE = 13  # in its instance dict
ARGUMENT_STORED = 14  # like `ATTRIBUTE`
ARGUMENT_TYPE = 15
ARGUMENT_CALL = 16  # what the holder, a native function that cannot fail, returns for it


class PackedGuard(Struct):
    """One thing that a recording relies on. What is found must be `expected`, which is null for nothing."""

    kind: int
    holder: Object
    key: Object
    position: int
    expected: Object


class Group(Struct):
    """Guards that need no look while one word of memory stays as it was when they last held.

    The word is the version of a class or a dict, or else the very field that a guard is about. Zero says nothing.
    """

    word: Pointer[int]
    seen: int
    is_version: int  # if not, `seen` stays: an equal number may lie at an address that is later used again
    guards: int
    count: int


class Word(Struct):
    value: int


class Cursor(Struct):
    """What `PyDict_Next` writes: a position, a key and a value."""

    cells: Annotated[Pointer[int], Inline(3)]


class Changes(Struct):
    count: int  # of all changes to the dicts that are watched


CHANGES = Changes.singleton()


def count_change(event: int, mapping: Object, key: Object, value: Object) -> int:
    """A CPython dict watcher."""
    CHANGES.count += 1
    return 0


def check(frame: Frame, groups: int, count: int) -> int:
    for index in range(count):
        group = Group(groups + index * GROUP_BYTES)
        if group.word[0] != group.seen:
            status = _check_group(group, frame)
            if status != DONE:
                return status
    return DONE


def check_with_calls(frame: Frame, groups: int, count: int, errors: Object) -> int:
    steps.hold_arguments(frame)
    return steps.find_arguments_again(frame, check(frame, groups, count), errors)


def check_without_arguments(groups: int, count: int) -> int:
    return check(Frame(0), groups, count)


@out_of_line
def _check_group(group: Group, frame: Frame) -> int:
    cells, version = on_stack(Cursor).cells, group.word[0]
    for index in range(group.count):
        guard = PackedGuard(group.guards + index * GUARD_BYTES)
        status = _check_call(guard) if guard.kind == CALL else DONE if holds(guard, frame, cells) else STALE
        if status != DONE:
            return status
    if group.is_version and version:
        group.seen = version
    return DONE


def holds(guard: PackedGuard, frame: Frame, cells: Pointer[Any]) -> bool:
    kind, holder = guard.kind, guard.holder
    if kind == FIELD:
        found = Word(holder + guard.position).value
    elif kind == LENGTH:
        return PyList(holder).length == guard.position
    elif kind == LOOKUP:
        found = cpython.find_in_dict(holder, guard.key)
    elif (kind == ENTRY) | (kind == KEY):
        cells[0] = guard.position
        if not cpython.dict_next(holder, cells, cells + 1, cells + 2) or not is_same(cells[1], guard.key):
            return False
        found = cells[2] if kind == ENTRY else 0
    elif kind == ITEM:
        found = PyList(holder).items[guard.position] if guard.position < PyList(holder).length else 0
    elif kind == CLASS_ATTRIBUTE:
        found = cpython.find_in_class(holder, guard.key)
    elif kind == CLASS_ATTRIBUTES:
        same = True
        for index in range(PyTuple(guard.key).length):
            name = PyTuple(guard.key).items[index]
            same = same and cpython.find_in_class(holder, name) == cpython.find_in_dict(guard.expected, name)
        return same
    elif (kind == ATTRIBUTE) | (kind == ARGUMENT_STORED):
        found = cpython.get_attribute(holder if kind == ATTRIBUTE else frame.slots[guard.position].object, guard.key)
        if not found:
            cpython.clear_error()
        same = is_same(found, guard.expected)
        cpython.decref(found)
        return same
    else:
        found = frame.slots[guard.position].object
        if kind == OTHER_ARGUMENT:
            return found != guard.expected
        if kind == SAME_ARGUMENTS:
            return (found == frame.slots[guard.key].object) == (guard.expected != 0)
        if kind == ARGUMENT_TYPE:
            return PyObject(found).type == guard.expected
        if kind == ARGUMENT_CALL:
            cells[0] = found
            found = cpython.vectorcall(holder, cells, 1, 0)
            cpython.decref(found)  # it is only compared by its address
            return found == guard.expected
        if kind == ARGUMENT_ATTRIBUTE:
            attributes = _instance_dict(found)
            found = cpython.find_in_dict(attributes, guard.key) if attributes else 0
    return is_same(found, guard.expected)


def _instance_dict(item: Object) -> Object:
    address = cpython.instance_dict_address(item)
    return Word(address).value if address else 0


@out_of_line
def _check_call(guard: PackedGuard) -> int:
    found = cpython.vectorcall(guard.holder, PyTuple(guard.key).items, PyTuple(guard.key).length, 0)
    if not found:
        return FAILED
    same = is_same(found, guard.expected)
    cpython.decref(found)
    return DONE if same else STALE


def is_same(found: Object, expected: Object) -> bool:
    """Return whether one value can stand for another: it is that object, or an equal number, string or tuple."""
    return found == expected or _is_equal(found, expected)


@out_of_line
def _is_equal(a: Object, b: Object) -> bool:
    if not a or not b or PyObject(a).type != PyObject(b).type:
        return False
    if PyObject(a).type != STATE.tuple_type:
        return _is_equal_atom(a, b)
    same = PyTuple(a).length == PyTuple(b).length
    for index in range(PyTuple(a).length if same else 0):
        x, y = PyTuple(a).items[index], PyTuple(b).items[index]
        same = same and (x == y or (PyObject(x).type == PyObject(y).type and _is_equal_atom(x, y)))
    return same


def _is_equal_atom(a: Object, b: Object) -> bool:
    kind = PyObject(a).type
    if kind == STATE.float_type or kind == STATE.numpy_float64_type:  # by bits, since zeros have two signs
        return to_bits(PyFloat(a).value) == to_bits(PyFloat(b).value)
    if kind == STATE.numpy_float32_type:
        return to_bits(NumpyScalar(a).float32) == to_bits(NumpyScalar(b).float32)
    is_text = kind == STATE.str_type or kind == STATE.bytes_type
    is_torchs = kind == STATE.device_type or kind == STATE.size_type
    by_value = is_text or is_torchs or kind == STATE.int_type or kind == STATE.numpy_int64_type
    return by_value and cpython.compare(a, b, cpython.EQUAL) == 1


GUARD_BYTES, GROUP_BYTES = PackedGuard.nbytes, Group.nbytes
