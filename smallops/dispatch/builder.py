"""Assembles a plan from buffers and steps."""

import array
import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from smallops.dispatch import offload, thresholds
from smallops.dispatch.rehearsal import Rehearsal
from smallops.dispatch.signature import Call
from smallops.dispatch.values import (
    Buffer,
    Generator,
    NumberArgument,
    OffloadedError,
    UnsupportedError,
    dense_strides,
    dtype_name,
)
from smallops.native import plan as native
from smallops.native import steps
from smallops.native.libtorch import MAX_RANK
from smallops.native.probe import DTYPE_CODES, DTYPES
from smallops.native.structs import WORD, NativeType, PointerTo, joined, native_type, round_up

_INT, _FLOAT = native_type(int), native_type(float)
_NUMBER_FORMS = {torch.float32: "single", torch.float64: "double", torch.bool: "truth"}
_CHANGED_DURING_CALL = (RuntimeError, "a tensor was resized or replaced while smallops was using it")


class Plan(bytes):
    """A `native.plan.Plan`, with what Python needs to know of it."""

    route: str
    reason: str
    work: int  # zero in a sizeless plan
    dtype: torch.dtype | None  # by which its threshold was looked up
    returned_slot: int
    objects: list[object]  # those whose addresses it holds


@dataclass(frozen=True)
class RunTime:
    """A kernel argument that the entry supplies."""

    slot: int
    type: NativeType


LENGTH = RunTime(native.LENGTH_SLOT, _INT)  # the number of elements in a sizeless call
FRAME = RunTime(native.FRAME_SLOT, native.Frame)


@dataclass(frozen=True)
class Made:
    """A Python object that a step makes."""

    slot: int


class PlanBuilder:
    """The plan for one signature, as an op's `lower` builds it.

    A sizeless plan serves the lengths from `min_length` to `max_length`, and its scratch memory is
    sized for the longest.
    """

    rehearsal: Rehearsal  # of a call that writes to an argument, once its family has made one

    def __init__(self, call: Call) -> None:
        self.call = call
        self.sizeless = call.length > 0
        self.min_length, self.max_length = _length_class(call.length)
        self.route, self.reason = "numba", "the work is small"
        self.threads = torch.get_num_threads()
        self._depends_on_threads = False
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

    def limit_work(self, work: int, dtype: torch.dtype | None = None, numpy: bool = False) -> None:
        """Choose the route for this much work, or raise. A sizeless call's work is its length.

        Without a dtype, it rules out only what is too large for every dtype. `numpy` says whether
        the op could take that route for this call.
        """
        if dtype is not None and dtype not in DTYPES:
            raise UnsupportedError(f"there are no kernels for {dtype_name(dtype)}")
        op, work = self.call.op, self.call.length or work
        dtype_limits = {each: thresholds.crossovers(op, each, self.threads) for each in ([dtype] if dtype else DTYPES)}
        loosest, limit = max(dtype_limits.items(), key=lambda item: item[1].numba)
        for_any_threads = thresholds.floor(op, loosest)
        self._depends_on_threads |= work > for_any_threads
        self._work, self._dtype = 0 if self.sizeless else work, dtype
        case = f"for {dtype_name(dtype)}" if dtype else "for every dtype"
        if work <= limit.numba:
            self.max_length = min(self.max_length, for_any_threads if work <= for_any_threads else limit.numba)
            self.reason = f"the work is within the threshold {case}"
        elif numpy and work <= limit.numpy:
            self.route, self.reason = "numpy", f"the work is within NumPy's threshold of {limit.numpy} {case}"
        elif dtype and dtype.is_floating_point and limit.cuda is not None and work > limit.cuda:
            raise OffloadedError(f"the work is above the GPU's threshold of {limit.cuda} {case}")
        else:
            if self.sizeless:
                self.min_length = max(self.min_length, limit.numba + 1)
            raise UnsupportedError(f"the work is above the threshold of {limit.numba} {case}")

    # Buffers

    def result(self, expected: torch.Tensor) -> Buffer:
        """Add a new tensor that is laid out like the one that torch returned in rehearsal."""
        assert not self._made, "results come before the objects that steps make"
        buffer = Buffer(expected.dtype, tuple(expected.shape), expected.stride(), self._next_slot())
        dense = expected.storage_offset() == 0 and buffer.permute(buffer.memory_order).is_dense
        if expected.dtype not in DTYPES or expected.dim() > MAX_RANK or not (dense or buffer.numel == 0):
            raise UnsupportedError("the result has a dtype or a layout that smallops does not make")
        if expected.requires_grad or not (expected.is_cpu and expected.untyped_storage().resizable()):
            raise UnsupportedError("the result requires grad, or does not own memory on the CPU")
        sizeless = self.sizeless and expected.dim() > 0
        if sizeless and not expected.is_contiguous():
            raise UnsupportedError("the result is not laid out like the operands")
        self._results.append(_result_layout(buffer, sizeless, 0 if expected.is_inference() else expected._version))
        return buffer

    def new(self, dtype: torch.dtype, shape: tuple[int, ...], array: bool = False) -> Buffer:
        """Add a step that makes a contiguous tensor, or a NumPy array."""
        if dtype not in DTYPES or len(shape) > MAX_RANK:
            raise UnsupportedError("the result has a dtype or a layout that smallops does not make")
        layout = Buffer(dtype, shape, dense_strides(shape), native.ZERO_SLOT)
        return layout.at(self._allocate(layout, array).slot)

    def _allocate(self, layout: Buffer, array: bool) -> Made:
        if array:
            return self.make(steps.new_array, self.hold(np.empty), self.hold((layout.shape, DTYPES[layout.dtype])))
        return self.make(steps.new_tensor, _result_layout(layout))

    def result_with_rows(self, dtype: torch.dtype, row_shape: tuple[int, ...], rows: Buffer) -> Buffer:
        """Add a new contiguous tensor, with as many rows as an earlier step has put in `rows`."""
        one_row = Buffer(dtype, (1, *row_shape), dense_strides((1, *row_shape)), native.ZERO_SLOT)
        return one_row.at(self.make(steps.result_with_rows, _result_layout(one_row), rows).slot)

    def scratch(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Buffer:
        """Add dense memory that lasts for one call."""
        if dtype not in DTYPES:
            raise UnsupportedError(f"there are no kernels for {dtype_name(dtype)}")
        buffer = Buffer(dtype, shape, dense_strides(shape), native.SCRATCH_SLOT, self._scratch_size)
        numel = self.max_length if self.sizeless and shape else math.prod(shape)
        self._scratch_size += round_up(numel * dtype.itemsize, 64)
        return buffer

    def operand(self, value: Buffer | NumberArgument | float, dtype: torch.dtype) -> Buffer:
        """Return a buffer as it is, or a number as a 0-dim one. torch decides about one out of range."""
        if isinstance(value, Buffer):
            return value
        if isinstance(value, NumberArgument):
            if not value.fits(dtype):
                raise UnsupportedError(f"a number is outside the range of {dtype_name(dtype)}")
            form = native.NumberForms.fields[_NUMBER_FORMS.get(dtype, "integer")]
            return Buffer(dtype, (), (), value.slot, form.offset)
        return self.constant(value, dtype)

    def constant(self, values: Any, dtype: torch.dtype) -> Buffer:
        """Keep a number, or nested lists of them, in the plan itself."""
        elements = np.array(values, DTYPES[dtype])
        words = array.array("q", elements.tobytes().ljust(round_up(elements.nbytes, WORD), b"\0"))
        return Buffer(
            dtype, elements.shape, dense_strides(elements.shape), native.PLAN_SLOT, self._add_constants(words)
        )

    def write(
        self, target: Buffer, version_bumps: int, elementwise: bool = False, beside: Sequence[Buffer] | None = None
    ) -> None:
        """Declare that the steps from here on change an argument.

        It must not overlap the arguments that are used `beside` it, by default all the others. But an
        `elementwise` step may read each element from the place to which it writes it.
        """
        if target.may_overlap_itself or target.read_only:
            raise UnsupportedError("the tensor that is written may overlap itself, or is a read-only array")
        self.begin_effects()
        self._writes.append(native.Write.pack(slot=target.slot, version_bumps=version_bumps))
        for other in self.call.tensors if beside is None else beside:
            if other.slot != target.slot:
                may_coincide = elementwise and other.layout == target.layout
                self._separations.append(
                    native.Separation.pack(first=target.slot, second=other.slot, may_coincide=may_coincide)
                )

    # Steps

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        """Add a step that calls a kernel.

        A `Buffer` arrives as a pointer to its first element, a list of integers as a pointer to
        them, and a tuple or a number as itself.
        """
        first = len(self._arguments)
        parameters = tuple(map(self._add_argument, arguments))
        self._steps.append(native.Step.pack(kernel=native.load_step(kernel, parameters), first_argument=first))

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
        made = Made(self._next_slot())
        self._made += 1
        self.run(kernel, FRAME, made.slot, *arguments)
        return made

    def boxed(self, element: Buffer) -> Made:
        """Add a step that makes a Python number of a buffer's first element."""
        integral = steps.box_bool if element.dtype == torch.bool else steps.box_integer
        return self.make(steps.box_float if element.dtype.is_floating_point else integral, element)

    def call_python(self, function: Callable[..., Any], *values: Buffer | Generator | Made) -> Made:
        """Add a step that calls a Python function on arguments, results or objects made earlier."""
        slots = [value.slot for value in values]
        return self.make(steps.call_python, self.hold(function), len(slots), slots, self.hold(_CHANGED_DURING_CALL))

    def call_numpy(self, function: Callable[..., Any], *buffers: Buffer) -> None:
        """Add a step that calls a Python function on NumPy views of dense buffers, which it must not keep."""
        views: list[Any] = [
            (ctypes.c_char * (each.numel * each.dtype.itemsize), each.shape, DTYPES[each.dtype]) for each in buffers
        ]

        def on_addresses(*addresses: int) -> None:
            pairs = zip(views, addresses, strict=True)
            function(*[np.ndarray(shape, dtype, memory.from_address(at)) for (memory, shape, dtype), at in pairs])

        self.call_python(on_addresses, *(self.make(steps.box_address, buffer) for buffer in buffers))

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
            step_count=len(self._steps),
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

    def offload(self, signature: list[int], reason: str) -> Plan:
        """Return a plan that makes the whole call on the GPU."""
        call = self.call
        if not offload.available() or call.written is not None:
            return self.give_up(signature, f"{reason}, but there is no GPU or the call has `out=`")
        self.route, self.reason = "cuda", reason
        self.begin_effects()  # so that explaining does not run it
        arguments = (Made(native.FIRST_ARGUMENT + place) for place in range(len(call.args) + len(call.kwargs)))
        on_gpu = functools.partial(offload.on_gpu, call.op.twin, tuple(call.kwargs))
        return self.finish(signature, self.call_python(on_gpu, *arguments))

    def _pack(self, signature: list[int], **fields: Any) -> Plan:
        fields |= {"min_length": self.min_length, "max_length": self.max_length}
        fields["threads"] = self.threads if self._depends_on_threads else 0
        words = native.Plan.pack(signature_length=len(signature), signature=signature, **fields)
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
        slot = self.call.argument_end + len(self._results) + self._made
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
        base = slot * native.Slot.nbytes + native.Slot.fields["data"].offset
        self._arguments.append(native.Argument.pack(base=base, offset=offset))
        return kind


def _result_layout(buffer: Buffer, sizeless: bool = False, version: int = 0) -> list[int]:
    layout = {"rank": buffer.rank, "numel": buffer.numel, "sizes": buffer.shape, "strides": buffer.strides}
    return native.Result.pack(sizeless=sizeless, version=version, dtype=DTYPE_CODES[buffer.dtype], **layout)


def _length_class(length: int) -> tuple[int, int]:
    """Return the lengths that share a plan with this one: few classes, yet little wasted scratch."""
    if length == 0:
        return 0, 0
    shortest, longest = 1, 256
    while longest < length:
        shortest, longest = longest + 1, longest * 4
    return shortest, longest
