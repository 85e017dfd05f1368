"""The guards on the objects that come in a replay's slots, and so may be others at each call."""

from collections.abc import Callable, Hashable, Mapping

import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.native.runtime import guards as kinds
from smallops.observer import objects
from smallops.observer.guards import ABSENT, Guard


class SlotGuards:
    """Guards the tensors, arrays and containers that are arguments or variables, each by its slot."""

    def __init__(self, arguments: Mapping[int, object]) -> None:
        self._objects = dict(arguments)
        self._slots = {id(each): slot for slot, each in reversed(self._objects.items())}
        self._guards: dict[Hashable, Guard] = {}

    def of(self, item: object) -> int:
        """Return an object's slot, or else zero."""
        return self._slots.get(id(item), 0)

    def add(self, slot: int, item: object) -> None:
        self._objects[slot] = item
        if (first := self._slots.setdefault(id(item), slot)) != slot:
            self._guard(kinds.SAME_ARGUMENTS, slot, first, 1)

    def guard_type(self, tensor: object) -> None:
        """Guard a tensor's type, since a signature does not tell a parameter from a tensor."""
        self._guard(kinds.ARGUMENT_TYPE, self.of(tensor), None, type(tensor))

    def guard_lack_of(self, tensor: torch.Tensor, name: str) -> None:
        """Guard that the tensor in a slot has no Python attribute of some name."""
        if name in (objects.instance_dict(tensor) or ()):
            raise UnrecordableError(Code.TENSOR_ATTRIBUTE, f"it uses the Python attribute `{name}` of an argument")
        self._guard(kinds.ARGUMENT_ATTRIBUTE, self.of(tensor), name)

    def guard_stored(self, tensor: torch.Tensor, name: str, value: object) -> None:
        """Guard one of the attributes that torch keeps, such as the gradient."""
        self._guard(kinds.ARGUMENT_STORED, self.of(tensor), name, value)

    def guard_query(self, tensor: torch.Tensor, function: Callable[[torch.Tensor], bool], source: str) -> None:
        guard = Guard(kinds.ARGUMENT_QUERY, None, function, self.of(tensor), function(tensor), source)
        self._guards.setdefault((guard.kind, guard.position, source), guard)

    def keep_from(self, item: object, beside: object) -> None:
        """Guard that an object does not turn up in the slot of `beside` or, if that is `ABSENT`, in any other."""
        for slot, each in self._objects.items():
            if each is not item and (beside is ABSENT or beside is each):
                self.keep_out_of(slot, item)

    def keep_out_of(self, slot: int, item: object) -> None:
        self._guards[kinds.OTHER_ARGUMENT, slot, id(item)] = Guard(kinds.OTHER_ARGUMENT, None, None, slot, item)

    def keep_apart(self, slot: int, other: int) -> None:
        self._guard(kinds.SAME_ARGUMENTS, other, slot, 0)

    def guards(self, found: Mapping[int, object], source_of: Callable[[object], str]) -> list[Guard]:
        """Return all the guards. An argument that the call has also `found` by itself must stay that very object."""
        same = (
            Guard(kinds.ARGUMENT, None, None, slot, item, source_of(item))
            for slot, item in self._objects.items()
            if id(item) in found
        )
        return [*self._guards.values(), *same]

    def _guard(self, kind: int, slot: int, key: Hashable, expected: object = ABSENT) -> None:
        subject = kind, slot, key, expected if kind == kinds.SAME_ARGUMENTS else None
        self._guards.setdefault(subject, Guard(kind, None, key, slot, expected))
