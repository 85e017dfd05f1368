"""Kernels that fill a new tensor."""

from typing import Any

from smallops.compiler.primitives import like
from smallops.compiler.structs import Pointer
from smallops.native.abi.plan import Frame


def integers_from_slots(out: Pointer[Any], frame: Frame, slots: Pointer[int], count: int) -> None:
    for index in range(count):
        out[index] = frame.slots[slots[index]].number[0].integer


def floats_from_slots(out: Pointer[Any], frame: Frame, slots: Pointer[int], count: int) -> None:
    for index in range(count):
        out[index] = frame.slots[slots[index]].number[0].double


def arange(out: Pointer[Any], count: int, start: Any, step: Any) -> None:
    for index in range(count):
        out[index] = start + step * index


def band(out: Pointer[Any], source: Pointer[Any], sizes: tuple[int, int, int], lowest: int, highest: int) -> None:
    """Copy some diagonals of dense matrices, and put zeros in the others."""
    count, rows, columns = sizes
    for _ in range(count):
        for row in range(rows):
            for column in range(columns):
                value = source[column]
                out[column] = value if (lowest <= column - row) & (column - row <= highest) else like(value, 0)
            out += columns
            source += columns
