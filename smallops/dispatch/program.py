"""Programs: lists of steps, each a kernel and its operands, before they are packed into a plan.

A running plan has *slots*: a few fixed ones, the call's arguments, and then the objects that it makes.
"""

import array
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from smallops.compiler.structs import WORD, NativeType, PointerTo, native_type, round_up
from smallops.dispatch.sizes import Size, words_of
from smallops.dispatch.splits import Split
from smallops.dispatch.values import (
    Buffer,
    GeneratorArgument,
    NumberArgument,
    UnsupportedError,
    dense_strides,
    require_kernels,
)
from smallops.native.abi import plan as native
from smallops.native.abi.probe import DTYPES
from smallops.native.runtime import steps

Compiled: TypeAlias = Callable[..., int | None]  # a kernel. One that can fail returns a status.

_INT, _FLOAT = native_type(int), native_type(float)
_WORDS = PointerTo(_INT)
_POINTERS = {dtype: PointerTo(element) for dtype, element in DTYPES.items()}


@dataclass(frozen=True)
class RunTime:
    """A word that a slot holds, put there by the entry or by a step."""

    slot: int
    type: NativeType


@dataclass(frozen=True)
class Made:
    """The Python object in a slot. A kernel is given the slot's number."""

    slot: int


@dataclass(frozen=True, eq=False)
class Held:
    """A Python object that the plan keeps alive. A kernel is given its address."""

    item: object


@dataclass(frozen=True)
class Objects:
    """The objects in several slots. A kernel is given a pointer to the slots' numbers."""

    items: tuple[Buffer | GeneratorArgument | Made, ...]


@dataclass(frozen=True)
class NewTensor:
    """How to make a tensor. A kernel is given a pointer to a `Result`."""

    buffer: Buffer
    version: int = 0
    polymorphic: bool = False
    is_pooled: bool = True


# A `Buffer` arrives as a pointer to its first element, a list as a pointer to its integers, and the rest as themselves.
Operand: TypeAlias = "int | float | Buffer | RunTime | Made | Held | Objects | NewTensor | list[int] | Operands"
Operands: TypeAlias = tuple[Operand, ...]
Returned: TypeAlias = Buffer | Made | tuple["Returned", ...] | None

LENGTH = RunTime(native.LENGTH_SLOT, _INT)  # the number of elements in a shape-polymorphic call
FRAME = RunTime(native.FRAME_SLOT, native.Frame)
CHANGED_DURING_CALL = Held((RuntimeError, "a tensor was resized or replaced while smallops was using it"))


class Step(NamedTuple):
    """One call of a kernel. If it has a `target`, the kernel takes the frame and that slot first, and fills it."""

    kernel: Compiled
    load: Callable[[], int]  # gives the address of the kernel, compiled for such operands
    operands: Operands
    target: int = 0
    needs_gil: bool = True
    elements: int = 0  # a rough measure of its greatest work, if it does not need the GIL
    split: Split | None = None

    @classmethod
    def of(cls, kernel: Compiled, operands: Operands, target: int = 0) -> "Step":
        types = tuple(map(_type_of, (FRAME, target, *operands) if target else operands))
        return cls(kernel, _loader(kernel, types), operands, target)

    def flat_operands(self) -> Iterator[Operand]:
        return flattened(self.operands)


class Separation(NamedTuple):
    """Two arguments that must not share memory, unless they `may_coincide` and are the very same elements."""

    first: int
    second: int
    may_coincide: bool


class Pointwise(NamedTuple):
    """An elementwise formula: a compiled function of one element, its operands, and the dtype that each is read in."""

    function: Callable[..., object]
    operands: tuple[object, ...]
    dtypes: tuple[torch.dtype, ...]

    def applied_to(self, arguments: Mapping[int, object]) -> "Pointwise":
        """Replace the descriptions among the operands with a call's own arguments, which are given by slot."""
        described = (Buffer, NumberArgument)
        given = (arguments[each.slot] if isinstance(each, described) else each for each in self.operands)
        return self._replace(operands=tuple(given))


@dataclass(frozen=True, eq=False)
class Program:
    """The steps of a call, with the slots and the memory that they need.

    Attributes:
        argument_end, slot_end: The first slot after the arguments, and the first after all that are used.
        results: The tensors that the entry makes before any step, in the first slots after the arguments.
        harmless: How many steps come before the first effect. They are all that a dry call runs.
        fallback: A step to run in place of any that declines.
        returned: What the call returns. The last steps put it in `returned_slot`.
        writes: The slots of the tensors that it changes, each with how far its version moves.
        arguments: In the program of an op, the description of each argument by slot.
    """

    argument_end: int
    slot_end: int
    scratch_size: int
    constants: tuple[int, ...]  # words
    results: tuple[NewTensor, ...]
    steps: tuple[Step, ...]
    harmless: int
    may_decline: bool
    fallback: Step | None
    returned: Returned
    returned_slot: int
    writes: tuple[tuple[int, int], ...]
    separations: tuple[Separation, ...]
    arguments: Mapping[int, object] = field(default_factory=dict)
    formula: Pointwise | None = None

    def reads_number(self, slot: int) -> bool:
        """Return whether an argument is a number that is read at run time. Any other's value is built in."""
        return isinstance(self.arguments[slot], NumberArgument)

    @functools.cached_property
    def outputs(self) -> tuple[Returned, ...]:
        """What the program returns, as a tuple."""
        return self.returned if isinstance(self.returned, tuple) else (self.returned,) * (self.returned is not None)

    @functools.cached_property
    def used_slots(self) -> set[int]:
        """The slots whose memory the program uses or returns."""
        operands = (each for step in self.steps for each in step.flat_operands())
        return {each.slot for each in (*operands, *self.outputs) if isinstance(each, Buffer)}


class Address(NamedTuple):
    """A slot, and an offset in bytes from its data."""

    slot: int
    offset: int = 0


class ProgramBuilder:
    """Collects the steps, slots and constants of a program."""

    def __init__(self, argument_end: int) -> None:
        self.argument_end = self._slot_end = argument_end
        self.steps: list[Step] = []
        self.writes: list[tuple[int, int]] = []
        self.scratch_size = 0
        self.may_decline = False
        self._results: list[NewTensor] = []
        self._separations: list[Separation] = []
        self._harmless: int | None = None
        self._constants: list[Any] = []
        self._inlined: dict[Program, Address] = {}  # where each inlined program's constants are
        self._vacant: list[int] = []

    # Memory

    def new_slot(self, unused: bool = False) -> int:
        """Reserve a slot for an object that a step makes. With `unused`, it is one that no other step has had."""
        if self._vacant and not unused:
            return self._vacant.pop()
        if self._slot_end >= native.MAX_SLOTS:
            raise UnsupportedError("the call has too many arguments and results")
        self._slot_end += 1
        return self._slot_end - 1

    @contextlib.contextmanager
    def slots_apart(self) -> Iterator[None]:
        """Give the steps that a block adds slots which no other step has, before or after."""
        vacant, self._vacant = self._vacant, []
        yield
        self._vacant = vacant

    def drop(self, made: Made) -> None:
        """Add a step that lets go of an object, so that its slot can be used again."""
        self.run(steps.drop, FRAME, made, CHANGED_DURING_CALL)
        self._vacant.append(made.slot)

    def constant(self, values: float | Sequence[float], dtype: torch.dtype) -> Buffer:
        """Keep some numbers in the plan itself."""
        if type(size := values) is Size:
            return Buffer(dtype, (), (), *self.keep_for(size, lambda each: np.array(each, DTYPES[dtype]).tobytes()))
        elements = np.array(values, DTYPES[dtype])
        return Buffer(dtype, elements.shape, dense_strides(elements.shape), *self.keep(elements.tobytes()))

    def keep(self, content: bytes) -> Address:
        return self._keep_words(array.array("q", _padded(content)))

    def keep_for(self, value: Any, content: Callable[[Any], bytes]) -> Address:
        """Keep `content(value)` in the plan. The value may be a `Size`."""
        if type(value) is Size:
            return self._keep_words(words_of(value, lambda each: _padded(content(each))))
        return self.keep(content(value))

    def _keep_words(self, words: Iterable[object]) -> Address:
        address = Address(native.PLAN_SLOT, len(self._constants) * WORD)
        self._constants += words
        return address

    # Steps

    def run(self, kernel: Compiled, *operands: Operand) -> None:
        self.steps.append(Step.of(kernel, operands))

    def check(self, kernel: Compiled, *operands: Any) -> None:
        """Add a step that can decline the call, so that torch raises an error that depends on values."""
        self._note_check()
        self.run(kernel, *operands)

    def make(self, kernel: Compiled, *operands: Operand, checks: bool = False) -> Made:
        """Add a step that fills a new slot. If it `checks`, it can decline."""
        if checks:
            self._note_check()
        self.steps.append(step := Step.of(kernel, operands, self.new_slot()))
        return Made(step.target)

    def begin_effects(self) -> None:
        """Declare that the steps from here on can be noticed outside the call."""
        if self._harmless is None:
            self._harmless = len(self.steps)

    def boxed(self, element: Buffer) -> Made:
        """Add a step that makes a Python number of a buffer's first element."""
        integral = steps.box_bool if element.dtype == torch.bool else steps.box_integer
        return self.make(steps.box_float if element.dtype.is_floating_point else integral, element)

    def call_python(self, function: Callable[..., object], *values: Buffer | GeneratorArgument | Made) -> Made:
        """Add a step that calls a Python function on arguments, results or objects made earlier."""
        return self.make(steps.call_python, Held(function), len(values), Objects(values), CHANGED_DURING_CALL)

    def tuple_of(self, kind: type, items: Sequence[Made]) -> Made:
        """Add a step that makes a tuple, or one of torch's named tuples."""
        return self.make(steps.pack, Held(kind), len(items), Objects(tuple(items)))

    def inline(self, program: Program, addresses: Mapping[int, Address], length: int) -> list[Made]:
        """Add the steps of another program, and return the objects that they leave behind.

        `addresses` says where its arguments, its results and its scratch memory are here.
        """
        if program not in self._inlined:
            self._inlined[program] = self._keep_words(program.constants)
        body = [step for step in program.steps if step.target not in addresses and step.target != program.returned_slot]
        own = {step.target: Address(self.new_slot()) for step in body if step.target}
        addresses = {**addresses, **own, native.PLAN_SLOT: self._inlined[program]}

        def moved(operand: Operand) -> Operand:
            if isinstance(operand, tuple):
                return tuple(map(moved, operand))
            if isinstance(operand, Buffer):
                slot, offset = addresses[operand.slot]
                return Buffer(operand.dtype, operand.shape, operand.strides, slot, offset + operand.offset)
            if isinstance(operand, RunTime):
                return length if operand is LENGTH else replace(operand, slot=addresses[operand.slot].slot)
            if isinstance(operand, Objects):
                return Objects(tuple(Made(addresses[each.slot].slot) for each in operand.items))
            return operand

        for kernel, load, operands, target, needs_gil, elements, split in body:
            where = tuple(map(moved, operands)), target and own[target].slot
            self.steps.append(Step(kernel, load, *where, needs_gil, elements, split))
        return [Made(address.slot) for address in own.values()]

    def build(self, returned: Returned, fallback: Step | None = None) -> Program:
        returned_slot = self._object_of(returned).slot
        return Program(
            argument_end=self.argument_end,
            slot_end=self._slot_end,
            scratch_size=self.scratch_size,
            constants=tuple(self._constants),
            results=tuple(self._results),
            steps=tuple(self.steps),
            harmless=len(self.steps) if self._harmless is None else self._harmless,
            may_decline=self.may_decline,
            fallback=fallback,
            returned=returned,
            returned_slot=returned_slot,
            writes=tuple(self.writes),
            separations=tuple(self._separations),
        )

    def _note_check(self) -> None:
        assert self._harmless is None, "torch could not take over a call that has had effects"
        self.may_decline = True

    def _object_of(self, returned: Returned) -> Made:
        if isinstance(returned, tuple):
            return self.tuple_of(type(returned), list(map(self._object_of, returned)))
        return self.make(steps.none) if returned is None else Made(returned.slot)


def why_not_inlinable(program: Program) -> str:
    """Return why a program cannot go into a longer one, or "". There, arguments and results may be bare memory."""
    shared = {*program.arguments, *(each.slot for each in program.outputs if isinstance(each, Buffer))}
    for step in program.steps:
        if step.kernel in (steps.new_array, steps.result_with_rows):
            return "it makes an array, or a tensor whose shape depends on values"
        if any(each is FRAME for each in step.operands):
            return "it reads Python objects"
        objects = [each for operand in step.operands if isinstance(operand, Objects) for each in operand.items]
        slots = {each.slot for each in objects if not isinstance(each, GeneratorArgument)}
        if step.kernel is steps.call_python and not slots.isdisjoint(shared):
            return "it hands an argument or a result to Python"
    if not all(each is None or type(each) is Buffer for each in program.outputs):
        return "it returns something other than tensors"
    return ""


@functools.cache
def _loader(kernel: Compiled, types: tuple[object, ...]) -> Callable[[], int]:
    """Return a function that compiles a kernel. It is lazy, as portable mode cannot link kernels that make objects."""
    return functools.cache(functools.partial(native.load_step, kernel, types))


def _padded(content: bytes) -> bytes:
    return content.ljust(round_up(len(content), WORD), b"\0")


def flattened(operands: tuple[Any, ...]) -> Iterator[Any]:
    for each in operands:
        if isinstance(each, tuple):
            yield from flattened(each)
        else:
            yield each


def _type_of(operand: Operand) -> object:
    if isinstance(operand, tuple):
        return tuple(map(_type_of, operand))
    if isinstance(operand, Buffer):
        require_kernels(operand.dtype)
        return _POINTERS[operand.dtype]
    if isinstance(operand, RunTime):
        return operand.type
    if isinstance(operand, list | Objects | NewTensor):
        return _WORDS
    return _FLOAT if isinstance(operand, float) else _INT
