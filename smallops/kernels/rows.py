"""Kernels over the rows of a dense matrix: reductions, scans and normalisations.

Floats are summed in float64, which makes the order of the sum matter little.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from smallops.compiler.primitives import add_in_any_order, from_bits, like, optimized_twice, to_bits
from smallops.compiler.structs import Pointer
from smallops.kernels.arithmetic import is_finite
from smallops.kernels.floats import ONE, sqrt
from smallops.kernels.order import ordered_bits
from smallops.native.abi.plan import DECLINED, DONE

Row = Pointer[Any]
BLOCK = 512  # terms in a partial sum. Adding up partial sums loses far less to rounding than one long sum.


@functools.cache
def reduce_kernel(reduce: Callable[[Row, int], Any]) -> Callable[..., None]:
    """Return a loop that reduces each row to one element."""

    @optimized_twice  # so that the tests of a row's length move out of the loop over rows
    def reduce_rows(out: Pointer[Any], matrix: Row, rows: int, count: int) -> None:
        for row in range(rows):
            out[row] = reduce(matrix + row * count, count)

    return reduce_rows


def float_total(row: Row, count: int) -> float:
    total = 0.0
    while count > 0:
        block = 0.0
        for index in range(min(count, BLOCK)):
            block = add_in_any_order(block, row[index])
        total += block
        row += BLOCK
        count -= BLOCK
    return total


def column_totals(totals: Pointer[float], matrices: Row, count: int, rows: int, columns: int, stride: int) -> None:
    """Sum down the first `columns` of several matrices, four rows at a time. Their rows have `stride` elements."""
    for _ in range(count):
        for column in range(columns):
            totals[column] = 0
        for _ in range(rows >> 2):
            a = matrices
            b = matrices + stride
            c = matrices + 2 * stride
            d = matrices + 3 * stride
            for at in range(columns):
                totals[at] += (np.float64(a[at]) + b[at]) + (np.float64(c[at]) + d[at])
            matrices += 4 * stride
        for _ in range(rows & 3):
            for at in range(columns):
                totals[at] += matrices[at]
            matrices += stride
        totals += stride


def integer_total(row: Row, count: int) -> int:
    total = 0
    for index in range(count):
        total = add_in_any_order(total, row[index])
    return total


def mean(row: Row, count: int) -> Any:
    """Return a row's mean. The sum is rounded to the row's dtype first, so that it overflows where torch's does."""
    return like(row[0], float_total(row, count)) / like(row[0], count)


def float_product(row: Row, count: int) -> float:
    even = odd = 1.0  # two chains, since each multiplication waits for the last
    for pair in range(count >> 1):
        even *= row[2 * pair]
        odd *= row[2 * pair + 1]
    if 1e-300 < abs(even) < 1e300 and 1e-300 < abs(odd) < 1e300:
        return even * odd * (row[count - 1] if count & 1 else 1.0)
    product = 1.0  # a chain may have overflowed where the factors in their own order do not
    for index in range(count):
        product *= row[index]
    return product


def integer_product(row: Row, count: int) -> int:
    product = 1
    for index in range(count):
        product *= row[index]
    return product


def count_nonzero(row: Row, count: int) -> int:
    found = np.int32(0)  # narrow, so that more fit in a vector
    for index in range(count):
        found = add_in_any_order(found, row[index] != 0)
    return int(found)


def any_nonzero(row: Row, count: int) -> bool:
    found = False
    for index in range(count):
        found |= row[index] != 0
    return found


def all_nonzero(row: Row, count: int) -> bool:
    found = True
    for index in range(count):
        found &= row[index] != 0
    return found


def moments(row: Row, count: int) -> tuple[float, float]:
    """Return the mean, and the sum of the squares of the distances from it."""
    first = np.float64(row[0])
    shift = 0.0
    spread = 0.0
    for index in range(count):
        shift = add_in_any_order(shift, row[index] - first)
    centre = first + shift / count  # this gives a constant row its exact mean, and no spread
    for index in range(count):
        distance = row[index] - centre
        spread = add_in_any_order(spread, distance * distance)
    return centre, spread


def variances(
    out: Pointer[Any], means: Pointer[Any], matrix: Row, rows: int, count: int, freedom: float, root: int
) -> int:
    """Write each row's mean, and its variance or the `root` of that."""
    for row in range(rows):
        centre, spread = moments(matrix + row * count, count)
        if not is_finite(centre):  # torch's running mean then depends on the order of the elements
            return DECLINED
        out[row] = sqrt(spread / freedom) if root else spread / freedom
        means[row] = centre
    return DONE


def _greatest(row: Row, count: int) -> Any:
    """Return the greatest float, or a NaN. Their bits compare as integers, which vectorises."""
    top = ordered_bits(row[0])
    for index in range(count):
        top = max(top, ordered_bits(row[index]))
    return from_bits(row[0], top if top >= 0 else ~top | to_bits(-like(row[0], 0)))


def subtract_maxima(
    out: Pointer[Any], maxima: Pointer[Any], matrix: Row, rows: int, count: int, only_finite: int
) -> None:
    for row in range(rows):
        top = _greatest(matrix, count)
        if only_finite and not is_finite(top):
            top = like(top, 0)
        maxima[row] = top
        for index in range(count):
            out[index] = matrix[index] - top
        out += count
        matrix += count


def subtract_from_rows(amounts: Pointer[Any], matrix: Row, rows: int, count: int) -> None:
    for row in range(rows):
        amount = amounts[row]
        for index in range(count):
            matrix[index] -= amount
        matrix += count


def divide_by_total(matrix: Row, rows: int, count: int) -> None:
    for _ in range(rows):
        scale = ONE / like(matrix[0], float_total(matrix, count))
        for index in range(count):
            matrix[index] *= scale
        matrix += count


def cumulative_shares(out: Pointer[Any], matrix: Row, rows: int, count: int) -> None:
    """Write each row's running sums over its total, rounded at each step as torch's sampler rounds them."""
    for _ in range(rows):
        total = like(matrix[0], 0)
        for index in range(count):
            total = out[index] = total + matrix[index]
        for index in range(count):
            out[index] /= total
        out[count - 1] = 1
        out += count
        matrix += count


@functools.lru_cache(maxsize=None, typed=True)
def scan_kernel(combine: Callable[[Any, Any], Any], start: Any) -> Callable[..., None]:
    """Return a loop that writes running totals, kept in the type of `start`."""

    def scan_rows(out: Pointer[Any], matrix: Row, rows: int, count: int) -> None:
        for _ in range(rows):
            total = start
            for index in range(count):
                total = out[index] = combine(total, like(start, matrix[index]))
            out += count
            matrix += count

    return scan_rows
