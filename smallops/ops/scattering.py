"""Scattering by tensors of indices. Where an index repeats, its elements come in torch's order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Number, NumberArgument, UnsupportedError, broadcast_shape
from smallops.kernels.arithmetic import maximum, minimum
from smallops.ops.arithmetic import ADD, MUL
from smallops.ops.elementwise import Scalar
from smallops.ops.gathering import (
    by_element,
    by_indices,
    gather_samples,
    index_select_samples,
    sample_indices,
    selected_shape,
)
from smallops.ops.iteration import computed, copy, dense, dense_target
from smallops.ops.registry import NUMERIC
from smallops.ops.rows import sample_matrix
from smallops.ops.stepwise import op, results

_REDUCTIONS = {"sum": ADD.general, "prod": MUL.general, "amax": maximum, "amin": minimum}


def _results(plan: PlanBuilder, input: Buffer, written: int) -> Buffer:
    return results(plan, max(input.numel // 8, written), fill=0)  # copying the input is the cheaper part


def _scatter(plan: PlanBuilder, input: Buffer, dim: int, index: Buffer, source: Any, combine: Scalar | None) -> Buffer:
    out = _results(plan, input, index.numel)
    values = plan.operand(source, out.dtype).narrowed(dict(enumerate(index.shape or (1,))))
    copy(plan, out, input)
    by_element(plan, out, dim, index).put(plan, dense(plan, values), combine)
    return out


def _scatter_samples(make: TensorMaker) -> list[Sample]:
    return [sample(matrix, dim, index, make(*index.shape)) for (matrix, dim, index), _ in gather_samples(make)]


@op(samples=lambda make: [*_scatter_samples(make), sample(*gather_samples(make)[1].args, value=True)], any_size=True)
def scatter(
    plan: PlanBuilder,
    input: Buffer,
    dim: int,
    index: Buffer,
    src: Buffer | Number | None = None,
    *,
    value: Number | None = None,
) -> Buffer:
    """A copy with the elements that `gather` would read replaced. `reduce=` is left to torch."""
    return _scatter(plan, input, dim, index, value if src is None else src, None)


@op(samples=_scatter_samples, any_size=True, accuracy=Accuracy.ROUNDING)
def scatter_add(plan: PlanBuilder, input: Buffer, dim: int, index: Buffer, src: Buffer) -> Buffer:
    """A copy with `src` added to the elements that `gather` would read."""
    return _scatter(plan, input, dim, index, src, ADD.general)


def _reduce_samples(make: TensorMaker) -> list[Sample]:
    return [sample(*args, reduce) for reduce in _REDUCTIONS for args, _ in _scatter_samples(make)]


@op(samples=_reduce_samples, any_size=True, accuracy=Accuracy.ROUNDING, dtypes=NUMERIC)
def scatter_reduce(
    plan: PlanBuilder,
    input: Buffer,
    dim: int,
    index: Buffer,
    src: Buffer,
    reduce: Literal["sum", "prod", "amax", "amin"],
    *,
    include_self: Literal[True] = True,
) -> Buffer:
    """`scatter_add` with another reduction. A mean, and leaving out the old elements, are left to torch."""
    return _scatter(plan, input, dim, index, src, _REDUCTIONS[reduce])


def _put_slices(
    plan: PlanBuilder,
    out: Buffer,
    input: Buffer,
    dim: int,
    index: Buffer,
    values: Buffer,
    combine: Scalar | None = None,
) -> Buffer:
    if not input.rank or (values.rank and values.rank != input.rank):
        raise UnsupportedError("the input has no dimensions, or the source has others")
    with dense_target(plan, out) as target:
        copy(plan, target, input)
        by_indices(plan, target, {dim % input.rank: index}).put(plan, dense(plan, values), combine)
    return out


def _slice_samples(make: TensorMaker) -> list[Sample]:
    return [sample(*args, make(*args[0].shape)) for args, _ in index_select_samples(make)]


@op(
    samples=lambda make: [*_slice_samples(make), sample(*_slice_samples(make)[0].args, alpha=2)],
    any_size=True,
    accuracy=Accuracy.ROUNDING,
    dtypes=NUMERIC,
)
def index_add(
    plan: PlanBuilder, input: Buffer, dim: int, index: Buffer, source: Buffer, *, alpha: Number = 1
) -> Buffer:
    """A copy with `alpha` times the slices of `source` added to those that `index_select` would read."""
    out = _results(plan, input, source.numel)
    if isinstance(alpha, NumberArgument):
        source = computed(plan, out.dtype, MUL.general, source, plan.operand(alpha, out.dtype))
    return _put_slices(plan, out, input, dim, index, source, ADD.general)


@op(samples=_slice_samples, any_size=True)
def index_copy(plan: PlanBuilder, input: Buffer, dim: int, index: Buffer, source: Buffer) -> Buffer:
    """A copy with the slices that `index_select` would read replaced by those of `source`."""
    return _put_slices(plan, _results(plan, input, source.numel), input, dim, index, source)


@op(samples=lambda make: [sample(*args, True) for args, _ in index_select_samples(make)], any_size=True, out=False)
def index_fill(plan: PlanBuilder, input: Buffer, dim: int, index: Buffer, value: Number) -> Buffer:
    """A copy with the slices that `index_select` would read set to one number."""
    out = _results(plan, input, index.numel * input.without(dim % max(input.rank, 1)).numel)
    return _put_slices(plan, out, input, dim, index, plan.operand(value, out.dtype))


def _put_samples(make: TensorMaker) -> list[Sample]:
    matrix = sample_matrix(make)
    rows, columns = (sample_indices(make, size, make.size) for size in matrix.shape)
    return [sample(matrix, (rows, columns), make(), True), sample(matrix, [rows[:3]], make(1), True)]


@op(samples=_put_samples, any_size=True, accuracy=Accuracy.ROUNDING, dtypes=NUMERIC, out=False, in_place=False)
def index_put(
    plan: PlanBuilder, input: Buffer, indices: Sequence[Buffer | None], values: Buffer, accumulate: Literal[True]
) -> Buffer:
    """A copy with values added at some indices, as for the gradient of indexing. Masks are left to torch."""
    given = {dim: each for dim, each in enumerate(indices) if each}
    are_integers = all(each.dtype in (torch.int64, torch.int32) for each in given.values())
    if not given or len(indices) > input.rank or not are_integers:
        raise UnsupportedError("the indices are not tensors of integers")
    shape = selected_shape(input.shape, given, broadcast_shape(given.values()))
    out = _results(plan, input, math.prod(shape))
    if values.rank > len(shape):
        raise UnsupportedError("the values have more dimensions than the elements that are selected")
    with dense_target(plan, out) as target:
        copy(plan, target, input)
        by_indices(plan, target, given, negative=True).put(plan, dense(plan, values.expand(shape)), ADD.general)
    return out
