"""The activation functions of `smallops.functional`."""

from __future__ import annotations

import math
from typing import Literal

import torch

from smallops.compiler.primitives import like
from smallops.dispatch.op import Accuracy, sample
from smallops.dispatch.values import Buffer, Number
from smallops.kernels.arithmetic import maximum
from smallops.kernels.floats import HALF, ONE
from smallops.ops.elementwise import Formula, Map, built_on, elementwise, unary
from smallops.ops.registry import FLOATS, NUMERIC
from smallops.ops.transcendental import ERF, EXPM1, LOG1P_EXP, SIGMOID

_SMOOTH: dict[str, object] = {"accuracy": Accuracy.ROUNDING, "dtypes": FLOATS}
_SQRT_HALF = math.sqrt(0.5)
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


RELU = Formula(lambda x: maximum(x, like(x, 0)))
LEAKY_RELU = Formula(lambda x, slope: x if x > 0 else x * slope)
ELU = built_on(lambda expm1: lambda x, alpha: x if x >= 0 else expm1(x) * alpha, EXPM1)
ELU_SCALING_ZERO = built_on(lambda expm1: lambda x, alpha: x if x > 0 else expm1(x) * alpha, EXPM1)
SILU = built_on(lambda sigmoid: lambda x: x * sigmoid(x), SIGMOID)
GELU = built_on(lambda erf: lambda x: HALF * x * (ONE + erf(x * like(x, _SQRT_HALF))), ERF)
GELU_BY_TANH = built_on(  # (1 + tanh(y)) / 2 is sigmoid(2 y)
    lambda sigmoid: lambda x: x * sigmoid(like(x, _GELU_SCALE) * (x + like(x, _GELU_CUBIC) * x * x * x)), SIGMOID
)
SOFTPLUS = built_on(
    lambda softplus: lambda x, beta, threshold: x if x * beta > threshold else softplus(x * beta) / beta, LOG1P_EXP
)

unary("relu", "`max(input, 0)`.", RELU, dtypes=NUMERIC, out=False)


@elementwise("functional.relu", dtypes=NUMERIC, samples=lambda make: [sample(make() - 1), sample(make(), True)])
def relu(input: Buffer, inplace: bool = False) -> Map:
    """`max(input, 0)`."""
    return Map(RELU, input)


@elementwise(
    "functional.leaky_relu",
    dtypes=FLOATS,
    samples=lambda make: [sample(make() - 0.5), sample(make() - 0.5, 0.2, inplace=True)],
    aten={"leaky_relu.default": None, "leaky_relu_.default": lambda call, *args: call(*args, inplace=True)},
)
def leaky_relu(input: Buffer, negative_slope: Number = 0.01, inplace: bool = False) -> Map:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    return Map(LEAKY_RELU, input, negative_slope)


@elementwise(
    "functional.elu",
    **_SMOOTH,
    samples=lambda make: [sample(make() - 0.5), sample(make() - 0.5, 2.0, True)],
    aten={"elu.default": lambda elu, input, alpha=1.0: elu(input, alpha)},
)
def elu(input: Buffer, alpha: Number = 1.0, inplace: bool = False) -> Map:
    """`input` where it is positive, and `alpha * expm1(input)` elsewhere."""
    return Map(ELU_SCALING_ZERO if _elu_scales_zero() else ELU, input, alpha)


def _elu_scales_zero() -> bool:
    """Return whether torch's `elu` multiplies a zero by `alpha`, as older releases do. A negative `alpha` shows it."""
    return math.isnan(torch.nn.functional.elu(torch.zeros((), dtype=torch.float32, device="cpu"), math.inf))


@elementwise("functional.silu", **_SMOOTH, aten={"silu.default": None})
def silu(input: Buffer, inplace: bool = False) -> Map:
    """`input * sigmoid(input)`."""
    return Map(SILU, input)


@elementwise(
    "functional.gelu",
    **_SMOOTH,
    samples=lambda make: [sample(make()), sample(make(), approximate="tanh")],
    aten={"gelu.default": None},
)
def gelu(input: Buffer, *, approximate: Literal["none", "tanh"] = "none") -> Map:
    """`input` times the normal distribution function of it."""
    return Map(GELU if approximate == "none" else GELU_BY_TANH, input)


@elementwise(
    "functional.softplus",
    **_SMOOTH,
    samples=lambda make: [sample(make()), sample(make(), 2, threshold=1.0)],
    aten={"softplus.default": None},
)
def softplus(input: Buffer, beta: Number = 1.0, threshold: Number = 20.0) -> Map:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input` is above the threshold."""
    return Map(SOFTPLUS, input, beta, threshold)
