"""The Python arithmetic of a graph, on the numbers and arrays that change between calls.

A *read* is a value that a node takes from a tensor, as `item` does. The arithmetic runs in *stages*: one at the start
of a call, and one after each read.
"""

import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from smallops.dispatch.values import number_forms
from smallops.graph.references import Reference
from smallops.native.abi.plan import NumberForms
from smallops.native.runtime.arguments import FLOAT32_MAX
from smallops.system.interruptions import raise_if_from_a_signal

# One call's state: the `NumberForms` of the numbers that native steps read, and the value of every place.
Numbers = tuple[bytearray, list[object]]

AT_START = -1  # the stage that waits for no read

_FLOATS = (float, np.floating)
_ANY = object()  # stands for the outcome of an operation that may give any value


class Operation(NamedTuple):
    place: int
    function: Callable[..., object]
    operands: tuple[int, ...]
    may_raise: bool = True
    may_warn: bool = False  # as NumPy does of floating-point errors


class Stage(NamedTuple):
    """The operations and outcomes that wait for one read, and for no later one."""

    operations: list[Operation]
    outcomes: list[int]


class Arithmetic(NamedTuple):
    """A finished tape: the operations that a replay repeats. Each value is known by its *place*.

    Attributes:
        values: By place, as they were when recorded. An array that changes is None, and one of the program's
            objects is a `Reference`.
        inputs: By place, the slot of the argument or variable that fills it.
        outcomes: The places whose values steered the call, and so must be the same at each.
        reads: The places that nodes fill with the values of tensors.
        constants: The places of the symbolic numbers that are the same at each call.
    """

    values: tuple[object, ...] = ()
    inputs: Mapping[int, int] = {}
    operations: tuple[Operation, ...] = ()
    outcomes: tuple[int, ...] = ()
    reads: tuple[int, ...] = ()
    constants: tuple[int, ...] = ()

    def stages(self) -> tuple[dict[int, Stage], dict[int, int]]:
        """Return the stage of each read, and the read that each changing place waits for. That may be `AT_START`."""
        stages = {read: Stage([], []) for read in (AT_START, *self.reads)}
        waits_for = dict.fromkeys((*self.inputs, *self.constants), AT_START) | {read: read for read in self.reads}
        for operation in self.operations:
            read = max((waits_for.get(each, AT_START) for each in operation.operands), default=AT_START)
            waits_for[operation.place] = read
            stages[read].operations.append(operation)
        for place in dict.fromkeys(self.outcomes):
            stages[waits_for.get(place, AT_START)].outcomes.append(place)
        return stages, waits_for

    def pruned(self, wanted: Collection[int]) -> "Arithmetic":
        """Return a copy with only the operations that may raise, the outcomes, the wanted places and what they need."""
        live = {*wanted, *self.outcomes}
        operations = []
        for operation in reversed(self.operations):
            if operation.may_raise or operation.place in live:
                live.update(operation.operands)
                operations.append(operation)
        inputs = {place: slot for place, slot in self.inputs.items() if place in live}
        return self._replace(inputs=inputs, operations=tuple(reversed(operations)))

    def references(self) -> dict[int, Reference]:
        """Return, by place, the program's objects that the operations use."""
        used = {place for each in self.operations for place in each.operands}
        return {place: each for place, each in enumerate(self.values) if type(each) is Reference and place in used}

    def starter(self, stage: Stage, native: Mapping[int, int], count: int) -> Callable[..., Numbers | None]:
        """Return a function that does the first stage, or gives None if the graph does not hold.

        It takes the inputs, and then the objects of the `references`.
        Native steps read `count` numbers in all. `native` has the index among them of each place in this stage.
        """
        start = list(self.values)
        inputs = [*self.inputs, *self.references()]
        size = count * NumberForms.nbytes
        work_out = self._worker(stage, native, raises=False)

        def begin(*arguments: object) -> Numbers | None:
            values = start.copy()
            for place, argument in zip(inputs, arguments, strict=True):
                values[place] = argument
            return work_out((bytearray(size), values))

        return begin

    def reader(
        self, read: int, stage: Stage, native: Mapping[int, int], raises: bool = False
    ) -> Callable[[Numbers, object], Numbers | None]:
        """Return a function that stores a read's value and does its stage, or gives None if the graph does not hold.

        Unless it `raises`, it gives None for an error too. A warning of NumPy's counts as an error.
        """
        work_out = self._worker(stage, native, raises)

        def take(numbers: Numbers, value: object) -> Numbers | None:
            numbers[1][read] = value
            return work_out(numbers)

        return take

    def _worker(self, stage: Stage, native: Mapping[int, int], raises: bool) -> Callable[[Numbers], Numbers | None]:
        # Each outcome is checked at once, since the function may do what follows only because of it.
        outcomes = {place: self.values[place] for place in stage.outcomes}
        operations = [
            (each.place, each.function, each.operands, outcomes.pop(each.place, _ANY)) for each in stage.operations
        ]
        width = NumberForms.nbytes
        # A step is planned for one kind and magnitude of each number.
        classes = [
            (place, class_of(self.values[place]), slice(index * width, (index + 1) * width))
            for place, index in native.items()
        ]
        latest = dict.fromkeys(native, (object(), b""))  # the last value packed, since many seldom change

        def operate(values: list[object]) -> bool:
            for place, outcome in outcomes.items():
                if values[place] is not outcome and not is_equal(values[place], outcome):
                    return False
            for place, function, operands, outcome in operations:
                value = values[place] = function(*map(values.__getitem__, operands))
                if not (outcome is _ANY or value is outcome or is_equal(value, outcome)):
                    return False
            return True

        operate_safely = _unwarned(operate) if any(each.may_warn for each in stage.operations) else operate

        def work_out(numbers: Numbers) -> Numbers | None:
            forms, values = numbers
            try:
                if not operate_safely(values):
                    return None
            except Exception as error:
                raise_if_from_a_signal(error)
                if raises:
                    raise
                return None  # the function itself will raise it where it belongs
            for place, recorded, where in classes:
                value, packed = latest[place]
                if value is not values[place]:
                    if class_of(values[place]) != recorded:
                        return None
                    _, packed = latest[place] = values[place], number_forms(values[place])
                forms[where] = packed
            return numbers

        return work_out

    def structure(self) -> tuple[object, ...]:
        """Return the structure of the arithmetic, without its values and functions, for a transcript."""
        operations = [(each.place, each.operands) for each in self.operations]
        return len(self.values), self.inputs, operations, self.outcomes, self.reads

    def shown(self, places: Sequence[int]) -> str:
        return repr([(place, self.values[place]) for place in places])


def raising(handling: Mapping[str, object]) -> Any:
    """Return NumPy's handling of floating-point errors, but with an exception for each that it does not ignore."""
    return {kind: "ignore" if action == "ignore" else "raise" for kind, action in handling.items()}


def _unwarned(operate: Callable[[list[object]], bool]) -> Callable[[list[object]], bool]:
    """Wrap a function so that NumPy raises instead of warning. A warning must come from the program's own line."""

    def attempt(values: list[object]) -> bool:
        try:
            with np.errstate(all="raise"):  # quicker than to ask what is ignored
                return operate(values)
        except FloatingPointError:
            with np.errstate(**raising(np.geterr())):
                return operate(values)

    return attempt


def is_equal(value: object, outcome: object) -> bool:
    """Return whether two values have the same type and are equal. Floats go by their bits, so 0.0 is not -0.0."""
    if type(value) is type(outcome) and isinstance(value, _FLOATS):
        return struct.pack("d", value) == struct.pack("d", outcome)
    return type(value) is type(outcome) and value == outcome


def class_of(value: Any) -> tuple[type, object]:
    """Return a number's type and range of magnitude, which is all that a signature has of it."""
    if isinstance(value, _FLOATS):
        return type(value), FLOAT32_MAX < abs(float(value)) < math.inf
    if not isinstance(value, int | np.integer):
        return type(value), None
    return type(value), (0 <= value < 256, -(2**31) <= value < 2**31, -(2**63) <= value < 2**63)
