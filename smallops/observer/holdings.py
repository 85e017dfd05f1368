"""What a capture notes about the objects that it finds, so that the recording need not keep them alive."""

import enum
import gc
import json
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.graph.references import Reference
from smallops.observer.objects import CACHE_ENTRY, CACHED_FUNCTION, PLAIN_ATOMS, has_instance_dict, weak_list_offset
from smallops.torch_internals import LEAF_SPEC

_MAX_SEARCHED = 20_000  # objects
_MUST_NOT_BE_KEPT = (torch.nn.Module, torch.Tensor, np.ndarray, np.void)
_CODE: Any = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, classmethod, staticmethod, property),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(np.ufunc, type(np.sum), CACHED_FUNCTION, type(json.JSONDecoder().scan_once)),  # type: ignore[attr-defined]
)
_HOLDING_NOTHING: Any = (weakref.ref, *weakref.ProxyTypes, np.dtype, enum.Enum)
_CONTAINERS = (dict, list, types.CellType, CACHE_ENTRY)


class Holdings:
    """How a recording depends on each of the program's objects. A `Table` is made from this. Each dict is by id.

    Attributes:
        references: The graph's references to objects.
        owners: For an object that is part of another for life, that other.
        fixed: The objects for which no other will do, since the call comes to them unguarded or takes their `id`.
        compared: The objects whose identity the call has compared with that of others.
    """

    def __init__(self, source_of: Callable[[object], str]) -> None:
        self._source_of = source_of
        self.references: dict[int, Reference] = {}
        self.owners: dict[int, object] = {}
        self.fixed: dict[int, object] = {}
        self.compared: dict[int, object] = {}
        self._is_refused = False

    def refer(self, item: object) -> Reference:
        if id(item) not in self.references:
            self.references[id(item)] = Reference(item, self._source_of(item))
        return self.references[id(item)]

    def keep(self, item: object) -> None:
        """Note that the graph holds this very object, as it holds the keys of dicts."""
        self.check([item])
        self.fixed[id(item)] = item

    def let_go(self) -> None:
        """Empty the references that no table serves. A graph has cycles, so it would outlast the call."""
        for reference in self.references.values():
            if self._is_refused or not reference.cell:
                reference.get = lambda: None

    def check(self, kept: list[object]) -> None:
        """Raise `UnrecordableError` if the program could tell that a recording keeps some objects alive."""
        if name := self._what_would_stay_alive(kept):
            self._is_refused = True
            raise UnrecordableError(Code.KEEPS_ALIVE, f"a recording of it would keep {name} alive")

    def _what_would_stay_alive(self, kept: list[object]) -> str | None:
        """Name a module, a tensor, an array or a generator that the kept objects lead to, if there is one."""
        found = [each for each in kept if type(each) not in PLAIN_ATOMS]
        seen = set[int]()
        unsafe = {id(each) for each in found if not (self._is_ours(each) or _can_gain_nothing(each))}
        for item in found:  # it grows meanwhile
            if _must_not_be_kept(type(item)) or id(item) in unsafe:
                source = self._source_of(item)
                kind = f"a {type(item).__name__}"
                return kind if source == kind else f"`{source}`"
            if len(seen) > _MAX_SEARCHED:
                return "thousands of objects"
            if id(item) not in seen:
                seen.add(id(item))
                found += [each for each in _held_by(item) if type(each) not in PLAIN_ATOMS]
        return None

    def _is_ours(self, item: object) -> bool:
        """Return whether an object is a container that the recording has made, or a module's namespace."""
        return issubclass(type(item), _CONTAINERS) and (id(item) not in self.fixed or _is_namespace(item))


def _must_not_be_kept(kind: type) -> bool:
    # Older releases of torch allow no weak reference to a generator, so there nothing can tell that one is alive.
    return issubclass(kind, _MUST_NOT_BE_KEPT) or (issubclass(kind, torch.Generator) and bool(weak_list_offset(kind)))


def _can_gain_nothing(item: object, is_a_part: bool = False) -> bool:
    """Return whether the program certainly cannot put a tensor into a kept object later."""
    kind = type(item)
    if kind in PLAIN_ATOMS or item is LEAF_SPEC or issubclass(kind, (_CODE, _HOLDING_NOTHING)):
        return True
    if issubclass(kind, _CONTAINERS) or has_instance_dict(kind):
        return False
    if is_a_part and not issubclass(kind, tuple) and kind is not object:
        return False
    parts = gc.get_referents(item)
    if kind is operator.methodcaller:  # its keywords are in a dict of its own
        parts = [each for part in parts for each in (part.values() if type(part) is dict else [part])]
    return all(_can_gain_nothing(each, is_a_part or not issubclass(kind, tuple)) for each in parts)


def _held_by(item: object) -> Iterable[object]:
    """Return what an object keeps alive. Classes and modules outlive any recording, so theirs does not count."""
    return () if _is_namespace(item) or issubclass(type(item), type | types.ModuleType) else gc.get_referents(item)


def _is_namespace(item: object) -> bool:
    return type(item) is dict and (item is sys.modules or "__builtins__" in item or "__spec__" in item)
