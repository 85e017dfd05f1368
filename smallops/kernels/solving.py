"""Factorisations and triangular systems, on batches of small dense matrices of float64.

Whether torch takes a matrix for singular depends on its rounding. So these decline any pivot that is close to zero.
"""

from smallops.compiler.structs import Pointer
from smallops.kernels.floats import fabs, sqrt
from smallops.native.abi.plan import DECLINED, DONE

Matrices = Pointer[float]


def factor_lu(a: Matrices, pivots: Pointer[int], floors: Matrices, count: int, side: int, tolerance: float) -> int:
    """Replace each matrix by its LU factors. As in LAPACK, the `pivots` number the rows from 1.

    It declines at a small pivot. So it does for an infinity, which raises its row's floor, and a NaN, which spreads.
    """
    for _ in range(count):
        for row in range(side):
            floors[row] = 0
            for column in range(side):
                floors[row] = max(floors[row], fabs(a[row * side + column]) * tolerance)
        for step in range(side):
            best = step
            for row in range(step + 1, side):
                best = row if fabs(a[row * side + step]) > fabs(a[best * side + step]) else best
            top = a + step * side
            _swap(top, a + best * side, side)
            if not floors[best] < fabs(top[step]):
                return DECLINED
            pivots[step] = best + 1
            floors[best] = floors[step]
            for row in range(step + 1, side):
                line = a + row * side
                line[step] /= top[step]
                _subtract(line + (step + 1), line[step], top + (step + 1), side - step - 1)
        a += side * side
        pivots += side
    return DONE


def factor_cholesky(a: Matrices, count: int, side: int, tolerance: float) -> int:
    """Replace each matrix by its lower Cholesky factor. Only the lower triangle is read."""
    for _ in range(count):
        for row in range(side):
            line = a + row * side
            for column in range(row + 1):
                rest = line[column]
                other = a + column * side
                for at in range(column):
                    rest -= line[at] * other[at]
                if column == row and not rest > fabs(line[row]) * tolerance:
                    return DECLINED
                line[column] = sqrt(rest) if column == row else rest / other[column]
            for column in range(row + 1, side):
                line[column] = 0
        a += side * side
    return DONE


def substitute(
    x: Matrices, triangle: tuple[Matrices, int, int], sizes: tuple[int, int, int], is_upper: int, is_unit: int
) -> None:
    """Solve triangular systems in place. The right-hand sides are the columns of `x`."""
    t, down, across = triangle
    count, side, columns = sizes
    for _ in range(count):
        for step in range(side):
            row = side - 1 - step if is_upper else step
            line = x + row * columns
            first = row + 1 if is_upper else 0
            for known in range(first, first + step):
                _subtract(line, t[row * down + known * across], x + known * columns, columns)
            for column in range(0 if is_unit else columns):
                line[column] /= t[row * (down + across)]
        x += side * columns
        t += side * side


def exchange_rows(x: Matrices, pivots: Pointer[int], sizes: tuple[int, int, int], backwards: int) -> int:
    count, side, columns = sizes
    for _ in range(count):
        for step in range(side):
            row = side - 1 - step if backwards else step
            if not 1 <= pivots[row] <= side:
                return DECLINED
            _swap(x + row * columns, x + (pivots[row] - 1) * columns, columns)
        x += side * columns
        pivots += side
    return DONE


def _subtract(line: Matrices, factor: float, other: Matrices, count: int) -> None:
    for at in range(count):
        line[at] -= factor * other[at]


def _swap(a: Matrices, b: Matrices, count: int) -> None:
    for at in range(count):
        a[at], b[at] = b[at], a[at]
