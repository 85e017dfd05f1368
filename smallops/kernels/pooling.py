"""Pooling over the last two dimensions of dense planes."""

from typing import Any

from smallops.compiler.primitives import like
from smallops.compiler.structs import Pointer
from smallops.kernels.floats import INF

Axis = tuple[int, int, int, int, int, int]  # the sizes of the input, the output and a window; stride, padding, dilation


def _window(axis: Axis, index: int) -> tuple[int, int]:
    """Return the start and the end of a window along an axis, leaving out the padding."""
    size, _, width, stride, padding, dilation = axis
    start = index * stride - padding
    end = min(start + (width - 1) * dilation + 1, size)
    while start < 0:
        start += dilation
    return start, end


def max_pool(
    out: Pointer[Any], indices: Pointer[int], source: Pointer[Any], planes: int, rows: Axis, columns: Axis
) -> None:
    """Write each window's greatest element and its index. As in torch, that is the first of a tie, or the last NaN."""
    for _ in range(planes):
        for row in range(rows[1]):
            top, bottom = _window(rows, row)
            for column in range(columns[1]):
                left, right = _window(columns, column)
                best = like(source[0], -INF)
                found = top * columns[0] + left
                y = top
                while y < bottom:
                    at, end = y * columns[0] + left, y * columns[0] + right
                    while at < end:
                        best, found = _better(best, found, source[at], at)
                        at += columns[5]
                    y += rows[5]
                out[column] = best
                indices[column] = found
            out += columns[1]
            indices += columns[1]
        source += rows[0] * columns[0]


def max_pool_halving(
    out: Pointer[Any], indices: Pointer[int], source: Pointer[Any], planes: int, rows: Axis, columns: Axis
) -> None:
    """`max_pool` for the usual windows of two by two that do not overlap, with no branch to mispredict."""
    width = columns[0]
    size = rows[1] * columns[1]
    for _ in range(planes):
        to = 0
        has_nan = False
        for row in range(rows[1]):
            at = 2 * row * width
            for _ in range(columns[1]):
                a = source[at]
                b = source[at + 1]
                c = source[at + width]
                d = source[at + width + 1]
                best = out[to] = max(max(a, b), max(c, d))
                indices[to] = at + (a < best) * (1 + (b < best) * (width - 1 + (c < best)))
                has_nan |= (a != a) | (b != b) | (c != c) | (d != d)
                at += 2
                to += 1
        if has_nan:
            max_pool(out, indices, source, 1, rows, columns)
        out += size
        indices += size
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


def _padded(axis: Axis, index: int) -> int:
    size, _, width, stride, padding, _ = axis
    return min(width, size + 2 * padding - index * stride)
