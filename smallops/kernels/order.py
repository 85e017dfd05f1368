"""Kernels that compare: extremes, medians, sorting and searching.

Most work on *keys*: integers in the order of the elements, with NaN greatest. Integers compare
quickly and vectorise, where floats would need a test for NaN at every step.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from smallops.compiler.primitives import (
    add_in_any_order,
    broadcast_lanes,
    count_if_less,
    lane_count,
    like,
    load_lanes,
    store_lanes,
    to_bits,
)
from smallops.compiler.structs import Pointer
from smallops.kernels.floats import ZERO, fabs
from smallops.native.abi.plan import DECLINED, DONE

Row = Pointer[Any]
Key = Callable[[Any], Any]

FEW_BOUNDS = 32  # up to so many, comparing with every bound vectorises and beats bisecting


def ordered_bits(x: Any) -> Any:
    """Return an integer of the float's width, such that integers compare as their floats do."""
    bits = to_bits(x)
    return like(bits, ~to_bits(fabs(x))) if bits < 0 else bits


def float_key(x: Any) -> Any:
    key = ordered_bits(x + ZERO)  # the sum turns -0 into 0
    return key if x == x else like(key, ~to_bits(-like(x, 0)))


def int32_key(x: Any) -> Any:
    return np.int32(x)


@functools.cache
def falling(key: Key, nan_greatest: bool) -> Key:
    """Return a key for the opposite order, in which NaN is least unless it is to stay greatest."""

    def falling_key(x: Any) -> Any:
        rising = key(x)
        return rising if nan_greatest and x != x else like(rising, ~rising)

    return falling_key


@functools.cache
def first_greatest(key: Key) -> Callable[[Row, int], int]:
    """Return a function that finds the first element of a row with the greatest key."""

    def index_of_greatest(row: Row, count: int) -> int:
        best = key(row[0])
        for index in range(count):
            best = max(best, key(row[index]))
        first = np.int32(count)
        for index in range(count):  # no early exit, so that it vectorises
            first = min(first, np.int32(index if key(row[index]) == best else count))
        return int(first)

    return index_of_greatest


def values_at(out: Pointer[Any], matrix: Row, indices: Pointer[int], rows: int, count: int, picked: int) -> None:
    """Fetch the `picked` elements of each row that the indices name."""
    for _ in range(rows):
        for at in range(picked):
            out[at] = matrix[indices[at]]
        out += picked
        matrix += count
        indices += picked


def _count_below(keys: Row, count: int, bound: int) -> int:
    below = np.int32(0)
    for index in range(count):
        below = add_in_any_order(below, keys[index] < bound)
    return int(below)


def _least_from(keys: Row, count: int, bound: Any, ceiling: Any) -> Any:
    least = ceiling
    for index in range(count):
        key = like(bound, keys[index])
        least = min(least, key if key >= bound else ceiling)
    return least


def sort_indices(
    indices: Pointer[int], keys: Row, ranks: Row, ties: Pointer[int], sizes: tuple[int, int], stable: int
) -> int:
    """Sort by counting the keys below each: quadratic, but vectorised. Decline on a tie, unless stable."""
    rows, count = sizes
    width = lane_count(keys)
    for _ in range(rows):
        for index in range(count):
            ties[index] = 0
        start = 0
        while start < count:
            block = min(count - start, 4 * width)
            _rank_block(ranks, keys + start, block, keys, count)
            for index in range(block):
                rank = ranks[index]
                if ties[rank] and not stable:
                    return DECLINED
                indices[rank + ties[rank]] = start + index
                ties[rank] += 1
            start += block
        indices += count
        keys += count
    return DONE


def _rank_block(ranks: Row, block: Row, size: int, keys: Row, count: int) -> None:
    """Count the keys below each of up to four vectors of keys. `ranks` has room for four whole ones."""
    width = lane_count(keys)
    a = load_lanes(block, size)
    b = load_lanes(block + width, size - width)
    c = load_lanes(block + 2 * width, size - 2 * width)
    d = load_lanes(block + 3 * width, size - 3 * width)
    below_a = below_b = below_c = below_d = load_lanes(block, 0)
    for index in range(count):
        key = broadcast_lanes(keys + index)
        below_a, below_b = count_if_less(below_a, key, a), count_if_less(below_b, key, b)
        below_c, below_d = count_if_less(below_c, key, c), count_if_less(below_d, key, d)
    store_lanes(ranks, width, below_a)
    store_lanes(ranks + width, width, below_b)
    store_lanes(ranks + 2 * width, width, below_c)
    store_lanes(ranks + 3 * width, width, below_d)


def tag_with_indices(out: Pointer[int], keys: Row, rows: int, count: int) -> None:
    """Pack each 32-bit key and its index into a word, with the key on top. Any sort of those words is stable."""
    for _ in range(rows):
        for index in range(count):
            out[index] = keys[index] << 32 | index
        out += count
        keys += count


def tags_differ(a: int, b: int) -> bool:
    return a >> 32 != b >> 32


def index_of_tag(tagged: int) -> int:
    return tagged & 0xFFFFFFFF


@functools.lru_cache(maxsize=None, typed=True)
def median_kernel(narrow: Any) -> Callable[..., None]:
    """Return a loop that finds each row's lower median by bisecting keys of the type of `narrow`."""

    def median_indices(out: Pointer[int], keys: Row, rows: int, count: int, nan_key: int) -> None:
        for row in range(rows):
            low = high = like(narrow, keys[0])
            for index in range(count):
                low = min(low, like(narrow, keys[index]))
                high = max(high, like(narrow, keys[index]))
            skipped = (count - 1) >> 1
            if high == nan_key != 0:  # torch gives the first NaN
                low = high
                skipped = 0
            else:
                while low < high:
                    middle = like(narrow, (low | high) - ((low ^ high) >> 1))  # their mean, rounded up
                    below = _count_below(keys, count, middle)
                    if below == skipped:
                        low = high = _least_from(keys, count, middle, high)
                    elif below < skipped:
                        low = middle
                    else:
                        high = like(narrow, middle - 1)
                skipped -= _count_below(keys, count, low)
            index = -1
            while skipped >= 0:
                index += 1
                skipped -= keys[index] == low
            out[row] = index
            keys += count

    return median_indices


def top_indices(out: Pointer[int], keys: Row, best: Pointer[int], rows: int, count: int, wanted: int) -> int:
    """Find the indices of each row's greatest keys. Decline on a tie, which torch breaks its own way."""
    kept = min(wanted + 1, count)  # one more, to see a tie at the edge
    for _ in range(rows):
        least = keys[0]
        for index in range(count):
            key = keys[index]
            if index < kept or key > least:
                at = min(index, kept - 1)
                while at and keys[best[at - 1]] < key:
                    best[at] = best[at - 1]
                    at -= 1
                best[at] = index
                least = keys[best[min(index, kept - 1)]]
        for at in range(1, kept):
            if keys[best[at]] == keys[best[at - 1]]:
                return DECLINED
        for at in range(wanted):
            out[at] = best[at]
        out += wanted
        keys += count
    return DONE


def search_sorted(out: Pointer[Any], bounds: Row, values: Row, rows: int, length: int, count: int, right: int) -> None:
    for _ in range(rows):
        if length <= FEW_BOUNDS and count >= length and _is_sorted(bounds, length):
            for index in range(count):
                out[index] = 0
            for at in range(length):
                bound = bounds[at]
                for index in range(count):
                    out[index] += _is_beyond(values[index], bound, right)
        else:
            for index in range(count):
                out[index] = _bisect(bounds, length, values[index], right)
        out += count
        bounds += length
        values += count


def _is_beyond(value: Any, bound: Any, right: int) -> bool:
    return not (bound > value if right else bound >= value)


def _is_sorted(row: Row, count: int) -> bool:
    for index in range(1, count):
        if not row[index - 1] <= row[index]:
            return False
    return True


def _bisect(bounds: Row, length: int, value: Any, right: int) -> int:
    """Bisect at exactly the indices that torch does, so that NaN and unsorted bounds give its answers too."""
    start = 0
    while length:
        half = length >> 1
        beyond = _is_beyond(value, bounds[start + half], right)
        start += (half + 1) & -beyond
        length = (length - beyond) >> 1
    return start
