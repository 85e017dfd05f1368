"""The arithmetic that a graph does on changing Python numbers, before any of its ops."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from smallops.dispatch.values import number_forms
from smallops.native.interruptions import raise_if_from_a_signal
from smallops.native.runtime.arguments import FLOAT32_MAX

Numbers = tuple[bytes, list[object]]  # the `NumberForms` of those that native steps read, and every value

_FLOATS = (float, np.floating)


class Operation(NamedTuple):
    place: int
    function: Callable[..., object]
    operands: tuple[int, ...]


class Arithmetic(NamedTuple):
    """Each number has a *place*.

    Attributes:
        values: By place, as they were when recorded.
        inputs: The slots of the arguments that go in some places.
        outcomes: The places whose values steered the call, and so must be the same at each.
    """

    values: tuple[object, ...] = ()
    inputs: Mapping[int, int] = {}
    operations: tuple[Operation, ...] = ()
    outcomes: tuple[int, ...] = ()

    def evaluator(self, native: Sequence[int] = ()) -> Callable[..., Numbers | None]:
        """Return a function of the inputs, which gives None if the graph does not hold for them.

        Native steps read the places in `native`, and are planned for one kind and magnitude of each.
        """
        start, inputs, operations = list(self.values), list(self.inputs), self.operations
        outcomes = [(place, start[place]) for place in dict.fromkeys(self.outcomes)]
        classes = [(place, _class_of(start[place])) for place in native]

        def evaluate(*arguments: object) -> Numbers | None:
            values, forms = start.copy(), b""
            for place, argument in zip(inputs, arguments, strict=True):
                values[place] = argument
            try:
                for place, function, operands in operations:
                    values[place] = function(*map(values.__getitem__, operands))
                for place, outcome in outcomes:
                    if values[place] is not outcome and not is_equal(values[place], outcome):
                        return None
            except Exception as error:
                raise_if_from_a_signal(error)
                return None  # recording again will raise it where it belongs
            for place, recorded in classes:
                if _class_of(values[place]) != recorded:
                    return None
                forms += number_forms(values[place])
            return forms, values

        return evaluate

    def outline(self) -> tuple[object, ...]:
        """Return what is done to which number, but no value."""
        return len(self.values), self.inputs, [(each.place, each.operands) for each in self.operations], self.outcomes


def is_equal(value: object, outcome: object) -> bool:
    """Zeros of two signs are equal, but one cannot stand for the other."""
    if type(value) is type(outcome) and isinstance(value, _FLOATS):
        return struct.pack("d", value) == struct.pack("d", outcome)
    return type(value) is type(outcome) and value == outcome


def _class_of(value: Any) -> tuple[type, object]:
    """Return what the entry's signature would tell apart."""
    if isinstance(value, _FLOATS):
        return type(value), FLOAT32_MAX < abs(float(value)) < math.inf
    return type(value), (0 <= value < 256, -(2**31) <= value < 2**31, -(2**63) <= value < 2**63)
