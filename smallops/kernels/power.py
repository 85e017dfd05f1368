"""Floating-point powers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from smallops.compiler.primitives import from_bits, polynomial, to_bits
from smallops.kernels.floats import ONE, fabs, rint, sqrt

ROUNDER = 1.5 * 2**52  # adding this rounds to an integer, and leaves it in the low bits
SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
LOG2_SERIES = tuple(2 / (k * math.log(2)) for k in range(1, 15, 2))  # of log2((1 + s) / (1 - s)) / s
EXP2_SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(8))


def pow_float32(base: Any, exponent: Any) -> Any:
    """C's `pow` for a float32 base, without branches. It works in float64, which absorbs the error."""
    size = np.float64(fabs(base))
    power = np.float64(exponent)
    scale = (to_bits(size) - SQRT_HALF_BITS) >> 52
    mantissa = from_bits(size, to_bits(size) - (scale << 52))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    log2 = np.float64(np.int32(scale)) + s * polynomial(s * s, LOG2_SERIES)
    log2 = log2 if (size > 0) & (size < np.inf) else -np.inf if size == 0 else size

    wanted = power * log2 if (size != 1) & (power != 0) else 0.0
    wanted = 200.0 if wanted > 200 else -200.0 if wanted < -200 else wanted
    shifted = wanted + ROUNDER
    result = polynomial(wanted - (shifted - ROUNDER), EXP2_SERIES) * from_bits(size, (to_bits(shifted) + 1023) << 52)

    whole = rint(power) == power
    if (to_bits(base) < 0) & whole & (rint(power * 0.5) * 2.0 != power):
        result = -result
    return np.float32(np.nan if (base < 0) & (size < np.inf) & (not whole) else result)


def with_number_exponent(any_power: Callable[..., Any]) -> Callable[..., Any]:
    """Return `any_power` with torch's special cases, which are quicker and differ from it at zero and infinity."""

    def power(base: Any, exponent: float) -> Any:
        if exponent == 2:
            return base * base
        if exponent == 1:
            return base
        if exponent == 3:
            return base * base * base
        if exponent == 0.5:
            return sqrt(base)
        if exponent == -0.5:
            return ONE / sqrt(base)
        if exponent == -1:
            return ONE / base
        if exponent == -2:
            return ONE / (base * base)
        return any_power(base, exponent)

    return power
