"""Kernels that move elements by index.

Indices are first checked and turned into offsets, and only then is anything read or written. A check
that fails declines the call, so that torch raises its own error.
"""

import functools
from collections.abc import Callable
from typing import Any

from smallops.compiler.structs import Pointer
from smallops.kernels.loops import offsets
from smallops.native.abi.plan import DECLINED, DONE, Frame

Offsets = Pointer[int]
Run = tuple[int, int]  # a size and a stride


def in_range(index: int, least: int, size: int) -> bool:
    return (index >= least) & (index < size)


def offset_from(base: int, index: int, size: int, stride: int) -> int:
    return base + (index + size if index < 0 else index) * stride


def grid_offsets(out: Offsets, rows: Pointer[int], columns: Run) -> None:
    """Write the offset of every element of a strided buffer."""
    count, stride = columns
    for row in range(rows[0]):
        start, _ = offsets(rows, row)
        for column in range(count):
            out[column] = start + column * stride
        out += count


def mask_offsets(out: Offsets, found: Pointer[int], mask: Pointer[bool], count: int, stride: int, expected: int) -> int:
    """Write the offsets of a mask's true elements, and count them. Decline unless there are `expected`, if given."""
    total = 0
    for index in range(count):
        out[total] = index * stride
        total += mask[index]
    found[0] = total
    return DONE if expected < 0 or total == expected else DECLINED


def take(
    out: Pointer[Any], source: Pointer[Any], outer: Pointer[int], chosen: Offsets, count: Pointer[int], inner: Run
) -> None:
    """Gather: for each point of the `outer` grid and each chosen offset, append a run of the source to `out`."""
    length, stride = inner
    chosen_count = count[0]
    for point in range(outer[0]):
        start = source + offsets(outer, point)[0]
        if length == 1:
            for at in range(chosen_count):
                out[at] = start[chosen[at]]
        else:
            for at in range(chosen_count):
                run = start + chosen[at]
                into = out + at * length
                for index in range(length):
                    into[index] = run[index * stride]
        out += chosen_count * length


@functools.cache
def put_kernel(combine: Callable[[Any, Any], Any]) -> Callable[..., None]:
    """Return a loop that scatters to where `take` would read. Its `step` is 1 for dense values, or 0 for one value."""

    def put(
        target: Pointer[Any],
        values: Pointer[Any],
        step: int,
        outer: Pointer[int],
        chosen: Offsets,
        count: Pointer[int],
        inner: Run,
    ) -> None:
        length, stride = inner
        chosen_count = count[0]
        for point in range(outer[0]):
            start = target + offsets(outer, point)[0]
            if length == 1:
                for at in range(chosen_count):
                    start[chosen[at]] = combine(start[chosen[at]], values[at * step])
            else:
                for at in range(chosen_count):
                    run = start + chosen[at]
                    given = values + at * length * step
                    for index in range(length):
                        run[index * stride] = combine(run[index * stride], given[index * step])
            values += chosen_count * length * step

    return put


def select(frame: Frame, target: int, source: Pointer[Any], index: Pointer[int], dim: Run) -> int:
    """Point a slot at the source's elements with one index along a dimension."""
    size, stride = dim
    if not -size <= index[0] < size:
        return DECLINED
    frame.slots[target].data = (source + offset_from(0, index[0], size, stride)).address
    return DONE


def slice_length(
    frame: Frame, target: int, bounds: tuple[Pointer[int], Pointer[int]], size: int, allowed: tuple[int, int]
) -> int:
    """Make a slot's `data` the length of a slice. Decline unless that is in the allowed range."""
    length = frame.slots[target].data = max(_slice_bound(bounds[1][0], size) - _slice_bound(bounds[0][0], size), 0)
    return DONE if allowed[0] <= length <= allowed[1] else DECLINED


def slice_start(frame: Frame, target: int, source: Pointer[Any], start: Pointer[int], dim: Run) -> None:
    """Point a slot at the first of the source's elements in a slice."""
    frame.slots[target].data = (source + _slice_bound(start[0], dim[0]) * dim[1]).address


def _slice_bound(bound: int, size: int) -> int:
    return max(bound + size, 0) if bound < 0 else min(bound, size)


def roll(out: Pointer[Any], source: Pointer[Any], outer: int, size: int, inner: int, shift: Pointer[int]) -> None:
    length = size * inner
    wrapped = shift[0] % size * inner
    for _ in range(outer):
        for index in range(wrapped):
            out[index] = source[length - wrapped + index]
        for index in range(length - wrapped):
            out[wrapped + index] = source[index]
        out += length
        source += length


def one_hot(out: Pointer[int], classes: Pointer[int], count: int, width: int) -> int:
    for index in range(count * width):
        out[index] = 0
    for index in range(count):
        if not 0 <= classes[index] < width:
            return DECLINED
        out[index * width + classes[index]] = 1
    return DONE


def negative_picks(
    out: Pointer[Any], kept: Pointer[Any], source: Pointer[Any], classes: Pointer[int], sizes: Run, ignored: int
) -> int:
    """For each row, write minus the element at its class, and a 1 in `kept`. An ignored row gets zeros."""
    rows, width = sizes
    for row in range(rows):
        chosen = classes[row]
        if chosen != ignored and not 0 <= chosen < width:
            return DECLINED
        out[row] = 0 if chosen == ignored else -source[row * width + chosen]
        kept[row] = chosen != ignored
    return DONE


def negative_spread(out: Pointer[Any], values: Pointer[Any], classes: Pointer[int], sizes: Run, ignored: int) -> int:
    """For each row that is not ignored, write minus its value at its class. `out` must come filled with zeros."""
    rows, width = sizes
    for row in range(rows):
        if classes[row] != ignored:
            if not 0 <= classes[row] < width:
                return DECLINED
            out[row * width + classes[row]] = -values[row]
    return DONE
