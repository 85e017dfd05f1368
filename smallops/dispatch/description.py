"""Describes a call as the entry would, but in Python and through torch's own accessors.

These are the guards of portable mode, and like the entry's they are allow-lists.
"""

import math
from typing import Any

import numpy as np
import torch

from smallops.dispatch.decisions import Reason
from smallops.dispatch.modes import is_watched
from smallops.dispatch.op import Op
from smallops.dispatch.signature import Call
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.values import (
    TENSOR_TYPES,
    Buffer,
    GeneratorArgument,
    NumberArgument,
    UnsupportedError,
    extent,
    is_plain,
    ndarray,
    number_forms,
)
from smallops.native.abi import raw, tags
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.abi.probe import DTYPES, TORCH_DTYPES

_NUMBERS = (bool, int, float, np.int64, np.float32, np.float64)


class Description:
    """One call, as portable mode reads it.

    Attributes:
        key: Its signature.
        objects: Its arguments, by slot.
        spans: The start and end address of each argument's memory, by slot.
    """

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if is_watched():
            raise UnsupportedError(Reason.WATCHED.text)
        self._op = op
        self._grad = torch.is_grad_enabled() and not op.ignores_grad
        self.objects: dict[int, Any] = {}
        self.spans: dict[int, tuple[int, int]] = {}
        self._numbers: list[object] = []
        names = dict(zip(op.signature.parameters, args, strict=False))
        if len(names) < len(args) or names.keys() & kwargs.keys():
            raise UnsupportedError(Reason.TOO_MANY_ARGUMENTS.text)
        self._forms = {
            name: self._form(value, name in op.run_time_names) for name, value in {**names, **kwargs}.items()
        }
        modes = torch.is_inference_mode_enabled(), torch.get_default_dtype(), torch.get_num_threads()
        self.key = (op, *modes, *self._forms.items())

    def call(self) -> Call:
        tensors: list[Buffer] = []

        def build(form: tuple[Any, ...]) -> object:
            kind, *fields = form
            if kind is tuple:
                return tuple(map(build, fields))
            value = kind(*fields) if kind in (Buffer, ndarray, NumberArgument, GeneratorArgument) else fields[0]
            if isinstance(value, Buffer):
                tensors.append(value)
            return value

        kwargs = {name: build(form) for name, form in self._forms.items()}
        return Call(self._op, (), kwargs, tuple(tensors), FIRST_ARGUMENT + len(self.objects), 0)

    def _form(self, value: Any, at_run_time: bool) -> tuple[object, ...]:
        """Describe an argument: by a class of `dispatch.values` and its fields, or by a constant's type and value."""
        kind = type(value)
        slot = FIRST_ARGUMENT + len(self.objects)
        self.objects[slot] = value
        if kind in TENSOR_TYPES:
            return self._tensor(value, slot)
        if kind is np.ndarray:
            return self._array(value, slot)
        if kind is list or kind is tuple:
            return tuple, *(self._form(item, at_run_time) for item in value)
        if kind is torch.Generator:
            return GeneratorArgument, slot
        if kind in _NUMBERS and at_run_time:
            if 2**31 <= abs(value) < math.inf:
                raise UnsupportedError("a number is too large for portable mode")
            self._numbers.append(memory := raw.new_block(number_forms(value)))
            self.spans[slot] = (raw.address_of(memory),) * 2
            return NumberArgument, kind, tags.FITS_32_BITS, slot
        if kind in _NUMBERS or kind is np.bool_ or value is None:
            return kind, value
        raise UnsupportedError(Reason.UNKNOWN_TYPE.text)

    def _tensor(self, tensor: torch.Tensor, slot: int) -> tuple[object, ...]:
        if not is_plain(tensor) or tensor.dtype not in DTYPES or tensor.dim() > MAX_RANK:
            raise UnsupportedError(Reason.UNUSUAL_TENSOR.text)
        if tensor.requires_grad and self._grad:
            raise UnsupportedError(Reason.NEEDS_GRAD.text)
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
        storage = tensor.untyped_storage()
        start, end = self._span(slot, tensor.data_ptr(), *layout)
        if start % tensor.itemsize or end > storage.data_ptr() + storage.nbytes():
            raise UnsupportedError(Reason.UNUSUAL_STORAGE.text)
        return Buffer, *layout, slot, 0, tensor.is_inference(), tensor.requires_grad

    def _array(self, array: np.ndarray[Any, Any], slot: int) -> tuple[object, ...]:
        dtype = TORCH_DTYPES.get(array.dtype)
        size = array.itemsize
        odd_strides = any(stride < 0 or stride % size for stride in array.strides)
        if not dtype or array.ndim > MAX_RANK or not array.flags.aligned or odd_strides:
            raise UnsupportedError(Reason.UNUSUAL_ARRAY.text)
        layout = dtype, array.shape, tuple(stride // size for stride in array.strides)
        self._span(slot, array.__array_interface__["data"][0], *layout)
        return ndarray, *layout, slot, 0, False, False, not array.flags.writeable

    def _span(
        self, slot: int, start: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> tuple[int, int]:
        span = self.spans[slot] = start, start + extent(shape, strides) * dtype.itemsize
        return span
