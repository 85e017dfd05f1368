"""Gives a class a native finalizer, which Python calls as an instance dies, and which may revive it."""

import gc

from smallops.compiler.primitives import compiled
from smallops.compiler.structs import WORD, Object, Struct
from smallops.native.abi import python_api, raw
from smallops.native.abi.search import expect, offset_of, word_at

FINALIZED = 1  # a bit of the garbage collector's word, which lies just before an object
_TP_FINALIZE = 80  # the number of the slot


class CollectorLink(Struct):
    word: int


@compiled
def rearm(item: Object) -> None:
    """Have a revived object's finalizer called again. Python calls it only once."""
    CollectorLink(item - WORD).word &= ~FINALIZED


def is_installed(kind: type) -> bool:
    """Return whether a class has any finalizer."""
    return bool(python_api.class_slot(kind, _TP_FINALIZE))


def install(kind: type, address: int) -> None:
    """Make a routine a class's finalizer. Raise `ProbeError` if the slot or the `FINALIZED` bit is not found."""
    revived: list[object] = []

    class Trial:
        def __del__(self) -> None:
            revived.append(self)

    offset = offset_of("a class's finalizer", python_api.class_slot(Trial, _TP_FINALIZE), id(Trial), type.__basicsize__)
    was_clear = not word_at(id(trial := Trial()) - WORD) & FINALIZED
    del trial
    expect(was_clear and gc.is_finalized(revived[0]) and word_at(id(revived[0]) - WORD) & FINALIZED, "a finalizer")
    raw.Word.from_address(id(kind) + offset).value = address
