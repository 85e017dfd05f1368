"""Softmax and its kin, and layer normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, Number
from smallops.kernels import rows
from smallops.kernels.floats import multiply_add
from smallops.ops.arithmetic import ADD
from smallops.ops.general import op, results
from smallops.ops.iteration import apply, dense_target
from smallops.ops.registry import FLOATS
from smallops.ops.rows import Rows, reduce_rows, sample_matrix
from smallops.ops.transcendental import EXP, LOG

_SHARED: dict[str, object] = {"accuracy": Accuracy.ROUNDING, "dtypes": FLOATS}
_GATHERED = 2  # the work of rows that must be gathered and scattered, relative to that of dense ones


def _along_a_dim(make: TensorMaker) -> list[Sample]:
    return [sample(make(), 0), sample(sample_matrix(make), dim=-1), sample(sample_matrix(make), 0)]


def _results(plan: PlanBuilder, view: Rows) -> Buffer:
    return results(plan, view.source.numel * (1 if view.source.is_dense else _GATHERED), view.source.dtype)


def _shift(plan: PlanBuilder, out: Buffer, matrix: Buffer, by_finite: bool = False) -> Buffer:
    """Fill `out` with each row less its maximum, whose exponentials cannot overflow. Return the maxima."""
    maxima = plan.scratch(out.dtype, matrix.shape[:1])
    plan.run(rows.subtract_maxima, out, maxima, matrix, *matrix.shape, by_finite)
    return maxima


def _log_totals(plan: PlanBuilder, shifted: Buffer) -> Buffer:
    """Return the logarithm of the sum of the exponentials of each row."""
    terms, totals = plan.scratch(shifted.dtype, shifted.shape), plan.scratch(shifted.dtype, shifted.shape[:1])
    apply(plan, terms, EXP.for_dtype(terms.dtype), shifted)
    reduce_rows(plan, totals, rows.float_total, terms)
    apply(plan, totals, LOG.for_dtype(totals.dtype), totals)
    return totals


def put_softmax(plan: PlanBuilder, out: Buffer, matrix: Buffer, log: bool) -> None:
    """Add the steps that fill one dense matrix with the softmax of each row of another."""
    _shift(plan, out, matrix)
    if log:
        plan.run(rows.subtract_from_rows, out, _log_totals(plan, out), *out.shape)
    else:
        apply(plan, out, EXP.for_dtype(out.dtype), out)
        plan.run(rows.divide_by_total, out, *out.shape)


def _softmax(plan: PlanBuilder, input: Buffer, dim: int, log: bool) -> Buffer:
    view = Rows(input, dim)
    out = _results(plan, view)
    with dense_target(plan, view.moved(out)) as target:
        put_softmax(plan, target.reshape(view.count, view.length), view.matrix(plan, out.dtype), log)
    return out


def _define_softmax(name: str, summary: str, log: bool) -> None:
    aten = {f"_{name}.default": lambda softmax, input, dim, widens: None if widens else softmax(input, dim)}

    @op(name, summary=summary, samples=_along_a_dim, aten=aten, **_SHARED)
    def of_torch(plan: PlanBuilder, input: Buffer, dim: int, dtype: torch.dtype | None = None) -> Buffer:
        return _softmax(plan, input, dim, log)

    @op(f"functional.{name}", summary=summary, samples=_along_a_dim, out=False, **_SHARED)
    def of_functional(
        plan: PlanBuilder, input: Buffer, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None
    ) -> Buffer:
        return _softmax(plan, input, dim, log)


_define_softmax("softmax", "Exponentials, scaled to sum to one along a dimension.", log=False)
_define_softmax("log_softmax", "The logarithm of `softmax`.", log=True)


@op(samples=lambda make: [*_along_a_dim(make), sample(sample_matrix(make), (0, 1), True)], **_SHARED)
def logsumexp(plan: PlanBuilder, input: Buffer, dim: int | Sequence[int], keepdim: bool = False) -> Buffer:
    """The logarithm of the sum of exponentials."""
    view = Rows(input, dim)
    out = _results(plan, view)
    shifted = plan.scratch(out.dtype, (view.count, view.length))
    maxima = _shift(plan, shifted, view.matrix(plan, out.dtype), by_finite=True)
    with dense_target(plan, out) as target:
        apply(plan, target.reshape(view.count), ADD.general, _log_totals(plan, shifted), maxima)
    return out


def _layer_norm_samples(make: TensorMaker) -> list[Sample]:
    matrix = sample_matrix(make)
    return [sample(make(1, make.size), (make.size,), make(), make()), sample(matrix, matrix.shape[1:], eps=0.1)]


@op(
    "functional.layer_norm",
    samples=_layer_norm_samples,
    accuracy=Accuracy.ROUNDING,
    dtypes=FLOATS,
    out=False,
)
def layer_norm(
    plan: PlanBuilder,
    input: Buffer,
    normalized_shape: Sequence[int],
    weight: Buffer | None = None,
    bias: Buffer | None = None,
    eps: Number = 1e-5,
) -> Buffer:
    """Standardise over the last dimensions, then scale and shift."""
    view = Rows(input, range(-len(normalized_shape), 0))
    out = _results(plan, view)
    _put_layer_norm(plan, (out, *(plan.scratch(out.dtype, (view.count,)) for _ in range(2))), view, weight, bias, eps)
    return out


@op(
    "aten.native_layer_norm",
    samples=lambda make: [sample(*_layer_norm_samples(make)[0].args, 1e-5)],
    returns="Any",
    out=False,
    **_SHARED,
)
def native_layer_norm(
    plan: PlanBuilder,
    input: Buffer,
    normalized_shape: Sequence[int],
    weight: Buffer | None,
    bias: Buffer | None,
    eps: Number,
) -> Returned:
    """`layer_norm`, with the means and the reciprocal deviations for the backward pass."""
    view = Rows(input, range(-len(normalized_shape), 0))
    outs: Any = _results(plan, view)
    _put_layer_norm(plan, outs, view, weight, bias, eps)
    return outs


def _put_layer_norm(
    plan: PlanBuilder, outs: Sequence[Buffer], view: Rows, weight: Buffer | None, bias: Buffer | None, eps: Number
) -> None:
    out, means, scales = outs
    with dense_target(plan, out) as target:
        sizes, epsilon = (view.count, view.length), plan.operand(eps, torch.float64)
        plan.run(rows.standardise, target, means, scales, view.matrix(plan), *sizes, epsilon)
        if weight or bias:
            factors = plan.operand(weight or 1, out.dtype), plan.operand(bias or 0, out.dtype)
            apply(plan, target, multiply_add, target, *factors)
