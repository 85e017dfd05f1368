"""Shows tensors to a kernel as NumPy arrays, and makes tensors of the arrays that it returns."""

import contextlib
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from smallops.dispatch.trees import Args, mapped, rebuilt, tensors_in
from smallops.dispatch.values import is_plain
from smallops.graph.ir import Layout

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64", "complex64", "complex128")
TYPE_CODES = {getattr(torch, name): np.dtype(name).str for name in _NAMES}


class Returns(NamedTuple):
    """What the type of a kernel's result says of it.

    Attributes:
        is_flat: Whether it is a *leaf* or a tuple of them: a number, None, or an array that native code can copy.
        is_named: Whether it is a named tuple, which Python makes.
        has_one_structure: Whether it is flat, and every call gives the same classes of leaves, none of them None.
    """

    is_flat: bool = False
    is_named: bool = False
    has_one_structure: bool = False
    has_arrays: bool = True


def as_arrays(names: list[str], args: Args, written: Collection[str]) -> list[object]:
    return [as_array(name, value, name in written) for name, value in zip(names, args, strict=True)]


def types_in(value: object) -> list[type]:
    items = value if isinstance(value, tuple | list) else ()
    return [type(value), *(each for item in items for each in types_in(item))]


def as_array(name: str, value: object, writable: bool) -> object:
    """View a tensor's memory. `.numpy()` would make its storage non-resizable for good."""
    if isinstance(value, tuple | list):
        items = [as_array(name, item, writable) for item in value]
        return tuple(items) if isinstance(value, list | torch.Size) else rebuilt(value, items)
    if not isinstance(value, Tensor):
        return value
    layout = Layout.of(value)
    size = value.itemsize
    if not layout.extent:
        return np.empty(layout.shape, TYPE_CODES[value.dtype])
    if (value.storage_offset() + layout.extent) * size > value.untyped_storage().nbytes():
        raise RuntimeError(f"{name} reaches beyond the end of its storage")
    interface = {
        "version": 3,
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
        "typestr": TYPE_CODES[value.dtype],
        "data": (value.data_ptr(), not writable),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=value))


def with_tensors(result: object, make: Callable[[Any], Tensor]) -> object:
    """Turn the arrays in a result into tensors. Each is copied, since it may be a view of an argument."""
    if type(result) is np.ndarray:
        return make(result if result.flags.c_contiguous else result.copy())
    if isinstance(result, tuple | list | dict):
        return mapped(lambda each: with_tensors(each, make), result)
    return result


def to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg()


@contextlib.contextmanager
def on_host(args: Args, written: Collection[int]) -> Iterator[Args]:
    """Yield the arguments with plain CPU tensors. Changes to the tensors whose ids are `written` are copied back."""
    tensors = tensors_in(args)
    groups: dict[object, dict[int, Tensor]] = {}
    for each in tensors:
        if not is_plain(each) and each.numel():
            kind = each.device, each.untyped_storage().data_ptr(), each.dtype, each.is_neg(), each.is_conj()
            groups.setdefault(kind, {})[id(each)] = each.detach()
    hosts = {id(each): each if is_plain(each) or each.numel() else to_host(each) for each in tensors}
    with contextlib.ExitStack() as afterwards:
        for group in groups.values():
            hosts |= _hosted(group, afterwards if any(key in written for key in group) else None)
        yield mapped(lambda each: hosts.get(id(each), each), args)


def _hosted(group: dict[int, Tensor], afterwards: contextlib.ExitStack | None) -> dict[int, Tensor]:
    """Copy the tensors of one storage to the CPU together, so that each sees what is written through the others."""
    start = min(each.storage_offset() for each in group.values())
    end = max(each.storage_offset() + Layout.of(each).extent for each in group.values())
    span = next(iter(group.values())).as_strided([int(end - start)], [1], start)
    host = to_host(span)
    if afterwards:
        afterwards.callback(_copy_changes, span, host, host.clone())
    return {
        key: host.as_strided(each.shape, each.stride(), each.storage_offset() - start) for key, each in group.items()
    }


def _copy_changes(span: Tensor, now: Tensor, before: Tensor) -> None:
    """Copy back only the elements that changed. The others may have been written through another tensor."""
    changed = (now.view(torch.uint8) != before.view(torch.uint8)).view(len(now), -1).any(1).to(span.device)
    span.data.copy_(torch.where(changed, now.to(span.device), span))
