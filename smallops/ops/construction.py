"""New tensors, from data or from a pattern."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from smallops.dispatch import trees
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import NumberUse, Sample, TensorMaker, sample
from smallops.dispatch.program import FRAME, Held, Returned
from smallops.dispatch.sizes import Size
from smallops.dispatch.values import (
    AnyNumbers,
    Buffer,
    Device,
    Number,
    NumberArgument,
    UnsupportedError,
    dense_strides,
    ndarray,
)
from smallops.kernels import construction
from smallops.native.runtime import steps
from smallops.ops.iteration import copy, fill
from smallops.ops.movement import copy_or_itself
from smallops.ops.registry import NUMERIC
from smallops.ops.stepwise import op, results
from smallops.torch_internals import get_deterministic_algorithms

_EXACT_RANGE = 1 << 18  # `arange` is planned for bounds up to this,
_EXACT_STEPS = 1 << 4  # if they are multiples of one over this


def put_numbers(plan: PlanBuilder, out: Buffer, numbers: Sequence[NumberArgument]) -> None:
    """Add a step that stores some of the call's numbers in a dense buffer."""
    if not all(number.fits(out.dtype) for number in numbers):
        raise UnsupportedError("a number is outside the range of the dtype")
    kernel = construction.floats_from_slots if out.dtype.is_floating_point else construction.integers_from_slots
    plan.run(kernel, out, FRAME, [number.slot for number in numbers], len(numbers))


def _from_data(plan: PlanBuilder, data: object) -> Buffer:
    if isinstance(data, ndarray):
        if not data.numel:  # a dummy would have other strides
            raise UnsupportedError("there are no elements")
        return copy_or_itself(plan, data)
    leaves: list[Any] = trees.leaves(data)
    if leaves and all(isinstance(each, ndarray) for each in leaves):
        return _from_arrays(plan, leaves)
    if not all(isinstance(each, NumberArgument) for each in leaves):
        raise UnsupportedError("the data is not an array, a number, or nested lists of either")
    out = results(plan, len(leaves))
    if out.numel != len(leaves):
        raise UnsupportedError("the lists are ragged")
    put_numbers(plan, out, leaves)
    return out


def _from_arrays(plan: PlanBuilder, arrays: list[ndarray]) -> Buffer:
    first = arrays[0]
    if not first.rank or len({each.layout[:2] for each in arrays}) > 1:
        raise UnsupportedError("the arrays differ in shape or dtype, or have no dimensions")
    out = results(plan, len(arrays) * first.numel)
    # torch takes each element by way of a Python number, which rounds or refuses some other casts.
    is_plain = out.dtype == first.dtype or (out.dtype.is_floating_point and first.dtype.is_floating_point)
    if not is_plain or out.numel != len(arrays) * first.numel:
        raise UnsupportedError("the lists are ragged, or the elements are cast to or from integers")
    for index, array in enumerate(arrays):
        copy(plan, out.view(first.shape, dense_strides(first.shape), index * first.numel), array)
    return out


def _data_samples(make: TensorMaker) -> list[Sample]:
    other = torch.float32 if make.dtype == torch.float64 else torch.float64
    return [sample(make().numpy(), dtype=other), sample(make(2, 3).tolist()), sample(make(1).item(), device="cpu")]


@op(samples=lambda make: [sample(make().numpy()), *_data_samples(make)], out=False)
def tensor(
    plan: PlanBuilder,
    data: AnyNumbers,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Buffer:
    """A copy of a NumPy array, a number, or nested lists of either."""
    return _from_data(plan, data)


@op(samples=lambda make: [*_data_samples(make), sample(make())], out=False)
def as_tensor(
    plan: PlanBuilder, data: AnyNumbers, dtype: torch.dtype | None = None, device: Device | None = None
) -> Returned:
    """Like `tensor`, but with no copy of a tensor or an array that has the dtype. Only torch can share an array."""
    if isinstance(data, ndarray) and dtype in (None, data.dtype):
        plan.limit_work(data.numel, data.dtype)
        plan.evaluate_call()
        return _shared(plan, data)
    return copy_or_itself(plan, data) if isinstance(data, Buffer) else _from_data(plan, data)


def _shared(plan: PlanBuilder, array: ndarray) -> Returned:
    plan.route = "torch"
    plan.reason = "the result shares the array's memory, so it comes from `torch.from_numpy`"
    return plan.call_python(torch.from_numpy, array)


def lower_legacy_constructor(plan: PlanBuilder) -> Returned:
    """Plan `Tensor(data)` or `FloatTensor(data)` as `as_tensor` with a dtype, unless the data could be a size."""
    match plan.call.args, plan.call.kwargs:
        case [ndarray() as array], options if array.rank and array.numel and not (options or array.read_only):
            plan.limit_work(array.numel, array.dtype)
            result = AbstractEvaluation(plan.call.op.reference, [array], {}).result
            return _from_data(plan, array) if result.untyped_storage().resizable() else _shared(plan, array)
        case [list() as data], options if not (options or plan.call.tensors):
            return _from_data(plan, data)
    raise UnsupportedError("it is not given just an array, or a list of numbers")


def numel_of(size: Sequence[int | Sequence[int]]) -> int:
    """Return the number of elements for a size given as in `zeros(2, 3)` or `zeros((2, 3))`."""
    return math.prod(math.prod(each) if isinstance(each, Sequence) else each for each in size)


def _filled(plan: PlanBuilder, numel: int, value: Number | None) -> Buffer:
    out = results(plan, numel)
    if value is None:  # when it is to be deterministic, torch fills even an empty tensor
        plan.check(steps.decline_if, Held(get_deterministic_algorithms))
    else:
        fill(plan, out, value)
    return out


def _like_a_model(make: Callable[..., object], model: torch.Tensor, *args: object, **options: object) -> object:
    return make(*args, **options | {"dtype": options.get("dtype") or model.dtype})


def _scalar_tensor(full: Callable[..., object], value: float, **options: object) -> object:
    return full((), value, **options | {"dtype": options.get("dtype") or torch.get_default_dtype()})


def _define_filled(name: str, contents: str, value: int | None) -> None:
    @op(
        name,
        summary=f"A tensor of {contents}.",
        samples=lambda make: [sample(make.size, dtype=make.dtype), sample((2, 3), device="cpu")],
        aten={f"new_{name}.default": _like_a_model},
        uninitialised=value is None,
    )
    def of_size(
        plan: PlanBuilder,
        *size: int | Sequence[int],
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> Buffer:
        return _filled(plan, numel_of(size), value)

    @op(
        f"{name}_like",
        summary=f"A tensor of {contents}, laid out like another.",
        samples=lambda make: [sample(make()), sample(make(), dtype=torch.bool)],
        out=False,
        polymorphic=True,
        differentiable=False,
        uninitialised=value is None,
    )
    def like(
        plan: PlanBuilder,
        input: Buffer,
        *,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> Buffer:
        return _filled(plan, input.numel, value)


_define_filled("zeros", "zeros", 0)
_define_filled("ones", "ones", 1)
_define_filled("empty", "unspecified values", None)


@op(
    samples=lambda make: [sample((make.size,), make(1).item(), dtype=make.dtype), sample([2, 3], make(1).item())],
    aten={"new_full.default": _like_a_model, "scalar_tensor.default": _scalar_tensor},
    numbers=NumberUse.NOT_IN_GRADIENT,
)
def full(
    plan: PlanBuilder,
    size: Sequence[int],
    fill_value: Number,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Buffer:
    """A tensor of one value."""
    return _filled(plan, math.prod(size), fill_value)


@op(
    samples=lambda make: [sample(make(), make(1).item())],
    out=False,
    polymorphic=True,
    uses_threads=True,
    differentiable=False,
    numbers=NumberUse.NOT_IN_GRADIENT,
)
def full_like(
    plan: PlanBuilder,
    input: Buffer,
    fill_value: Number,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Buffer:
    """A tensor of one value, laid out like another."""
    return _filled(plan, input.numel, fill_value)


@op(
    samples=lambda make: [sample(make.size), sample(make.size, 0, -1, dtype=make.dtype), sample(0, 1, 0.125)],
    dtypes=NUMERIC,
)
def arange(
    plan: PlanBuilder,
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Buffer:
    """Evenly spaced values. Those that a float cannot hold exactly are left to torch."""
    first, last = (0, start) if end is None else (start, end)
    # Sums of small multiples of a power of two are exact, however torch groups them.
    is_exact = all(abs(bound) <= _EXACT_RANGE and bound * _EXACT_STEPS % 1 == 0 for bound in (first, last, step))
    if not is_exact or step == 0:
        raise UnsupportedError("the values would be rounded, or the step is zero")
    count = last if (first, step) == (0, 1) and type(last) is Size else math.ceil((last - first) / step)
    out = results(plan, max(count, 0))
    integers = type(first) is type(step) is int
    if not (integers or out.dtype.is_floating_point):
        raise UnsupportedError("the bounds are not integers, but the dtype is")
    plan.run(construction.arange, out, out.numel, *((first, step) if integers else (float(first), float(step))))
    return out
