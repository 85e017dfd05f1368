"""The native routine behind every `kernel`: it finds the overload for a call's form, and calls that."""

from smallops.compiler.primitives import call_address, on_stack, out_of_line, scalar_loops, to_bits
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi import cpython, libtorch, tags
from smallops.native.abi.cpython import PyArray, PyBytes, PyFloat, PyList, PyObject, PyTuple, PyType, hold, release
from smallops.native.abi.jit import SEEDING, JitFunction, JitOverload, JitVersion
from smallops.native.abi.plan import DECLINED, DONE, Frame, Slot
from smallops.native.abi.state import STATE
from smallops.native.runtime import guards, pool
from smallops.native.runtime.jit import arrays, forms, seeds
from smallops.native.runtime.memory import Bytes
from smallops.native.runtime.signature import read_thread
from smallops.native.runtime.tuples import tuple_of
from smallops.native.runtime.turns import let_others_run

_FOR_PYTHON = 1  # in place of a result: no object has that address


def call(function: JitFunction, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Make a call of a kernel, as a CPython vectorcall function."""
    count &= cpython.ARGUMENT_COUNT
    result = _attempt(function, arguments, count, keywords)
    if result != _FOR_PYTHON:
        return result
    method = cpython.new_method(function.in_python, function.address)
    result = cpython.vectorcall(method, arguments, count, keywords) if method else 0
    cpython.decref(method)
    return result


def call_overload(declined: Object, arguments: Pointer[Object], count: int) -> Object:
    """Call an overload with some arguments and a key, and count no writes. This is a builtin for Python."""
    frame = on_stack(Frame)
    overload = JitOverload(arguments[0])
    if not (forms.read_positional(frame, arguments + 1, count - 2) and forms.matches(frame, overload.form)):
        hold(declined)
        return declined
    frame.inference = libtorch.thread_state().modes & STATE.inference_bit != 0
    return _run(overload, frame, count - 2, to_bits(PyFloat(arguments[count - 1]).value))


def current_version(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """Return a kernel's version, or None if that is outdated. This is a builtin for Python."""
    version = JitVersion(JitFunction(arguments[0]).version)
    found = version.address if _is_current(version) else STATE.none
    hold(found)
    return found


def require_current(version: Object) -> int:
    """Decline unless a version is current. This is the first step of a `vectorize` op's plan."""
    return DONE if JitVersion(version).guards.address and _is_current(JitVersion(version)) else DECLINED


def _is_current(version: JitVersion) -> bool:
    if not version:
        return False
    return guards.check(Frame(0), version.guards[0], version.guards[1], version.guards[2]) == DONE


@out_of_line  # so that the frame is off the stack before Python gets the call
@scalar_loops
def _attempt(function: JitFunction, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    let_others_run()
    thread = read_thread()
    version = JitVersion(function.version)
    frame = on_stack(Frame)
    if thread < 0 or not _is_current(version) or not forms.bind(version, arguments, count, keywords, frame):
        return _FOR_PYTHON
    count = PyTuple(version.names).length
    overload = _find(version, frame) if forms.read(frame, count, thread & tags.GRAD) else JitOverload(0)
    frame.inference = thread & tags.INFERENCE != 0
    if not overload or not _may_write(overload, frame):
        return _FOR_PYTHON
    key = 0
    if overload.draws and seeds.keyed(overload.generators):
        key = call_address(SEEDING.draw_key, SEEDING.source) if SEEDING.draw_key else seeds.NO_KEY
    if key == seeds.NO_KEY:
        return _FOR_PYTHON
    for index in range(frame.argument_end):
        slot = frame.slots[index]
        if slot.impl and slot.impl.counter:
            slot.impl.counter.version += _is_written(overload, slot)
    hold(overload.address)  # Python may run, and replace the version
    result = _run(overload, frame, count, key)
    release(overload.address)
    return result


@scalar_loops
def _find(version: JitVersion, frame: Frame) -> JitOverload:
    overloads = PyList(version.overloads)
    for index in range(overloads.length):
        if forms.matches(frame, JitOverload(overloads.items[index]).form):
            return JitOverload(overloads.items[index])
    return JitOverload(0)


def _is_written(overload: JitOverload, slot: Slot) -> int:
    return Bytes(PyBytes(overload.written).content.address).items[slot.parameter]


@scalar_loops
def _may_write(overload: JitOverload, frame: Frame) -> bool:
    """Return False if the call would write to an inference tensor outside inference mode."""
    for index in range(0 if frame.inference else frame.argument_end):
        slot = frame.slots[index]
        if slot.impl and slot.impl.keys != STATE.keys[0].tensor and _is_written(overload, slot):
            return False
    return True


@scalar_loops
def _run(overload: JitOverload, frame: Frame, count: int, key: int) -> Object:
    collecting = cpython.pause_collector()  # a finalizer could change the tensors
    arguments = _arguments(overload, frame, count)
    if not overload.shells:
        cpython.resume_collector(collecting)
    result = with_key(overload.entry_point, arguments, overload.generators, key) if arguments else 0
    if result and result != STATE.none:
        result = _converted(overload, result, frame)
    if overload.shells:
        for index in range(frame.argument_end):
            if frame.slots[index].impl and PyList(overload.shells).items[index] != STATE.none:
                arrays.park(PyArray(PyList(overload.shells).items[index]))
        cpython.resume_collector(collecting)
    cpython.decref(arguments)
    if result and pool.needs_tidying():
        pool.tidy()
    return result


def with_key(entry_point: Object, arguments: Object, generators: int, key: int) -> Object:
    """Call Numba's code, with any `generators` that it uses in the state for a key."""
    if not generators:
        return cpython.call(entry_point, arguments, 0)
    saved = on_stack(seeds.Saved)
    seeds.enter(saved, generators, key)
    result = cpython.call(entry_point, arguments, 0)
    seeds.leave(saved, generators)
    return result


@scalar_loops
def _arguments(overload: JitOverload, frame: Frame, count: int) -> Object:
    """Return the tuple that Numba's code takes, or null. Items lie after their sequences, so this goes backwards."""
    made = frame.temporary
    for index in range(frame.argument_end - 1, -1, -1):
        slot = frame.slots[index]
        if slot.impl:
            made[index] = _array(overload, slot, index)
        elif slot.end == forms.NOT_A_SEQUENCE:
            hold(slot.object)
            made[index] = slot.object
        else:
            made[index] = tuple_of(made + slot.data, slot.end)
    return tuple_of(made, count)


@scalar_loops
def _array(overload: JitOverload, slot: Slot, index: int) -> Object:
    """Return a new reference to an array on the memory of a slot's tensor, or null."""
    shell = PyList(overload.shells).items[index] if overload.shells else STATE.none
    if shell != STATE.none:
        for dim in range(slot.impl.rank):
            PyArray(shell).sizes[dim] = slot.impl.sizes[dim]
        arrays.point(PyArray(shell), slot.data, slot.impl.strides, STATE.itemsizes[slot.impl.dtype & 0xFF])
        hold(shell)
        return shell
    array = arrays.new_view(slot, _is_written(overload, slot))
    if array and overload.shells:
        hold(array)
        release(STATE.none)
        PyList(overload.shells).items[index] = array
    elif array:
        hold(slot.object)
        cpython.set_array_base(array, slot.object)
    return array


@scalar_loops
def _converted(overload: JitOverload, result: Object, frame: Frame) -> Object:
    """Take over a result, and return it with tensors for its arrays, or null. Numba has just made any tuple."""
    if overload.convert:
        frame.temporary[0] = result
        converted = cpython.vectorcall(overload.convert, frame.temporary, 1, 0)
        release(result)
        return converted
    if not PyType(PyObject(result).type).flags & cpython.TUPLE_SUBCLASS:
        return _with_tensor(result, frame)
    items = PyTuple(result).items
    for index in range(PyTuple(result).length):
        items[index] = _with_tensor(items[index], frame)
        if not items[index]:
            release(result)
            return 0
    return result


def _with_tensor(item: Object, frame: Frame) -> Object:
    """Take over an object. Return it, or a tensor if it is an array, or null."""
    if PyObject(item).type != STATE.array_type:
        return item
    tensor = arrays.new_tensor(PyArray(item), frame)
    release(item)
    return tensor
