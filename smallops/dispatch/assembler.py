"""Lays out a plan's steps, arguments and constants as the entry reads them."""

import array
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError, dense_strides, dtype_name
from smallops.native.abi import plan as native
from smallops.native.abi.cpython import PyBytes
from smallops.native.abi.probe import DTYPE_CODES, DTYPES
from smallops.native.compiler.structs import WORD, NativeType, PointerTo, joined, native_type, round_up
from smallops.native.runtime import steps

_INT, _FLOAT = native_type(int), native_type(float)
_SLOT_BYTES, _SLOT_DATA = native.Slot.nbytes, native.Slot.fields["data"].offset
CHANGED_DURING_CALL = (RuntimeError, "a tensor was resized or replaced while smallops was using it")


class Plan(bytes):
    """A `PackedPlan`, with what Python needs to know of it."""

    route: str
    reason: str
    work: int  # zero in a shape-polymorphic plan
    dtype: torch.dtype | None  # by which its threshold was looked up
    returned_slot: int
    recording: Any = None  # what a fused function knows of it
    objects: list[object]  # those whose addresses it holds

    @property
    def layout(self) -> native.PackedPlan:
        return native.PackedPlan(PyBytes(id(self)).content.address)

    @property
    def signature(self) -> list[int]:
        return self.layout.signature.read(self.layout.signature_length)


@dataclass(frozen=True)
class RunTime:
    """A kernel argument that the entry supplies."""

    slot: int
    type: NativeType


LENGTH = RunTime(native.LENGTH_SLOT, _INT)  # the number of elements in a shape-polymorphic call
FRAME = RunTime(native.FRAME_SLOT, native.Frame)


@dataclass(frozen=True)
class Made:
    """A Python object that a step makes."""

    slot: int


class Assembler:
    """A plan in the making. The objects that it makes go in the slots from `argument_end` on."""

    def __init__(self, argument_end: int) -> None:
        self.argument_end = argument_end
        self.route, self.reason = "numba", "the work is small"
        self.min_length = self.max_length = 0
        self.threads = torch.get_num_threads()
        self._depends_on_threads = self._has_fallback = False
        self._work = 0
        self._dtype: torch.dtype | None = None
        self._results: list[list[int]] = []
        self._made = 0
        self._scratch_size = 0
        self._steps: list[list[int]] = []
        self._harmless_steps: int | None = None
        self._arguments: list[list[int]] = []
        self._separations: list[list[int]] = []
        self._writes: list[list[int]] = []
        self._constants: list[int] = []
        self._objects: list[object] = []

    def constant(self, values: Any, dtype: torch.dtype) -> Buffer:
        """Keep a number, or nested lists of them, in the plan itself."""
        elements = np.array(values, DTYPES[dtype])
        words = array.array("q", elements.tobytes().ljust(round_up(elements.nbytes, WORD), b"\0"))
        return Buffer(
            dtype, elements.shape, dense_strides(elements.shape), native.PLAN_SLOT, self._add_constants(words)
        )

    # Steps

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        """Add a step that calls a kernel.

        A `Buffer` arrives as a pointer to its first element, a list of integers as a pointer to
        them, and a tuple or a number as itself.
        """
        first = len(self._arguments)
        parameters = tuple(map(self._add_argument, arguments))
        self._steps.append(native.PackedStep.pack(kernel=native.load_step(kernel, parameters), first_argument=first))

    def check(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        """Add a step that can decline the call, so that torch raises an error that depends on values."""
        assert self._harmless_steps is None, "torch could not take over a call that has had effects"
        self.run(kernel, *arguments)

    def begin_effects(self) -> None:
        """Declare that the steps from here on can be noticed outside the call."""
        if self._harmless_steps is None:
            self._harmless_steps = len(self._steps)

    def make(self, kernel: Callable[..., Any], *arguments: Any) -> Made:
        """Add a step whose kernel takes the frame and a slot first, and puts a new object there."""
        made = Made(self.new_slot())
        self.run(kernel, FRAME, made.slot, *arguments)
        return made

    def new_slot(self) -> int:
        """Reserve a slot for an object that a step makes."""
        slot = self._next_slot()
        self._made += 1
        return slot

    def boxed(self, element: Buffer) -> Made:
        """Add a step that makes a Python number of a buffer's first element."""
        integral = steps.box_bool if element.dtype == torch.bool else steps.box_integer
        return self.make(steps.box_float if element.dtype.is_floating_point else integral, element)

    def call_python(self, function: Callable[..., Any], *values: Buffer | GeneratorArgument | Made) -> Made:
        """Add a step that calls a Python function on arguments, results or objects made earlier."""
        slots = [value.slot for value in values]
        return self.make(steps.call_python, self.hold(function), len(slots), slots, self.hold(CHANGED_DURING_CALL))

    def hold(self, item: object) -> int:
        """Return the address of an object, which the plan then keeps alive."""
        self._objects.append(item)
        return id(item)

    # The finished plan

    def finish(self, signature: list[int], returned: Any) -> Plan:
        """Return the plan, given what the call returns: an object, a tuple of them, or None."""
        returned_slot = self._slot_of(returned)
        return self._pack(
            signature,
            returned_slot=returned_slot,
            object_count=len(self._results) + self._made,
            result_count=len(self._results),
            results=joined(self._results),
            scratch_size=self._scratch_size,
            step_count=len(self._steps) - self._has_fallback,
            has_fallback=self._has_fallback,
            harmless_step_count=len(self._steps) if self._harmless_steps is None else self._harmless_steps,
            steps=joined(self._steps),
            arguments=joined(self._arguments),
            separation_count=len(self._separations),
            separations=joined(self._separations),
            write_count=len(self._writes),
            writes=joined(self._writes),
            constants=self._constants,
        )

    def give_up(self, signature: list[int], reason: str) -> Plan:
        """Return a plan that sends the calls to torch."""
        self.route, self.reason, self._objects = "torch", reason, []
        return self._pack(signature)

    def _pack(self, signature: list[int], **fields: Any) -> Plan:
        fields |= {"min_length": self.min_length, "max_length": self.max_length}
        fields["threads"] = self.threads if self._depends_on_threads else 0
        words = native.PackedPlan.pack(signature_length=len(signature), signature=signature, **fields)
        plan = Plan(array.array("q", words))
        plan.route, plan.reason, plan.objects = self.route, self.reason, self._objects
        plan.work, plan.dtype, plan.returned_slot = self._work, self._dtype, fields.get("returned_slot", 0)
        return plan

    def _slot_of(self, returned: Any) -> int:
        if returned is None:
            return self.make(steps.none).slot
        if not isinstance(returned, tuple):
            return returned.slot
        slots = [self._slot_of(item) for item in returned]
        return self.make(steps.pack, self.hold(type(returned)), len(slots), slots).slot

    def _next_slot(self) -> int:
        slot = self.argument_end + len(self._results) + self._made
        if slot >= native.MAX_SLOTS:
            raise UnsupportedError("the call has too many arguments and results")
        return slot

    def _add_constants(self, words: Sequence[int]) -> int:
        offset = len(self._constants) * WORD
        self._constants += words
        return offset

    def _add_argument(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._add_argument, value))
        kind: NativeType
        if isinstance(value, Buffer):
            if value.dtype not in DTYPES:
                raise UnsupportedError(f"there are no kernels for {dtype_name(value.dtype)}")
            kind, slot, offset = PointerTo(DTYPES[value.dtype]), value.slot, value.offset
        elif isinstance(value, RunTime):
            kind, slot, offset = value.type, value.slot, 0
        elif isinstance(value, list):
            kind, slot, offset = PointerTo(_INT), native.PLAN_SLOT, self._add_constants(value)
        elif isinstance(value, float):
            kind, slot, [offset] = _FLOAT, native.ZERO_SLOT, struct.unpack("q", struct.pack("d", value))
        else:
            kind, slot, offset = _INT, native.ZERO_SLOT, value
        self._arguments.append(argument(slot, offset))
        return kind


def argument(slot: int, offset: int) -> list[int]:
    """Return a `native.plan.Argument`. Long recordings make too many to go through `pack`."""
    return [slot * _SLOT_BYTES + _SLOT_DATA, offset]


def result_layout(buffer: Buffer, polymorphic: bool = False, version: int = 0) -> list[int]:
    layout = {"rank": buffer.rank, "numel": buffer.numel, "sizes": buffer.shape, "strides": buffer.strides}
    return native.Result.pack(polymorphic=polymorphic, version=version, dtype=DTYPE_CODES[buffer.dtype], **layout)
