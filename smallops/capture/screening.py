"""Refuses the torch functions whose work a recording cannot see, such as those that read a tensor's memory directly."""

import array
import collections
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs, leaves, tensors_in

SUBSCRIPTS = {"__getitem__", "__setitem__"}
TAKING_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new", *SUBSCRIPTS}
IN_A_MODE = "it enters a torch mode, a function transform or autocast"

_ESCAPES = {
    *("__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "_typed_storage"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_", "share_memory_"),
    *("_version", "storage_offset", "_pack_padded_sequence", "_pad_packed_sequence", "as_strided", "as_strided_"),
}
_HOOKING = {"register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
_READING_A_TENSOR_OPTION = {"tensor_split", "quantile", "nanquantile"}
_SEQUENCES_OF_NUMBERS = np.ndarray, np.generic, array.array, range, str, bytes, bytearray, torch.Size


def check_call(name: str, args: Args, kwargs: Kwargs, given: list[object]) -> None:
    """Raise `UnrecordableError` if a recording cannot see all of a call. `given` has its arguments' leaves."""
    if name in _HOOKING:
        raise UnrecordableError(Code.HOOK, f"it uses `.{name}`, which a recording cannot follow")
    if name in _ESCAPES or (name in _READING_A_TENSOR_OPTION and len(tensors_in(given)) > 1):
        raise UnrecordableError(Code.RAW_VALUES, f"it uses `.{name}`, which a recording cannot follow")
    if any(issubclass(type(each), np.ndarray) and type(each) is not np.ndarray for each in given):
        raise UnrecordableError(Code.NUMPY, "it gives torch an array of a subclass of NumPy's")
    if name in TAKING_DATA:
        data = parts_of_index(args[1]) if name in SUBSCRIPTS else (*args, *kwargs.values())
        if any(map(_is_list_of_tensors, data)):
            reason = "it makes a tensor of a list of tensors, which reads them: use `torch.stack`"
            raise UnrecordableError(Code.RAW_VALUES, reason)


def parts_of_index(key: object) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


def _is_list_of_tensors(value: object) -> bool:
    """Return whether a value may be a sequence with tensors in it, as any of the program's own class may."""
    return not isinstance(value, Tensor) and any(map(_may_hold_a_tensor, leaves(value)))


def _may_hold_a_tensor(value: object) -> bool:
    if type(value) is collections.deque:
        return _is_list_of_tensors(list(value))
    return hasattr(type(value), "__getitem__") and not isinstance(value, _SEQUENCES_OF_NUMBERS)
