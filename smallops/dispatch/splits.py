"""How a step says that it can run in chunks, on several threads. `native.runtime.splits` runs those."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from smallops.dispatch.sizes import greatest
from smallops.dispatch.values import Buffer
from smallops.native.runtime.splits import BY_THE_CLOCK, MAX_ARGUMENTS


@dataclass(frozen=True)
class Units:
    """The operand that counts the independent units of a step's work. A chunk's kernel gets the count of its own.

    Attributes:
        count: An integer, or `LENGTH`.
        grain: Each chunk begins at a multiple of this, and has at least as many.
        work: The work of one unit, in elements.
    """

    count: Any
    grain: int
    work: int = 1


@dataclass(frozen=True)
class Moving:
    """An operand that a chunk gets moved on by `stride` for each unit before it: by elements, if it is a buffer."""

    operand: Any
    stride: int


class Split(NamedTuple):
    """How to run a step in chunks. These are fields of `PackedSplit`."""

    moves: list[int]
    units_argument: int
    grain: int
    work_per_unit: int
    serial_work: int = BY_THE_CLOCK


def unmarked(operand: Any) -> Any:
    """Return some operands without their `Units` and `Moving`s."""
    if type(operand) is tuple:
        return tuple(map(unmarked, operand))
    if type(operand) is Units:
        return operand.count
    return operand.operand if type(operand) is Moving else operand


def split_of(operands: list[Any], most_units: int) -> Split | None:
    """Return the split that some flat operands describe, or None if they cannot make two chunks."""
    index, units = next((index, each) for index, each in enumerate(operands) if type(each) is Units)
    if greatest(most_units) < 2 * units.grain or len(operands) > MAX_ARGUMENTS:
        return None
    return Split(list(map(_move_of, operands)), index, units.grain, units.work)


def _move_of(operand: Any) -> int:
    if type(operand) is not Moving:
        return 0
    return operand.stride * (operand.operand.dtype.itemsize if isinstance(operand.operand, Buffer) else 1)
