"""Copying, casting, joining and reading out."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import NumberUse, Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Device, Number, UnsupportedError
from smallops.kernels import indexing
from smallops.ops.iteration import check_cast, copy, dense
from smallops.ops.rows import sample_matrix
from smallops.ops.stepwise import op, results

_COPYING: dict[str, object] = {"polymorphic": True, "uses_threads": True}


def copy_or_itself(plan: PlanBuilder, source: Buffer) -> Buffer:
    """Plan a call for which torch returns the source itself, or a copy of it in some dtype."""
    plan.limit_work(source.numel, source.dtype)
    evaluation = plan.evaluate_call()
    if evaluation.returned(source):
        return source
    out = plan.result(evaluation.result)
    if out.numel:
        check_cast(plan, source, out.dtype)
        copy(plan, out, source)
    return out


@op(samples=lambda make: [sample(make()), sample(sample_matrix(make).t())], out=False, **_COPYING)
def clone(plan: PlanBuilder, input: Buffer, *, memory_format: torch.memory_format | None = None) -> Buffer:
    """A copy."""
    return copy_or_itself(plan, input)


def _to_samples(make: TensorMaker) -> list[Sample]:
    return [
        sample(make(), torch.float64),
        sample(make(), "cpu"),
        sample(make(), dtype=torch.int32, copy=True),
        sample(make(), torch.device("cpu"), torch.bool),
    ]


@op(
    reference="torch.Tensor.to",
    samples=_to_samples,
    methods=("float", "double", "long", "int", "bool"),
    aten={"_to_copy.default": lambda to, input, layout=None, **options: to(input, copy=True, **options)},
    **_COPYING,
)
def to(
    plan: PlanBuilder,
    input: Buffer,
    /,
    device: Device | torch.dtype | Buffer | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    *,
    memory_format: torch.memory_format | None = None,
) -> Buffer:
    """The tensor in another dtype, or itself. Moves to other devices are left to torch."""
    return copy_or_itself(plan, input)


def _overwrite(plan: PlanBuilder, target: Buffer, source: Buffer) -> Buffer:
    plan.limit_work(target.numel, target.dtype)
    bumps = plan.evaluate_call().version_bumps(target)
    if not target.numel:
        raise UnsupportedError("there are no elements")
    check_cast(plan, source, target.dtype)
    plan.write(target, bumps, elementwise=True)
    copy(plan, target, source)
    return target


@op(
    reference="torch.Tensor.copy_",
    samples=lambda make: [sample(make(), make()), sample(make(), make(1, dtype=torch.float64))],
    overwrites=True,
    **_COPYING,
)
def copy_(plan: PlanBuilder, input: Buffer, /, other: Buffer, non_blocking: bool = False) -> Buffer:
    """Overwrite with another tensor, broadcast and cast."""
    return _overwrite(plan, input, other)


@op(
    reference="torch.Tensor.fill_",
    samples=lambda make: [sample(make(), True), sample(make(), make(1)[0])],
    numbers=NumberUse.NOT_IN_GRADIENT,
    overwrites=True,
    **_COPYING,
)
def fill_(plan: PlanBuilder, input: Buffer, /, value: Buffer | Number) -> Buffer:
    """Overwrite with one value."""
    source = plan.operand(value, input.dtype)
    if source.dtype != input.dtype:
        raise UnsupportedError("a value of another dtype may be outside the range of the tensor's")
    return _overwrite(plan, input, source)


@op(reference="torch.Tensor.zero_", samples=lambda make: [sample(make())], overwrites=True, **_COPYING)
def zero_(plan: PlanBuilder, input: Buffer, /) -> Buffer:
    """Overwrite with zeros."""
    return _overwrite(plan, input, plan.operand(0, input.dtype))


@op(
    reference="torch.Tensor.item",
    samples=lambda make: [sample(make(1)), sample(make(2)[1])],
    returns="Any",
    differentiable=False,
)
def item(plan: PlanBuilder, input: Buffer, /) -> object:
    """The only element, as a Python number."""
    if input.numel != 1:
        raise UnsupportedError("there is not just one element")
    plan.limit_work(1, input.dtype)
    return plan.boxed(input)


def _join(plan: PlanBuilder, pieces: Sequence[Buffer], dim: int, new_dim: bool) -> Buffer:
    out = results(plan, sum(piece.numel for piece in pieces))
    dim = dim % out.rank
    start = 0
    for piece in pieces:
        piece = piece.unsqueeze(dim) if new_dim else piece
        copy(plan, out.view(piece.shape, out.strides, start * out.strides[dim]), piece)
        start += piece.shape[dim]
    return out


def _join_samples(make: TensorMaker) -> list[Sample]:
    halves = [make(-(-make.size // 2)) for _ in range(2)]
    return [sample(halves), sample((sample_matrix(make), sample_matrix(make, torch.uint8)), dim=-1)]


@op(samples=_join_samples)
def cat(plan: PlanBuilder, tensors: Sequence[Buffer], dim: int = 0) -> Buffer:
    """Tensors joined along a dimension."""
    return _join(plan, tensors, dim, new_dim=False)


@op(samples=_join_samples)
def stack(plan: PlanBuilder, tensors: Sequence[Buffer], dim: int = 0) -> Buffer:
    """Tensors joined along a new dimension."""
    return _join(plan, tensors, dim, new_dim=True)


@op(samples=lambda make: [sample(make(), [0]), sample(sample_matrix(make), (0, -1))], out=False, is_method=False)
def flip(plan: PlanBuilder, input: Buffer, dims: Sequence[int]) -> Buffer:
    """A copy in the opposite order along some dimensions."""
    out = results(plan, input.numel)
    for dim in dims if input.rank else ():
        input = input.flipped(dim % input.rank)
    copy(plan, out, input)
    return out


@op(samples=lambda make: [sample(make(), 1), sample(sample_matrix(make), (1, -3), (0, 1))], out=False)
def roll(plan: PlanBuilder, input: Buffer, shifts: Number | Sequence[Number], dims: int | Sequence[int] = ()) -> Buffer:
    """Elements moved along dimensions, with those that fall off one end put at the other."""
    out = results(plan, input.numel)
    if not out.is_dense:
        raise UnsupportedError("the layout of torch's result depends on the shift")
    shifts = shifts if isinstance(shifts, Sequence) else [shifts]
    dims = dims if isinstance(dims, Sequence) else [dims]
    source = dense(plan, input)
    shape = input.shape if dims and input.rank else (input.numel,)
    for remaining, (shift, dim) in reversed(list(enumerate(zip(shifts, dims or [0], strict=True)))):
        dim %= len(shape)
        rolled = plan.scratch(out.dtype, out.shape) if remaining else out
        sizes = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
        plan.run(indexing.roll, rolled, source, *sizes, plan.operand(shift, torch.int64))
        source = rolled
    return out
