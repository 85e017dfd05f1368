"""Elementwise comparisons, tests, logic and bit operations."""

import math

import torch

from smallops.compiler.primitives import shift_or_zero
from smallops.dispatch.op import NumberUse
from smallops.ops.elementwise import Formula, Scalar, binary, of_two_tensors, unary
from smallops.ops.registry import INTEGERS

BITS = (*INTEGERS, torch.bool)


def _comparison(name: str, symbol: str, formula: Scalar) -> None:
    summary = f"`input {symbol} other`."
    binary(name, summary, formula, methods=(f"__{name}__",), differentiable=False, numbers=NumberUse.NOT_IN_GRADIENT)


def _test(name: str, what: str, formula: Scalar) -> None:
    unary(name, f"Whether each element is {what}.", formula, out=False, differentiable=False)


_comparison("eq", "==", lambda a, b: a == b)
_comparison("ne", "!=", lambda a, b: a != b)
_comparison("lt", "<", lambda a, b: a < b)
_comparison("le", "<=", lambda a, b: a <= b)
_comparison("gt", ">", lambda a, b: a > b)
_comparison("ge", ">=", lambda a, b: a >= b)

_test("isnan", "NaN", lambda x: x != x)
_test("isinf", "infinite", lambda x: (x == math.inf) | (x == -math.inf))
_test("isfinite", "neither NaN nor infinite", lambda x: x - x == 0)

of_two_tensors("logical_and", "Whether both elements are non-zero.", lambda a, b: (a != 0) & (b != 0))
of_two_tensors("logical_or", "Whether either element is non-zero.", lambda a, b: (a != 0) | (b != 0))
of_two_tensors("logical_xor", "Whether just one of the elements is non-zero.", lambda a, b: (a != 0) ^ (b != 0))
unary("logical_not", "Whether each element is zero.", lambda x: x == 0)

binary("bitwise_and", "`input & other`.", lambda a, b: a & b, dtypes=BITS, methods=("__and__",))
binary("bitwise_or", "`input | other`.", lambda a, b: a | b, dtypes=BITS, methods=("__or__",))
binary("bitwise_xor", "`input ^ other`.", lambda a, b: a ^ b, dtypes=BITS, methods=("__xor__",))
unary("bitwise_not", "`~input`.", Formula(lambda x: ~x, boolean=lambda x: not x), dtypes=BITS, methods=("__invert__",))
binary("bitwise_left_shift", "`input << other`.", shift_or_zero, dtypes=INTEGERS)
binary("bitwise_right_shift", "`input >> other`.", lambda a, b: a >> (b if 0 <= b < 64 else 63), dtypes=INTEGERS)
