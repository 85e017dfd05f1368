"""Kernels that compare: extremes, medians, sorting and searching.

Most work on *keys*: integers in the order of the elements, with NaN greatest. Integers compare
quickly and vectorise, where floats would need a test for NaN at every step.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from smallops.kernels.floats import ZERO, fabs
from smallops.native.plan import DECLINED, DONE
from smallops.native.primitives import add_in_any_order, like, to_bits
from smallops.native.structs import Pointer

Row = Pointer[Any]
Key = Callable[[Any], Any]


def ordered_bits(x: Any) -> Any:
    """Return an integer as wide as a float, that rises as the float does."""
    bits = to_bits(x)
    return like(bits, ~to_bits(fabs(x))) if bits < 0 else bits


def float_key(x: Any) -> Any:
    key = ordered_bits(x + ZERO)  # the sum turns -0 into 0
    return key if x == x else like(key, ~to_bits(-like(x, 0)))


def int32_key(x: Any) -> Any:
    return np.int32(x)


def int64_key(x: Any) -> Any:
    return x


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
        for place in range(picked):
            out[place] = matrix[indices[place]]
        out, matrix, indices = out + picked, matrix + count, indices + picked


def _count_below(keys: Row, count: int, bound: int) -> int:
    below = np.int32(0)
    for index in range(count):
        below = add_in_any_order(below, keys[index] < bound)
    return int(below)


def sort_indices(indices: Pointer[int], keys: Row, placed: Pointer[int], rows: int, count: int, stable: int) -> int:
    """Sort by counting the keys below each: quadratic, but vectorised. Decline on a tie, unless stable."""
    for _ in range(rows):
        for index in range(count):
            placed[index] = 0
        for index in range(count):
            rank = _count_below(keys, count, keys[index])
            if placed[rank] and not stable:
                return DECLINED
            indices[rank + placed[rank]] = index
            placed[rank] += 1
        indices, keys = indices + count, keys + count
    return DONE


def tag_with_indices(out: Pointer[int], keys: Row, rows: int, count: int) -> None:
    """Put each 32-bit key above its index, after which any sort is a stable one."""
    for _ in range(rows):
        for index in range(count):
            out[index] = keys[index] << 32 | index
        out, keys = out + count, keys + count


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
                low, high = min(low, like(narrow, keys[index])), max(high, like(narrow, keys[index]))
            skipped = (count - 1) >> 1
            if high == nan_key != 0:  # torch gives the first NaN
                low, skipped = high, 0
            else:
                while low < high:
                    middle = like(narrow, (low | high) - ((low ^ high) >> 1))  # their mean, rounded up
                    if _count_below(keys, count, middle) <= skipped:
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
                place = min(index, kept - 1)
                while place and keys[best[place - 1]] < key:
                    best[place] = best[place - 1]
                    place -= 1
                best[place] = index
                least = keys[best[min(index, kept - 1)]]
        for place in range(1, kept):
            if keys[best[place]] == keys[best[place - 1]]:
                return DECLINED
        for place in range(wanted):
            out[place] = best[place]
        out, keys = out + wanted, keys + count
    return DONE


def search_sorted(out: Pointer[Any], bounds: Row, values: Row, rows: int, length: int, count: int, right: int) -> None:
    """Bisect exactly as torch does, so that NaN and unsorted bounds give its answers too."""
    for _ in range(rows):
        for index in range(count):
            value, start, remaining = values[index], 0, length
            while remaining:
                half = remaining >> 1
                bound = bounds[start + half]
                beyond = not (bound > value if right else bound >= value)
                start += (half + 1) * beyond
                remaining = (remaining - beyond) >> 1
            out[index] = start
        out, bounds, values = out + count, bounds + length, values + count
