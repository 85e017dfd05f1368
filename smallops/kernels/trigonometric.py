"""float32 sine, cosine and arctangent, in the manner of `transcendental`."""

import math
from typing import Any

import numpy as np

from smallops.compiler.primitives import polynomial, to_bits
from smallops.kernels.floats import ONE, ZERO, copysign, fabs, multiply_add, rint

F32 = np.float32

# 1 / pi in two parts. The first has 29 bits, so its product with a float32 is exact in float64.
INVERSE_PI = float.fromhex("0x1.45f306dp-2"), float.fromhex("0x1.9391054a7f09dp-31")
SIN_SERIES = tuple((-1) ** (k // 2) * math.pi**k / math.factorial(k) for k in range(1, 15, 2))  # of sin(pi t) / t
ATAN = (-0.33333167, 0.19994137, -0.14214206, 0.10678929, -0.07580553, 0.04355324, -0.016580997, 0.0029745433)


def is_moderate(x: Any) -> bool:
    """Return whether `sin` and `cos` can reduce an angle accurately."""
    return fabs(x) < F32(2**17)


def sin(x: Any) -> Any:
    return _shifted_sine(x, 0.0) if x != 0 else x


def cos(x: Any) -> Any:
    return _shifted_sine(x, 0.5) if fabs(x) > F32(2.0**-13) else ONE


def _shifted_sine(x: Any, shift: float) -> Any:
    """Return sin(x + pi * shift)."""
    high, low = x * INVERSE_PI[0], x * INVERSE_PI[1]
    half_turns = rint(high + low + shift)
    rest = (high - (half_turns - shift)) + low
    sine = rest * polynomial(rest * rest, SIN_SERIES)
    return F32(sine if rint(half_turns * 0.5) * 2.0 == half_turns else -sine)


def atan2(y: Any, x: Any) -> Any:
    rise, run = fabs(y), fabs(x)
    steep = rise > run
    ratio = (run if steep else rise) / (rise if steep else run)
    if rise == run:  # both zero, or both infinite
        ratio = ZERO if rise == 0 else ONE
    angle = multiply_add(ratio * ratio * polynomial(ratio * ratio, ATAN), ratio, ratio)
    if steep:
        angle = F32(math.pi / 2) - angle
    return copysign(F32(math.pi) - angle if to_bits(x) < 0 else angle, y)
