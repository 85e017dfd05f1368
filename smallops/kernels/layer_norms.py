"""Layer normalisation of dense rows, in both directions. Each row is finished while it is in the cache.

Short sums are in the elements' own precision, which is twice as quick, and the sums of those in float64.
Where a sum is not finite, the kernels decline: which elements then come out as NaN depends on the order of the terms.
"""

from typing import Any

from smallops.compiler.primitives import add_in_any_order, like
from smallops.compiler.structs import Pointer
from smallops.kernels.floats import multiply_add, sqrt
from smallops.kernels.rows import BLOCK, Row
from smallops.native.abi.plan import DECLINED, DONE

Pair = tuple[Row, Row]
_ROW_BLOCK = 16  # rows whose gradients are summed before they are added to the float64 totals


def forward(out: Row, moments: Pair, x: Row, factors: Pair, sizes: tuple[int, int], epsilon: Pointer[float]) -> int:
    means, scales = moments
    weights, biases = factors
    rows, count = sizes
    for row in range(rows):
        # Summing distances from the first element gives a constant row its exact mean, and no variance.
        mean = like(x[0], x[0] + _total_from(x, count, x[0], False) / count)
        scale = like(mean, 1.0 / sqrt(like(mean, _total_from(x, count, mean, True) / count) + epsilon[0]))
        if mean - mean + (scale - scale) != 0 or scale == 0:  # a zero means that the variance has overflowed
            return DECLINED
        means[row] = mean
        scales[row] = scale
        for at in range(count):
            out[at] = multiply_add((x[at] - mean) * scale, weights[at], biases[at])
        out += count
        x += count
    return DONE


def _total_from(x: Row, count: int, origin: Any, squares: bool) -> float:
    total = 0.0
    for start in range(0, count, BLOCK):
        block = x + start
        part = like(origin, 0)
        for at in range(min(count - start, BLOCK)):
            distance = block[at] - origin
            part = add_in_any_order(part, distance * distance if squares else distance)
        total += part
    return total


def backward(
    out: Row, totals: Pair, parts: Pair, given: tuple[Row, Row, Row], moments: Pair, sizes: tuple[int, int]
) -> int:
    """Write the input's gradient to `out`, and the weights' and biases' to `totals`. `parts` is two scratch rows."""
    grad, x, weights = given
    rows, count = sizes
    of_weights, of_biases = parts
    for at in range(count):
        totals[0][at] = totals[1][at] = of_weights[at] = of_biases[at] = 0
    for row in range(rows):
        mean = moments[0][row]
        scale = moments[1][row]
        total = 0.0
        moment = 0.0
        for start in range(0, count, BLOCK):
            plain = weighted = like(mean, 0)
            for at in range(start, min(count, start + BLOCK)):
                scaled = grad[at] * weights[at]
                plain = add_in_any_order(plain, scaled)
                weighted = add_in_any_order(weighted, scaled * (x[at] - mean))
            total += plain
            moment += weighted
        shift = like(mean, total / count)
        slope = like(mean, moment / count * scale)
        if shift - shift + (slope - slope) != 0:
            return DECLINED
        for at in range(count):
            standard = (x[at] - mean) * scale
            through = grad[at]
            out[at] = (through * weights[at] - multiply_add(standard, slope, shift)) * scale
            of_weights[at] += through * standard
            of_biases[at] += through
        if row % _ROW_BLOCK == _ROW_BLOCK - 1 or row == rows - 1:
            for at in range(count):
                totals[0][at] += of_weights[at]
                totals[1][at] += of_biases[at]
                of_weights[at] = of_biases[at] = 0
        out += count
        grad += count
        x += count
    return DONE
