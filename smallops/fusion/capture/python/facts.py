"""Notes each use that a run's Python makes of a plain number, since any may have come from a size.

Comparing the notes of runs at several sizes shows which numbers follow the size, and what was decided by them.
"""

import functools
import gc
import math
import operator
import types
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops.fusion.capture.python import allowed, objects
from smallops.fusion.capture.python.bytecode import Instruction
from smallops.fusion.capture.python.calling import call_operands
from smallops.fusion.capture.python.calls import Calls
from smallops.fusion.capture.python.frames import Slots
from smallops.fusion.capture.python.guards import ABSENT

_NUMBERS = {int, float, bool, np.int64, np.float32, np.float64}
_SEQUENCES = {tuple, list, torch.Size}
_NAMES = "add and_ floordiv lshift matmul mul mod or_ pow rshift sub truediv xor"
_BINARY = [getattr(operator, name) for name in _NAMES.split()] * 2 + [operator.getitem]  # by their numbers in bytecode
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
_EVALUATED = {
    abs,
    all,
    any,
    bool,
    divmod,
    float,
    int,
    max,
    min,
    round,
    sum,
    math.prod,
    torch.Size.numel,
    torch._C._infer_size,
}
# They only carry numbers from one place to another.
_CARRYING = {
    *(len, isinstance, type.__instancecheck__, callable, type, super, setattr, getattr, hasattr, slice, torch.Size),
    *(object.__setattr__, object.__init__, list.append, list.extend, *allowed.ITERATING),
}


class Fact(NamedTuple):
    """At another size, the function must give what its results at the recorded sizes lead one to expect.

    With no function, the operands must not depend on the size.
    """

    function: Callable[..., object] | None
    operands: tuple[object, ...]


class Facts:
    """The notes of one run.

    Attributes:
        is_consuming: Whether compiled code is running that may do anything with a number that it gets.
    """

    def __init__(self, calls: Calls) -> None:
        self.listed: list[Fact] = []
        self.is_consuming = False
        self.tape = calls.tape
        self._calls, self._consumers = calls, set[int]()  # the ids of the frames that have called such code

    def fixed(self, *values: object) -> None:
        if numbers := tuple(self._numbers_in(values, set())):
            self.listed.append(Fact(None, numbers))

    def note(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """Look at an instruction that is about to run."""
        name, top = instruction.name, instruction.top
        self._consumers.discard(id(frame))
        self.is_consuming = False
        if name in ("RETURN_VALUE", "YIELD_VALUE"):
            self.is_consuming = id(frame.f_back) in self._consumers
            self.fixed(*[slots[top - 1]] * self.is_consuming)
        elif name.startswith(("PRECALL", "CALL")) and "INTRINSIC" not in name:
            self._call(frame, instruction, *(slots[index] for index in call_operands(slots, instruction)))
        elif name in ("BINARY_OP", "BINARY_SUBSCR"):
            function = _BINARY[instruction.number if name == "BINARY_OP" else -1]
            operate = self._subscript if function is operator.getitem else functools.partial(self._operate, function)
            operate(*slots.read(top - 2, top))
        elif name == "COMPARE_OP":
            self._operate(_COMPARISONS[instruction.argument], *slots.read(top - 2, top))
        elif name.endswith(("_SUBSCR", "_SLICE")):
            self._subscript(*slots.read(top - (3 if name.endswith("SLICE") else 2), top))
        elif name in ("BUILD_SET", "SET_ADD"):
            self.fixed(slots.read(top - (instruction.number if name == "BUILD_SET" else 1), top))
        elif name in ("BUILD_MAP", "MAP_ADD"):
            self.fixed(slots.read(top - 2 * (instruction.number if name == "BUILD_MAP" else 1), top)[::2])
        elif name == "CONTAINS_OP" and type(slots[top - 1]) is dict:
            self.fixed(slots[top - 2])
        elif name == "CONTAINS_OP":
            self._operate(operator.contains, slots[top - 1], slots[top - 2])
        elif name == "IS_OP" and _NUMBERS.issuperset(map(type, operands := slots.read(top - 2, top))):
            self.fixed(operands)
        elif "JUMP" in name or name in ("TO_BOOL", "UNARY_NOT", "UNARY_NEGATIVE"):
            if "_IF_" in name or "JUMP" not in name:
                value = slots[top - 1]
                self._operate(operator.neg if name.endswith("NEGATIVE") else bool, *[value] * (type(value) in _NUMBERS))
        elif name.startswith(("FORMAT", "CONVERT", "UNARY", "SET_UPDATE", "MATCH_KEYS")):
            self.fixed(
                slots.read(
                    top - 1 - (name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and instruction.number > 3)), top
                )
            )

    def _operate(self, function: Callable[..., object], *operands: Any) -> None:
        if (
            any(self.tape.is_symbolic(each) or issubclass(type(each), torch.Tensor) for each in operands)
            or not operands
        ):
            return  # a number becomes an operand in the graph
        if all(map(_is_data, operands)) and not self.tape.symbolic_in(operands):
            self.listed.append(Fact(function, tuple(map(_copied, operands))))
        elif not (function is operator.add and _SEQUENCES.issuperset(map(type, operands))):
            self.fixed(operands)

    def _subscript(self, holder: Any, *key: object) -> None:
        if not issubclass(type(holder), torch.Tensor):
            self.fixed(key)

    def _call(self, frame: FrameType, instruction: Instruction, callee: object, *operands: Any) -> None:
        if type(callee) is types.FunctionType:
            return
        is_plain = instruction.name in ("PRECALL", "CALL") and not instruction.keywords
        function, args, _ = self._calls.resolve(callee, operands, {})
        if function is ABSENT or type(function) is types.FunctionType or function in _CARRYING:
            return
        if issubclass(type(function), type):
            if objects.has_only_attributes(function) or hasattr(function, "_make"):
                return
        elif function not in _EVALUATED and (allowed.is_torch_op(function) or allowed.is_covered(function)):
            return
        if function in _EVALUATED and is_plain and all(map(_is_data, args)):
            self._operate(function, *args)
        elif function not in (dict.get, dict.items, dict.values, dict.keys) or len(args) > 1:
            self.fixed(args[1:] if function is dict.get else args)
            self._consumers.add(id(frame))
            self.is_consuming = True

    def _numbers_in(self, value: Any, seen: set[int]) -> Iterator[object]:
        kind = type(value)
        if kind in _NUMBERS:
            yield from () if self.tape.is_symbolic(value) else [value]
        elif kind is range:
            yield from (value.start, value.stop, value.step)
        elif kind is torch.Size:
            yield from value
        elif not (kind in objects.PLAIN_ATOMS or id(value) in seen or self._calls.state.has(value)):
            seen.add(id(value))
            parts = [*objects.items_of(value), *objects.parts(value)]
            if issubclass(kind, Iterator) and kind is not types.GeneratorType:
                parts += gc.get_referents(value)
            elif objects.has_only_attributes(kind):
                parts += objects.attributes_of(value).values()
            for part in parts:
                yield from self._numbers_in(part, seen)


def _is_data(value: Any) -> bool:
    return (
        type(value) in _NUMBERS
        or value is None
        or (type(value) in _SEQUENCES and len(value) <= 64 and all(map(_is_data, value)))
    )


def _copied(value: Any) -> object:
    return type(value)(map(_copied, value)) if type(value) in _SEQUENCES else value
