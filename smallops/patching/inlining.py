"""Keeps CPython from inlining the calls of a hooked function in its evaluation loop, which would skip the hook.

Python 3.11 does that for `obj.method(x)`, and releases from 3.13 on for `__init__`. Neither does if the class has a
routine of its own in a certain slot. Python code cannot see a slot, and a subclass gets its own afresh.
"""

import functools
import sys
import types
import weakref
from typing import NamedTuple

from smallops.compiler.structs import keep_forever
from smallops.native import startup
from smallops.native.abi import python_api, raw, vectorcalls
from smallops.native.abi.function import callable_for
from smallops.native.abi.search import offset_of
from smallops.native.runtime import hooks, inlining
from smallops.native.runtime.inlining import INLINING

_ALLOCATE, _GET_ATTRIBUTE = 47, 58  # the numbers of the slots in CPython's stable ABI


class _Slot(NamedTuple):
    offset: int
    replacements: dict[int, int]  # our routine, by the one that a class written in Python usually has there


class _WithGetattr:
    def __getattr__(self, name: str) -> object:
        raise AttributeError(name)


class InliningBlocker:
    """Puts our routine in the slots of classes, and remembers which classes to restore."""

    def __init__(self) -> None:
        self._changed: dict[int, weakref.ref[type]] = {}  # by id

    def block(self, kind: type, name: str) -> None:
        """Stop the inlining of a method. Assigning a special method resets the slot, so this may be needed again."""
        is_inlined = name == "__init__" if vectorcalls.ARE_ALWAYS_HONOURED else not name.startswith("__")
        if is_inlined and (slot := slot_to_fill()) and _replace(kind, slot.offset, slot.replacements):
            self._changed[id(kind)] = weakref.ref(kind, functools.partial(self._changed.pop, id(kind)))

    def restore(self) -> None:
        while self._changed:
            if (kind := self._changed.popitem()[1]()) is not None and (slot := slot_to_fill()):
                _replace(kind, slot.offset, {ours: theirs for theirs, ours in slot.replacements.items()})


def _replace(kind: type, offset: int, replacements: dict[int, int]) -> bool:
    field = raw.Word.from_address(id(kind) + offset)
    if (routine := replacements.get(field.value)) is None:
        return False
    field.value = routine
    python_api.note_class_change(kind)  # which undoes the instructions that were specialised for it
    return True


@functools.cache
def slot_to_fill() -> _Slot | None:
    """Return the slot that this Python needs filled, if any. It may raise `ProbeError` or a compiler's error."""
    if sys.version_info >= (3, 13):
        INLINING.allocate = usual = python_api.class_slot(_WithGetattr, _ALLOCATE)
        return _Slot(_offset_of(usual), {usual: startup.load(inlining.allocate)})
    if vectorcalls.ARE_ALWAYS_HONOURED:
        return None
    INLINING.caller = keep_forever(callable_for(startup.load(inlining.call_first)))
    INLINING.method_type = id(types.MethodType)
    INLINING.intercept = startup.load(hooks.intercept)
    INLINING.with_getattr = python_api.class_slot(_WithGetattr, _GET_ATTRIBUTE)
    replacements = {
        python_api.class_slot(object, _GET_ATTRIBUTE): startup.load(inlining.look_up),
        INLINING.with_getattr: startup.load(inlining.look_up_with_getattr),
    }
    return _Slot(_offset_of(INLINING.with_getattr), replacements)


def _offset_of(routine: int) -> int:
    return offset_of("a class's slot", routine, id(_WithGetattr), type.__basicsize__)
