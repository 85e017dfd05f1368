"""Builds the plan for one call of an op."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from smallops.dispatch import offload, thresholds
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.assembler import Assembler, Made, Plan, result_layout
from smallops.dispatch.signature import Call
from smallops.dispatch.values import (
    Buffer,
    NumberArgument,
    OffloadedError,
    UnsupportedError,
    dense_strides,
    dtype_name,
    ndarray,
    version_of,
)
from smallops.native.abi import plan as native
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.probe import DTYPES
from smallops.native.compiler.structs import round_up
from smallops.native.runtime import steps

_NUMBER_FORMS = {torch.float32: "single", torch.float64: "double", torch.bool: "truth"}


class PlanBuilder(Assembler):
    """The plan for one signature, as an op's `lower` builds it.

    A shape-polymorphic plan serves the lengths from `min_length` to `max_length`, and its scratch memory is
    sized for the longest.
    """

    evaluation: AbstractEvaluation  # of a call that writes to an argument, once its family has made one

    def __init__(self, call: Call) -> None:
        super().__init__(call.argument_end)
        self.call = call
        self.polymorphic = call.length > 0
        self.min_length, self.max_length = _length_class(call.length)

    def limit_work(self, work: int, dtype: torch.dtype | None = None, numpy: bool = False) -> None:
        """Choose the route for this much work, or raise. A shape-polymorphic call's work is its length.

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
        self._work, self._dtype = 0 if self.polymorphic else work, dtype
        case = f"for {dtype_name(dtype)}" if dtype else "for every dtype"
        if work <= limit.numba:
            self.max_length = min(self.max_length, for_any_threads if work <= for_any_threads else limit.numba)
            self.reason = f"the work is within the threshold {case}"
        elif numpy and work <= limit.numpy:
            self.route, self.reason = "numpy", f"the work is within NumPy's threshold of {limit.numpy} {case}"
        elif dtype and dtype.is_floating_point and limit.cuda is not None and work > limit.cuda:
            raise OffloadedError(f"the work is above the GPU's threshold of {limit.cuda} {case}")
        else:
            if self.polymorphic:
                self.min_length = max(self.min_length, limit.numba + 1)
            raise UnsupportedError(f"the work is above the threshold of {limit.numba} {case}")

    # Buffers

    def result(self, expected: torch.Tensor) -> Buffer:
        """Add a new tensor that is laid out like the one that torch returned in abstract evaluation."""
        assert not self._made, "results come before the objects that steps make"
        buffer = Buffer(expected.dtype, tuple(expected.shape), expected.stride(), self._next_slot())
        dense = expected.storage_offset() == 0 and buffer.permute(buffer.memory_order).is_dense
        if expected.dtype not in DTYPES or expected.dim() > MAX_RANK or not (dense or buffer.numel == 0):
            raise UnsupportedError("the result has a dtype or a layout that smallops does not make")
        if expected.requires_grad or not (expected.is_cpu and expected.untyped_storage().resizable()):
            raise UnsupportedError("the result requires grad, or does not own memory on the CPU")
        polymorphic = self.polymorphic and expected.dim() > 0
        if polymorphic and not expected.is_contiguous():
            raise UnsupportedError("the result is not laid out like the operands")
        self._results.append(result_layout(buffer, polymorphic, version_of(expected)))
        return buffer

    def new(self, dtype: torch.dtype, shape: tuple[int, ...], array: bool = False) -> Buffer:
        """Add a step that makes a contiguous tensor, or a NumPy array."""
        if dtype not in DTYPES or len(shape) > MAX_RANK:
            raise UnsupportedError("the result has a dtype or a layout that smallops does not make")
        layout = (ndarray if array else Buffer)(dtype, shape, dense_strides(shape), native.ZERO_SLOT)
        return layout.at(self._allocate(layout, array).slot)

    def _allocate(self, layout: Buffer, array: bool) -> Made:
        if array:
            return self.make(steps.new_array, self.hold(np.empty), self.hold((layout.shape, DTYPES[layout.dtype])))
        return self.make(steps.new_tensor, result_layout(layout))

    def result_with_rows(self, dtype: torch.dtype, row_shape: tuple[int, ...], rows: Buffer) -> Buffer:
        """Add a new contiguous tensor, with as many rows as an earlier step has put in `rows`."""
        one_row = Buffer(dtype, (1, *row_shape), dense_strides((1, *row_shape)), native.ZERO_SLOT)
        return one_row.at(self.make(steps.result_with_rows, result_layout(one_row), rows).slot)

    def scratch(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Buffer:
        """Add dense memory that lasts for one call."""
        if dtype not in DTYPES:
            raise UnsupportedError(f"there are no kernels for {dtype_name(dtype)}")
        buffer = Buffer(dtype, shape, dense_strides(shape), native.SCRATCH_SLOT, self._scratch_size)
        numel = self.max_length if self.polymorphic and shape else math.prod(shape)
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
        others = {each.slot for each in self.call.tensors} - {target.slot}  # the slot of a number has no extent
        for other in self.call.tensors if beside is None else beside:
            if other.slot in others:
                may_coincide = elementwise and other.layout == target.layout
                pair = native.Separation.pack(first=target.slot, second=other.slot, may_coincide=may_coincide)
                self._separations.append(pair)

    # Steps

    def call_numpy(self, function: Callable[..., Any], *buffers: Buffer) -> None:
        """Add a step that calls a Python function on NumPy views of dense buffers, which it must not keep."""
        views: list[Any] = [
            (ctypes.c_char * (each.numel * each.dtype.itemsize), each.shape, DTYPES[each.dtype]) for each in buffers
        ]

        def on_addresses(*addresses: int) -> None:
            pairs = zip(views, addresses, strict=True)
            function(*[np.ndarray(shape, dtype, memory.from_address(at)) for (memory, shape, dtype), at in pairs])

        self.call_python(on_addresses, *(self.make(steps.box_address, buffer) for buffer in buffers))

    def offload(self, signature: list[int], reason: str) -> Plan:
        """Return a plan that makes the whole call on the GPU."""
        call = self.call
        if not offload.available() or call.written is not None:
            return self.give_up(signature, f"{reason}, but there is no GPU or the call has `out=`")
        self.route, self.reason = "cuda", reason
        self.begin_effects()  # so that explaining does not run it
        arguments = (Made(native.FIRST_ARGUMENT + place) for place in range(len(call.args) + len(call.kwargs)))
        on_gpu = functools.partial(offload.on_gpu, call.op.reference, tuple(call.kwargs))
        return self.finish(signature, self.call_python(on_gpu, *arguments))


def _length_class(length: int) -> tuple[int, int]:
    """Return the lengths that share a plan with this one: few classes, yet little wasted scratch."""
    if length == 0:
        return 0, 0
    shortest, longest = 1, 256
    while longest < length:
        shortest, longest = longest + 1, longest * 4
    return shortest, longest
