"""Numbers that change between calls, and the arithmetic that a captured call does on them.

A *symbolic number* is a real `int`, `float` or NumPy scalar that no other code had: a copy, known by its identity. So
it is right wherever the program puts it. In return, the observer must account for each use of one, or else *pin* it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from smallops.dispatch.sizes import Domain, Size, recorded
from smallops.dispatch.trees import leaves, mapped
from smallops.graph.arithmetic import Arithmetic, Operation, is_equal, raising
from smallops.graph.ir import Symbol
from smallops.native.abi import raw

T = TypeVar("T")

KINDS = (int, float, np.int64, np.float32, np.float64)


def plain_number(number: Any) -> int | float:
    """Return a number as torch takes it. NumPy would compare a float32 with a float at the lower precision."""
    return number.item() if isinstance(number, np.generic) else number


def form_of_array(array: Any) -> tuple[object, ...]:
    return array.dtype, array.shape, array.strides


_SAFE_OPERATORS = ("add", "sub", "mul", "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne")
_NEVER_RAISING = {bool, float, type, abs, *(getattr(operator, name) for name in _SAFE_OPERATORS)}
_EXPLOSIVE = (pow, operator.pow, operator.lshift, math.factorial, math.comb, math.perm)
_LITERALS = (int, float, bool, type, type(None))
_SILENT = (bool, float, type, form_of_array)


class Mark(NamedTuple):
    """How many of each thing a tape had at some point."""

    places: int
    operations: int
    outcomes: int
    inputs: int
    reads: int


class Excerpt(NamedTuple):
    """The arithmetic that part of a call has done. Its own places begin at `first_place`."""

    first_place: int
    operations: list[Operation]
    outcomes: list[int]


class Tape:
    """The arithmetic that a function does on changing numbers and arrays, and the outcomes that it relies on.

    Each value has a number on the tape, its *place*.

    Attributes:
        inputs: The slots of the arguments and variables, by place.
        numbers, arrays: The places of the symbolic numbers and of the changing arrays, by id.
        lent: The places of the numbers that are on their way to a torch function. See `lend`.
    """

    def __init__(self, on_pin: Callable[[], None] = lambda: None) -> None:
        self.values: list[Any] = []
        self.inputs: dict[int, int] = {}
        self.numbers: dict[int, int] = {}
        self.arrays: dict[int, int] = {}
        self.lent: set[int] = set()
        self._on_pin = on_pin
        self.listened_to: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
        self.callers_handling = np.geterr()  # of floating-point errors
        self._reads: list[int] = []
        self._operations: list[Operation] = []
        self._outcomes: list[int] = []
        self._tables: dict[int, list[Any]] = {}  # by place: a size-dependent number's value at each size
        self._domain: Domain | None = None
        self._changing: set[int] = set()
        self._constants: set[int] = set()  # the places of symbolic numbers that are the same at each replay
        self._typed: set[int] = set()
        self._copies: list[object] = []  # kept, so that their ids stay unique
        self._lists: dict[int, tuple[int, list[object], list[object]]] = {}  # by id: its place, itself and its items

    def is_symbolic(self, value: object) -> bool:
        return id(value) in self.numbers

    def varies(self, value: object) -> bool:
        return id(value) in self.numbers or id(value) in self.arrays

    def is_constant(self, value: object) -> bool:
        return self.numbers.get(id(value)) in self._constants

    def symbolic_in(self, value: object) -> list[Any]:
        """Return the symbolic numbers in nested containers and slices."""
        return list(filter(self.is_symbolic, _atoms(value))) if self.numbers else []

    # Making symbolic values

    def input(self, slot: int, value: object) -> object:
        self.inputs[len(self.values)] = slot
        return self.tracked(self._add(value))

    def constant(self, number: object) -> object:
        """Return a symbolic number that is the same at each replay, such as a loop's index. Its uses cost nothing."""
        self._constants.add(place := self._add(number))
        return self.tracked(place)

    def read(self, value: object) -> tuple[int, Any]:
        """Take in a value that a node gave. Return its place, and what the function gets."""
        self._reads.append(place := self._add(value))
        return place, self.tracked(place)

    def tracked(self, place: int) -> object:
        """Return what the function gets for the value at a place. A number becomes symbolic, even within a list."""
        value = self.values[place]
        self._changing.add(place)
        if type(value) in KINDS:
            self._copies.append(copy := _copy_of(value))
            self.numbers[id(copy)] = place
            return copy
        if type(value) is np.ndarray:
            self.arrays.setdefault(id(value), place)
        elif type(value) is list:
            items = [self._item(place, index) for index in range(len(value))]
            self._lists[id(items)] = place, items, items.copy()
            return items
        else:
            self._outcomes.append(place)
        return value

    def size(self, size: Size) -> object:
        """Return a symbolic number for a tensor's size."""
        number = self.note(size.now, (), recorded(size), may_raise=False)
        self._tables[self.numbers[id(number)]] = size.table.tolist()
        self._domain = size.domain
        return number

    def size_of(self, number: object) -> Any:
        """Return a symbolic number as a `Size` or as a plain integer, if it follows from sizes alone. Else None."""
        table = self._tables.get(self.numbers[id(number)])
        if table is None or self._domain is None or type(number) is not int:
            return None
        self._domain.decide(is_whole := np.array([type(each) is int and abs(each) < 1 << 40 for each in table]))
        return self._domain.tabulated(np.where(is_whole, np.array(table, object), int(number)).astype(np.int64))

    def compute(self, function: Callable[..., object], *operands: object, may_raise: bool | None = None) -> Any:
        """Call a function, and note that. A numeric result is symbolic; others, except arrays, must stay the same."""
        if function in _EXPLOSIVE and all(type(each) is int for each in operands) and self.varies(operands[-1]):
            self.compute(_is_modest, operands[-1], may_raise=False)  # a replay gets here before it tests any tensor
        try:
            result = self.listened_to(function)(*map(self._original, operands))
        except Exception:  # which the function may catch
            self._outcomes += (each for each in map(self.place_of, operands) if type(self.values[each]) in KINDS)
            raise
        if may_raise is None:
            is_safe_division = function is operator.truediv and not self.varies(operands[1])
            may_overflow = type(result) is float and any(type(each) is int and self.varies(each) for each in operands)
            may_raise = may_overflow or not (is_safe_division or function in _NEVER_RAISING)
        return self.note(function, operands, result, may_raise)

    def note(
        self,
        function: Callable[..., object],
        operands: Sequence[object],
        result: object,
        may_raise: bool,
        computes: bool = True,
    ) -> Any:
        """Like `compute`, for a call that has been made. `computes` is False if it only moves or views elements."""
        places = tuple(map(self.place_of, operands))
        is_numpys = any(isinstance(each, np.generic | np.ndarray) for each in (result, *operands))
        may_warn = is_numpys and computes and function not in _SILENT
        if may_warn and (handling := np.geterr()) != self.callers_handling:
            function = functools.partial(_with_errstate, raising(handling), function)
        place = self._add(result)
        self._add_operation(Operation(place, function, places, may_raise or may_warn, may_warn))
        if not is_numpys and self._tables.keys() & places:
            self._tabulate(place, function, places)
        return self.tracked(place)

    def _add_operation(self, operation: Operation) -> None:
        self._operations.append(operation)
        if not (self._constants.isdisjoint(operation.operands) or operation.may_warn):
            others = [each for each in operation.operands if each not in self._constants]
            are_literals = all(each not in self._changing and type(self.values[each]) in _LITERALS for each in others)
            if are_literals and type(self.values[operation.place]) in _LITERALS:
                self._constants.add(operation.place)

    def _tabulate(self, place: int, function: Callable[..., object], operands: tuple[int, ...]) -> None:
        """Work out for each size what follows from sizes alone, so that a plan need not."""
        constants = [each for each in operands if each not in self._tables]
        if any(each in self._changing or type(self.values[each]) not in (int, float, bool) for each in constants):
            return
        if function not in _EXPLOSIVE and type(self.values[place]) in (int, float, bool):
            columns = [self._tables.get(each) or itertools.repeat(self.values[each]) for each in operands]
            self._tables[place] = list(map(functools.partial(_or_none, function), *columns))

    def for_any_size(self, arithmetic: Arithmetic) -> Arithmetic:
        """Rule out the sizes at which the call would have gone otherwise. Return the arithmetic that a replay needs."""
        if self._domain is None:
            return arithmetic
        for place, table in self._tables.items():
            value = self.values[place]
            is_outcome = place in arithmetic.outcomes
            self._domain.decide(np.array([is_equal(each, value) if is_outcome else each is not None for each in table]))
        operations = tuple(
            each._replace(may_raise=False) if each.place in self._tables else each for each in arithmetic.operations
        )
        outcomes = tuple(each for each in arithmetic.outcomes if each not in self._tables)
        return arithmetic._replace(operations=operations, outcomes=outcomes)

    # Accounting for their uses

    def place_of(self, value: object) -> int:
        place = self.numbers.get(id(value), self.arrays.get(id(value)))
        if place is None:
            return self._add(value)
        self.lent.discard(place)
        return place

    def symbol(self, value: object) -> Symbol:
        place = self.place_of(value)
        return Symbol(place, None if id(value) in self.arrays else self.values[place])

    def whole_list(self, items: object) -> Symbol | None:
        """Return a symbol for an unchanged list that a node gave, so that it need not be made item by item."""
        place, _, before = self._lists.get(id(items), (0, None, None))
        if before is None or list(map(id, before)) != list(map(id, cast(list[object], items))):
            return None
        return Symbol(place, None) if all(type(each) is not list or self.whole_list(each) for each in before) else None

    def pin(self, value: object) -> None:
        """Make the recording hold only for the present values of the symbolic numbers in something."""
        for number in self.symbolic_in(value):
            self._pin(self.place_of(number))

    def pin_type(self, value: object) -> None:
        """Pin a symbolic number's type, which may depend on values, as that of `2 ** n` does."""
        if self.is_symbolic(value) and id(value) not in self._typed:
            self._typed.add(id(value))
            lent = self.lent.copy()
            self.compute(type, value)
            self.lent = lent

    def pinned(self, value: T) -> T:
        self.pin(value)
        return self.plain(value)

    def plain(self, value: T) -> T:
        """Return something with the originals in place of its symbolic numbers. The caller must account for them."""
        return mapped(self._original, value) if self.numbers else value

    def lend(self, number: object) -> None:
        """Note that a number is given to torch. Unless a mode then `receive`s it, `pin_lent` will pin it."""
        self.lent.add(self.numbers[id(number)])

    def receive(self, values: object) -> None:
        if self.lent:
            self.lent -= {self.numbers[id(each)] for each in self.symbolic_in(values)}

    def pin_lent(self) -> None:
        for place in sorted(self.lent):
            self._pin(place)
        self.lent.clear()

    # Repeating a part of the call

    def mark(self) -> Mark:
        return Mark(len(self.values), len(self._operations), len(self._outcomes), len(self.inputs), len(self._reads))

    def since(self, mark: Mark) -> Excerpt | None:
        """Return the arithmetic since a mark, if that is all on plain numbers that were there before."""
        excerpt = Excerpt(mark.places, self._operations[mark.operations :], self._outcomes[mark.outcomes :])
        used = (self.values[place] for each in excerpt.operations for place in (each.place, *each.operands))
        is_plain = not any(isinstance(each, np.generic | np.ndarray | list) for each in used)
        has_new_sources = len(self.inputs) != mark.inputs or len(self._reads) != mark.reads
        return excerpt if is_plain and not (self.lent or has_new_sources) else None

    def rehearse(self, excerpt: Excerpt, places: Mapping[int, int]) -> dict[int, object] | None:
        """Return an excerpt's values by place, with other `places` for some. If it goes otherwise, return None."""
        values = {old: self.values[new] for old, new in places.items()}
        outcomes = set(excerpt.outcomes)

        def goes_alike(place: int) -> bool:
            now, before = values.get(place, self.values[place]), self.values[place]
            return is_equal(now, before) if place in outcomes else type(now) is type(before)

        if not all(map(goes_alike, places)):
            return None
        for place, function, operands, *_ in excerpt.operations:
            try:
                values[place] = function(*(values.get(each, self.values[each]) for each in operands))
            except (ArithmeticError, LookupError, TypeError, ValueError):
                return None
            if not goes_alike(place):  # what follows may have been done only because of it
                return None
        return values

    def repeat(self, excerpt: Excerpt, places: Mapping[int, int], values: Mapping[int, object]) -> dict[int, int]:
        """Note again an excerpt that has been rehearsed. Return the new places, by the old."""
        places = dict(places)
        for operation in excerpt.operations:
            operands = tuple(places.get(each, each) for each in operation.operands)
            if operands != operation.operands:  # or else a replay has worked it out already
                self._changing.add(place := self._add(values[operation.place]))
                self._add_operation(operation._replace(place=place, operands=operands))
                places[operation.place] = place
        self._outcomes += (places.get(each, each) for each in excerpt.outcomes)
        return places

    # Afterwards

    def conditions(self, referring: Callable[[object], object]) -> Arithmetic:
        """Return just the comparisons so far, which have led the call to where it is."""
        arithmetic = self.finish(referring)
        outcomes = tuple(place for place in arithmetic.outcomes if type(self.values[place]) in (bool, np.bool_))
        operations = tuple(each._replace(may_raise=False) for each in arithmetic.operations)
        return arithmetic._replace(operations=operations, outcomes=outcomes).pruned(())

    def finish(self, referring: Callable[[object], object] = lambda value: value) -> Arithmetic:
        """Return the tape's arithmetic. `referring` gives what is to stand for each constant in it."""
        values = tuple(
            None if id(each) in self.arrays else each if place in self._changing else referring(each)
            for place, each in enumerate(self.values)
        )
        operations = tuple(each for each in self._operations if each.place not in self._constants)
        outcomes = tuple(each for each in self._outcomes if each not in self._constants)
        return Arithmetic(values, dict(self.inputs), operations, outcomes, tuple(self._reads), tuple(self._constants))

    def _pin(self, place: int) -> None:
        if self._domain and place in self._tables:  # so that a capture can stop as soon as it is tied
            self._domain.decide(np.array([is_equal(each, self.values[place]) for each in self._tables[place]]))
        if place not in self._tables and place not in self._constants:
            self._on_pin()
        self._outcomes.append(place)

    def _original(self, leaf: object) -> object:
        if type(leaf) is slice and self.symbolic_in(leaf):
            return slice(*self.plain((leaf.start, leaf.stop, leaf.step)))
        return self.values[self.numbers[id(leaf)]] if id(leaf) in self.numbers else leaf

    def _add(self, value: object) -> int:
        self.values.append(self._original(value))
        return len(self.values) - 1

    def _item(self, place: int, index: int) -> object:
        found = self._add(self.values[place][index])
        self._operations.append(Operation(found, operator.itemgetter(index), (place,), may_raise=False))
        return self.tracked(found)


def _or_none(function: Callable[..., object], *operands: object) -> object:
    try:
        return None if None in operands else function(*operands)
    except (ArithmeticError, ValueError, TypeError):
        return None


def _is_modest(exponent: int) -> bool:
    return exponent < 1024


def _with_errstate(handling: Any, function: Callable[..., object], *operands: object) -> object:
    with np.errstate(**handling):
        return function(*operands)


def _atoms(value: object) -> Iterator[object]:
    for leaf in leaves(value):
        yield from _atoms((leaf.start, leaf.stop, leaf.step)) if type(leaf) is slice else [leaf]


class _Integer(int):
    """An `int` of which each instance is a new object, even if it is small."""

    __slots__ = ()


_NOT_SMALL = 1 << 29  # it still has one digit. Python 3.15 shares the integers up to 1,024
_OneDigit = raw.bytes_class(int.__basicsize__ + int.__itemsize__ - object.__basicsize__)


def _copy_of(number: Any) -> object:
    """Return an equal number of the same type that is another object."""
    if isinstance(number, np.generic):
        return number.copy()
    negated = -number
    copy, again = -negated, -negated
    if copy is not again:
        return copy
    # CPython has one object for each small integer. So make a larger one, and give it the other's value.
    copy, again = number + _NOT_SMALL, number + _NOT_SMALL
    assert copy is not again, "the interpreter's own integer would be overwritten"
    model = _Integer(number)
    target, source = (_OneDigit.from_address(id(each) + object.__basicsize__) for each in (copy, model))
    target.raw = source.raw
    return copy
