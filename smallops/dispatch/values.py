"""What the planner knows of a call's tensors and numbers: their form, never their values."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import torch

from smallops.native.abi.libtorch import TensorImpl
from smallops.native.abi.probe import DTYPES
from smallops.native.abi.state import STATE
from smallops.native.abi.tags import FITS_32_BITS, FITS_64_BITS, FITS_ANY
from smallops.native.runtime.arguments import FLOAT32_MAX
from smallops.torch_internals import cpp_address_of, is_functional_tensor, is_wrapper, is_zerotensor

TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)  # exactly these: a subclass may override any op
_FLOATS: Any = (float, np.floating)
_NUMBER_FORMS = struct.Struct("qdf?xxx")


class UnsupportedError(Exception):
    """Calls of this signature go to torch. The message is the reason."""


class OffloadedError(Exception):
    """Calls of this signature go to the GPU. The message is the reason."""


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
    read_only: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements are consecutive, in row-major order."""
        dense = dense_strides(self.shape)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    @property
    def memory_order(self) -> list[int]:
        """The dimensions, from the outermost in memory to the innermost."""
        return sorted(range(self.rank), key=lambda dim: -self.strides[dim])

    @property
    def layout(self) -> tuple[object, ...]:
        return self.dtype, self.shape, self.strides

    @property
    def may_overlap_itself(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> Self:
        return replace(self, shape=shape, strides=strides, offset=self.offset + start * self.dtype.itemsize)

    def at(self, slot: int) -> Self:
        """Return the same layout at an address that a step puts in a slot."""
        return replace(self, slot=slot, offset=0)

    def permute(self, order: Sequence[int]) -> Self:
        return self.view(tuple(self.shape[dim] for dim in order), tuple(self.strides[dim] for dim in order))

    def unsqueeze(self, dim: int) -> Self:
        return self.view((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def without(self, *dims: int) -> Self:
        """Drop some dimensions, by selecting the first element along each."""
        return self.permute([dim for dim in range(self.rank) if dim not in dims])

    def narrowed(self, sizes: Mapping[int, int]) -> Self:
        """Keep at most so many elements along some dimensions."""
        return self.view(tuple(min(size, sizes.get(dim, size)) for dim, size in enumerate(self.shape)), self.strides)

    def corner(self, size: int = 1) -> Self:
        """Keep at most `size` elements along every dimension."""
        return self.narrowed(dict.fromkeys(range(self.rank), size))

    def flipped(self, dim: int) -> Self:
        """Reverse a dimension. The result has a negative stride, so only a copying step may take it."""
        strides = tuple(-stride if each == dim else stride for each, stride in enumerate(self.strides))
        return self.view(self.shape, strides, (self.shape[dim] - 1) * self.strides[dim])

    def reshape(self, *shape: int) -> Self:
        assert self.is_dense
        return self.view(shape, dense_strides(shape))

    def expand(self, shape: tuple[int, ...]) -> Self:
        """Broadcast to a shape, which the caller knows to be compatible."""
        strides = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, (0,) * (len(shape) - len(strides)) + tuple(strides))


class ndarray(Buffer):  # named as the stubs name it
    """An argument or a result that is a NumPy array."""


@dataclass(frozen=True)
class GeneratorArgument:
    """An argument that is a `torch.Generator`."""

    slot: int


@dataclass(frozen=True)
class NumberArgument:
    """A Python number whose value is read each time the plan runs."""

    kind: type
    magnitude: int
    slot: int

    @property
    def is_float(self) -> bool:
        return issubclass(self.kind, float | np.floating)

    def fits(self, dtype: torch.dtype) -> bool:
        """Return whether every number of this kind and magnitude is within the dtype's range."""
        if dtype == torch.bool:
            return self.kind is bool
        if self.is_float:
            return dtype == torch.float64 or (dtype == torch.float32 and self.magnitude <= FITS_32_BITS)
        return self.magnitude <= {torch.uint8: FITS_ANY, torch.int32: FITS_32_BITS}.get(dtype, FITS_64_BITS)


# Rules are annotated with these aliases and the classes above. Public signatures have torch's types instead.
Number: TypeAlias = NumberArgument | int | float
Device: TypeAlias = torch.device | str
AnyNumbers: TypeAlias = Any  # an index, or nested lists: the numbers in it are read at run time


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements of memory a layout spans, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def number_forms(value: Any) -> bytes:
    """Return the `NumberForms` that the entry would make of a number."""
    if isinstance(value, _FLOATS):
        return _NUMBER_FORMS.pack(0, value, value if abs(value) <= FLOAT32_MAX else value * math.inf, value != 0)
    single = value if abs(value) < 2**53 else np.float32(np.int64(value))  # by way of a double, it would round twice
    return _NUMBER_FORMS.pack(value, value, single, value != 0)


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    common = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(common) - len(shape)):
            if common[dim] == 1:
                common[dim] = size
            elif size != 1 and size != common[dim]:
                raise UnsupportedError("the shapes do not broadcast")
    return tuple(common)


def broadcast_shape(buffers: Iterable[Buffer]) -> tuple[int, ...]:
    return broadcast(*(buffer.shape for buffer in buffers))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_kernels(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise UnsupportedError(f"there are no kernels for {dtype_name(dtype)}")


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements are what its strides point to on the CPU."""
    unusual = tensor.is_nested or tensor.is_neg() or tensor.is_conj() or is_zerotensor(tensor)
    is_wrapped = is_functional_tensor(tensor) or is_wrapper(tensor)
    return tensor.is_cpu and tensor.layout is torch.strided and not (unusual or is_wrapped)


def counter_of(tensor: torch.Tensor) -> int:
    """Return the address of a tensor's version counter, which is zero for an inference tensor."""
    return TensorImpl(cpp_address_of(tensor)).counter.address


def is_wrapped_number(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is one that torch has made of a Python number."""
    return bool(TensorImpl(cpp_address_of(tensor)).flags & STATE.wrapped_number_bit)
