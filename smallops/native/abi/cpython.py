"""CPython's and NumPy's objects and functions, as native code sees them. `probe` finds the offsets."""

import _ctypes
from collections.abc import Callable
from typing import Annotated, Any

from smallops.compiler.primitives import compiled, external
from smallops.compiler.structs import Float32, Inline, Int32, Object, Pointer, Struct, UInt8, UInt32


class PyObject(Struct):
    references: UInt32
    type: Object


class PyFloat(Struct):
    value: float


class PyBytes(Struct):
    content: Annotated[Pointer[int], Inline(1)]


class PyTuple(Struct):
    length: int
    items: Annotated[Pointer[Object], Inline(1)]


class PyList(Struct):
    length: int
    items: Pointer[Object]


class PyDict(Struct):
    length: int


class PySlice(Struct):
    items: Annotated[Pointer[Object], Inline(3)]  # start, stop and step


class PyDescriptor(Struct):
    """A NumPy dtype. Equal ones need not be one object: each pickle has its own."""

    byte_order: UInt8
    number: Int32


class PyArray(Struct):
    """A NumPy array."""

    data: int
    rank: Int32
    sizes: Pointer[int]
    strides: Pointer[int]  # in bytes
    descriptor: PyDescriptor
    flags: Int32


class NumpyScalar(Struct):
    int64: int
    float32: Float32
    float64: float


class PyType(Struct):
    flags: UInt32


class PyThread(Struct):
    """A thread's state. The levels are those of Python's recursion."""

    levels_left: Int32
    max_levels: Int32


INLINE_VALUES = 1 << 2  # a type flag, like the next four
HAVE_VECTORCALL = 1 << 11
METHOD_DESCRIPTOR = 1 << 17  # an instance is called with `self` as its first argument, and is never bound
TUPLE_SUBCLASS = 1 << 26
DICT_SUBCLASS = 1 << 29
IMMORTAL = 1 << 29  # CPython may give a reference count above this a meaning of its own
C_CONTIGUOUS, F_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x2, 0x100, 0x400  # array flags
BIG_ENDIAN = ord(">")
EQUAL = 2  # `Py_EQ`, for `compare`
ARGUMENT_COUNT = (1 << 63) - 1  # a mask for a vectorcall's count, whose top bit is a flag

incref = external("Py_IncRef")  # these two accept null
decref = external("Py_DecRef")
release_lock = external("PyThread_release_lock")
acquire_lock_timed = external("PyThread_acquire_lock_timed", Int32)
add_pending_call = external("Py_AddPendingCall", Int32)  # it needs no GIL, and returns non-zero on failure
make_pending_calls = external("Py_MakePendingCalls", Int32)
vectorcall = external("PyObject_Vectorcall", Object)
call = external("PyObject_Call", Object)
compare = external("PyObject_RichCompareBool", Int32)
is_true = external("PyObject_IsTrue", Int32)
dict_get = external("PyDict_GetItem", Object)
find_in_dict = external("PyDict_GetItemWithError", Object)  # quicker, for a key whose hash cannot fail
find_in_class = external("_PyType_Lookup", Object)  # it searches the bases too
instance_dict_address = external("_PyObject_GetDictPtr", int)
dict_next = external("PyDict_Next", Int32)
get_attribute = external("PyObject_GenericGetAttr", Object)
set_attribute = external("PyObject_GenericSetAttr", Int32)  # returns non-zero on failure
error_matches = external("PyErr_ExceptionMatches", Int32)
clear_error = external("PyErr_Clear")
int_value = external("PyLong_AsLongLongAndOverflow", int)
int_bits = external("PyLong_AsUnsignedLongLongMask", int)
hash_of = external("PyObject_Hash", int)
list_append = external("PyList_Append", Int32)  # returns non-zero on failure
new_bytes = external("PyBytes_FromStringAndSize", Object)
new_int = external("PyLong_FromLongLong", Object)
new_float = external("PyFloat_FromDouble", Object)
new_bool = external("PyBool_FromLong", Object)
new_list = external("PyList_New", Object)
new_tuple = external("PyTuple_New", Object)
new_named_tuple = external("PyStructSequence_New", Object)
bytes_in = external("PyByteArray_AsString", int)
raise_error = external("PyErr_SetObject")
malloc = external("PyMem_RawMalloc", int)
free = external("PyMem_RawFree")
compare_bytes = external("memcmp", Int32)
pause_collector = external("PyGC_Disable", Int32)  # returns whether it was on, for `resume_collector`
_enable_collector = external("PyGC_Enable")
current_interpreter = external("PyInterpreterState_Get", int)
first_thread = external("PyInterpreterState_ThreadHead", int)
next_thread = external("PyThreadState_Next", int)
track = external("PyObject_GC_Track")
untrack = external("PyObject_GC_UnTrack")
current_thread = external("PyThreadState_Get", PyThread)
recursion_limit = external("Py_GetRecursionLimit", Int32)
mute_tracing = external("PyThreadState_EnterTracing")
unmute_tracing = external("PyThreadState_LeaveTracing")
release_gil = external("PyEval_SaveThread", PyThread)
take_gil = external("PyEval_RestoreThread")
ensure_gil = external("PyGILState_Ensure", Int32)  # for a thread that may or may not have it
restore_gil = external("PyGILState_Release")
is_initialized = external("Py_IsInitialized", Int32)
get_local = external("PyThread_tss_get", int)
set_local = external("PyThread_tss_set", Int32)  # returns non-zero on failure
routine_of = external("PyVectorcall_Function", int)
new_method = external("PyMethod_New", Object)
method_function = external("PyMethod_Function", Object)  # these three return borrowed references
method_self = external("PyMethod_Self", Object)
current_frame = external("PyEval_GetFrame", Object)
frame_code = external("PyFrame_GetCode", Object)
frame_offset = external("PyFrame_GetLasti", Int32)
bytecode_of = external("PyCode_GetCode", Object)

new_array = external("PyArray_NewFromDescr", Object)  # each of these two steals a reference
set_array_base = external("PyArray_SetBaseObject", Int32)
NUMPY_API = {new_array: 94, set_array_base: 282}  # their indices in NumPy's table of functions, which never change


@compiled
def hold(item: Object) -> None:
    """Add a reference to an object. Unlike `incref`, this is inlined and does not accept null."""
    if PyObject(item).references < IMMORTAL:
        PyObject(item).references += 1
    else:
        incref(item)


@compiled
def release(item: Object) -> None:
    """Drop a reference to an object. Unlike `decref`, this is inlined and does not accept null."""
    if 1 < PyObject(item).references < IMMORTAL:
        PyObject(item).references -= 1
    else:
        decref(item)


@compiled
def resume_collector(was_on: int) -> None:
    if was_on:
        _enable_collector()


object_at: Callable[[Object], Any] = _ctypes.PyObj_FromPtr
