"""Running statistics. `kept` flags the rows that count."""

from typing import Any

import numpy as np

from smallops.compiler.primitives import add_in_any_order
from smallops.compiler.structs import Pointer
from smallops.kernels.arithmetic import is_finite
from smallops.kernels.floats import sqrt
from smallops.native.abi.plan import DECLINED, DONE

Moments = tuple[Pointer[float], Pointer[float], Pointer[int]]  # means, variances, and the number of samples
Episodes = tuple[Pointer[float], Pointer[int]]  # returns and lengths


def column_moments(moments: Moments, matrix: Pointer[Any], kept: Pointer[bool], rows: int, width: int) -> None:
    means, variances, count = moments
    if width == 1:
        means[0], variances[0], count[0] = _moments_of_one_column(matrix, kept, rows)
        return
    for column in range(width):
        means[column] = variances[column] = 0.0
    found = 0
    for row in range(rows):
        if kept[row]:
            found += 1
            for column in range(width):
                means[column] += matrix[row * width + column]
    for column in range(width):
        means[column] /= max(found, 1)
    for row in range(rows):
        if kept[row]:
            for column in range(width):
                distance = matrix[row * width + column] - means[column]
                variances[column] += distance * distance
    for column in range(width):
        variances[column] /= max(found, 1)
    count[0] = found


def _moments_of_one_column(values: Pointer[Any], kept: Pointer[bool], rows: int) -> tuple[float, float, int]:
    """Return what `column_moments` writes. Sums that stay in registers are several times as quick."""
    found = 0
    total = 0.0
    for row in range(rows):
        if kept[row]:
            found += 1
            total += values[row]
    mean = total / max(found, 1)
    spread = 0.0
    for row in range(rows):
        if kept[row]:
            distance = values[row] - mean
            spread += distance * distance
    return mean, spread / max(found, 1), found


def merge_moments(added: Moments, held: Moments, width: int) -> int:
    """Replace the added moments by those of all the samples. Decline unless they are finite."""
    means, variances, count = held
    added_means, added_variances, added_count = added
    total = count[0] + added_count[0]
    finite = True
    share = added_count[0] / max(total, 1)
    rest = count[0] / total if total else 1.0
    for column in range(width):
        shift = added_means[column] - means[column]
        variance = variances[column] * rest + added_variances[column] * share + shift * share * (shift * rest)
        added_means[column] = means[column] + shift * share
        added_variances[column] = variance
        finite &= is_finite(variance)
    added_count[0] = total
    return DONE if finite else DECLINED


def copy_moments(target: Moments, source: Moments, width: int) -> None:
    for column in range(width):
        target[0][column], target[1][column] = source[0][column], source[1][column]
    target[2][0] = source[2][0]


def standardise_kept(
    out: Pointer[Any], values: Pointer[Any], kept: Pointer[bool], count: int, epsilon: Pointer[float]
) -> None:
    """Subtract the mean, and divide by the unbiased deviation plus epsilon. What is not kept becomes zero."""
    found = 0
    total = 0.0
    spread = 0.0
    for at in range(count):
        value = np.float64(values[at])
        found += kept[at]
        total = add_in_any_order(total, value if kept[at] else 0.0)
    mean = total / max(found, 1)
    for at in range(count):
        distance = values[at] - mean
        spread = add_in_any_order(spread, distance * distance if kept[at] else 0.0)
    scale = 1.0 / (sqrt(spread / max(found - 1, 1)) + epsilon[0])
    for at in range(count):
        standard = (values[at] - mean) * scale
        out[at] = standard if kept[at] else 0.0


def track_episodes(
    ended_now: Pointer[int],
    running: Episodes,
    finished: Episodes,
    episodes: Pointer[int],
    rewards: Pointer[Any],
    ended: Pointer[bool],
    kept: Pointer[bool],
    count: int,
    window: int,
) -> None:
    """Add a step to the running episodes, and move those that end to the ring of finished ones."""
    returns, lengths = running
    finished_returns, finished_lengths = finished
    before = episodes[0]
    for at in range(count):
        if kept[at]:
            returns[at] += rewards[at]
            lengths[at] += 1
            if ended[at]:
                index = episodes[0] % window
                finished_returns[index], finished_lengths[index] = returns[at], lengths[at]
                returns[at] = 0.0
                lengths[at] = 0
                episodes[0] += 1
    ended_now[0] = episodes[0] - before
