"""Native code means what the same Python does, or else does not compile."""

import ctypes
import itertools
import math
import struct

import numpy as np
import pytest

from smallops.compiler import code_cache
from smallops.compiler.primitives import from_bits, like, out_of_line, scalar_loops, to_bits
from smallops.compiler.structs import Pointer, native_type
from smallops.compiler.target import CompilerUnavailableError
from tests.fuzz import translator

pytestmark = pytest.mark.native

SMALL = (-7, -2, -1, 0, 1, 2, 3, 12)
EXTREME = (-(2**63), -(2**31) - 1, 2**32, 2**63 - 1)
FLOATS = (-math.inf, -1.5, -0.0, 0.0, 0.1, 3.0, math.inf, math.nan)


def native(function, *annotations):
    parameters = tuple(map(native_type, annotations or (int, int)))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(parameters)))(code_cache.load(function, parameters))


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


def bits(number):
    return struct.unpack("q", struct.pack("d", number))[0]


@pytest.mark.parametrize(
    "function",
    [
        *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b),  # several on a line are told apart
        *(lambda a, b: a & b, lambda a, b: a | ~b, lambda a, b: a ^ -b),
        lambda a, b: a << (b & 63),
        lambda a, b: a >> (b & 63),
        lambda a, b: a // b if b else 0,
        lambda a, b: a % b if b else 0,
        lambda a, b: divmod(a, 5)[0] + divmod(b, -5)[1],
        lambda a, b: min(a, b) - max(a, 1) + abs(b),
        lambda a, b: (a and b) + (a or b) + (not a),
        lambda a, b: (-2 < a <= b != 3) + 2 * (a == b) + 4 * (a >= b) + 8 * (a > b),
        lambda a, b: -(a > 0) + ((a > 0) & (b > 0)) + ((a > 0) + (b > 0)) * 4,
    ],
)
def test_integers_are_pythons_until_they_wrap(function):
    for pair in itertools.product(SMALL + EXTREME, repeat=2):
        assert native(function)(*pair) == wrapped(function(*pair)), pair


def test_random_functions_agree_with_numba():
    counts = translator.fuzz(range(12))
    assert counts["functions"] >= 10
    assert counts["calls compared with numba"] > 500


def test_dividing_by_zero_does_not_trap():
    assert native(lambda a, b: a // b | a % b)(5, 0) == 0


def test_a_shift_takes_its_count_modulo_64():
    assert native(lambda a, b: (a << 65) + (b >> -1))(3, -5) == 6 - 1
    assert native(lambda a, b: a << (b | 64))(3, 2) == 12


def test_a_float_that_is_cast_to_an_integer_saturates():
    truncate = native(lambda a, b: int(from_bits(0.0, a)))
    assert [truncate(bits(each), 0) for each in (-1.9, 1e30, -math.inf, math.nan)] == [-1, 2**63 - 1, -(2**63), 0]


def test_constants_are_compared_as_variables_are():
    assert native(lambda a, b: 2**53 + 1 == 2.0**53)(0, 0)


def count_turns(start, stop, step):
    turns = 0
    for _ in range(start, stop, step):
        turns += 1
        if turns > 9:
            break
    return turns


def test_a_range_ends_though_its_counter_would_overflow_or_its_step_is_zero():
    ends = (-(2**63), -(2**63) + 4, 0, 2**63 - 5, 2**63 - 1)
    for start, stop, step in itertools.product(ends, ends, (*ends, -3, 3)):
        expected = count_turns(start, stop, step) if step else 0
        assert native(count_turns, int, int, int)(start, stop, step) == expected, (start, stop, step)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x * y - x + 1 / 3,
        lambda x, y: -x + abs(y) / 2,
        *(lambda x, y: min(x, y), lambda x, y: max(x, y), lambda x, y: x or y),
        lambda x, y: 1.0 * (x < y) + 2 * (x <= y) + 4 * (x == y) + 8 * (x != y) + 16 * (not x),
    ],
)
def test_floats_are_pythons(formula):
    compiled = native(lambda a, b: to_bits(formula(from_bits(0.0, a), from_bits(0.0, b))))
    for pair in itertools.product(FLOATS, repeat=2):
        found, expected = struct.unpack("d", struct.pack("q", compiled(*map(bits, pair))))[0], formula(*pair)
        assert repr(found) == repr(expected), pair


def test_a_float32_is_widened_only_by_a_wider_operand():
    def widths(a, b):
        x = like(np.float32(0), a) / np.float32(b)
        return (x * (a > 0) == x) + 2 * (x == a / b) + 4 * (x * b == np.float32(a)) + 8 * (np.float32(x * b) == a)

    assert native(widths)(1, 3) == 1 + 8


def ranges(a, b):
    total = last = 0
    for last in range(a):
        total += last
    for at in range(a, b):
        total = total * 3 + at
    for at in range(b, a, -2):
        total = total * 5 + at
    for at in range(a, 9, b if b else 1):
        total, b = total * 7 + at, b + 1  # which the range must not notice
    return total + last


@scalar_loops
def exits(a, b):
    count = 0
    while True:
        count += 1
        if count % 3 == 0:
            continue
        for at in range(count):
            if at == b:
                break
            if at + count == 3 * a:
                return -at
        if count > 9:
            return count


def swaps(a, b):
    pair = a, (b, 1)
    for _ in range(5):
        a, b = b, a + b
        pair = pair[1][0], (pair[1][1], pair[0])
    x, (y, z) = pair if a > b else (0, pair[1])
    return total_of(a, b * 3, *(x * 5, y * 7), z)


def total_of(first, *rest):
    return first + rest[0] + rest[1] + rest[-2] + rest[-1]


@out_of_line
def is_between(number, bounds):
    return bounds[0] < number < bounds[1]


def calls(a, b):
    return is_between(a, (0, b)) + 2 * is_between(a / 2, (b, 1.5))


@pytest.mark.parametrize("function", [ranges, exits, swaps, calls])
def test_control_flow_is_pythons(function):
    for pair in itertools.product(SMALL, repeat=2):
        assert native(function)(*pair) == wrapped(function(*pair)), pair


def test_targets_are_assigned_in_order_and_operands_only_if_needed():
    def shuffle(cells, null):
        at = 0
        cells[at], at, cells[at] = cells[1], 2, cells[0]
        cells[cells[3]] += 10
        return bool(null) and null[0]

    cells = (ctypes.c_int64 * 4)(5, 6, 7, 1)
    assert native(shuffle, Pointer[int], Pointer[int])(ctypes.addressof(cells), 0) == 0
    assert list(cells) == [6, 16, 5, 1]


def unassigned(a, b):
    if a:
        found = b
    return found


def widening(a, b):
    total = 0
    for _ in range(a):
        total += b / 2
    return int(total)


def raising(a, b):
    raise ValueError


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (unassigned, "may not have been assigned"),
        (widening, "starts a loop as int64"),
        (raising, "cannot have `raise"),
        (lambda a, b: len([a]), "cannot have"),
        (lambda a, b: round(a), "cannot call"),
        (lambda a, b: float(a) > b, "cannot call"),
        (lambda a, b: abs(a > b), "no `abs` of a bool"),
        (lambda a, b: a + ~(1 < 2), "constant bool"),
        (lambda a, b: a + (2**62 * 4 > 0), "beyond int64"),
        (lambda a, b: a + (1 >> 64), "shifted by 64"),
        (lambda a, b: a > (2**53 + 1) / 3, "no float holds"),
        (lambda a, b: a**b, "no Pow"),
        (lambda a, b: a / b, "not a float"),
        (eval("lambda a, b: a"), "source of <lambda> is missing"),
    ],
)
def test_anything_else_is_refused(function, cause):
    with pytest.raises(CompilerUnavailableError, match=cause):
        native(function)
