"""Sorting, selecting by rank and searching."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import torch

from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, Number
from smallops.kernels import order
from smallops.ops.extremes import key_of, put_values
from smallops.ops.gathering import by_element
from smallops.ops.iteration import apply, dense, dense_target, require
from smallops.ops.registry import NUMERIC
from smallops.ops.rows import Rows, over_one_dim, sample_matrix
from smallops.ops.stepwise import op, results

_LARGE_PRIME = 2_654_435_761
_RARELY_TIED = 1024  # in longer rows even random float32 values often tie, and sorting them would be wasted


def _keys(plan: PlanBuilder, matrix: Buffer, falling: bool = False) -> Buffer:
    keys = plan.scratch(torch.int64 if matrix.dtype.itemsize == 8 else torch.int32, matrix.shape)
    key = key_of(matrix.dtype)
    apply(plan, keys, order.falling(key, nan_greatest=False) if falling else key, matrix)
    return keys


def _sort(plan: PlanBuilder, input: Buffer, dim: int, descending: bool, stable: bool) -> Any:
    """Plan `sort` or `argsort`. A tie in an unstable sort declines, since torch orders it in a way of its own."""
    view = Rows(input, dim)
    numpy = input.dtype.itemsize <= 4 and view.length > 1 and (stable or view.length <= _RARELY_TIED)
    returned = results(plan, input.numel, input.dtype, numpy=numpy)
    values, indices = returned if isinstance(returned, tuple) else (None, returned)
    matrix = view.matrix(plan)
    keys = _keys(plan, matrix, descending)
    with dense_target(plan, view.moved(indices)) as found:
        if plan.route == "numpy":
            plan.run(order.tag_with_indices, found, keys, *keys.shape)
            plan.call_numpy(plan.call.op.numpy, found.reshape(*keys.shape))  # type: ignore[arg-type]
            if not stable:
                tags = found.reshape(*keys.shape)
                lower, upper = (tags.view((view.count, view.length - 1), tags.strides, start) for start in (0, 1))
                require(plan, order.tags_differ, lower, upper)
            apply(plan, found, order.index_of_tag, found)
        else:
            ranks = plan.scratch(keys.dtype, (64,))
            ties = plan.scratch(torch.int64, (view.length,))
            plan.check(order.sort_indices, found, keys, ranks, ties, keys.shape, stable)
        if values:
            put_values(plan, view.moved(values), matrix, found)
    return returned


def _distinct(make: TensorMaker) -> torch.Tensor:
    return (torch.arange(make.size) * _LARGE_PRIME % make.size).to(make.dtype)


def _sort_samples(make: TensorMaker) -> list[Sample]:
    stable = [sample(make(), stable=True), sample(sample_matrix(make), dim=0, descending=True, stable=True)]
    return stable if make.dtype == torch.bool else [sample(_distinct(make)), *stable]


@op(samples=_sort_samples, returns="torch.return_types.sort", numpy=np.ndarray.sort)
def sort(
    plan: PlanBuilder, input: Buffer, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Returned:
    """The elements in order, NaN last, and their indices. Without `stable=True`, ties are left to torch."""
    return _sort(plan, input, dim, descending, stable)


@op(samples=_sort_samples, out=False, numpy=np.ndarray.sort)
def argsort(
    plan: PlanBuilder, input: Buffer, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Buffer:
    """The indices that `sort` gives."""
    return _sort(plan, input, dim, descending, stable)


@op(samples=over_one_dim, returns="Any", dtypes=NUMERIC)
def median(plan: PlanBuilder, input: Buffer, dim: int | None = None, keepdim: bool = False) -> Returned:
    """The lower median, or NaN if there is one; with `dim`, also its index."""
    view = Rows(input, dim)
    returned = results(plan, view.count * max(view.length, 128), input.dtype)  # a short row costs as much
    values, indices = (returned, plan.scratch(torch.int64, ())) if dim is None else returned
    matrix = view.matrix(plan)
    keys = _keys(plan, matrix)
    nan_key = torch.iinfo(keys.dtype).max if input.dtype.is_floating_point else 0
    with dense_target(plan, indices) as found:
        kernel = order.median_kernel(0 if keys.dtype == torch.int64 else np.int32(0))
        plan.run(kernel, found, keys, *keys.shape, nan_key)
        put_values(plan, values, matrix, found)
    return returned


def _topk_samples(make: TensorMaker) -> list[Sample]:
    return [sample(_distinct(make), min(3, make.size)), sample(_distinct(make), k=1, dim=0, largest=False)]


@op(samples=_topk_samples, returns="torch.return_types.topk", dtypes=NUMERIC)
def topk(
    plan: PlanBuilder, input: Buffer, k: int, dim: int = -1, largest: bool = True, sorted: Literal[True] = True
) -> Returned:
    """The `k` greatest or least elements and their indices. Ties and `sorted=False` are left to torch."""
    view = Rows(input, dim)
    values, indices = returned = results(plan, input.numel * max(k, 0), input.dtype)
    matrix = view.matrix(plan)
    keys = _keys(plan, matrix, falling=not largest)
    with dense_target(plan, view.moved(indices)) as found:
        plan.check(order.top_indices, found, keys, plan.scratch(torch.int64, (k + 1,)), *keys.shape, k)
        put_values(plan, view.moved(values), matrix, found)
    return returned


def _search_samples(make: TensorMaker) -> list[Sample]:
    bounds = make(16)
    rows = sample_matrix(make)
    return [
        sample(bounds.sort().values, make()),
        sample(bounds, 1, side="right", sorter=bounds.argsort()),
        sample(rows.sort().values, sample_matrix(make), right=True, out_int32=True),
    ]


@op(samples=_search_samples, dtypes=NUMERIC, any_size=True)
def searchsorted(
    plan: PlanBuilder,
    sorted_sequence: Buffer,
    input: Buffer | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right"] | None = None,
    sorter: Buffer | None = None,
) -> Buffer:
    """Where values would be inserted into a sorted sequence."""
    values = input.numel if isinstance(input, Buffer) else 1
    same_dtype = getattr(input, "dtype", None) in (None, sorted_sequence.dtype)
    as_it_is = sorter is None and sorted_sequence.is_dense and same_dtype
    smaller = {sorted_sequence: sorted_sequence.narrowed({sorted_sequence.rank - 1: 2})} if as_it_is else None
    work = values + (0 if as_it_is else sorted_sequence.numel)
    out = results(plan, work, sorted_sequence.dtype, fill=0, smaller=smaller)
    dtype = AbstractEvaluation(torch.result_type, [sorted_sequence, input], {}, smaller=smaller).result
    if dtype != sorted_sequence.dtype:
        plan.limit_work(sorted_sequence.numel, sorted_sequence.dtype)

    bounds = sorted_sequence
    if sorter:
        bounds = plan.scratch(bounds.dtype, bounds.shape)
        by_element(plan, sorted_sequence, bounds.rank - 1, sorter).take(plan, bounds)
    rows = bounds.numel // bounds.shape[-1]
    operands = dense(plan, bounds, dtype), dense(plan, plan.operand(input, dtype), dtype)
    with dense_target(plan, out) as target:
        sizes = rows, bounds.shape[-1], values // rows
        plan.run(order.search_sorted, target, *operands, *sizes, right or side == "right")
    return out
