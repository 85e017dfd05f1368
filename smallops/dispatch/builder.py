"""`PlanBuilder`, to which an op's rule adds its steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from smallops import kernels
from smallops.compiler.structs import round_up
from smallops.dispatch import splits, thresholds
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.program import (
    LENGTH,
    Compiled,
    Held,
    NewTensor,
    Pointwise,
    Program,
    ProgramBuilder,
    Returned,
    Separation,
    Step,
    flattened,
)
from smallops.dispatch.signature import Call, by_slot
from smallops.dispatch.sizes import Size, greatest, recorded
from smallops.dispatch.values import (
    Buffer,
    NumberArgument,
    OffloadedError,
    UnsupportedError,
    dense_strides,
    dtype_name,
    ndarray,
    require_kernels,
)
from smallops.native.abi import plan as native
from smallops.native.abi import raw
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.probe import DTYPES
from smallops.native.runtime import steps
from smallops.torch_internals import version_of

_NUMBER_FORMS = {torch.float32: "single", torch.float64: "double", torch.bool: "truth"}


class PlanBuilder(ProgramBuilder):
    """The program for one signature, and its route, as an op's `lower` builds them.

    A shape-polymorphic plan serves the lengths from `min_length` to `max_length`, and its scratch memory is
    sized for the longest.
    """

    evaluation: AbstractEvaluation  # set by the op's `lower`, for a call that writes to an argument

    def __init__(self, call: Call, layouts: Iterable[Any] = ()) -> None:
        """`layouts` are the layouts of the call's results, if it has `Size`s."""
        super().__init__(call.argument_end)
        self._layouts = list(layouts)
        self.call = call
        self.polymorphic = call.length > 0
        self.min_length, self.max_length = _length_class(call.length)
        self.route = "numba"
        self.reason = "the work is small"
        self.threads = torch.get_num_threads()
        self.depends_on_threads = False
        self.work = 0
        self.dtype: torch.dtype | None = None  # by which the threshold was looked up
        self.serial_share: float | None = None  # the `serial` threshold over the call's work, if one is set
        self.formula: Pointwise | None = None

    def limit_work(self, work: int, dtype: torch.dtype | None = None, numpy: bool = False) -> None:
        """Choose the route for this much work, or raise. A shape-polymorphic call's work is its length.

        Without a dtype, it rules out only what is too large for every dtype. `numpy` says whether
        the op could take that route for this call.
        """
        if dtype is not None:
            require_kernels(dtype)
        op = self.call.op
        work = self.call.length or work
        dtype_limits = {each: thresholds.crossovers(op, each, self.threads) for each in ([dtype] if dtype else DTYPES)}
        loosest, limit = max(dtype_limits.items(), key=lambda item: item[1].numba)
        for_any_threads = thresholds.floor(op, loosest)
        suits_any_threads = greatest(work) <= for_any_threads
        self.depends_on_threads |= not suits_any_threads
        self.work = 0 if self.polymorphic else work
        self.dtype = dtype
        self.serial_share = thresholds.serial_share(op, loosest, recorded(work))
        case = f"for {dtype_name(dtype)}" if dtype else "for every dtype"
        if work <= limit.numba:
            self.max_length = min(self.max_length, for_any_threads if suits_any_threads else limit.numba)
            self.reason = f"the work is within the threshold {case}"
        elif numpy and work <= limit.numpy:
            self.route = "numpy"
            self.reason = f"the work is within NumPy's threshold of {limit.numpy} {case}"
        elif dtype and dtype.is_floating_point and limit.cuda is not None and work > limit.cuda:
            raise OffloadedError(f"the work is above the GPU's threshold of {limit.cuda} {case}")
        else:
            if self.polymorphic:
                self.min_length = max(self.min_length, limit.numba + 1)
            raise UnsupportedError(f"the work is above the threshold of {limit.numba} {case}")

    def evaluate_call(self, fill: int = 1) -> AbstractEvaluation:
        """Make the call in torch, as it came, on dummies that hold `fill`."""
        return AbstractEvaluation(self.call.op.reference, self.call.args, self.call.kwargs, fill)

    # Buffers

    def result(self, expected: torch.Tensor) -> Buffer:
        """Add a new tensor that is laid out like the one that torch returned for the dummies."""
        assert self._slot_end == self.argument_end + len(self._results), "results come before other objects"
        buffer = Buffer(expected.dtype, tuple(expected.shape), expected.stride(), self.new_slot())
        dense = expected.storage_offset() == 0 and buffer.permute(buffer.memory_order).is_dense
        if expected.dtype not in DTYPES or expected.dim() > MAX_RANK or not (dense or buffer.numel == 0):
            raise UnsupportedError("the result has a dtype or a layout that smallops does not make")
        if expected.requires_grad or not (expected.is_cpu and expected.untyped_storage().resizable()):
            raise UnsupportedError("the result requires grad, or does not own memory on the CPU")
        if self._layouts:
            if recorded(tuple(layout := self._layouts.pop(0))[:2]) != buffer.layout[:2]:
                raise UnsupportedError("the result has another shape than was recorded")
            buffer = buffer.view(layout.shape, layout.strides)
        polymorphic = self.polymorphic and expected.dim() > 0
        if polymorphic and not expected.is_contiguous():
            raise UnsupportedError("the result is not laid out like the operands")
        self._results.append(NewTensor(buffer, version_of(expected), polymorphic))
        return buffer

    def new(self, dtype: torch.dtype, shape: tuple[int, ...], array: bool = False) -> Buffer:
        """Add a step that makes a contiguous tensor, or a NumPy array."""
        if dtype not in DTYPES or len(shape) > MAX_RANK:
            raise UnsupportedError("the result has a dtype or a layout that smallops does not make")
        layout = (ndarray if array else Buffer)(dtype, shape, dense_strides(shape), native.ZERO_SLOT)
        if array:
            return layout.at(self.make(steps.new_array, Held(np.empty), Held((shape, DTYPES[dtype]))).slot)
        return layout.at(self.make(steps.new_tensor, NewTensor(layout)).slot)

    def result_with_rows(self, dtype: torch.dtype, row_shape: tuple[int, ...], rows: Buffer) -> Buffer:
        """Add a new contiguous tensor, with as many rows as an earlier step has put in `rows`."""
        one_row = Buffer(dtype, (1, *row_shape), dense_strides((1, *row_shape)), native.ZERO_SLOT)
        return one_row.at(self.make(steps.result_with_rows, NewTensor(one_row), rows).slot)

    def scratch(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Buffer:
        """Add dense memory that lasts for one call."""
        require_kernels(dtype)
        buffer = Buffer(dtype, shape, dense_strides(shape), native.SCRATCH_SLOT, self.scratch_size)
        numel = self.max_length if self.polymorphic and shape else greatest(math.prod(shape))
        self.scratch_size += round_up(numel * dtype.itemsize, native.CACHE_LINE)
        return buffer

    def operand(self, value: Buffer | NumberArgument | float, dtype: torch.dtype) -> Buffer:
        """Return a buffer as it is, or a number as a 0-dim buffer. A number out of range sends the call to torch."""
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
        `elementwise` step may read each element from the address to which it writes it.
        """
        if target.may_overlap_itself or target.read_only:
            raise UnsupportedError("the tensor that is written may overlap itself, or is a read-only array")
        self.begin_effects()
        self.writes.append((target.slot, version_bumps))
        others = {each.slot for each in self.call.tensors} - {target.slot}  # the slot of a number has no extent
        for other in self.call.tensors if beside is None else beside:
            if other.slot in others:
                may_coincide = elementwise and other.layout == target.layout
                self._separations.append(Separation(target.slot, other.slot, may_coincide))

    # Steps

    def run(self, kernel: Compiled, *operands: Any) -> None:
        """Add a step. If one of its operands is a `Units`, it can run in chunks."""
        marked = list(flattened(operands))
        step = Step.of(kernel, tuple(map(splits.unmarked, operands)))
        plain = list(step.flat_operands())
        units = next((each for each in marked if type(each) is splits.Units), None)
        split = None
        if units:
            most = self.max_length if units.count is LENGTH else units.count
            elements = greatest(most * units.work)
            if (split := splits.split_of(marked, most)) and self.serial_share is not None:
                work = self.call.length if units.count is LENGTH else recorded(most * units.work)
                split = split._replace(serial_work=math.ceil(work * self.serial_share))
        else:
            sizes = (greatest(each.numel) for each in plain if isinstance(each, Buffer))
            elements = self.max_length if self.polymorphic else max(sizes, default=0)
        is_numeric = all(isinstance(each, Buffer | list | int | float | Size) or each is LENGTH for each in plain)
        needs_gil = not (is_numeric and kernel.__module__.startswith(f"{kernels.__name__}."))
        self.steps.append(step._replace(needs_gil=needs_gil, elements=elements, split=split))

    def call_numpy(self, function: Callable[..., object], *buffers: Buffer) -> None:
        """Add a step that calls a Python function on NumPy views of dense buffers, which it must not keep."""
        views: list[Any] = [
            (raw.bytes_class(each.numel * each.dtype.itemsize), each.shape, DTYPES[each.dtype]) for each in buffers
        ]

        def on_addresses(*addresses: int) -> None:
            pairs = zip(views, addresses, strict=True)
            function(*[np.ndarray(shape, dtype, memory.from_address(at)) for (memory, shape, dtype), at in pairs])

        self.call_python(on_addresses, *(self.make(steps.box_address, buffer) for buffer in buffers))

    def build(self, returned: Returned, fallback: Step | None = None) -> Program:
        if self.writes and not self.call.op.overwrites:
            self.steps = [step._replace(needs_gil=True) for step in self.steps]
        arguments = by_slot(self.call.args, self.call.kwargs)
        return replace(super().build(returned, fallback), arguments=arguments, formula=self.formula)


def _length_class(length: int) -> tuple[int, int]:
    """Return the range of lengths that share a plan. Ranges grow fourfold, to limit both plans and unused scratch."""
    if length == 0:
        return 0, 0
    shortest = 1
    longest = 256
    while longest < length:
        shortest = longest + 1
        longest = longest * 4
    return shortest, longest
