"""What `accelerate` puts in a class's slots, so that calls of its methods reach their hooks.

Python 3.11 runs `obj.method(x)` within its own loop, unless the lookup gives something other than a Python function.
"""

import dis

from smallops.compiler.primitives import call_address, out_of_line
from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyBytes, PyObject, release
from smallops.native.runtime.hooks import hook_of, method_for
from smallops.native.runtime.memory import Bytes
from smallops.native.runtime.signature import is_debugged

_LOAD_METHOD = dis.opmap.get("LOAD_METHOD", -1)


class Inlining(Struct):
    allocate: int  # the C function that is usually in `tp_alloc`
    with_getattr: int  # the C function in `tp_getattro` of a class that has a `__getattr__`
    method_type: Object
    intercept: int  # the address of `hooks.intercept`
    caller: Object  # a callable whose routine is `call_first`


INLINING = Inlining.singleton()


def allocate(kind: Object, count: int) -> Object:
    """Allocate as usual. CPython inlines `__init__` only while `tp_alloc` holds the usual routine itself."""
    return call_address(INLINING.allocate, kind, count)


def look_up(instance: Object, name: Object) -> Object:
    return _not_inlined(cpython.get_attribute(instance, name))


def look_up_with_getattr(instance: Object, name: Object) -> Object:
    return _not_inlined(call_address(INLINING.with_getattr, instance, name))


def call_first(caller: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Call the first argument with the others. This is a CPython vectorcall function."""
    return cpython.vectorcall(arguments[0], arguments + 1, (count & cpython.ARGUMENT_COUNT) - 1, keywords)


def _not_inlined(found: Object) -> Object:
    if not found or PyObject(found).type != INLINING.method_type:
        return found
    function = cpython.method_function(found)
    if cpython.routine_of(function) != INLINING.intercept or not _is_hot_and_unseen(function, found):
        return found
    wrapped = cpython.new_method(INLINING.caller, found)
    release(found)
    return wrapped


@out_of_line
def _is_hot_and_unseen(function: Object, bound: Object) -> bool:
    """Return whether a bound method is hot, and the program could not notice a wrapper around it.

    What `LOAD_METHOD` gives goes straight to a call. Only a trace function, such as the observer, could see it.
    """
    hook = hook_of(function)
    if not (hook and method_for(hook, cpython.method_self(bound))) or is_debugged():
        return False
    frame = cpython.current_frame()
    if not frame:
        return False
    code = cpython.frame_code(frame)
    offset = cpython.frame_offset(frame)
    bytecode = cpython.bytecode_of(code)
    release(code)
    if not bytecode:
        cpython.clear_error()
        return False
    is_unseen = offset >= 0 and Bytes(PyBytes(bytecode).content.address).items[offset] == _LOAD_METHOD
    release(bytecode)
    return is_unseen
