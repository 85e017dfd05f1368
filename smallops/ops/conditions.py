"""Conditions on one element, for `require`. NaN fails them all."""

from typing import Any

from smallops.compiler.primitives import compiled


@compiled
def is_positive(x: Any) -> bool:
    return x > 0


@compiled
def is_nonnegative(x: Any) -> bool:
    return x >= 0


@compiled
def is_fraction(x: Any) -> bool:
    return (x >= 0) & (x <= 1)
