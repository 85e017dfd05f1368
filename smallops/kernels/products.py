"""Matrix products that read their operands where they lie: those of few rows or columns, and of integers.

Each fills the dense rows of `out` with one product, and `batched` repeats that over a grid. At an edge, a block
repeats the last row or column instead of needing code of its own. A matrix is a pointer and its strides.
"""

import functools
from collections.abc import Callable
from typing import Any

from smallops.compiler.primitives import add_product, broadcast_lanes, lane_count, load_lanes, store_lanes, store_sums
from smallops.compiler.structs import Pointer
from smallops.kernels.loops import offsets

Matrix = tuple[Pointer[Any], int, int]
Rows = tuple[Pointer[Any], int]  # dense rows, and the stride between them
Sizes = tuple[int, int, int]  # the rows, the columns, and the terms in each sum
Batch = tuple[Pointer[int], int, int, int]  # a grid, its first point to do, how many, and the stride of the results


@functools.cache
def batched(product: Callable[..., None]) -> Callable[..., None]:
    def products(out: Rows, left: Matrix, right: Matrix, batch: Batch, sizes: Sizes) -> None:
        grid, first, count, out_stride = batch
        for point in range(first, first + count):
            a, b = offsets(grid, point)
            to = out[0] + point * out_stride
            product(to, out[1], (left[0] + a, left[1], left[2]), (right[0] + b, right[1], right[2]), sizes)

    return products


def by_dots(out: Pointer[Any], stride: int, left: Matrix, right: Matrix, sizes: Sizes) -> None:
    """Multiply by dot products, in blocks of 3 rows by 4 columns. `left`'s rows and `right`'s columns must be dense."""
    rows, columns, terms = sizes
    width = lane_count(out)
    zero = load_lanes(out, 0)
    for row in range(0, rows, 3):
        a = _four(left[0], left[1], row, rows)
        to = _four(out, stride, row, rows)
        for column in range(0, columns, 4):
            b = _four(right[0], right[2], column, columns)
            none = (zero, zero, zero, zero)
            sums = (none, none, none)
            done = 0
            while done + width <= terms:
                sums = _add_dots(sums, a, b, done, width)
                done += width
            if done < terms:
                sums = _add_dots(sums, a, b, done, terms - done)
            store_sums(to[0] + column, columns - column, sums[0])
            store_sums(to[1] + column, columns - column, sums[1])
            store_sums(to[2] + column, columns - column, sums[2])


def by_dots_row_by_row(out: Pointer[Any], stride: int, left: Matrix, right: Matrix, sizes: Sizes) -> None:
    """Multiply as `by_dots` does, in blocks of one row."""
    rows, columns, terms = sizes
    width = lane_count(out)
    zero = load_lanes(out, 0)
    for row in range(rows):
        a = left[0] + row * left[1]
        column = 0
        while column < columns:
            b = _four(right[0], right[2], column, columns)
            sums = (zero, zero, zero, zero)
            done = 0
            while done + width <= terms:
                sums = _add_products(sums, load_lanes(a + done, width), b, done, width)
                done += width
            if done < terms:
                sums = _add_products(sums, load_lanes(a + done, terms - done), b, done, terms - done)
            store_sums(out + (row * stride + column), columns - column, sums)
            column += 4


def _four(start: Pointer[Any], stride: int, first: int, count: int) -> tuple[Any, Any, Any, Any]:
    """Return pointers to four rows or columns, from `first` on. Any beyond `count` repeat the last."""
    last = count - 1
    second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    return start + min(first, last) * stride, start + second * stride, start + third * stride, start + fourth * stride


def _add_dots(sums: Any, a: Any, b: Any, at: int, count: int) -> tuple[Any, Any, Any]:
    return (
        _add_products(sums[0], load_lanes(a[0] + at, count), b, at, count),
        _add_products(sums[1], load_lanes(a[1] + at, count), b, at, count),
        _add_products(sums[2], load_lanes(a[2] + at, count), b, at, count),
    )


def _add_products(sums: Any, factor: Any, b: Any, at: int, count: int) -> tuple[Any, Any, Any, Any]:
    return (
        add_product(sums[0], factor, load_lanes(b[0] + at, count)),
        add_product(sums[1], factor, load_lanes(b[1] + at, count)),
        add_product(sums[2], factor, load_lanes(b[2] + at, count)),
        add_product(sums[3], factor, load_lanes(b[3] + at, count)),
    )


def by_rows(out: Pointer[Any], stride: int, left: Matrix, right: Matrix, sizes: Sizes) -> None:
    """Multiply by adding scaled rows of `right` to the result, four at a time. Those rows must be dense."""
    rows, columns, terms = sizes
    width = lane_count(out)
    zero = load_lanes(out, 0)
    for term in range(0, terms, 4):  # outermost, so that `right` is read once
        b = _four(right[0], right[1], term, terms)
        for row in range(rows):
            a = _four(left[0] + row * left[1], left[2], term, terms)
            factors = (broadcast_lanes(a[0]), broadcast_lanes(a[1]), broadcast_lanes(a[2]), broadcast_lanes(a[3]))
            to = out + row * stride
            column = 0
            while column + width <= columns:
                before = load_lanes(to + column, width) if term else zero
                store_lanes(to + column, width, _add_terms(before, factors, b, column, width, terms - term))
                column += width
            if column < columns:
                rest = columns - column
                before = load_lanes(to + column, rest) if term else zero
                store_lanes(to + column, rest, _add_terms(before, factors, b, column, rest, terms - term))


def _add_terms(total: Any, factors: Any, b: Any, at: int, count: int, terms: int) -> Any:
    total = add_product(total, factors[0], load_lanes(b[0] + at, count))
    total = add_product(total, factors[1], load_lanes(b[1] + at, count)) if terms > 1 else total
    total = add_product(total, factors[2], load_lanes(b[2] + at, count)) if terms > 2 else total
    return add_product(total, factors[3], load_lanes(b[3] + at, count)) if terms > 3 else total
