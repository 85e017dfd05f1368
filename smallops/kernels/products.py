"""Matrix products, blocked so that their sums stay in vector registers.

Each fills a dense `out` with a product for each point of the `batch` grid. At an edge, a block
repeats the last row instead of needing code of its own. A matrix is a pointer and its strides.
"""

from typing import Any

from smallops.kernels.loops import offsets
from smallops.native.primitives import add_product, broadcast_lanes, lane_count, load_lanes, store_lanes, sum_lanes
from smallops.native.structs import Pointer

Matrix = tuple[Pointer[Any], int, int]
Sizes = tuple[int, int, int]  # the rows, the columns, and the terms in each sum


def by_dots(out: Pointer[Any], left: Matrix, right: Matrix, batch: Pointer[int], sizes: Sizes) -> None:
    """For rows of `left` and columns of `right` that are contiguous, as in a linear layer."""
    rows, columns, terms = sizes
    for point in range(batch[0]):
        left_start, right_start = offsets(batch, point)
        for row in range(rows):
            a, b = left[0] + (left_start + row * left[1]), right[0] + right_start
            column = 0
            while column < columns:
                j1, j2, j3 = min(column + 1, columns - 1), min(column + 2, columns - 1), min(column + 3, columns - 1)
                sums = _four_dots(
                    a, (b + column * right[2], b + j1 * right[2], b + j2 * right[2], b + j3 * right[2]), terms
                )
                out[column], out[j1], out[j2], out[j3] = sums
                column += 4
            out += columns


def _four_dots(a: Pointer[Any], b: tuple[Any, Any, Any, Any], terms: int) -> tuple[Any, ...]:
    width, zero = lane_count(a), load_lanes(a, 0)
    sums, done = (zero, zero, zero, zero), 0
    while done + width <= terms:
        sums = _add_products(sums, load_lanes(a + done, width), b, done, width)
        done += width
    if done < terms:
        rest = terms - done
        sums = _add_products(sums, load_lanes(a + done, rest), b, done, rest)
    return sum_lanes(sums[0]), sum_lanes(sums[1]), sum_lanes(sums[2]), sum_lanes(sums[3])


def _add_products(sums: Any, factor: Any, b: Any, at: int, count: int) -> tuple[Any, Any, Any, Any]:
    return (
        add_product(sums[0], factor, load_lanes(b[0] + at, count)),
        add_product(sums[1], factor, load_lanes(b[1] + at, count)),
        add_product(sums[2], factor, load_lanes(b[2] + at, count)),
        add_product(sums[3], factor, load_lanes(b[3] + at, count)),
    )


def by_rows(out: Pointer[Any], left: Matrix, right: Matrix, batch: Pointer[int], sizes: Sizes) -> None:
    """For rows of `right` that are contiguous. A block is four rows by two vectors."""
    rows, columns, terms = sizes
    width = lane_count(out)
    for point in range(batch[0]):
        left_start, right_start = offsets(batch, point)
        row = 0
        while row < rows:
            block = (row, min(row + 1, rows - 1), min(row + 2, rows - 1), min(row + 3, rows - 1))
            a, b = (left[0] + left_start, left[1], left[2]), right[0] + right_start
            column = 0
            while column + 2 * width <= columns:
                _block(out + column, columns, a, block, (b + column, right[1]), terms, (width, width))
                column += 2 * width
            if column < columns:
                counts = (columns - column, columns - column - width)
                _block(out + column, columns, a, block, (b + column, right[1]), terms, counts)
            row += 4
        out += rows * columns


def _block(out: Pointer[Any], columns: int, a: Matrix, rows: Any, b: Any, terms: int, counts: tuple[int, int]) -> None:
    width, zero = lane_count(out), load_lanes(out, 0)
    first = second = third = fourth = (zero, zero)
    for term in range(terms):
        factors, b_row = a[0] + term * a[2], b[0] + term * b[1]
        lanes = load_lanes(b_row, counts[0]), load_lanes(b_row + width, counts[1])
        first = _add_scaled(first, factors + rows[0] * a[1], lanes)
        second = _add_scaled(second, factors + rows[1] * a[1], lanes)
        third = _add_scaled(third, factors + rows[2] * a[1], lanes)
        fourth = _add_scaled(fourth, factors + rows[3] * a[1], lanes)
    _store(out + rows[0] * columns, counts, first)
    _store(out + rows[1] * columns, counts, second)
    _store(out + rows[2] * columns, counts, third)
    _store(out + rows[3] * columns, counts, fourth)


def _add_scaled(sums: Any, factor: Pointer[Any], lanes: Any) -> tuple[Any, Any]:
    scale = broadcast_lanes(factor)
    return add_product(sums[0], scale, lanes[0]), add_product(sums[1], scale, lanes[1])


def _store(out: Pointer[Any], counts: tuple[int, int], sums: Any) -> None:
    store_lanes(out, counts[0], sums[0])
    if counts[1] > 0:
        store_lanes(out + lane_count(out), counts[1], sums[1])
