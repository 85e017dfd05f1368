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

MAX_ARRAY_BYTES = 1 << 16  # of an array whose elements are guarded
MAX_VARIABLES = 500  # each takes a slot of the frame
_MAX_TUPLE = 32
_MAX_HISTORY = 10_000
_SIMPLE = frozenset({*KINDS, np.ndarray, torch.Tensor})


class ValueHistory:
    """Notes which of a function's arguments and locations have had two values.

    Attributes:
        discoveries: How many of them have had two values so far.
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
    """The variables of one capture. A number or an array becomes one once it has changed between calls.

    A tensor is a variable from the start, since programs rebind tensors freely.

    Attributes:
        listed: The variables, in the order of their slots.
        objects: What each holds in this call, by slot.
        taken: Their locations. While the call runs, a number's location holds its symbolic copy.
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
        """Return whether to make a variable. Tensors `among_others` in a long container would take too many slots."""
        kind = type(value)
        if not self._history or len(self.listed) >= MAX_VARIABLES or not (kind in _SIMPLE or issubclass(kind, tuple)):
            return False
        if kind in KINDS:
            is_changing = self._history.has_changed(self._name_of(location.where, source), value)
            is_a_librarys = is_changing and location.kind == kinds.LOOKUP and is_library_namespace(location.holder)
            return is_changing and not is_a_librarys and bool(form_of(value))
        if kind is np.ndarray:
            if not form_of(value):
                return False
            if value.nbytes > MAX_ARRAY_BYTES:
                return True
            name = self._name_of(location.where, source)
            return self._history.has_changed(name, of_array(value, source, with_elements=True).expected)
        with DisableTorchFunction():
            is_one_of_many = among_others and objects.length_of(location.holder) > _MAX_TUPLE
            return not is_one_of_many and _holds_plain_tensors(value)

    def _name_of(self, where: Where, source: str) -> Hashable:
        """Return a location's name from call to call. An id would not do, since another holder may get the address."""
        if where not in self._names:
            self._sources[source] += 1
            self._names[where] = source, self._sources[source]
        return self._names[where]

    def take(self, location: Location, value: object, source: str) -> list[Variable]:
        """Make a location a variable, and each item of a tuple there too. Return the new variables."""
        count = len(self.listed)
        with DisableTorchFunction():
            self._add(*location, value, source)
        is_worked_on = type(value) in (*KINDS, np.ndarray) and id(value) not in self._tape.arrays
        given = self._tape.input(self._first_slot + count, value) if is_worked_on else value
        self.taken[location.where] = Taken(location, value, given, source)
        if given is not value:
            location.swap(value, given)
        return self.listed[count:]

    def put_back(self) -> None:
        """Restore the originals of the symbolic numbers that are still where `take` put them."""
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


def _holds_plain_tensors(value: Any) -> bool:
    """Return whether a value is a plain tensor or a short tuple of them. A leaf that needs grad is not plain."""
    if type(value) is torch.Tensor:
        # Such a leaf has a gradient and hooks of its own, so its identity matters.
        return bool(form_of(value)) and not (value.requires_grad and value.is_leaf) and not vars(value)
    is_tuple = issubclass(type(value), tuple) and not type(value).__dictoffset__
    return is_tuple and 0 < tuple.__len__(value) <= _MAX_TUPLE and all(map(_holds_plain_tensors, tuple.__iter__(value)))
