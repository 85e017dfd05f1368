"""`softmax`, `log_softmax`, `logsumexp` and layer normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.splits import Moving
from smallops.dispatch.values import Buffer, Number, UnsupportedError
from smallops.kernels import layer_norms, rows
from smallops.ops.arithmetic import ADD
from smallops.ops.iteration import apply, copy, dense, dense_target
from smallops.ops.registry import FLOATS
from smallops.ops.rows import Rows, by_rows, reduce_rows, sample_matrix
from smallops.ops.stepwise import op, results
from smallops.ops.transcendental import EXP, LOG

_SHARED: dict[str, object] = {"accuracy": Accuracy.ROUNDING, "dtypes": FLOATS, "uses_threads": True}
_GATHERED = 8  # the work of rows that must be gathered and scattered, relative to that of dense ones
_LEAST_BACKWARD_ROW = 128  # in the backward pass, a shorter row takes about as long as one of this length


def _along_a_dim(make: TensorMaker) -> list[Sample]:
    return [sample(make(), 0), sample(sample_matrix(make), dim=-1), sample(sample_matrix(make), 0)]


def _results(plan: PlanBuilder, view: Rows, least_row: int = 1) -> Buffer:
    work = view.count * max(view.length, least_row) * (1 if view.source.is_dense else _GATHERED)
    return results(plan, work, view.source.dtype)


def _shift(plan: PlanBuilder, out: Buffer, matrix: Buffer, by_finite: bool = False) -> Buffer:
    """Fill `out` with each row less its maximum, whose exponentials cannot overflow. Return the maxima."""
    maxima = plan.scratch(out.dtype, matrix.shape[:1])
    plan.run(rows.subtract_maxima, Moving(out, matrix.shape[1]), Moving(maxima, 1), *by_rows(matrix), by_finite)
    return maxima


def _log_totals(plan: PlanBuilder, shifted: Buffer) -> Buffer:
    """Return the logarithm of the sum of the exponentials of each row."""
    terms = plan.scratch(shifted.dtype, shifted.shape)
    totals = plan.scratch(shifted.dtype, shifted.shape[:1])
    apply(plan, terms, EXP.for_dtype(terms.dtype), shifted)
    reduce_rows(plan, totals, rows.float_total, terms)
    apply(plan, totals, LOG.for_dtype(totals.dtype), totals)
    return totals


def _put_softmax(plan: PlanBuilder, out: Buffer, matrix: Buffer) -> None:
    """Add the steps that fill one dense matrix with the softmax of each row of another."""
    _shift(plan, out, matrix)
    apply(plan, out, EXP.for_dtype(out.dtype), out)
    plan.run(rows.divide_by_total, *by_rows(out))


def put_log_softmax(plan: PlanBuilder, out: Buffer, matrix: Buffer) -> tuple[Buffer, Buffer]:
    """Add the steps of `log_softmax`. Return the two amounts subtracted from each row: its maximum and a log-sum."""
    maxima = _shift(plan, out, matrix)
    totals = _log_totals(plan, out)
    plan.run(rows.subtract_from_rows, Moving(totals, 1), *by_rows(out))
    return maxima, totals


def _softmax(plan: PlanBuilder, input: Buffer, dim: int, log: bool) -> Buffer:
    view = Rows(input, dim)
    out = _results(plan, view)
    put = put_log_softmax if log else _put_softmax
    with dense_target(plan, view.moved(out)) as target:
        put(plan, target.reshape(view.count, view.length), view.matrix(plan, out.dtype))
    return out


def _define_softmax(name: str, summary: str, log: bool) -> None:
    aten = {f"_{name}.default": lambda softmax, input, dim, widens: None if widens else softmax(input, dim)}

    @op(name, summary=summary, samples=_along_a_dim, aten=aten, **_SHARED)
    def of_torch(plan: PlanBuilder, input: Buffer, dim: int, dtype: torch.dtype | None = None) -> Buffer:
        return _softmax(plan, input, dim, log)

    @op(f"functional.{name}", summary=summary, samples=_along_a_dim, **_SHARED)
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
    aten={"layer_norm.default": lambda layer_norm, *args: layer_norm(*args[:5])},
    **_SHARED,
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
    factors = (_per_column(plan, each, neutral, view) for each, neutral in ((weight, 1), (bias, 0)))
    with dense_target(plan, out) as target:
        matrix, *sizes = by_rows(view.matrix(plan))
        moments = Moving(means, 1), Moving(scales, 1)
        epsilon = plan.operand(eps, torch.float64)
        plan.check(
            layer_norms.forward, Moving(target, view.length), moments, matrix, tuple(factors), tuple(sizes), epsilon
        )


def _per_column(plan: PlanBuilder, given: Buffer | None, neutral: int, view: Rows) -> Buffer:
    return dense(plan, given or plan.operand(neutral, view.source.dtype).expand((view.length,)))


def _backward_samples(make: TensorMaker) -> list[Sample]:
    x = sample_matrix(make)
    rows, columns = x.shape
    shared = make(rows, columns), x, [columns], make(rows, 1), make(rows, 1)
    return [
        sample(*shared, make(columns), make(columns), [True] * 3),
        sample(*shared, None, None, [True, False, False]),
    ]


@op(
    "aten.native_layer_norm_backward",
    samples=_backward_samples,
    returns="Any",
    accuracy=Accuracy.ROUNDING,
    dtypes=FLOATS,
)
def native_layer_norm_backward(
    plan: PlanBuilder,
    grad_out: Buffer,
    input: Buffer,
    normalized_shape: Sequence[int],
    mean: Buffer,
    rstd: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    output_mask: Sequence[bool],
) -> Returned:
    """The gradients through `layer_norm`."""
    view = Rows(input, range(-len(normalized_shape), 0))
    are_alike = grad_out.shape == input.shape and mean.numel == rstd.numel == view.count
    if not are_alike or len({each.dtype for each in plan.call.tensors}) > 1:
        raise UnsupportedError("the operands differ in shape or dtype")
    if not (mean.is_dense and rstd.is_dense):  # torch's kernel takes them to be
        raise UnsupportedError("the moments are not dense")
    outs: Any = _results(plan, view, _LEAST_BACKWARD_ROW)
    totals = [plan.scratch(torch.float64, tuple(normalized_shape)) for _ in range(2)]
    partial = (plan.scratch(input.dtype, (view.length,)) for _ in range(2))
    given = dense(plan, grad_out), view.matrix(plan), _per_column(plan, weight, 1, view)
    with dense_target(plan, outs[0] or plan.scratch(input.dtype, input.shape)) as target:
        sizes = (view.count, view.length)
        plan.check(layer_norms.backward, target, tuple(totals), tuple(partial), given, (mean, rstd), sizes)
    for out, total in zip(outs[1:], totals, strict=True):
        if out:
            copy(plan, out, total)
    return outs
