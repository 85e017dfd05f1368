"""The slots of a running frame: its variables, and above them the operands of its next instruction.

CPython tells an observer which instruction is next but not what it applies to, so this reads the frame itself. As with
all of CPython's structs, the fields are found by looking for known values.
"""

import functools
import sys
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from smallops.compiler.structs import WORD
from smallops.native.abi import python_api, raw
from smallops.native.abi.cpython import object_at
from smallops.native.abi.search import first, is_readable, word_at

EMPTY: object = object()  # in a slot that holds no object

# From Python 3.14 on, the low bits of a slot mark a reference that it does not own, or a bare integer.
_TAG = 0b11
_UNOWNED = 0b01
_is_unowned = getattr(sys, "_is_immortal", lambda _: False)
_Word = raw.UnsignedWord
_Words = raw.UnsignedWord * (1 << 24)
_HEADER = range(0, 16 * WORD, WORD)


class Offsets(NamedTuple):
    data: int  # in the frame object, of the pointer to the interpreter's own frame
    function: int  # in the interpreter's frame
    slots: int  # likewise


@functools.cache
def offsets() -> Offsets:
    """Find the layout of frames. Raise `ProbeError` if it is not a known one."""

    def search(marker: object) -> Offsets:
        def holds(base: int, item: object) -> Any:
            return lambda offset: is_readable(base + offset) and word_at(base + offset) & ~_TAG == id(item)

        def leads_to_code(offset: int) -> bool:
            return any(map(holds(word_at(frame + offset), search.__code__), _HEADER))

        frame = id(sys._getframe())  # holding the frame would make a cycle that keeps the callers' variables alive
        data = first("a frame's data", range(object.__basicsize__, FrameType.__basicsize__, WORD), leads_to_code)
        base = word_at(frame + data)
        function = first("a frame's function", _HEADER, holds(base, search))
        return Offsets(data, function, first("a frame's variables", _HEADER, holds(base, marker)))

    return search(object())


class Slots:
    """A view of a frame that is running. Only a variable, or an operand that `bytecode` locates, may be read."""

    __slots__ = ("_data", "_words")

    def __init__(self, frame: FrameType) -> None:
        data, _, slots = offsets()
        self._data = _Word.from_address(id(frame) + data).value
        self._words = _Words.from_address(self._data + slots)

    @property
    def function(self) -> FunctionType:
        return object_at(_Word.from_address(self._data + offsets().function).value & ~_TAG)

    def __getitem__(self, index: int) -> Any:
        word = self._words[index]
        return object_at(word & ~_TAG) if word > _TAG and word & _TAG <= _UNOWNED else EMPTY

    def class_address(self, index: int) -> int:
        """Return the address of the class of a slot's object, or 0. This takes no reference, so it may have died."""
        word = self._words[index]
        is_object = word > _TAG and word & _TAG <= _UNOWNED
        return word_at((word & ~_TAG) + object.__basicsize__ - WORD) if is_object else 0

    def read(self, start: int, end: int) -> list[Any]:
        words = self._words[start:end]
        return [object_at(word & ~_TAG) if word > _TAG and word & _TAG <= _UNOWNED else EMPTY for word in words]

    def __setitem__(self, index: int, value: object) -> None:
        """Replace an operand of the instruction that is about to run."""
        old = self._words[index]
        python_api.incref(id(value))
        self._words[index] = id(value) | _is_unowned(value)
        if not old & _TAG:
            python_api.decref(old)


class ReadOnlySlots(Slots):
    """Slots whose operands cannot be replaced, for a call that must now run as written."""

    __slots__ = ()

    def __setitem__(self, index: int, value: object) -> None:
        pass
