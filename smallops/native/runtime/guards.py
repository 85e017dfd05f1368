"""Checks a recording's guards. Plans run these checks as steps, and Python calls them too."""

from typing import Annotated, Any

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops, to_bits
from smallops.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.cpython import NumpyScalar, PyArray, PyBytes, PyFloat, PyList, PyObject, PyTuple
from smallops.native.abi.plan import DONE, FAILED, MAX_SLOTS, STALE, Frame, Words
from smallops.native.abi.state import STATE
from smallops.native.runtime import steps
from smallops.native.runtime.memory import Word

# The kinds of guard. Each comment says what the guard looks at in its *holder*, the object that it is about.
FIELD = 0  # the object that lies `position` bytes into it, such as its type or its instance dict
LENGTH = 1  # the length of a dict or a list, which must be `position`
LOOKUP = 2  # a dict's value for a key that is hashed and compared without Python code
ENTRY = 3  # a dict's value at a position, where the key must be too
ITEM = 4  # a list's item
CLASS_ATTRIBUTE = 5  # an attribute, as it is stored in the class or a base
CLASS_ATTRIBUTES = 6  # the attributes that the tuple `key` names, whose addresses must be the words at `expected`
ATTRIBUTE = 7  # an attribute that C code stores, such as one in `__slots__`
KEY = 8  # like `ENTRY`, whatever the value
CONTAINS = 9  # like `LOOKUP`, whatever the value
QUERY = 10  # what `key`, a function that runs no Python, returns for it
ARRAY = 11  # a NumPy array, which must have the dtype `key` and match the `ArrayImage` in the bytes `expected`
INSTANCE_DICT = 12  # like `FIELD`, for a dict that CPython may have yet to make
SUBJECT = 13  # the argument in the slot `position`; outside a call, the holder is a weak reference to those by slot

# What the holder returns for `position` objects, whose addresses lie at `key`. Only this can run Python code.
CALL = 14

# For these kinds, the holder is the argument in the slot `position`.
ARGUMENT = 15  # the argument itself
OTHER_ARGUMENT = 16  # the argument, which must not be `expected`
SAME_ARGUMENTS = 17  # whether the slot `key` holds the same object is `expected`
ARGUMENT_ATTRIBUTE = 18  # an attribute in its instance dict
ARGUMENT_STORED = 19  # like `ATTRIBUTE`
ARGUMENT_TYPE = 20
ARGUMENT_QUERY = 21


class PackedGuard(Struct):
    """One thing that a recording relies on.

    Each object is given as the address of its word in the `Table`, as the number of a slot, or as zero for nothing.
    If the key or the expected object has a class beside it, any object of that class will do, and is put in the word.
    """

    kind: int
    position: int
    holder: int
    key: int
    key_class: int
    expected: int
    expected_class: int
    family: int  # a bit that the words which it fills share with those that were found by way of the same argument


class Table(Struct):
    """The addresses of the objects that one recording refers to."""

    words: Pointer[Object]
    checked: Pointer[Object]  # a copy of the words from when they were last known to be all different
    count: int
    changed: int  # the families of the words that have changed since then
    broken: int  # the address of the latest guard that did not hold


class Group(Struct):
    """Guards that can be skipped while one word of an object stays as it was when they last held.

    The word is the version of a class or a dict, or else the very field that a guard is about. A version of zero means
    that there is none.
    """

    holder: Pointer[Object]
    offset: int  # of the word, in the holder
    seen: int  # the word's value when the guards last held
    is_version: int  # if not, `seen` is never updated: an equal number may lie at an address that is later reused
    families: int  # those of the words that its guards use; if one has changed, it may not be skipped
    guards: Pointer[PackedGuard]
    count: int


GROUP_BYTES = Group.nbytes


class ArrayImage(Struct):
    """A snapshot of an array. `words` has its sizes, its strides, and then its elements if they matter."""

    flags: int
    rank: int
    item_bytes: int
    count: int  # of the elements that follow
    words: Annotated[Pointer[int], Inline(1)]


class Referents(Struct):
    offset: int  # of the referent, in a weak reference


class ChangeCount(Struct):
    count: int  # of all changes to the dicts that are watched


CHANGES = ChangeCount.singleton()
REFERENTS = Referents.singleton()


def count_change(event: int, mapping: Object, key: Object, value: Object) -> int:
    """Count a change to a watched dict. This is a CPython dict watcher."""
    CHANGES.count += 1
    return 0


@scalar_loops
def check(frame: Frame, table: int, groups: int, count: int) -> int:
    record = Table(table)
    for index in range(count):
        group = Group(groups + index * GROUP_BYTES)
        if (Word(group.holder[0] + group.offset).value != group.seen) | (record.changed & group.families != 0):
            status = _check_group(group, frame, record)
            if status != DONE:
                return status
    return _check_distinct(record) if record.changed else DONE


def check_calls(frame: Frame, table: int, groups: int, count: int, errors: Object) -> int:
    steps.hold_arguments(frame)
    status = _check_group(Group(groups), frame, Table(table))  # they are one group
    return steps.find_arguments_again(frame, status, errors)


def check_without_arguments(table: int, groups: int, count: int) -> int:
    return check(Frame(0), table, groups, count)


def fetch(table: int, groups: int, count: int, cell: int) -> Object:
    """Return a new reference to the object in a table's word if the guards hold, or else to None."""
    item = Word(cell).value if check(Frame(0), table, groups, count) == DONE else STATE.none
    cpython.incref(item)
    return item


@out_of_line
def _check_group(group: Group, frame: Frame, table: Table) -> int:
    cells = on_stack(Words).items
    version = Word(group.holder[0] + group.offset).value
    for index in range(group.count):
        guard = group.guards[index]
        status = _check_call(guard) if guard.kind == CALL else DONE if holds(guard, frame, table, cells) else STALE
        if status != DONE:
            table.broken = guard.address
            return status
    # Python 3.12 has an object's bare values in place of its dict until a guard asks for that, and reuses their memory.
    if group.is_version and version and version == Word(group.holder[0] + group.offset).value:
        group.seen = version
    return DONE


@out_of_line
def _check_distinct(table: Table) -> int:
    """Check that objects which were different in the recorded call are different now."""
    words = table.words
    checked = table.checked
    count = table.count
    for index in range(count):
        if words[index] != checked[index] and _occurrences(words[index], words, count) > 1:
            table.broken = 0
            return STALE
    for index in range(count):
        checked[index] = words[index]
    table.changed = 0
    return DONE


def _occurrences(item: Object, words: Pointer[Object], count: int) -> int:
    found = 0
    for index in range(count):
        found += words[index] == item
    return found


def holds(guard: PackedGuard, frame: Frame, table: Table, cells: Pointer[Any]) -> bool:
    """Return whether a guard of any kind but `CALL` holds. `cells` is room for three words."""
    kind = guard.kind
    if kind == SAME_ARGUMENTS:
        return (frame.slots[guard.position].object == frame.slots[guard.key].object) == (guard.expected != 0)
    holder = frame.slots[guard.position].object if kind > CALL else _object(guard.holder, frame)
    key = _object(guard.key, frame)
    if kind == FIELD:
        found = Word(holder + guard.position).value
    elif kind == INSTANCE_DICT:
        found = instance_dict(holder)
    elif kind == SUBJECT:
        found = frame.slots[guard.position].object if frame else _find_in_referent(holder, key)
    elif kind == LENGTH:
        return PyList(holder).length == guard.position
    elif kind == LOOKUP:
        found = cpython.find_in_dict(holder, key)
    elif kind == CONTAINS:
        return cpython.find_in_dict(holder, key) != 0
    elif (kind == ENTRY) | (kind == KEY):
        cells[0] = guard.position
        if not cpython.dict_next(holder, cells, cells + 1, cells + 2):
            return False
        if not _accepts(cells[1], guard.key, guard.key_class, guard.family, frame, table):
            return False
        found = cells[2] if kind == ENTRY else 0
    elif kind == ITEM:
        found = PyList(holder).items[guard.position] if guard.position < PyList(holder).length else 0
    elif kind == CLASS_ATTRIBUTE:
        found = cpython.find_in_class(holder, key)
    elif kind == CLASS_ATTRIBUTES:
        same = True
        for index in range(PyTuple(key).length):
            member = cpython.find_in_class(holder, PyTuple(key).items[index])
            same = same and member == Word(guard.expected + index * WORD).value
        return same
    elif (kind == ATTRIBUTE) | (kind == ARGUMENT_STORED):
        return _accepts_and_drops(cpython.get_attribute(holder, key), guard, frame, table)
    elif (kind == QUERY) | (kind == ARGUMENT_QUERY):
        cells[0] = holder
        collecting = cpython.pause_collector()
        found = cpython.vectorcall(key, cells, 1, 0)
        cpython.resume_collector(collecting)
        return _accepts_and_drops(found, guard, frame, table)
    elif kind == ARRAY:
        image = ArrayImage(PyBytes(_object(guard.expected, frame)).content.address)
        return PyArray(holder).descriptor.address == key and _fits(PyArray(holder), image)
    elif kind == OTHER_ARGUMENT:
        return holder != _object(guard.expected, frame)
    elif kind == ARGUMENT_TYPE:
        found = PyObject(holder).type
    elif kind == ARGUMENT_ATTRIBUTE:
        attributes = instance_dict(holder)
        found = cpython.find_in_dict(attributes, key) if attributes else 0
    else:
        found = holder
    return _accepts(found, guard.expected, guard.expected_class, guard.family, frame, table)


def _find_in_referent(reference: Object, key: Object) -> Object:
    mapping = Word(reference + REFERENTS.offset).value
    return cpython.find_in_dict(mapping, key) if mapping != STATE.none else 0


def _accepts_and_drops(found: Object, guard: PackedGuard, frame: Frame, table: Table) -> bool:
    """Compare a new reference with what a guard expects, and drop it. It may be null, with an exception set."""
    if not found:
        cpython.clear_error()
    is_stored = not (found and guard.expected_class) or PyObject(found).references > 1  # or it is about to die
    same = is_stored and _accepts(found, guard.expected, guard.expected_class, guard.family, frame, table)
    cpython.decref(found)
    return same


def _object(operand: int, frame: Frame) -> Object:
    if operand >= MAX_SLOTS:
        return Word(operand).value
    return frame.slots[operand].object if operand else 0


def _accepts(found: Object, expected: int, of_class: int, family: int, frame: Frame, table: Table) -> bool:
    if not of_class:
        return is_same(found, _object(expected, frame))
    if not found or PyObject(found).type != Word(of_class).value:
        return False
    if found != Word(expected).value:
        Word(expected).value = found
        table.changed |= family
    return True


@out_of_line
@scalar_loops
def _fits(array: PyArray, image: ArrayImage) -> bool:
    rank = image.rank
    width = image.item_bytes
    if array.flags != image.flags or array.rank != rank:
        return False
    for axis in range(rank):
        if array.sizes[axis] != image.words[axis] or array.strides[axis] != image.words[rank + axis]:
            return False
    elements = (image.words + 2 * rank).address
    if array.flags & cpython.C_CONTIGUOUS:
        return cpython.compare_bytes(array.data, elements, image.count * width) == 0
    for index in range(image.count):
        address = array.data
        rest = index
        for axis in range(rank):
            size = array.sizes[rank - 1 - axis]
            address += rest % size * array.strides[rank - 1 - axis]
            rest //= size
        if cpython.compare_bytes(address, elements + index * width, width):
            return False
    return True


@out_of_line
def instance_dict(item: Object) -> Object:
    collecting = cpython.pause_collector()
    address = cpython.instance_dict_address(item)
    cpython.resume_collector(collecting)
    return Word(address).value if address else 0


@out_of_line
def _check_call(guard: PackedGuard) -> int:
    found = cpython.vectorcall(Word(guard.holder).value, guard.key, guard.position, 0)
    if not found:
        return FAILED
    same = found == Word(guard.expected).value  # it may be dead by now, unless `key_class` marks it as kept
    same = same or (guard.key_class != 0 and _is_equal(found, Word(guard.expected).value))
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
