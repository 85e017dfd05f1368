"""Elementwise ops that choose among their operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.op import NumberUse, Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Number, NumberArgument, UnsupportedError
from smallops.kernels import arithmetic
from smallops.kernels.arithmetic import maximum, minimum
from smallops.ops.elementwise import As, Map, elementwise, of_two_tensors
from smallops.ops.registry import NUMERIC

of_two_tensors("maximum", "The greater of two elements, or NaN if either is.", maximum)
of_two_tensors("minimum", "The lesser of two elements, or NaN if either is.", minimum)


@compiled
def _between(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def _one_bound(make: TensorMaker) -> list[Sample]:
    return [sample(make(), 0.5 if make.dtype.is_floating_point else 2), sample(make(), make())]


def _bounds(make: TensorMaker) -> list[Sample]:
    low, high = (0.25, 0.75) if make.dtype.is_floating_point else (2, 4)
    return [
        sample(make(), low, high),
        sample(make(), min=low),
        sample(make(), max=make()),
        sample(make(), make(), make()),
    ]


def _hardtanh(clamp: Callable[..., object], input: torch.Tensor, low: float = -1, high: float = 1) -> object:
    return clamp(input, low, high) if input.dtype.is_floating_point else None


@elementwise(
    "clamp",
    "clip",
    dtypes=NUMERIC,
    samples=_bounds,
    aten={"hardtanh.default": _hardtanh},
    numbers=NumberUse.LIKE_A_TENSOR,
)
def clamp(input: Buffer, min: Buffer | Number | None = None, max: Buffer | Number | None = None) -> Map:
    """Raise elements to `min`, then lower them to `max`."""
    if max is None:
        return Map(maximum, input, min)
    return Map(minimum, input, max) if min is None else Map(_between, input, min, max)


@elementwise(dtypes=NUMERIC, samples=_one_bound, numbers=NumberUse.LIKE_A_TENSOR)
def clamp_min(input: Buffer, min: Buffer | Number) -> Map:
    """Raise elements to `min`."""
    return Map(maximum, input, min)


@elementwise(dtypes=NUMERIC, samples=_one_bound, numbers=NumberUse.LIKE_A_TENSOR)
def clamp_max(input: Buffer, max: Buffer | Number) -> Map:
    """Lower elements to `max`."""
    return Map(minimum, input, max)


@compiled
def _choose(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b


@elementwise(
    samples=lambda make: [sample(make(dtype=torch.bool), make(), other) for other in (make(), 0)],
    is_method=False,
    numbers=NumberUse.NOT_IN_GRADIENT,
)
def where(condition: Buffer, input: Buffer | Number, other: Buffer | Number) -> Map:
    """`input` where `condition` holds, and `other` elsewhere."""
    if condition.dtype != torch.bool:
        raise UnsupportedError("the condition is not of bools")
    return Map(_choose, As(condition, torch.bool), input, other)


@elementwise(
    out=False,
    samples=lambda make: [sample(make(), make(dtype=torch.bool), value) for value in (False, make(1)[0])],
    numbers=NumberUse.NOT_IN_GRADIENT,
    overwrites=False,
)
def masked_fill(input: Buffer, mask: Buffer, value: Buffer | Number) -> Map:
    """`value` where `mask` holds, and `input` elsewhere."""
    if isinstance(value, Buffer) and value.dtype != input.dtype:
        raise UnsupportedError("a value of another dtype may be outside the range of the tensor's")
    if isinstance(value, NumberArgument) and value.is_float and input.dtype == torch.bool:
        raise UnsupportedError("a float is outside the range of bool")
    return Map(_choose, As(mask, torch.bool), value, input)


@elementwise(samples=lambda make: [sample(make()), sample(make(), 1.0, posinf=2.0)])
def nan_to_num(
    input: Buffer, nan: Number | None = 0.0, posinf: Number | None = None, neginf: Number | None = None
) -> Map:
    """Replace NaN and the infinities, by default with zero and the extreme finite values."""
    if not input.dtype.is_floating_point:
        return Map(arithmetic.identity, input)
    limits = torch.finfo(input.dtype)
    given = zip((nan, posinf, neginf), (0.0, limits.max, limits.min), strict=True)
    return Map(arithmetic.nan_to_num, input, *(default if value is None else value for value, default in given))
