"""Describes the form of a tensor, an array, a number, a list or a tuple. One graph serves values of the same form."""

import math
from typing import Any

import numpy as np
import torch

from smallops.dispatch.signature import NUMBER_TYPES
from smallops.dispatch.values import is_plain
from smallops.native.abi import tags
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.probe import DTYPE_CODES, DTYPES, TORCH_DTYPES
from smallops.native.runtime.arguments import FLOAT32_MAX

_NUMBER_TAGS = {kind: tag for tag, kind in NUMBER_TYPES.items()}


def form_of(value: Any) -> dict[str, Any]:
    """Return the fields of a `Binding` that describe a value, or an empty dict if the entry could not read it."""
    kind = type(value)
    if kind is torch.Tensor:
        return _of_tensor(value)
    if kind is np.ndarray:
        return _of_array(value)
    if kind is list:
        return {"tag": tags.LIST}
    if kind not in _NUMBER_TAGS:
        return {"tag": tags.TUPLE, "rank": len(value)}
    if isinstance(value, float | np.floating):
        is_wide = FLOAT32_MAX < abs(float(value)) < math.inf
    elif -(2**63) <= value < 2**63:
        is_wide = not -(2**31) <= value < 2**31
    else:
        return {}
    return {"tag": tags.tag(_NUMBER_TAGS[kind], tags.FITS_64_BITS if is_wide else tags.FITS_32_BITS, 0, 0)}


def _of_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    if not (is_plain(tensor) and tensor.dtype in DTYPES and tensor.dim() <= MAX_RANK):
        return {}
    code = DTYPE_CODES[tensor.dtype]
    flags = tags.INFERENCE * tensor.is_inference() | tags.GRAD * tensor.requires_grad
    tag = tags.tag(tags.TENSOR, code, flags, rank := tensor.dim())
    return {"tag": tag, "dtype": code, "rank": rank, "sizes": tuple(tensor.shape), "strides": tensor.stride()}


def _of_array(array: np.ndarray[Any, Any]) -> dict[str, Any]:
    is_regular = all(stride >= 0 and not stride % array.itemsize for stride in array.strides) and array.flags.aligned
    dtype = TORCH_DTYPES.get(array.dtype)
    if not (dtype and DTYPES[dtype] is array.dtype and is_regular and array.ndim <= MAX_RANK):
        return {}
    flags = 0 if array.flags.writeable else tags.READ_ONLY
    tag = tags.tag(tags.ARRAY, DTYPE_CODES[dtype], flags, array.ndim) | 2 * array.ndim << tags.PAYLOAD_SHIFT
    return {"tag": tag, "rank": array.ndim, "sizes": array.shape, "strides": array.strides}
