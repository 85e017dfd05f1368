"""The words through which a recording's guards and steps come to the program's objects.

Whatever the program drops must die, so an object's word is one of three sorts:

- *Followed*, for a container, a tensor, an array or a Python object that a guard finds. That guard stores in the word
  whichever one is there now, and the guards after it check that one. So the recording relies on the way to it, and not
  on its address.
- *Watched*, for one that a weak reference can watch, or that lives as long as such a one. Its death breaks a guard.
- *Kept* alive, for the rest, which is mostly numbers, strings and the objects of libraries.
"""

import array
import functools
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import numpy as np
import torch

from smallops.compiler.structs import WORD
from smallops.dispatch.values import TENSOR_TYPES
from smallops.graph.references import Reference
from smallops.native.abi import raw
from smallops.native.abi.cpython import object_at
from smallops.native.runtime import guards as native
from smallops.observer import objects
from smallops.observer.libraries import is_library_namespace

_KEEPING_THEIR_PARTS = (types.FunctionType, objects.CACHED_FUNCTION, type, types.ModuleType)
_WRAPPERS = (types.CellType, property, staticmethod, classmethod, objects.CACHE_ENTRY)
_FOLLOWED = {*TENSOR_TYPES, *objects.DICT_VIEWS, *_WRAPPERS}


class Table:
    """A word for each object. Add them in the order in which the guards are checked, and then call `close`.

    Attributes:
        dead: A list that gains an item when a watched object dies.
        address: The address of its `native.runtime.guards.Table`.
    """

    def __init__(self, capacity: int, reached: Collection[int], owners: Mapping[int, object]) -> None:
        """`reached` has the ids of the objects that the guards find, and `owners` what some others are part of."""
        self.dead: list[object] = []
        self._reached = reached
        self._owners = owners
        self._words = array.array("q", bytes(2 * capacity * WORD))
        self._header = raw.new_block(native.Table.nbytes)
        self.address = raw.address_of(self._header)
        self._start = self._words.buffer_info()[0]
        self._record = cast(Any, native.Table(self.address))
        self._record.words = self._start
        self._record.checked = self._start + capacity * WORD
        self._indices: dict[int, int] = {}  # by id
        self._followed: dict[int, int] = {}  # by index, the family of each: see `native.PackedGuard`
        self._kept: dict[int, object] = {}  # by index
        self._watches: dict[int, weakref.ref[Any]] = {}

    def has(self, item: object) -> bool:
        return id(item) in self._indices

    def family_of(self, item: object) -> int:
        """Return the family of an object's word, or zero if it is not followed."""
        return self._followed.get(self._indices.get(id(item), -1), 0)

    def follow(self, item: object, family: int) -> None:
        self._followed[self._add(item)] = family

    def cell_of(self, item: object) -> int:
        """Return the address of an object's word. If it has none yet, it is watched or kept."""
        if (index := self._indices.get(id(item))) is None:
            self._hold(index := self._add(item), item)
        return self._start + index * WORD

    def keep(self, item: object) -> int:
        """Like `cell_of`, for an object that may be the recording's own."""
        if id(item) not in self._indices:
            self._kept[self._add(item)] = item
        return self.cell_of(item)

    def addresses(self) -> bytes:
        return self._words.tobytes()

    def replace(self, cell: int, item: object) -> None:
        """Put another object in a kept object's word, and keep that instead."""
        index = (cell - self._start) // WORD
        self._words[index] = self._words[len(self._words) // 2 + index] = id(item)
        self._kept[index] = item

    def held(self) -> list[object]:
        """Return the objects that are kept, and the arrays that are watched. The program could notice either."""
        watched = (each() for each in self._watches.values())
        return [*self._kept.values(), *(each for each in watched if issubclass(type(each), np.ndarray))]

    def close(self, references: Collection[Reference], refresh: Callable[[int], Any]) -> None:
        """Have references reach their objects through the table. `refresh` checks the guards to get a followed one."""
        items = [each.get() for each in references]
        for reference, item in zip(references, items, strict=True):
            reference.cell = self.cell_of(item)
            index = self._indices[id(item)]
            reference.is_kept = index in self._kept
            if index in self._followed:
                reference.get = functools.partial(refresh, reference.cell)
            elif not reference.is_kept:
                reference.get = self._watches.get(index) or functools.partial(_if_alive, self.dead, id(item))
        self._record.count = len(self._indices)
        self._indices = {}
        self._reached = ()
        self._owners = {}

    def dead_cell(self) -> int:
        """Return the address of the word of the first watched object that has died."""
        return next(self._start + index * WORD for index, watch in self._watches.items() if watch() is None)

    def _add(self, item: object) -> int:
        index = self._indices[id(item)] = len(self._indices)
        self._words[index] = self._words[len(self._words) // 2 + index] = id(item)
        return index

    def _hold(self, index: int, item: object) -> None:
        if (kind := type(item)) is str:  # by far the commonest
            self._kept[index] = item
            return
        owner = self._owners.get(id(item))
        is_the_programs = id(item) in self._reached or owner is not None
        if is_the_programs and can_be_watched(kind):
            self._watches[index] = weakref.ref(item, self.dead.append)
        elif kind in (dict, types.CellType) and issubclass(type(owner), _KEEPING_THEIR_PARTS):
            self.cell_of(owner)
        else:
            self._kept[index] = item


def can_be_watched(kind: type) -> bool:
    """Return whether a weak reference may watch a class's objects. On a tensor, one would break `swap_tensors`."""
    return bool(objects.weak_list_offset(kind)) and not issubclass(kind, torch.Tensor)


def can_be_followed(item: Any) -> bool:
    """Return whether all that a recording relies on in an object has a guard, so that another like it will do."""
    kind = type(item)
    if kind in objects.PLAIN_ATOMS:
        return False
    if issubclass(kind, dict):
        return not (is_library_namespace(item) or objects.hides_state(kind))
    if issubclass(kind, tuple):
        return not all(map(_is_constant, tuple.__iter__(item)))
    return issubclass(kind, list | np.ndarray) or kind in _FOLLOWED or objects.has_only_attributes(kind)


def _is_constant(item: Any) -> bool:
    kind = type(item)
    if kind is tuple:
        return all(map(_is_constant, item))
    return kind in objects.PLAIN_ATOMS or (kind is type and not objects.can_change(item))


def _if_alive(dead: list[object], address: int) -> object:
    return None if dead else object_at(address)
