"""The regression losses of `smallops.functional`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Adapter, Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Number, UnsupportedError
from smallops.kernels import rows
from smallops.kernels.floats import HALF, fabs
from smallops.native.compiler.primitives import compiled
from smallops.ops.elementwise import Scalar
from smallops.ops.general import op, results
from smallops.ops.iteration import apply, require
from smallops.ops.registry import FLOATS
from smallops.ops.rows import reduce_rows


def _samples(make: TensorMaker) -> list[Sample]:
    return [sample(make(), 3 * make()), *(sample(make(), 3 * make(), reduction=how) for how in ("sum", "none"))]


_SHARED: dict[str, object] = {
    "samples": _samples,
    "accuracy": Accuracy.ROUNDING,
    "dtypes": FLOATS,
    "out": False,
}


def _loss(plan: PlanBuilder, formula: Scalar, input: Buffer, target: Buffer, reduction: str, *width: Number) -> Buffer:
    if (input.shape, input.dtype) != (target.shape, target.dtype) or not input.dtype.is_floating_point:
        raise UnsupportedError("the input and the target are not floats of one shape and dtype")
    out = results(plan, input.numel, input.dtype)
    widths = [plan.operand(number, out.dtype) for number in width]
    for number in widths:
        require(plan, _is_positive, number)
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
def _is_positive(x: Any) -> bool:
    return x > 0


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
