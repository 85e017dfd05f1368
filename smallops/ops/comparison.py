"""Elementwise comparisons, tests, logic and bit operations."""

import math

import torch

from smallops.ops.elementwise import Formula, binary, of_two_tensors, unary
from smallops.ops.registry import INTEGERS

BITS = (*INTEGERS, torch.bool)

binary("eq", "`input == other`.", lambda a, b: a == b)
binary("ne", "`input != other`.", lambda a, b: a != b)
binary("lt", "`input < other`.", lambda a, b: a < b)
binary("le", "`input <= other`.", lambda a, b: a <= b)
binary("gt", "`input > other`.", lambda a, b: a > b)
binary("ge", "`input >= other`.", lambda a, b: a >= b)

unary("isnan", "Whether each element is NaN.", lambda x: x != x, out=False)
unary("isinf", "Whether each element is infinite.", lambda x: (x == math.inf) | (x == -math.inf), out=False)
unary("isfinite", "Whether each element is neither NaN nor infinite.", lambda x: x - x == 0, out=False)

of_two_tensors("logical_and", "Whether both elements are non-zero.", lambda a, b: (a != 0) & (b != 0))
of_two_tensors("logical_or", "Whether either element is non-zero.", lambda a, b: (a != 0) | (b != 0))
of_two_tensors("logical_xor", "Whether just one of the elements is non-zero.", lambda a, b: (a != 0) ^ (b != 0))
unary("logical_not", "Whether each element is zero.", lambda x: x == 0)

binary("bitwise_and", "`input & other`.", lambda a, b: a & b, dtypes=BITS)
binary("bitwise_or", "`input | other`.", lambda a, b: a | b, dtypes=BITS)
binary("bitwise_xor", "`input ^ other`.", lambda a, b: a ^ b, dtypes=BITS)
unary("bitwise_not", "`~input`.", Formula(lambda x: ~x, boolean=lambda x: not x), dtypes=BITS)
binary("bitwise_left_shift", "`input << other`.", lambda a, b: a << b if 0 <= b < 64 else 0, dtypes=INTEGERS)
binary(
    "bitwise_right_shift",
    "`input >> other`.",
    lambda a, b: a >> (b if 0 <= b < 64 else 63),
    dtypes=INTEGERS,
)
