"""Recurrences over time, on dense rollouts whose consecutive steps lie `width` elements apart.

`goes_on` says whether a step's episode goes on in the next row. It is false at the last step.
"""

from typing import Any

from smallops.compiler.primitives import like
from smallops.compiler.structs import Pointer


def accumulate(
    totals: Pointer[Any], decays: Pointer[Any], decay_step: int, goes_on: Pointer[bool], count: int, width: int
) -> None:
    """Add to each step its decay times the next step's total. `decay_step` is 0 for one decay, else 1."""
    zero = like(totals[0], 0)
    if width == 1:  # the total can then stay in a register
        total = zero
        for at in range(count - 1, -1, -1):
            total = totals[at] = totals[at] + decays[at * decay_step] * (total if goes_on[at] else zero)
    elif width < 8:
        for at in range(count - width - 1, -1, -1):
            later = totals[at + width]
            totals[at] += decays[at * decay_step] * (later if goes_on[at] else zero)
    else:
        for start in range(count - 2 * width, -1, -width):
            row = totals + start
            next_row = totals + (start + width)
            flags = goes_on + start
            row_decays = decays + start * decay_step
            decay = decays[0]
            for at in range(width):
                later = next_row[at]
                row[at] += (row_decays[at] if decay_step else decay) * (later if flags[at] else zero)


def lengthen(
    returns: Pointer[Any],
    rewards: Pointer[Any],
    gamma: Pointer[Any],
    goes_on: Pointer[bool],
    count: int,
    width: int,
    times: int,
) -> None:
    """Turn k-step returns into (k + `times`)-step returns."""
    discount = gamma[0]
    later = returns + width
    for _ in range(times):
        for at in range(count - width):
            longer = rewards[at] + discount * later[at]
            same = returns[at]
            returns[at] = longer if goes_on[at] else same
