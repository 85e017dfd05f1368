"""Elementwise loops. Strides count elements."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from smallops.compiler.primitives import advance_each, call_address, load_each, on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Pointer
from smallops.native.abi.plan import DECLINED, DONE, Words

Inputs = tuple[Pointer[Any], ...]
Dimension = tuple[int, int, int]  # a size, and the strides of a target and a source

_NUMBA_RETURNED, _NUMBA_RETURNED_NONE = 0, -2


@functools.cache
def map_kernel(formula: Callable[..., Any], steps: tuple[int, ...]) -> Callable[..., None]:
    """Return a loop that applies a formula along contiguous rows.

    `steps` has a 1 for each input that moves along a row, and a 0 for each that is broadcast.
    Knowing that when compiling is what lets the loop vectorise.
    """

    def map_rows(
        out: Pointer[Any], out_stride: int, inputs: Inputs, strides: Pointer[int], rows: int, columns: int
    ) -> None:
        for _ in range(rows):
            firsts = load_each(inputs, steps, 0, None)
            for column in range(columns):
                out[column] = formula(*load_each(inputs, steps, column, firsts))
            out += out_stride
            inputs = advance_each(inputs, strides)

    return map_rows


@functools.cache
def check_kernel(condition: Callable[..., Any], steps: tuple[int, ...]) -> Callable[..., int]:
    """Return a loop like `map_kernel`'s that declines the call unless a condition always holds."""

    def check_rows(inputs: Inputs, strides: Pointer[int], rows: int, columns: int) -> int:
        holds = True
        for _ in range(rows):
            for column in range(columns):
                holds &= condition(*load_each(inputs, steps, column, None))
            inputs = advance_each(inputs, strides)
        return DONE if holds else DECLINED

    return check_rows


@functools.cache
def guarded_map_kernel(
    formula: Callable[..., Any], steps: tuple[int, ...], condition: Callable[..., Any], shortcut: Callable[..., Any]
) -> Callable[..., None]:
    """Return a `map_kernel` for a formula that does not vectorise, with a shortcut that does.

    An element that meets the condition gets the shortcut's value, whatever its neighbours are.
    """

    def either(*elements: Any) -> Any:
        return shortcut(*elements) if condition(*elements) else formula(*elements)

    always = check_kernel(condition, steps)
    mixed = map_kernel(either, steps)
    quick = map_kernel(shortcut, steps)

    def map_rows(
        out: Pointer[Any], out_stride: int, inputs: Inputs, strides: Pointer[int], rows: int, columns: int
    ) -> None:
        if always(inputs, strides, rows, columns) == DONE:
            quick(out, out_stride, inputs, strides, rows, columns)
        else:
            mixed(out, out_stride, inputs, strides, rows, columns)

    return map_rows


def map_by_rows(
    row: int, out: Pointer[Any], out_stride: int, inputs: Inputs, strides: Pointer[int], rows: int, columns: int
) -> int:
    """Have Numba's code at the address `row` fill each row. Decline the call if that raises an error."""
    outcome = on_stack(Words).items  # where it puts its result and its error
    for _ in range(rows):
        status = np.int32(call_address(row, outcome, outcome + 1, columns, out, *inputs))
        if status != _NUMBA_RETURNED and status != _NUMBA_RETURNED_NONE:
            return DECLINED
        out += out_stride
        inputs = advance_each(inputs, strides)
    return DONE


def copy(target: Pointer[Any], source: Pointer[Any], planes: Pointer[int], rows: Dimension, columns: Dimension) -> None:
    """Copy and cast between any two layouts."""
    row_count, target_row, source_row = rows
    count, target_step, source_step = columns
    for plane in range(planes[0]):
        target_start, source_start = offsets(planes, plane)
        to = target + target_start
        of = source + source_start
        if target_step != 1 or not 0 <= source_step <= 1:
            _copy_strided(to, of, rows, columns)
            continue
        for _ in range(row_count):
            if source_step:
                for column in range(count):
                    to[column] = of[column]
            else:
                value = of[0]
                for column in range(count):
                    to[column] = value
            to += target_row
            of += source_row


@out_of_line
@scalar_loops  # on AMD's cores, vector gathers and scatters take four times as long
def _copy_strided(to: Pointer[Any], of: Pointer[Any], rows: Dimension, columns: Dimension) -> None:
    count, to_step, of_step = columns
    for row in range(rows[0]):
        a = to + row * rows[1]
        b = of + row * rows[2]
        for _ in range(count >> 1):
            a[0], a[to_step] = b[0], b[of_step]
            a += 2 * to_step
            b += 2 * of_step
        if count & 1:
            a[0] = b[0]


def offsets(grid: Pointer[int], index: int) -> tuple[int, int]:
    """Return where the point of a grid with the given flat index lies in two buffers.

    A grid is its number of points, its number of dimensions, and then from the innermost
    dimension outwards each one's size and two strides.
    """
    first = second = 0
    for dim in range(grid[1]):
        dimension = grid + (2 + 3 * dim)
        position = index
        if index >= dimension[0]:  # division is slow, and the outermost dimension never needs it
            index, position = divmod(index, dimension[0])
        else:
            index = 0
        first += position * dimension[1]
        second += position * dimension[2]
    return first, second
