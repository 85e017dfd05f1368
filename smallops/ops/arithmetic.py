"""Elementwise arithmetic and rounding."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.op import Accuracy, NumberUse, Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Number, NumberArgument, UnsupportedError
from smallops.kernels import arithmetic, floats, power
from smallops.kernels.floats import ONE, ZERO, multiply_add
from smallops.ops.elementwise import As, Formula, Map, binary, elementwise, tensor_or_number, unary
from smallops.ops.registry import FLOATS, NUMERIC


@compiled
def _nonzero_divisor(_: int, divisor: int) -> bool:
    return divisor != 0


@compiled
def square(x: Any) -> Any:
    return x * x


ADD = Formula(lambda a, b: a + b)
ADD_SCALED = Formula(lambda a, b, alpha: multiply_add(b, alpha, a), integer=lambda a, b, alpha: a + b * alpha)
SUB = Formula(lambda a, b: a - b)
SUB_SCALED = Formula(lambda a, b, alpha: multiply_add(b, -alpha, a), integer=lambda a, b, alpha: a - b * alpha)
MUL = Formula(lambda a, b: a * b)
TRUE_DIVIDE = Formula(lambda a, b: a / b)
TRUNC_DIVIDE = Formula(
    lambda a, b: floats.trunc(a / b), integer=arithmetic.trunc_divide_integer, integer_domain=_nonzero_divisor
)
FLOOR_DIVIDE = Formula(
    lambda a, b: arithmetic.floor_divide_from(floats.libm_fmod(a, b), a, b),
    float32=lambda a, b: arithmetic.floor_divide_from(arithmetic.fmod_float32(a, b), a, b),
    float32_domain=arithmetic.has_small_quotient,
    integer=lambda a, b: a // b,
    integer_domain=_nonzero_divisor,
)
REMAINDER = Formula(
    lambda a, b: arithmetic.remainder_from(floats.libm_fmod(a, b), b),
    float32=lambda a, b: arithmetic.remainder_from(arithmetic.fmod_float32(a, b), b),
    float32_domain=arithmetic.has_small_quotient,
    integer=lambda a, b: a % b,
    integer_domain=_nonzero_divisor,
)


def _with_alpha(make: TensorMaker) -> list[Sample]:
    return [*tensor_or_number(make), sample(make(), make(), alpha=True if make.dtype == torch.bool else 3)]


def _scaled(plain: Formula, scaled: Formula, a: object, b: object, alpha: Number) -> Map:
    return Map(scaled, a, b, alpha) if isinstance(alpha, NumberArgument) else Map(plain, a, b)


@elementwise(samples=_with_alpha, methods=("__add__", "__radd__"), numbers=NumberUse.NOT_IN_GRADIENT)
def add(input: Buffer | Number, other: Buffer | Number, *, alpha: Number = 1) -> Map:
    """`input + alpha * other`."""
    return _scaled(ADD, ADD_SCALED, input, other, alpha)


@elementwise(samples=_with_alpha, dtypes=NUMERIC, methods=("__sub__",), numbers=NumberUse.NOT_IN_GRADIENT)
def sub(input: Buffer | Number, other: Buffer | Number, *, alpha: Number = 1) -> Map:
    """`input - alpha * other`."""
    return _scaled(SUB, SUB_SCALED, input, other, alpha)


@elementwise(samples=_with_alpha, dtypes=NUMERIC, out=False, methods=("__rsub__",), numbers=NumberUse.NOT_IN_GRADIENT)
def rsub(input: Buffer, other: Buffer | Number, *, alpha: Number = 1) -> Map:
    """`other - alpha * input`."""
    return _scaled(SUB, SUB_SCALED, other, input, alpha)


def _with_rounding(make: TensorMaker) -> list[Sample]:
    modes = () if make.dtype == torch.bool else ("trunc", "floor")
    return [*tensor_or_number(make), *(sample(make(), make(), rounding_mode=mode) for mode in modes)]


@elementwise(samples=_with_rounding, methods=("__truediv__",), numbers=NumberUse.LIKE_A_TENSOR)
def div(
    input: Buffer | Number, other: Buffer | Number, *, rounding_mode: Literal["trunc", "floor"] | None = None
) -> Map:
    """`input / other`, optionally rounded toward zero or down."""
    return Map({None: TRUE_DIVIDE, "trunc": TRUNC_DIVIDE, "floor": FLOOR_DIVIDE}[rounding_mode], input, other)


binary("mul", "`input * other`.", MUL, methods=("__mul__", "__rmul__"), numbers=NumberUse.LIKE_A_TENSOR)
binary("true_divide", "`input / other`, in floating point.", TRUE_DIVIDE)
binary("floor_divide", "`input // other`.", FLOOR_DIVIDE, dtypes=NUMERIC, methods=("__floordiv__",))
binary("remainder", "`input % other`, with the sign of `other`.", REMAINDER, dtypes=NUMERIC, methods=("__mod__",))

POW = Formula(lambda a, b: floats.libm_pow(a, b), float32=power.pow_float32, integer=arithmetic.pow_integer)
POW_BY_NUMBER = Formula(
    power.with_number_exponent(POW.general),
    float32=power.with_number_exponent(power.pow_float32),
    integer=arithmetic.pow_integer,
    integer_domain=lambda _, exponent: exponent >= 0,
)


@elementwise(
    accuracy=Accuracy.ULP,
    dtypes=NUMERIC,
    samples=lambda make: [sample(make(), 2), sample(make(), make()), sample(make(), 5)],
    methods=("__pow__",),
)
def pow(input: Buffer | Number, exponent: Buffer | Number) -> Map:
    """`input ** exponent`."""
    if isinstance(input, Buffer) and isinstance(exponent, NumberArgument):
        # torch does not round the exponent to float32, which for a large result is many ulp.
        real = input.dtype.is_floating_point or exponent.is_float
        return Map(POW_BY_NUMBER, input, As(exponent, torch.float64) if real else exponent)
    return Map(POW, input, exponent)


unary("neg", "`-input`.", lambda x: -x, dtypes=NUMERIC, methods=("__neg__",))
ABS = Formula(floats.fabs, integer=lambda x: -x if x < 0 else x)
unary("abs", "The absolute value.", ABS, dtypes=NUMERIC, methods=("__abs__",))
unary(
    "sign",
    "-1, 0 or 1. The sign of NaN is 0.",
    Formula(
        lambda x: ONE if x > 0 else -ONE if x < 0 else ZERO,
        integer=lambda x: min(max(x, -1), 1),
        boolean=arithmetic.identity,
    ),
    aten={"sgn.default": None},
)
unary("reciprocal", "`1 / input`.", lambda x: ONE / x)
unary("square", "`input * input`.", square)
unary("floor", "Round down.", Formula(floats.floor, integer=arithmetic.identity), dtypes=NUMERIC)
unary("ceil", "Round up.", Formula(floats.ceil, integer=arithmetic.identity), dtypes=NUMERIC)
unary("trunc", "Round toward zero.", Formula(floats.trunc, integer=arithmetic.identity), dtypes=NUMERIC)

ROUND = Formula(floats.rint, integer=arithmetic.identity)
ROUND_TO_FRACTION = Formula(lambda x, scale: floats.rint(x * scale) / scale)
ROUND_TO_MULTIPLE = Formula(lambda x, scale: floats.rint(x / scale) * scale)


@elementwise(
    dtypes=NUMERIC, samples=lambda make: [sample(make()), *[sample(make(), decimals=1)] * (make.dtype in FLOATS)]
)
def round(input: Buffer, *, decimals: int = 0) -> Map:
    """Round to a number of decimal places. Ties go to the even digit."""
    if decimals == 0:
        return Map(ROUND, input)
    if abs(decimals) > 38:
        raise UnsupportedError("`decimals` is beyond the range of float32")
    return Map(ROUND_TO_FRACTION if decimals > 0 else ROUND_TO_MULTIPLE, input, math.pow(10, abs(decimals)))


@elementwise(
    accuracy=Accuracy.ROUNDING,
    dtypes=FLOATS,
    samples=lambda make: [sample(make(), make(), 0.1), sample(make(), make(), make())],
    numbers=NumberUse.LIKE_A_TENSOR,
)
def lerp(input: Buffer, end: Buffer, weight: Buffer | Number) -> Map:
    """`input + weight * (end - input)`."""
    return Map(arithmetic.lerp, input, end, weight)


def _with_value(make: TensorMaker) -> list[Sample]:
    return [sample(make(), make(), make(), value=2), sample(make(), make(), make())]


ADDCMUL = Formula(
    lambda x, a, b, value: multiply_add(value * a, b, x), integer=lambda x, a, b, value: x + value * a * b
)
ADDCDIV = Formula(lambda x, a, b, value: x + value * a / b)


@elementwise(accuracy=Accuracy.ROUNDING, dtypes=NUMERIC, samples=_with_value)
def addcmul(input: Buffer, tensor1: Buffer, tensor2: Buffer, *, value: Number = 1) -> Map:
    """`input + value * tensor1 * tensor2`."""
    return Map(ADDCMUL, input, tensor1, tensor2, value)


@elementwise(accuracy=Accuracy.ROUNDING, dtypes=FLOATS, samples=_with_value)
def addcdiv(input: Buffer, tensor1: Buffer, tensor2: Buffer, *, value: Number = 1) -> Map:
    """`input + value * tensor1 / tensor2`."""
    return Map(ADDCDIV, input, tensor1, tensor2, value)
