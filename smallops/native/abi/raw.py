"""Python's access to raw memory and to native routines. Most packages must use this rather than `ctypes`."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

Word: TypeAlias = ctypes.c_int64  # `Word.from_address(address).value` reads or writes one
UnsignedWord: TypeAlias = ctypes.c_uint64

address_of = ctypes.addressof
copy_bytes = ctypes.memmove
fill_bytes = ctypes.memset
read_bytes = ctypes.string_at
new_block = ctypes.create_string_buffer  # takes bytes, or a count of zeros; the memory is freed with the object


def words_at(address: int, count: int) -> Any:
    return (Word * count).from_address(address)


def bytes_class(count: int) -> Any:
    """Return a class whose `from_address` gives a writable buffer of `count` bytes."""
    return ctypes.c_char * count


def address_of_routine(routine: Any) -> int:
    """Return the address that a `ctypes` function calls."""
    return ctypes.cast(routine, ctypes.c_void_p).value or 0


def routine_at(address: int, parameter_count: int, returns: type = int) -> Callable[..., Any]:
    """Return a callable for a routine whose parameters are words. It `returns` an `int`, a `bool` or an `object`."""
    result: Any = {int: Word, bool: ctypes.c_bool, object: ctypes.py_object}[returns]
    return ctypes.PYFUNCTYPE(result, *[ctypes.c_void_p] * parameter_count)(address)
