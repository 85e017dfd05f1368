"""The values in Python's state that a recording does not rely on, but reads at each call as it does its arguments."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops.graph.arithmetic import is_equal
from smallops.graph.forms import form_of
from smallops.graph.ir import Variable
from smallops.native.runtime import guards as kinds
from smallops.native.runtime.replay import TUPLE_ITEM
from smallops.observer import objects
from smallops.observer.guards import of_array
from smallops.observer.libraries import is_library_namespace
from smallops.observer.locations import Location, Where
from smallops.observer.tape import KINDS, Tape
from smallops.torch_internals import DisableTorchFunction

MAX_ARRAY_BYTES = 1 << 16  # of one whose values a recording relies on
MAX_VARIABLES = 500  # each takes a slot of the frame
_MAX_TUPLE = 32
_MAX_HISTORY = 10_000


class ValueHistory:
    """Which of a function's arguments and locations have had two values.

    Attributes:
        discoveries: How many have.
    """

    def __init__(self) -> None:
        self.discoveries = 0
        self._first: dict[Hashable, object] = {}
        self._changing: set[Hashable] = set()

    def has_changed(self, where: Hashable, value: object) -> bool:
        if len(self._first) > _MAX_HISTORY:
            self._first.clear()
        if where not in self._changing and not is_equal(self._first.setdefault(where, value), value):
            self._changing.add(where)
            self.discoveries += 1
        return where in self._changing


class Taken(NamedTuple):
    location: Location
    original: object
    given: object  # a symbolic number, or else the original
    source: str


class Variables:
    """A tensor is one from the start, since programs rebind them freely. A number or an array is once it has changed.

    Attributes:
        listed, objects: Each one, and by slot what it holds in this call.
        taken: The locations that hold them. While the call runs, a number's has its symbolic copy.
    """

    def __init__(self, first_slot: int, history: ValueHistory | None, tape: Tape) -> None:
        self.on_tensor: Callable[[Variable], None] = lambda _: None
        self._first_slot = first_slot
        self._history = history
        self._tape = tape
        self.listed: list[Variable] = []
        self.objects: dict[int, Any] = {}
        self.taken: dict[Where, Taken] = {}
        self._names: dict[Where, Hashable] = {}
        self._sources = collections.Counter[str]()

    def wants(self, location: Location, value: Any, source: str, among_others: bool) -> bool:
        """A tensor that is read `among_others` may be one of hundreds, for which there would be too few slots."""
        kind = type(value)
        if not self._history or len(self.listed) >= MAX_VARIABLES or not (kind in _SIMPLE or issubclass(kind, tuple)):
            return False
        if kind in KINDS:
            is_changing = self._history.has_changed(self._name_of(location.where, source), value)
            is_a_librarys = is_changing and location.kind == kinds.LOOKUP and is_library_namespace(location.holder)
            return is_changing and not is_a_librarys and bool(form_of(value))
        if kind is np.ndarray:
            return bool(form_of(value)) and (
                value.nbytes > MAX_ARRAY_BYTES
                or self._history.has_changed(
                    self._name_of(location.where, source), of_array(value, source, True).expected
                )
            )
        with DisableTorchFunction():
            return _holds_plain_tensors(value) and not (
                among_others and objects.length_of(location.holder) > _MAX_TUPLE
            )

    def _name_of(self, where: Where, source: str) -> Hashable:
        """Return what a location is called from run to run. Its holder may die, and another get its address."""
        if where not in self._names:
            self._sources[source] += 1
            self._names[where] = source, self._sources[source]
        return self._names[where]

    def take(self, location: Location, value: object, source: str) -> list[int]:
        """Return the new slots."""
        start = self._first_slot + len(self.listed)
        with DisableTorchFunction():
            self._add(*location, value, source)
        is_worked_on = type(value) in (*KINDS, np.ndarray) and id(value) not in self._tape.arrays
        given = self._tape.input(start, value) if is_worked_on else value
        self.taken[location.where] = Taken(location, value, given, source)
        if given is not value:
            location.swap(value, given)
        return list(range(start, self._first_slot + len(self.listed)))

    def put_back(self) -> None:
        """Take out the symbolic numbers that are still where they were put."""
        while self.taken:
            location, original, given, _ = self.taken.popitem()[1]
            if given is not original:
                location.swap(given, original)

    def _add(self, kind: int, holder: object, key: object, value: object, source: str) -> None:
        slot = self._first_slot + len(self.listed)
        self.listed.append(Variable(source, slot, kind, holder, key, type(value), form_of(value)))
        self.objects[slot] = value
        if type(value) is torch.Tensor and self.listed[-1].form:
            self.on_tensor(self.listed[-1])
        for index, item in enumerate(objects.items_of(value) if type(value) is not list else ()):
            self._add(TUPLE_ITEM, slot, index, item, f"{source}[{index}]")


_SIMPLE = frozenset({*KINDS, np.ndarray, torch.Tensor})


def _holds_plain_tensors(value: Any) -> bool:
    """A leaf that needs grad has a gradient and hooks of its own, and so is known by its identity."""
    if type(value) is torch.Tensor:
        return bool(form_of(value)) and not (value.requires_grad and value.is_leaf) and not vars(value)
    is_tuple = issubclass(type(value), tuple) and not type(value).__dictoffset__
    return is_tuple and 0 < tuple.__len__(value) <= _MAX_TUPLE and all(map(_holds_plain_tensors, tuple.__iter__(value)))
