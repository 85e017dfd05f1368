"""What the planner knows of a call's tensors and numbers: their form, never their values."""

import math
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch

from smallops.native.signature import FITS_32_BITS, FITS_64_BITS, FITS_ANY


class UnsupportedError(Exception):
    """Calls of this signature go to torch. The message is the reason."""


@dataclass(frozen=True)
class Buffer:
    """Strided elements that a plan can address: an argument, a result, scratch or a constant."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    slot: int
    offset: int = 0  # in bytes, from the slot's data
    inference: bool = False
    requires_grad: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> tuple[object, ...]:
        return self.dtype, self.shape, self.strides

    @property
    def may_overlap_itself(self) -> bool:
        extent = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < extent:
                return True
            extent += (size - 1) * stride
        return False

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Self:
        return replace(self, shape=shape, strides=strides, offset=self.offset + start * self.dtype.itemsize)

    def expand(self, shape: tuple[int, ...]) -> Self:
        """Broadcast to a shape, which the caller knows to be compatible."""
        strides = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, (0,) * (len(shape) - len(strides)) + tuple(strides))


@dataclass(frozen=True)
class NumberArgument:
    """A Python number whose value is read each time the plan runs."""

    kind: type
    magnitude: int
    slot: int

    def fits(self, dtype: torch.dtype) -> bool:
        """Return whether every number of this kind and magnitude is within the dtype's range."""
        if dtype == torch.bool:
            return self.kind is bool
        if self.kind is float:
            return dtype == torch.float64 or (dtype == torch.float32 and self.magnitude <= FITS_32_BITS)
        return self.magnitude <= {torch.uint8: FITS_ANY, torch.int32: FITS_32_BITS}.get(dtype, FITS_64_BITS)


# An op's rule is annotated with these. Its public stub repeats the annotations, where the same
# names mean torch's tensor and Python's numbers.
Tensor: TypeAlias = Buffer
Number: TypeAlias = NumberArgument | int | float


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
