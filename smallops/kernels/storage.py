"""Rings of rows, and the sum tree over them.

In a tree with `leaves` leaves, node 1 is the root, node n has the children 2n and 2n + 1, and row r
is node `leaves` + r. A parent is always summed afresh from its children, so no error builds up.
"""

import functools
from collections.abc import Callable
from typing import Any

from smallops.compiler.primitives import prefetch
from smallops.compiler.structs import Pointer
from smallops.kernels.floats import libm_pow
from smallops.native.abi.plan import DECLINED, DONE

SKIPPED = -1  # the row of a transition that is not stored
_SHORT_ROW = 8


def assign_rows(rows: Pointer[int], added: Pointer[int], kept: Pointer[bool], count: int, capacity: int) -> None:
    """Give each kept transition the ring's next row, and count it as added."""
    total = added[0]
    row = total % capacity
    for at in range(count):
        rows[at] = row if kept[at] else SKIPPED
        if kept[at]:
            total += 1
            row = row + 1 if row + 1 < capacity else 0
    added[0] = total


def put_kernel(width: int) -> Callable[..., None]:
    """Return a loop that copies values into rows. Each short width has its own, with no set-up for vectors."""
    return _put_kernel(width if width <= _SHORT_ROW else 0)


@functools.cache
def _put_kernel(known_width: int) -> Callable[..., None]:
    def put_rows(storage: Pointer[Any], values: Pointer[Any], rows: Pointer[int], count: int, width: int) -> None:
        width = known_width if known_width else width
        for at in range(count):
            if rows[at] != SKIPPED:
                target = storage + rows[at] * width
                source = values + at * width
                for column in range(width):
                    target[column] = source[column]

    return put_rows


def take_kernel(width: int) -> Callable[..., None]:
    """Return a loop that copies chosen rows. Each short width has its own, whose cache misses overlap."""
    return _take_kernel(width if width <= _SHORT_ROW else 0)


@functools.cache
def _take_kernel(known_width: int) -> Callable[..., None]:
    def take_rows(out: Pointer[Any], storage: Pointer[Any], rows: Pointer[int], count: int, width: int) -> None:
        width = known_width if known_width else width
        for at in range(count):
            target = out + at * width
            source = storage + rows[at] * width
            for column in range(width):
                target[column] = source[column]

    return take_rows


def set_leaves(
    tree: Pointer[float], leaves: int, rows: Pointer[int], values: Pointer[float], value_step: int, count: int
) -> None:
    for at in range(count):
        if rows[at] != SKIPPED:
            tree[leaves + rows[at]] = values[at * value_step]
    level = 1
    while leaves >> level:  # a level at a time, so that the rows' cache misses overlap
        for at in range(count):
            if rows[at] != SKIPPED:
                node = (leaves + rows[at]) >> level
                tree[node] = tree[2 * node] + tree[2 * node + 1]
        level += 1


def raise_priorities(
    out: Pointer[float], priorities: Pointer[Any], alpha: Pointer[float], count: int, limit: float
) -> int:
    """Write each priority to the power `alpha`. Decline unless all lie between zero and the limit."""
    for at in range(count):
        priority = priorities[at] + 0.0
        if not 0 <= priority <= limit:
            return DECLINED
        out[at] = libm_pow(priority, alpha[0]) if priority > 0 else 0.0
    return DONE


def raise_ceiling(ceiling: Pointer[float], values: Pointer[float], count: int) -> None:
    for at in range(count):
        ceiling[0] = max(ceiling[0], values[at])


def find_rows(
    rows: Pointer[int], shares: Pointer[float], tree: Pointer[float], leaves: int, count: int, capacity: int
) -> None:
    """Find the row at each share of the total. However sums were rounded, an empty branch is never entered."""
    for at in range(count):
        shares[at] *= tree[1]
        rows[at] = 1
    level = 1
    while leaves >> level:
        for at in range(count):
            left = tree[2 * rows[at]]
            right = tree[2 * rows[at] + 1]
            turn = (shares[at] >= left) & (right > 0)
            rows[at], shares[at] = 2 * rows[at] + turn, shares[at] - left * turn
            prefetch(tree + 2 * rows[at])
        level += 1
    for at in range(count):
        rows[at] = min(rows[at] - leaves, capacity - 1)


def importance_weights(
    out: Pointer[Any], leaves: Pointer[float], rows: Pointer[int], beta: Pointer[float], count: int
) -> None:
    least = leaves[rows[0]]
    for at in range(count):
        least = min(least, leaves[rows[at]])
    for at in range(count):
        out[at] = libm_pow(least / leaves[rows[at]], beta[0])
