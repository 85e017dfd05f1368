"""float32 transcendentals without branches or calls, so that loops over them vectorise.

Each is within 4 ulp for every input. Polynomials list their coefficients from the constant term
up: Taylor series where they are computed here, minimax fits where they are written out.
"""

import math
from typing import Any

import numpy as np

from smallops.compiler.primitives import from_bits, optimized_twice, polynomial, to_bits
from smallops.kernels.floats import HALF, INF, NAN, ONE, TWO, ZERO, copysign, fabs, libm_exp, multiply_add

F32 = np.float32

LOG2_E = F32(1 / math.log(2))
LN2_HIGH = F32(0.693359375)  # few bits, so that its product with an exponent is exact
LN2_LOW = F32(math.log(2) - 0.693359375)
ROUNDER = F32(1.5 * 2**23)  # adding this rounds to an integer, and leaves it in the low bits
LOG_MAX = F32(88.72283)
SMALLEST_NORMAL = F32(2.0**-126)
SQRT_HALF_BITS = int(F32(math.sqrt(0.5)).view(np.int32))

EXP_SERIES = tuple(1 / math.factorial(k) for k in range(2, 8))  # of (exp(r) - 1 - r) / r**2
LOG_SERIES = tuple(2 / k for k in range(3, 11, 2))  # of (2 * atanh(s) - 2 * s) / s**3, in s**2
LOG1P_SERIES = tuple(2 / k for k in range(1, 17, 2))  # of 2 * atanh(s) / s, in s**2
ERF_SMALL = (0.12837917, -0.37612626, 0.112836, -0.026854444, 0.005189535, -0.0008020841, 7.889119e-05)
LOG_ERFC = (-1.8496056, -2.6389668, -0.8431183, -0.04150069, 0.009890896, -0.0018261664, 0.0001855749)


def exp(x: Any) -> Any:
    exponent, fraction = _split_exp(_clamp(x, F32(-104), F32(89)))
    # Two factors, since 2**exponent itself can be subnormal or overflow.
    return (ONE + fraction) * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))


def expm1(x: Any) -> Any:
    exponent, fraction = _split_exp(_clamp(x, F32(-20), F32(89)))
    half_scale = _power_of_two(exponent - 1)
    return x if fabs(x) < F32(2.0**-25) else TWO * multiply_add(half_scale, fraction, half_scale - HALF)


def tanh(x: Any) -> Any:
    exponent, fraction = _split_exp(TWO * _clamp(fabs(x), ZERO, F32(10)))
    scale = _power_of_two(exponent)
    grown = multiply_add(scale, fraction, scale - ONE)
    return copysign(grown / (grown + TWO), x)


def sigmoid(x: Any) -> Any:
    small = _exp_of_minus(fabs(x))
    return (small if x < 0 else ONE) / (ONE + small)


def sigmoid_float64(x: Any) -> Any:
    small = libm_exp(-fabs(x))
    return (small if x < 0 else ONE) / (ONE + small)


@optimized_twice
def log(x: Any) -> Any:
    tiny = x < SMALLEST_NORMAL
    bits = to_bits(x * F32(2**23) if tiny else x)
    exponent = np.int32(bits - SQRT_HALF_BITS) >> 23
    excess = from_bits(x, bits - (exponent << 23)) - ONE  # x = 2**exponent * (1 + excess)
    s = excess / (TWO + excess)
    log_mantissa = multiply_add(-s, excess - s * s * polynomial(s * s, LOG_SERIES), excess)
    scale = F32(np.int32(exponent)) - (F32(23) if tiny else ZERO)
    result = multiply_add(scale, LN2_HIGH, multiply_add(scale, LN2_LOW, log_mantissa))
    return result if (x > 0) & (x < INF) else -INF if x == 0 else NAN if x < 0 else x


def log1p(x: Any) -> Any:
    rounded = ONE + x
    lost = (x - (rounded - ONE)) / rounded
    return copysign(log(rounded) + (lost if lost == lost else ZERO), x)


def softplus(x: Any) -> Any:
    """`log1p(exp(x))`, overflowing where that does."""
    small = _exp_of_minus(fabs(x))
    s = small / (TWO + small)
    result = multiply_add(s, polynomial(s * s, LOG1P_SERIES), x if x > 0 else ZERO)
    return INF if x > LOG_MAX else result


def atanh(x: Any) -> Any:
    size = fabs(x)
    return copysign(HALF * log1p(TWO * size / (ONE - size)), x)


def erf(x: Any) -> Any:
    size = _clamp(fabs(x), ZERO, F32(4))
    small = multiply_add(size, polynomial(size * size, ERF_SMALL), size)
    exponent, fraction = _split_exp(polynomial(size - ONE, LOG_ERFC))
    large = ONE - (ONE + fraction) * _power_of_two(exponent)
    return copysign(large if size > ONE else small, x)


def _exp_of_minus(size: Any) -> Any:
    """Return exactly what `exp(-size)` does, in fewer steps since it cannot overflow."""
    exponent, fraction = _split_exp(F32(-104) if size > F32(104) else -size)
    return (ONE + fraction) * _power_of_two(exponent + 64) * F32(2.0**-64)


def _clamp(x: Any, low: Any, high: Any) -> Any:
    raised = low if x < low else x
    return high if raised > high else raised


@optimized_twice  # or its constants are loaded again for each vector
def _split_exp(x: Any) -> tuple[Any, Any]:
    """Return n and f such that exp(x) = 2**n * (1 + f)."""
    shifted = multiply_add(x, LOG2_E, ROUNDER)
    whole = shifted - ROUNDER
    rest = multiply_add(whole, -LN2_LOW, multiply_add(whole, -LN2_HIGH, x))
    return np.int32(to_bits(shifted) - to_bits(ROUNDER)), multiply_add(rest * rest, polynomial(rest, EXP_SERIES), rest)


def _power_of_two(exponent: int) -> Any:
    return from_bits(ONE, (exponent + 127) << 23)
