"""The functions of CPython's C API that smallops' Python calls. Native code has its own list, in `cpython`."""

import ctypes
from ctypes import c_int, c_size_t, py_object
from typing import Any

from smallops.native.abi.search import expect

_Address = ctypes.c_void_p


def _function(name: str, returns: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


incref = _function("Py_IncRef", None, _Address)
decref = _function("Py_DecRef", None, _Address)

current_interpreter = _function("PyInterpreterState_Get", _Address)
current_thread_state = _function("PyThreadState_Get", _Address)
_first_thread_state = _function("PyInterpreterState_ThreadHead", _Address, _Address)
_next_thread_state = _function("PyThreadState_Next", _Address, _Address)
suspend_tracing = _function("PyThreadState_EnterTracing", None, _Address)
resume_tracing = _function("PyThreadState_LeaveTracing", None, _Address)
set_thread_local = _function("PyThread_tss_set", c_int, _Address, _Address)
new_lock = _function("PyThread_allocate_lock", c_size_t)
acquire_lock = ctypes.CFUNCTYPE(c_int, c_size_t, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))  # without the GIL
release_lock = _function("PyThread_release_lock", None, c_size_t)
add_pending_call = _function("Py_AddPendingCall", c_int, c_size_t, c_size_t)
make_pending_calls = _function("Py_MakePendingCalls", c_int)
start_thread = _function("PyThread_start_new_thread", ctypes.c_ulong, c_size_t, c_size_t)

class_slot = _function("PyType_GetSlot", c_size_t, py_object, c_int)
new_class = _function("PyType_FromSpec", py_object, _Address)
note_class_change = _function("PyType_Modified", None, py_object)
find_in_class = _function("_PyType_Lookup", c_size_t, c_size_t, c_size_t)
instance_dict = _function("PyObject_GenericGetDict", py_object, py_object, _Address)
instance_dict_address = _function("_PyObject_GetDictPtr", c_size_t, py_object)
next_dict_entry = _function("PyDict_Next", c_int, py_object, _Address, _Address, _Address)

new_builtin = _function("PyCFunction_NewEx", py_object, _Address, _Address, _Address)
routine_of_builtin = _function("PyCFunction_GetFunction", c_size_t, py_object)
self_of_builtin = _function("PyCFunction_GetSelf", _Address, py_object)
flags_of_builtin = _function("PyCFunction_GetFlags", c_int, py_object)
capsule_pointer = _function("PyCapsule_GetPointer", c_size_t, py_object, _Address)


def is_only_thread() -> bool:
    """Return whether no other thread may run Python. `sys._current_frames` can deadlock with a thread's start."""
    own = current_thread_state()
    return _first_thread_state(current_interpreter()) == own and not _next_thread_state(own)


def new_thread_local() -> int:
    """Return the key of a new thread-local word."""
    key = _function("PyThread_tss_alloc", _Address)()
    expect(key and _function("PyThread_tss_create", c_int, _Address)(key) == 0, "a thread-local variable")
    return key


def add_dict_watcher(routine: int) -> int:
    """Return the number of a new watcher. It needs Python 3.12, and raises `RuntimeError` if none is left."""
    return ctypes.pythonapi.PyDict_AddWatcher(_Address(routine))


def watch_dict(watcher: int, mapping: dict[Any, object]) -> None:
    ctypes.pythonapi.PyDict_Watch(watcher, py_object(mapping))
