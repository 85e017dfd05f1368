"""Gives a class a native finalizer, which Python calls as an instance dies, and which may revive it."""

import ctypes
import gc

from smallops.compiler.primitives import compiled
from smallops.compiler.structs import WORD, Object, Struct
from smallops.native.abi.search import expect, offset_of, word_at

FINALIZED = 1  # a bit of the word before an object

_TP_FINALIZE = 80  # the number of the slot
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))


class CollectorLink(Struct):
    word: int


@compiled
def rearm(item: Object) -> None:
    """Have a revived object's finalizer called again. Python calls it only once."""
    CollectorLink(item - WORD).word &= ~FINALIZED


def has_one(kind: type) -> bool:
    return bool(_slot_of(kind, _TP_FINALIZE))


def install(kind: type, address: int) -> None:
    """Raise `ProbeError` unless Python keeps the slot and the bit where they are looked for."""
    revived: list[object] = []

    class Trial:
        def __del__(self) -> None:
            revived.append(self)

    offset = offset_of("a class's finalizer", _slot_of(Trial, _TP_FINALIZE), id(Trial), type.__basicsize__)
    was_clear = not word_at(id(trial := Trial()) - WORD) & FINALIZED
    del trial
    expect(was_clear and gc.is_finalized(revived[0]) and word_at(id(revived[0]) - WORD) & FINALIZED, "a finalizer")
    ctypes.c_int64.from_address(id(kind) + offset).value = address
