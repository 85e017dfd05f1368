"""The regression losses of `smallops.functional`, and `nll_loss`, on which torch's classification losses rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Adapter, Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, Number, UnsupportedError
from smallops.kernels import indexing, rows
from smallops.kernels.floats import HALF, fabs
from smallops.ops.arithmetic import TRUE_DIVIDE
from smallops.ops.conditions import is_positive
from smallops.ops.elementwise import Scalar
from smallops.ops.gathering import sample_indices
from smallops.ops.iteration import apply, computed, copy, dense, fill, require
from smallops.ops.registry import FLOATS
from smallops.ops.rows import reduce_rows, sample_matrix
from smallops.ops.stepwise import op, results


def _samples(make: TensorMaker) -> list[Sample]:
    return [sample(make(), 3 * make()), *(sample(make(), 3 * make(), reduction=how) for how in ("sum", "none"))]


_SHARED: dict[str, object] = {"samples": _samples, "accuracy": Accuracy.ROUNDING, "dtypes": FLOATS}


def _loss(plan: PlanBuilder, formula: Scalar, input: Buffer, target: Buffer, reduction: str, *width: Number) -> Buffer:
    if (input.shape, input.dtype) != (target.shape, target.dtype) or not input.dtype.is_floating_point:
        raise UnsupportedError("the input and the target are not floats of one shape and dtype")
    out = results(plan, input.numel, input.dtype)
    widths = [plan.operand(number, out.dtype) for number in width]
    for number in widths:
        require(plan, is_positive, number)
    terms = out if reduction == "none" else plan.scratch(out.dtype, input.shape)
    apply(plan, terms, formula, input, target, *widths)
    if reduction != "none":
        reduce_rows(plan, out, rows.mean if reduction == "mean" else rows.float_total, terms.reshape(1, terms.numel))
    return out


_REDUCTIONS = ("none", "mean", "sum")  # by ATen's numbers


def _from_aten(width: str = "") -> Adapter:
    def adapt(loss: Callable[..., object], input: object, target: object, reduction: int = 1, *rest: float) -> object:
        return loss(input, target, reduction=_REDUCTIONS[reduction], **({width: rest[0]} if rest else {}))

    return adapt


@compiled
def _squared(a: Any, b: Any) -> Any:
    return (a - b) * (a - b)


@compiled
def _smooth_l1(a: Any, b: Any, beta: Any) -> Any:
    distance = fabs(a - b)
    return HALF * distance * distance / beta if distance < beta else distance - HALF * beta


@compiled
def _huber(a: Any, b: Any, delta: Any) -> Any:
    distance = fabs(a - b)
    return HALF * distance * distance if distance < delta else delta * (distance - HALF * delta)


@op("functional.mse_loss", aten={"mse_loss.default": _from_aten()}, **_SHARED)
def mse_loss(
    plan: PlanBuilder,
    input: Buffer,
    target: Buffer,
    size_average: None = None,
    reduce: None = None,
    reduction: Literal["none", "mean", "sum"] = "mean",
) -> Buffer:
    """The squared error."""
    return _loss(plan, _squared, input, target, reduction)


@op("functional.smooth_l1_loss", aten={"smooth_l1_loss.default": _from_aten("beta")}, **_SHARED)
def smooth_l1_loss(
    plan: PlanBuilder,
    input: Buffer,
    target: Buffer,
    size_average: None = None,
    reduce: None = None,
    reduction: Literal["none", "mean", "sum"] = "mean",
    beta: Number = 1.0,
) -> Buffer:
    """The absolute error, rounded off within `beta` of zero."""
    return _loss(plan, _smooth_l1, input, target, reduction, beta)


@op("functional.huber_loss", aten={"huber_loss.default": _from_aten("delta")}, **_SHARED)
def huber_loss(
    plan: PlanBuilder,
    input: Buffer,
    target: Buffer,
    reduction: Literal["none", "mean", "sum"] = "mean",
    delta: Number = 1.0,
) -> Buffer:
    """Half the squared error, growing only linearly beyond `delta`."""
    return _loss(plan, _huber, input, target, reduction, delta)


def _nll_results(plan: PlanBuilder, input: Buffer, target: Buffer, *others: Buffer) -> Any:
    has_classes = input.rank == 2 and target.layout[:2] == (torch.int64, input.shape[:1])
    if not has_classes or any(each.dtype != input.dtype for each in others):
        raise UnsupportedError("the input is not a matrix with one int64 class for each row")
    return results(plan, input.numel, input.dtype, fill=0)


def _nll_samples(make: TensorMaker) -> list[Sample]:
    rows, columns = (matrix := sample_matrix(make)).shape
    classes = sample_indices(make, columns, rows)
    return [sample(matrix, classes, None, reduction, ignored) for reduction, ignored in ((1, -100), (0, 1), (2, 0))]


@op("aten.nll_loss_forward", returns="Any", **_SHARED | {"samples": _nll_samples})
def nll_loss(
    plan: PlanBuilder, input: Buffer, /, target: Buffer, weight: None, reduction: Literal[0, 1, 2], ignore_index: int
) -> Returned:
    """The negative log-likelihood, and how many rows count. Weights are left to torch."""
    out, count = outs = _nll_results(plan, input, target)
    terms, kept = (plan.scratch(input.dtype, (1, target.numel)) for _ in range(2))
    plan.check(indexing.negative_picks, terms, kept, dense(plan, input), dense(plan, target), input.shape, ignore_index)
    if _REDUCTIONS[reduction] == "none":
        copy(plan, out, terms.reshape(target.numel))
        fill(plan, count, 0)
        return outs
    for total, addends in ((out, terms), (count, kept)):
        reduce_rows(plan, total, rows.float_total, addends)
    if _REDUCTIONS[reduction] == "mean":
        apply(plan, out, TRUE_DIVIDE.general, out, count)
    return outs


def _nll_backward_samples(make: TensorMaker) -> list[Sample]:
    return [sample(make(1)[0] if args[3] else make(len(args[0])), *args, make(1)[0]) for args, _ in _nll_samples(make)]


@op("aten.nll_loss_backward", **_SHARED | {"samples": _nll_backward_samples})
def nll_loss_backward(
    plan: PlanBuilder,
    grad_output: Buffer,
    input: Buffer,
    /,
    target: Buffer,
    weight: None,
    reduction: Literal[0, 1, 2],
    ignore_index: int,
    total_weight: Buffer,
) -> Buffer:
    """The gradient through `nll_loss`."""
    out = _nll_results(plan, input, target, grad_output, total_weight)
    if not out.is_dense or total_weight.rank or grad_output.rank > 1:
        raise UnsupportedError("the gradients are not laid out as a recording's are")
    if _REDUCTIONS[reduction] == "mean":
        grad_output = computed(plan, out.dtype, TRUE_DIVIDE.general, grad_output, total_weight)
    fill(plan, out, 0)
    values = dense(plan, grad_output.expand(target.shape))
    plan.check(indexing.negative_spread, out, values, dense(plan, target), input.shape, ignore_index)
    return out
