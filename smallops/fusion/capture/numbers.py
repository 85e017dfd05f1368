"""Numbers that change between calls. While recording, a symbolic number takes the place of each."""

import math
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np
import torch

from smallops.dispatch.trees import mapped
from smallops.fusion.capture.replacing import replace_everywhere, replace_in_dict
from smallops.fusion.graph.arithmetic import Arithmetic, Operation
from smallops.fusion.graph.ir import Symbol

T = TypeVar("T")

KINDS = (int, float, np.int64, np.float32, np.float64)
_FLOATS: Any = (float, np.floating)
_NEVER_RAISING = {
    *(
        getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne")
    ),
    *(bool, float, type),
}


class Tape:
    """The arithmetic that a function does on changing numbers and arrays, and the outcomes that it relies on.

    A changing array is a real one, known by its identity.
    """

    def __init__(self, on_pin: Callable[[], None]) -> None:
        self.values: list[Any] = []
        self.inputs: dict[int, int] = {}  # slots, by place
        self.arrays: dict[int, int] = {}  # places, by id
        self._reads: list[int] = []
        self._operations: list[Operation] = []
        self._outcomes: list[int] = []
        self._changing: set[int] = set()
        self._lists: dict[int, tuple[int, list[object], list[object]]] = {}  # by id: its place, itself and its items
        self._on_pin, self._thread = on_pin, threading.get_ident()
        self._symbolic_numbers: list[weakref.ref[SymbolicNumber]] = []

    @property
    def is_open(self) -> bool:
        """To another thread that finds one, and once the call is over, a symbolic number is just its value."""
        return self._thread == threading.get_ident()

    @property
    def has_symbolic_numbers(self) -> bool:
        return bool(self._symbolic_numbers)

    def varies(self, value: object) -> bool:
        return is_symbolic(value) or id(value) in self.arrays

    def input(self, slot: int, value: object) -> object:
        self.inputs[len(self.values)] = slot
        return self._tracked(self._add(value))

    def read(self, value: object) -> tuple[int, Any]:
        """Take in a value that a node gave. Return its place, and what the function gets."""
        self._reads.append(place := self._add(value))
        return place, self._tracked(place)

    def compute(self, function: Callable[..., object], *operands: object, may_raise: bool | None = None) -> Any:
        """Return a symbolic number if the result is a number. Any other but an array must be the same at each call."""
        if not self.is_open:
            tapes = [each.tape for each in operands if is_symbolic(each) and each.tape.is_open]
            return tapes[0].compute(function, *operands) if tapes else function(*plain(operands))
        places = tuple(map(self.place_of, operands))
        try:
            result = function(*(self.values[each] for each in places))
        except Exception:  # which the function may catch
            self._outcomes += (each for each in places if type(self.values[each]) in KINDS)
            raise
        if may_raise is None:
            is_safe_division = function is operator.truediv and places[1] not in self._changing
            may_raise = not (is_safe_division or function in _NEVER_RAISING)
        self._operations.append(Operation(place := self._add(result), function, places, may_raise))
        return self._tracked(place)

    def place_of(self, value: object) -> int:
        """A symbolic number that an earlier recording left behind is a constant like any other."""
        if is_symbolic(value):
            return value.place if value.tape is self else self._add(value.value)
        return self.arrays[id(value)] if id(value) in self.arrays else self._add(value)

    def symbol(self, value: object) -> Symbol:
        place = self.place_of(value)
        return Symbol(place, None if id(value) in self.arrays else self.values[place])

    def whole_list(self, items: object) -> Symbol | None:
        """If a list is one that was read and is still as it was, return that. It need not be made item by item."""
        place, _, before = self._lists.get(id(items), (0, None, None))
        if before is None or list(map(id, before)) != list(map(id, cast(list[object], items))):
            return None
        return Symbol(place, None) if all(type(each) is not list or self.whole_list(each) for each in before) else None

    def pin(self, place: int) -> object:
        """Return a plain value, to which the recording is then tied."""
        if self.is_open:
            self._on_pin()
            self._outcomes.append(place)
        return self.values[place]

    def conditions(self) -> Arithmetic:
        """Return just the comparisons so far, which have led the call to where it is."""
        outcomes = tuple(place for place in self._outcomes if type(self.values[place]) in (bool, np.bool_))
        operations = tuple(each._replace(may_raise=False) for each in self._operations)
        return self.finish()._replace(operations=operations, outcomes=outcomes).pruned(())

    def finish(self) -> Arithmetic:
        values = tuple(None if id(each) in self.arrays else each for each in self.values)
        return Arithmetic(values, dict(self.inputs), tuple(self._operations), tuple(self._outcomes), tuple(self._reads))

    def withdraw(self) -> None:
        """Put plain numbers in place of any symbolic numbers that the function has stored."""
        self._thread = 0  # so that any which cannot be replaced are at least right
        self._lists.clear()
        for symbolic_number in [each for each in map(operator.call, self._symbolic_numbers) if each is not None]:
            replace_everywhere(symbolic_number, symbolic_number.value)

    def _add(self, value: object) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _tracked(self, place: int) -> object:
        value = self.values[place]
        self._changing.add(place)
        if type(value) in KINDS:
            symbolic_number = (_Float if isinstance(value, _FLOATS) else _Int)(self, place)
            self._symbolic_numbers.append(weakref.ref(symbolic_number))
            return symbolic_number
        if type(value) is np.ndarray:
            self.arrays.setdefault(id(value), place)
        elif type(value) is list:
            items = [self._item(place, index) for index in range(len(value))]
            self._lists[id(items)] = place, items, items.copy()
            return items
        else:
            self._outcomes.append(place)
        return value

    def _item(self, place: int, index: int) -> object:
        found = self._add(self.values[place][index])
        self._operations.append(Operation(found, operator.itemgetter(index), (place,), may_raise=False))
        return self._tracked(found)


class SymbolicNumber:
    """Acts as a number, and notes how it is used. It is no subclass of one, or C code could read it unseen."""

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place, self.value = tape, place, tape.values[place]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return self.tape.compute(bool, self)

    def __deepcopy__(self, _: object = None) -> "SymbolicNumber":
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, _: object) -> Any:
        return type(self.value), (self.tape.pin(self.place),)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.tape.pin(self.place), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: object, **kwargs: object) -> object:
        if method == "__call__" and not kwargs and all(isinstance(each, KINDS) for each in inputs):
            return self.tape.compute(ufunc, *inputs)
        return getattr(ufunc, method)(*pinned(inputs), **kwargs)


def _operator(function: Callable[..., object], reflected: bool = False) -> Callable[..., object]:
    def method(self: SymbolicNumber, *others: object) -> object:
        if all(isinstance(other, (*KINDS, bool)) for other in others):
            return self.tape.compute(function, *((*others, self) if reflected else (self, *others)))
        if self.tape.varies(others[0]):
            return self.tape.compute(function, *((*others, self) if reflected else (self, *others)))
        return NotImplemented if isinstance(others[0], torch.Tensor) else _plainly(function, reflected)(self, *others)

    return method


def _plainly(function: Callable[..., object], reflected: bool = False) -> Callable[..., object]:
    return lambda *args, **kwargs: function(*pinned(args[::-1] if reflected else args), **kwargs)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(SymbolicNumber, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(SymbolicNumber, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(SymbolicNumber, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(SymbolicNumber, f"__{_function.__name__}__", _operator(_function))
for _plain in (float, int, complex, hash, repr, str, format, divmod, operator.index, np.array):
    setattr(SymbolicNumber, f"__{_plain.__name__}__", _plainly(_plain))
SymbolicNumber.__rdivmod__ = _plainly(divmod, reflected=True)  # type: ignore[attr-defined]


# torch's argument parser accepts its own symbolic numbers wherever it does plain ones.
class _Float(SymbolicNumber, torch.SymFloat):
    pass


class _Int(SymbolicNumber, torch.SymInt):
    pass


def is_symbolic(value: object) -> TypeGuard[SymbolicNumber]:
    return type(value) in (_Float, _Int)


def plain(value: T) -> T:
    """Replace the symbolic numbers in nested containers by their values. The caller must account for them."""
    return mapped(lambda leaf: leaf.value if is_symbolic(leaf) else leaf, value)


def pinned(value: object) -> Any:
    def pin(leaf: object) -> object:
        if isinstance(leaf, slice):
            return slice(*pinned((leaf.start, leaf.stop, leaf.step)))
        return leaf.tape.pin(leaf.place) if is_symbolic(leaf) else leaf

    return mapped(pin, value)


def pinned_in_place(value: Any, seen: frozenset[int] = frozenset()) -> object:
    """Like `pinned`, but a list or a dict stays the same object, since whoever is given it may change it."""
    if type(value) not in (tuple, list, dict) or id(value) in seen:
        return pinned(value) if is_symbolic(value) or type(value) is slice else value
    old = list(value.values() if type(value) is dict else value)
    new = [pinned_in_place(item, seen | {id(value)}) for item in old]
    if type(value) is tuple:
        return value if all(map(operator.is_, old, new)) else tuple(new)
    for key, before, item in zip(list(value) if type(value) is dict else range(len(old)), old, new, strict=True):
        if item is not before:
            value[key] = item
    for key in [key for key in value if is_symbolic(key)] if type(value) is dict else ():
        replace_in_dict(value, key, pinned(key))
    return value
