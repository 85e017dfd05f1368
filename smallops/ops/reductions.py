"""Sums, products, moments and norms, over any dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from smallops.compiler.primitives import compiled, like
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.kernels import floats, rows
from smallops.ops.arithmetic import POW_BY_NUMBER, TRUE_DIVIDE, square
from smallops.ops.elementwise import Scalar
from smallops.ops.extremes import put_extremes
from smallops.ops.iteration import apply, copy, dense_target
from smallops.ops.registry import FLOATS
from smallops.ops.rows import Rows, over_dims, over_one_dim, reduce_rows, sample_matrix, total_columns
from smallops.ops.stepwise import op, results

ROUNDING = Accuracy.ROUNDING
_DOWN_COLUMNS = 4  # torch is slower down columns, so this many elements count as one


def _reduce(
    plan: PlanBuilder,
    input: Buffer,
    dim: int | Sequence[int] | None,
    of_floats: Callable[..., object],
    of_integers: Callable[..., object] | None = None,
    dtype: torch.dtype | None = None,
) -> Buffer:
    view = Rows(input, dim)
    sums = of_floats in (rows.float_total, rows.mean) and input.dtype.is_floating_point and dtype is None
    columns = view.as_columns() if sums else None  # as for the gradient of a bias
    out = results(plan, -(-input.numel // _DOWN_COLUMNS) if columns else view.work, input.dtype)
    if out.numel != view.count:
        raise UnsupportedError("no dimension is reduced")
    if columns:
        copy(plan, out, total_columns(plan, columns).reshape(*out.shape))
        if of_floats is rows.mean:
            apply(plan, out, TRUE_DIVIDE.general, out, plan.operand(view.length, out.dtype))
        return out
    matrix = view.matrix(plan, dtype)
    with dense_target(plan, out) as target:
        reduce_rows(plan, target, of_floats if matrix.dtype.is_floating_point else of_integers or of_floats, matrix)
    return out


@op(samples=over_dims, accuracy=ROUNDING, uses_threads=True)
def sum(
    plan: PlanBuilder,
    input: Buffer,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Buffer:
    """The sum."""
    return _reduce(plan, input, dim, rows.float_total, rows.integer_total, dtype)


@op(samples=over_dims, accuracy=ROUNDING, dtypes=FLOATS, uses_threads=True)
def mean(
    plan: PlanBuilder,
    input: Buffer,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Buffer:
    """The mean."""
    return _reduce(plan, input, dim, rows.mean, dtype=dtype)


@op(samples=over_one_dim, accuracy=ROUNDING)
def prod(
    plan: PlanBuilder, input: Buffer, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Buffer:
    """The product."""
    return _reduce(plan, input, dim, rows.float_product, rows.integer_product, dtype)


@op(samples=over_dims, aten={"_is_all_true.default": None})
def all(plan: PlanBuilder, input: Buffer, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Buffer:
    """Whether every element is non-zero."""
    return _reduce(plan, input, dim, rows.all_nonzero)


@op(samples=over_dims)
def any(plan: PlanBuilder, input: Buffer, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Buffer:
    """Whether any element is non-zero."""
    return _reduce(plan, input, dim, rows.any_nonzero)


@op(samples=lambda make: over_dims(make)[:2], out=False)
def count_nonzero(plan: PlanBuilder, input: Buffer, dim: int | Sequence[int] | None = None) -> Buffer:
    """The number of non-zero elements."""
    return _reduce(plan, input, dim, rows.count_nonzero)


def _define_spread(name: str, summary: str, root: bool, with_mean: bool) -> None:
    @op(
        name,
        summary=summary,
        samples=lambda make: [*over_dims(make), sample(make(), correction=0), sample(make(), 0, False)],
        returns="tuple[Tensor, Tensor]" if with_mean else "Tensor",
        out=not with_mean,
        accuracy=ROUNDING,
        dtypes=FLOATS,
    )
    def spread(
        plan: PlanBuilder,
        input: Buffer,
        dim: int | Sequence[int] | None = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Returned:
        view = Rows(input, dim)
        freedom = float(view.length - (unbiased if correction is None else correction))
        if not freedom > 0:
            raise UnsupportedError("there are no degrees of freedom, of which torch warns")
        returned = results(plan, view.work, input.dtype)
        out, means = returned if with_mean else (returned, plan.scratch(input.dtype, returned.shape))
        matrix = view.matrix(plan)
        with dense_target(plan, out) as spreads, dense_target(plan, means) as centres:
            plan.check(rows.variances, spreads, centres, matrix, *matrix.shape, freedom, root)
        return returned


_define_spread("var", "The variance.", root=False, with_mean=False)
_define_spread("std", "The standard deviation.", root=True, with_mean=False)
_define_spread("var_mean", "The variance and the mean.", root=False, with_mean=True)
_define_spread("std_mean", "The standard deviation and the mean.", root=True, with_mean=True)


def _define_scan(name: str, summary: str, combine: Scalar, start: int) -> None:
    @op(
        name,
        summary=summary,
        samples=lambda make: [sample(make(), 0), sample(sample_matrix(make), dim=0)],
        accuracy=ROUNDING,
    )
    def scan(plan: PlanBuilder, input: Buffer, dim: int, *, dtype: torch.dtype | None = None) -> Buffer:
        view = Rows(input, dim)
        out = results(plan, view.work, input.dtype)
        kernel = rows.scan_kernel(combine, float(start) if out.dtype.is_floating_point else start)
        matrix = view.matrix(plan, dtype)
        with dense_target(plan, view.moved(out)) as target:
            plan.run(kernel, target, matrix, *matrix.shape)
        return out


_define_scan("cumsum", "Running sums.", lambda total, x: total + x, 0)
_define_scan("cumprod", "Running products.", lambda total, x: total * x, 1)


@compiled
def _root_of_total(row: rows.Row, count: int) -> Any:
    return floats.sqrt(like(row[0], rows.float_total(row, count)))


def _norm(
    plan: PlanBuilder, input: Buffer, order: float, dim: int | Sequence[int] | None, dtype: torch.dtype | None
) -> Buffer:
    view = Rows(input, dim)
    plain = order in (0, 1, 2, math.inf, -math.inf)
    out = results(plan, view.work * (1 if plain else 8), input.dtype)
    if not plain and abs(order) > torch.finfo(torch.float32).max:
        raise UnsupportedError("the order is outside the range of float32")
    matrix = view.matrix(plan, dtype)
    terms = plan.scratch(out.dtype, matrix.shape)
    if view.length == 1 and order != 0:
        order = 1  # as in torch, where a lone element's norm cannot overflow
    apply(plan, terms, square if order == 2 else floats.fabs, matrix)
    with dense_target(plan, out) as target:
        if abs(order) == math.inf:
            put_extremes(plan, terms, least=order < 0, values=target)
        elif order in (0, 1, 2):
            reduce_rows(plan, target, (rows.count_nonzero, rows.float_total, _root_of_total)[int(order)], terms)
        else:
            power = POW_BY_NUMBER.for_dtype(out.dtype)
            apply(plan, terms, power, terms, plan.operand(order, torch.float64))
            reduce_rows(plan, target, rows.float_total, terms)
            apply(plan, target, power, target, plan.operand(1 / order, torch.float64))
    return out


def _norm_samples(make: TensorMaker) -> list[Sample]:
    return [sample(make()), *(sample(sample_matrix(make), order, 1) for order in (0, 1, 3, math.inf))]


@op("linalg.vector_norm", samples=_norm_samples, accuracy=ROUNDING, dtypes=FLOATS, aten={"linalg_vector_norm": None})
def vector_norm(
    plan: PlanBuilder,
    x: Buffer,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Buffer:
    """The vector norm of any order."""
    return _norm(plan, x, ord, dim, dtype)


@op(samples=_norm_samples, accuracy=ROUNDING, dtypes=FLOATS, is_method=False)
def norm(
    plan: PlanBuilder,
    input: Buffer,
    p: float | Literal["fro"] | None = "fro",
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Buffer:
    """The vector norm of any order. The nuclear norm is left to torch."""
    return _norm(plan, input, 2 if p is None or p == "fro" else p, dim, dtype)
