"""Turns two uniform numbers into two normal ones, rounding at each step as torch does for 16 or more draws.

For float32 on x86, torch has Cephes's approximations. Only their own coefficients and order of terms give its bits.
"""

import math
from typing import Any

import numpy as np

from smallops.compiler.primitives import FloatFunction, from_bits, polynomial, to_bits

# Unlike libm's functions, LLVM's sine and cosine of one angle become a single call.
sqrt, log, sin, cos, fma = map(FloatFunction, ("llvm.sqrt", "log", "llvm.sin", "llvm.cos", "llvm.fma"))
single = np.float32

_LOG_TERMS = (
    *(3.3333331174e-1, -2.4999993993e-1, 2.0000714765e-1, -1.6668057665e-1, 1.4249322787e-1),
    *(-1.2420140846e-1, 1.1676998740e-1, -1.1514610310e-1, 7.0376836292e-2),
)
_SINE_TERMS = (-1.6666654611e-1, 8.3321608736e-3, -1.9515295891e-4)
_COSINE_TERMS = (4.166664568298827e-2, -1.388731625493765e-3, 2.443315711809948e-5)
_BITS_OF_ROOT_HALF = int(single(math.sqrt(0.5)).view(np.int32))
_LOG_2 = (single(0.693359375), single(-2.12194440e-4))  # these two are sums of parts, the largest first
_EIGHTH_TURN = (single(0.78515625), single(2.4187564849853515625e-4), single(3.77489497744594108e-8))


def of_doubles(first: float, second: float) -> tuple[float, float]:
    radius = sqrt(-2 * log(1 - first))
    angle = 2 * math.pi * second
    return radius * cos(angle) + 0.0, radius * sin(angle) + 0.0


def of_singles(first: Any, second: Any) -> tuple[Any, Any]:
    radius = sqrt(single(-2) * _log(single(1) - first))
    cosine, sine = _on_circle(single(2 * math.pi) * second)
    return radius * cosine + single(0), radius * sine + single(0)  # a zero is positive


def _log(x: Any) -> Any:
    """Return the logarithm of a positive normal float32."""
    exponent = (to_bits(x) - _BITS_OF_ROOT_HALF) >> 23
    rest = from_bits(x, to_bits(x) - (exponent << 23)) - single(1)
    power = single(np.int32(exponent))
    square = rest * rest
    tail = fma(polynomial(rest, _LOG_TERMS) * rest, square, power * _LOG_2[1]) - square * single(0.5)
    return rest + tail + power * _LOG_2[0]


def _on_circle(angle: Any) -> tuple[Any, Any]:
    """Return the cosine and the sine of a float32 from zero to a full turn."""
    quarters = (np.int32(angle * single(4 / math.pi)) + 1) >> 1
    back = single(np.int32(-2 * quarters))
    rest = fma(back, _EIGHTH_TURN[2], fma(back, _EIGHTH_TURN[1], fma(back, _EIGHTH_TURN[0], angle)))
    square = rest * rest
    near = fma(polynomial(square, _COSINE_TERMS) * square, square, square * single(-0.5)) + single(1)
    across = fma(polynomial(square, _SINE_TERMS) * square, rest, rest)
    cosine = -across if quarters & 1 else near
    sine = near if quarters & 1 else across
    return (-cosine if quarters & 2 else cosine), (-sine if quarters & 2 else sine)
