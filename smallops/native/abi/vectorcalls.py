"""The `vectorcall` field of a Python function, which holds the routine that its calls go to.

Python 3.11 ignores the field in a plain call from Python code. It honours it in any other, as `f(*args)` is.
"""

import ctypes
from collections.abc import Callable
from types import FunctionType

from smallops.native.abi.search import expect, offset_of

routine_of = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(("PyVectorcall_Function", ctypes.pythonapi))

_SETTER = "PyFunction_SetVectorcall"  # it also undoes the instructions that were specialised for the function
ARE_ALWAYS_HONOURED = hasattr(ctypes.pythonapi, _SETTER)


def usual_routine() -> int:
    """Return the interpreter's own routine, which runs any function as written, whatever its field holds."""
    return routine_of(lambda: None)


def set_routine(function: Callable[..., object], routine: int) -> None:
    expect(type(function) is FunctionType, "a Python function")
    if ARE_ALWAYS_HONOURED:
        ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int64)((_SETTER, ctypes.pythonapi))(function, routine)
    else:
        offset = offset_of("a function's `vectorcall`", routine_of(function), id(function), FunctionType.__basicsize__)
        ctypes.c_int64.from_address(id(function) + offset).value = routine
