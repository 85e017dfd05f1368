"""Kernels that fill a new tensor."""

from typing import Any

from smallops.native.abi.plan import Frame
from smallops.native.compiler.structs import Pointer


def integers_from_slots(out: Pointer[Any], frame: Frame, slots: Pointer[int], count: int) -> None:
    for index in range(count):
        out[index] = frame.slots[slots[index]].number[0].integer


def floats_from_slots(out: Pointer[Any], frame: Frame, slots: Pointer[int], count: int) -> None:
    for index in range(count):
        out[index] = frame.slots[slots[index]].number[0].double


def arange(out: Pointer[Any], count: int, start: Any, step: Any) -> None:
    for index in range(count):
        out[index] = start + step * index
