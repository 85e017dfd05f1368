"""Numbers that change between calls. While recording, a symbolic number takes the place of each."""

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch

from smallops.dispatch.trees import mapped
from smallops.fusion.capture.replacing import replace_everywhere, replace_in_dict
from smallops.fusion.graph.arithmetic import Arithmetic, Operation
from smallops.fusion.graph.ir import Symbol

T = TypeVar("T")

KINDS = (int, float, np.int64, np.float32, np.float64)
_FLOATS: Any = (float, np.floating)


class Tape:
    """The arithmetic that a function does on changing numbers, and the outcomes that it relies on."""

    def __init__(self, on_pin: Callable[[], None]) -> None:
        self.values: list[object] = []
        self.inputs: dict[int, int] = {}  # argument slots, by place
        self._operations: list[Operation] = []
        self._outcomes: list[int] = []
        self._on_pin, self.is_open = on_pin, True
        self._symbolic_numbers: list[weakref.ref[SymbolicNumber]] = []

    def input(self, slot: int, value: object) -> object:
        self.inputs[len(self.values)] = slot
        return self._symbolic_number(self._add(value))

    def compute(self, function: Callable[..., object], *operands: object) -> Any:
        """Return a symbolic number if the result is a number. Any other must be the same at each call."""
        if not self.is_open:
            tapes = [each.tape for each in operands if is_symbolic(each) and each.tape.is_open]
            return tapes[0].compute(function, *operands) if tapes else function(*plain(operands))
        place = self._apply(function, list(map(self.place_of, operands)))
        if type(self.values[place]) in KINDS:
            return self._symbolic_number(place)
        self._outcomes.append(place)
        return self.values[place]

    def place_of(self, value: object) -> int:
        """A symbolic number that an earlier recording left behind is a constant like any other."""
        return value.place if is_symbolic(value) and value.tape is self else self._add(plain(value))

    def symbol(self, value: object) -> Symbol:
        place = self.place_of(value)
        return Symbol(place, self.values[place])

    def pin(self, place: int) -> object:
        """Return a plain value, to which the recording is then tied."""
        self._on_pin()
        self._outcomes.append(place)
        return self.values[place]

    def finish(self) -> Arithmetic:
        return Arithmetic(tuple(self.values), dict(self.inputs), tuple(self._operations), tuple(self._outcomes))

    def withdraw(self) -> None:
        """Put plain numbers in place of any symbolic numbers that the function has stored."""
        self.is_open = False  # so that any which cannot be replaced are at least right
        for symbolic_number in [each for each in map(operator.call, self._symbolic_numbers) if each is not None]:
            replace_everywhere(symbolic_number, symbolic_number.value)

    def _add(self, value: object) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _apply(self, function: Callable[..., object], operands: list[int]) -> int:
        place = self._add(function(*(self.values[each] for each in operands)))
        self._operations.append(Operation(place, function, tuple(operands)))
        return place

    def _symbolic_number(self, place: int) -> "SymbolicNumber":
        kind = _Float if isinstance(self.values[place], _FLOATS) else _Int
        symbolic_number = kind(self, place)
        self._symbolic_numbers.append(weakref.ref(symbolic_number))
        return symbolic_number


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
