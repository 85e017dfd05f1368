"""Sizes that differ from call to call, so that one plan can serve them all.

A `Domain` lists the values that one size of a call may have. A `Size` is an integer that follows from it, kept as a
table with an entry for each. So arithmetic is exact, and nothing is fitted or solved. A comparison gives the answer for
the call at hand, and rules out the values for which it would differ. Any other use rules out all but that call's.
"""

import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from smallops.dispatch.trees import leaves, mapped

T = TypeVar("T")
Table = np.ndarray[Any, Any]

_RANGES = (range(2, 257), range(257, 1025), range(1025, 4097))  # a plan's scratch is sized for its range's end
_STRIDES = range(2, 4097)  # one range will do, since a larger stride needs no more scratch
_TYPICAL = 32


class Domain:
    """The values that a changing size may have in one plan.

    Attributes:
        example: The index of the value that was recorded.
        serves: For each value, whether all that has been done so far holds for it.
        current: A function that gives the index of the value in the running call.
        extents: The sizes that tensors have had along one dimension, or along two together, by their hashes.
        claim: A lock that is taken by whoever makes the domain's plan, since there must be only one.
        is_closed: Whether the plan has been made. From then on, only that plan's Python steps use the sizes.
    """

    def __init__(self, values: range, example: int) -> None:
        self.values = values
        self.example = values.index(example)
        self.serves = np.ones(len(values), bool)
        self.current: Callable[[], int] = lambda: self.example
        self.extents: dict[int, Size] = {}
        self.claim = threading.Lock()
        self.is_closed = False
        self.size = Size(self, np.array(values))

    @classmethod
    def around(cls, size: int, is_a_stride: bool = False) -> "Domain | None":
        """Return a new domain that holds a size. 0 and 1 have none, since torch treats them specially."""
        return next((cls(each, size) for each in ([_STRIDES] if is_a_stride else _RANGES) if size in each), None)

    @property
    def recorded_size(self) -> int:
        return self.values[self.example]

    @property
    def is_tied(self) -> bool:
        return np.count_nonzero(self.serves) == 1

    def tie(self) -> None:
        self.decide(np.arange(len(self.values)))

    def confirm(self, other: int | None) -> None:
        """Note that a run at the `other` size has agreed. An extent that was equal in both runs must keep its value."""
        column = self.values.index(other) if other and other in self.values else self.example
        for table in (each.table for each in (self.size, *self.extents.values())):
            if table[column] == table[self.example]:
                self.decide(table)

    def decide(self, table: Table) -> Any:
        """Return a table's entry for the call at hand, and rule out the sizes at which the table has another."""
        if self.is_closed:
            return table[self.current()].item()
        self.serves &= table == table[self.example]
        return table[self.example].item()

    def tabulated(self, table: Table) -> "int | Size":
        return int(table[0]) if (table == table[0]).all() else Size(self, table)


class Size:
    """An integer that depends on a domain's size, as a table with an entry for each value."""

    __slots__ = ("_hash", "domain", "table")
    __array_ufunc__ = None  # or NumPy's scalars would take it apart

    def __init__(self, domain: Domain, table: Table) -> None:
        self.domain = domain
        self.table = table
        self._hash = hash(table.tobytes())

    def now(self) -> int:
        """Return its value in the call that a plan is making."""
        return int(self.table[self.domain.current()])

    def at(self, size: int) -> int:
        """Return its value when the domain's own size is the given one."""
        return int(self.table[size - self.domain.values[0]])

    def __index__(self) -> int:
        return self.domain.decide(self.table)

    def __bool__(self) -> bool:
        return self.domain.decide(self.table != 0)

    def __neg__(self) -> "Size":
        return Size(self.domain, -self.table)

    def __abs__(self) -> "Size":
        return Size(self.domain, abs(self.table))

    def __hash__(self) -> int:
        return self._hash ^ id(self.domain)

    def __repr__(self) -> str:
        """Return a formula in the domain's size `n`, so that the sizes of two recordings can be compared as text."""
        step = int(self.table[1] - self.table[0])
        start = self.domain.values[0]
        if (np.diff(self.table) != step).any():
            return f"f{self._hash & 0xFFFFFFFF:x}(n)"
        rest = int(self.table[0]) - step * start
        return f"{step if step != 1 else ''}n" + f"{rest:+}" * bool(rest)

    def _with(self, other: object, function: Callable[[Any, Any], Table]) -> Table | None:
        if type(other) is Size and other.domain is self.domain:
            return function(self.table, other.table)
        return function(self.table, other) if isinstance(other, int | np.integer) else None


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Size, object], object]:
    def method(self: Size, other: object) -> object:
        table = self._with(other, function)
        return NotImplemented if table is None else self.domain.tabulated(table)

    return method


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[Size, object], object]:
    def method(self: Size, other: object) -> object:
        table = function(self.table, other) if type(other) is float else self._with(other, function)
        return NotImplemented if table is None else self.domain.decide(table)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    _function = np.errstate(divide="ignore")(getattr(operator, _name))  # a zero is for a value that is ruled out
    setattr(Size, f"__{_name}__", _arithmetic(_function))
    setattr(Size, f"__r{_name}__", _arithmetic(lambda a, b, function=_function: function(b, a)))  # type: ignore[misc]
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))


def varies(value: object) -> bool:
    """Return whether there is a `Size` in some nested containers."""
    return Size in map(type, leaves(value))


def recorded(value: T) -> T:
    """Replace each `Size` in some nested containers with its value in the recorded call."""
    return mapped(lambda each: int(each.table[each.domain.example]) if type(each) is Size else each, value)


def typical(value: T) -> T:
    """Replace each `Size` with its value in a typical call, for choices that affect only speed."""
    return mapped(lambda each: _typical(each) if type(each) is Size else each, value)


def present(value: T) -> T:
    """Replace each `Size` with its value in the call that a plan is making."""
    return mapped(lambda each: each.now() if type(each) is Size else each, value)


def greatest(size: Any) -> int:
    return int(size.table[size.domain.serves].max()) if type(size) is Size else size


def words_of(size: Size, content: Callable[[int], bytes]) -> Iterable["int | Size"]:
    """Return the words of some bytes that depend on a size."""
    rows = np.frombuffer(b"".join(map(content, size.table.tolist())), np.int64).reshape(len(size.table), -1)
    return map(size.domain.tabulated, rows.T)


def _typical(size: Size) -> int:
    domain = size.domain
    is_served = _TYPICAL in domain.values and domain.serves[domain.values.index(_TYPICAL)]
    return int(size.table[domain.values.index(_TYPICAL) if is_served else domain.example])


def domain_of(values: Iterable[object]) -> Domain | None:
    """Return the domain of the first `Size` among some values, if there is one."""
    return next((each.domain for each in values if type(each) is Size), None)
