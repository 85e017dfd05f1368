"""One thing that a recording relies on, as Python checks it and as `native.replay` does."""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from smallops.native import replay

ABSENT = object()
_FLOATS, _BY_VALUE = (float, np.float32, np.float64), (int, str, bytes, np.int64)
_next_entry = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyDict_Next", ctypes.pythonapi)
)


class Guard(NamedTuple):
    kind: int
    holder: Any = None
    key: Any = None
    position: int = 0
    expected: Any = None
    name: str = ""  # of the variable or attribute through which the holder was found

    def holds(self) -> bool:
        """Check a guard that is not about the arguments."""
        if self.kind in (replay.DICT_LENGTH, replay.LIST_LENGTH):
            return len(self.holder) == self.position
        if self.kind == replay.TYPE:
            found: Any = type(self.holder)
        elif self.kind == replay.ATTRIBUTE:
            found = attribute(self.holder, self.key)
        elif self.kind == replay.ITEM:
            found = self.holder[self.position] if self.position < len(self.holder) else ABSENT
        else:
            found = dict.get(self.holder, self.key, ABSENT)
        return same(found, self.expected)

    def words(self) -> list[int]:
        """Return a `native.replay.Guard`. It is valid while this guard lives."""
        if self.kind == replay.SAME_ARGUMENTS:
            return [self.kind, 0, self.key, self.position, self.expected]
        expected = 0 if self.expected is ABSENT else id(self.expected)
        return [self.kind, id(self.holder), id(self.key), self.position, expected]


def same(found: Any, expected: Any) -> bool:
    """Return whether one value can stand for another. Zeros of two signs are equal, but cannot."""
    if found is expected or type(found) is not type(expected):
        return found is expected
    if type(found) in _FLOATS:
        return struct.pack("d", found) == struct.pack("d", expected)
    return type(found) in _BY_VALUE and found == expected


def attribute(holder: object, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # the second is an empty cell's
        return ABSENT


def entries(mapping: dict[Any, Any]) -> Iterator[tuple[int, Any, Any]]:
    """Yield each key and value with the position from which CPython's iteration finds it at once."""
    position = ctypes.c_ssize_t(0)
    for key, value in list(dict.items(mapping)):
        yield position.value, key, value
        _next_entry(mapping, ctypes.addressof(position), None, None)
