"""float32 sine, cosine and arctangent, in the manner of `transcendental`."""

import math
from typing import Any

import numpy as np

from smallops.kernels.floats import ONE, ZERO, copysign, fabs, multiply_add, rint
from smallops.native.primitives import polynomial, to_bits

F32 = np.float32

INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5  # times 2**224
SIN_SERIES = tuple((-1) ** (k // 2) * math.pi**k / math.factorial(k) for k in range(1, 15, 2))  # of sin(pi t) / t
ATAN = (-0.33333167, 0.19994137, -0.14214206, 0.10678929, -0.07580553, 0.04355324, -0.016580997, 0.0029745433)


def _inverse_pi_windows() -> tuple[Any, Any]:
    """Return, for each float32 exponent, the bits of 1 / pi that affect x / pi modulo 2.

    The first 29 are kept apart, because their product with any float32 is exact in float64.
    """
    high, low = [], []
    for exponent in range(256):
        width = min(224 + 151 - exponent, 223)  # the bits above these give even multiples
        window = INVERSE_PI % (1 << width)
        rest = window % (1 << (width - 29))
        high.append(math.ldexp(window - rest, -224))
        low.append(math.ldexp(rest, -224))
    return np.array(high), np.array(low)


WINDOW_HIGH, WINDOW_LOW = _inverse_pi_windows()


def sin(x: Any) -> Any:
    return _shifted_sine(x, 0.0) if x != 0 else x


def cos(x: Any) -> Any:
    return _shifted_sine(x, 0.5) if fabs(x) > F32(2.0**-13) or x != x else ONE


def _shifted_sine(x: Any, shift: float) -> Any:
    """Return sin(x + pi * shift)."""
    exponent, wide = to_bits(x) >> 23 & 0xFF, np.float64(x)
    high, low = wide * WINDOW_HIGH[exponent], wide * WINDOW_LOW[exponent]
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
