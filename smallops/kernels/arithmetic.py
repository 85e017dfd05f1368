"""The arithmetic formulas that take more than an expression. Integers arrive as int64."""

from typing import Any

import numpy as np

from smallops.compiler.primitives import like
from smallops.kernels.floats import HALF, ONE, copysign, fabs, floor, multiply_add, trunc


def identity(x: Any) -> Any:
    return x


def is_finite(x: Any) -> bool:
    return x - x == 0


def maximum(a: Any, b: Any) -> Any:
    return a if (a > b) | (a != a) else b


def minimum(a: Any, b: Any) -> Any:
    return a if (a < b) | (a != a) else b


def has_small_quotient(a: Any, b: Any) -> bool:
    return (fabs(a) * np.float32(2.0**-28) < fabs(b)) & (fabs(b) < np.inf)


def fmod_float32(a: Any, b: Any) -> Any:
    """Return C's `fmod`. It needs `has_small_quotient`, under which float64 holds every intermediate exactly."""
    wide_a, wide_b = np.float64(a), np.float64(b)
    return copysign(like(a, wide_a - trunc(wide_a / wide_b) * wide_b), a)


def remainder_from(rest: Any, b: Any) -> Any:
    """Return `a % b`, given `fmod(a, b)`."""
    return rest + b if (rest != 0) & ((rest < 0) != (b < 0)) else rest


def floor_divide_from(rest: Any, a: Any, b: Any) -> Any:
    """Return `a // b`, given `fmod(a, b)`. `floor(a / b)` would make `1.0 // 0.1` ten."""
    if b == 0:
        return a / b
    quotient = (a - rest) / b
    if (rest != 0) & ((rest < 0) != (b < 0)):
        quotient -= ONE
    if quotient == 0:
        return copysign(like(a, 0), a / b)
    whole = floor(quotient)
    return whole + ONE if quotient - whole > HALF else whole


def trunc_divide_integer(a: int, b: int) -> int:
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def pow_integer(base: int, exponent: int) -> int:
    if exponent < 0:
        return 0 if base != 1 and base != -1 else base if exponent & 1 else 1
    result = 1
    factor = int(base)  # either operand may be a bool
    bits = int(exponent)
    while bits:
        if bits & 1:
            result *= factor
        factor *= factor
        bits >>= 1
    return result


def lerp(start: Any, end: Any, weight: Any) -> Any:
    """Interpolate from the nearer end, so that the weights 0 and 1 give `start` and `end` exactly."""
    near = fabs(weight) < HALF
    return multiply_add(weight if near else weight - ONE, end - start, start if near else end)


def nan_to_num(x: Any, nan: Any, posinf: Any, neginf: Any) -> Any:
    return nan if x != x else posinf if x == np.inf else neginf if x == -np.inf else x
