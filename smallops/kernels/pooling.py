"""Pooling over the last two dimensions of dense planes."""

from typing import Any

from smallops.kernels.floats import INF
from smallops.native.primitives import like
from smallops.native.structs import Pointer

Axis = tuple[int, int, int, int, int, int]  # the sizes of the input, the output and a window; stride, padding, dilation


def _window(axis: Axis, place: int) -> tuple[int, int]:
    """Return the first position of a window that is not padding, and the end of those."""
    size, _, width, stride, padding, dilation = axis
    start = place * stride - padding
    end = min(start + (width - 1) * dilation + 1, size)
    while start < 0:
        start += dilation
    return start, end


def max_pool(
    out: Pointer[Any], indices: Pointer[int], source: Pointer[Any], planes: int, rows: Axis, columns: Axis
) -> None:
    """As in torch, the first of equal elements wins, but the last NaN."""
    for _ in range(planes):
        for row in range(rows[1]):
            top, bottom = _window(rows, row)
            for column in range(columns[1]):
                left, right = _window(columns, column)
                best, found, y = like(source[0], -INF), top * columns[0] + left, top
                while y < bottom:
                    at, end = y * columns[0] + left, y * columns[0] + right
                    while at < end:
                        best, found = _better(best, found, source[at], at)
                        at += columns[5]
                    y += rows[5]
                out[column], indices[column] = best, found
            out, indices = out + columns[1], indices + columns[1]
        source += rows[0] * columns[0]


def max_pool_halving(
    out: Pointer[Any], indices: Pointer[int], source: Pointer[Any], planes: int, rows: Axis, columns: Axis
) -> None:
    """`max_pool` for the usual windows of two by two that do not overlap, in a form that vectorises."""
    width = columns[0]
    for _ in range(planes):
        for row in range(rows[1]):
            start = 2 * row * width
            upper, lower = source + start, source + (start + width)
            for column in range(columns[1]):
                best, found = _better(upper[2 * column], 0, upper[2 * column + 1], 1)
                best, found = _better(best, found, lower[2 * column], width)
                best, found = _better(best, found, lower[2 * column + 1], width + 1)
                out[column], indices[column] = best, start + 2 * column + found
            out, indices = out + columns[1], indices + columns[1]
        source += rows[0] * width


def _better(best: Any, found: int, value: Any, at: int) -> tuple[Any, int]:
    better = (value > best) | (value != value)
    return value if better else best, at if better else found


def average_pool(
    out: Pointer[Any], source: Pointer[Any], planes: int, rows: Axis, columns: Axis, counts_padding: int
) -> None:
    for _ in range(planes):
        for row in range(rows[1]):
            top, bottom = _window(rows, row)
            for column in range(columns[1]):
                left, right = _window(columns, column)
                total = like(source[0], 0)
                for y in range(top, bottom):
                    for x in range(left, right):
                        total += source[y * columns[0] + x]
                count = (
                    _padded(rows, row) * _padded(columns, column) if counts_padding else (bottom - top) * (right - left)
                )
                out[column] = total / like(total, count)
            out += columns[1]
        source += rows[0] * columns[0]


def _padded(axis: Axis, place: int) -> int:
    size, _, width, stride, padding, _ = axis
    return min(width, size + 2 * padding - place * stride)
