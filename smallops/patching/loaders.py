"""A shortcut for a `DataLoader` over a `TensorDataset`, which gathers a batch rather than index and stack each row."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate, get_worker_info

from smallops.dispatch import modes
from smallops.dispatch.stock import is_stock
from smallops.dispatch.trees import Args
from smallops.dispatch.values import is_plain
from smallops.native.abi.probe import DTYPES
from smallops.patching.verification import Shortcut
from smallops.torch_internals import MapDatasetFetcher, collating

_DTYPES = {*DTYPES, torch.int8, torch.int16, torch.float16, torch.bfloat16}  # `index_select` lacks some others


def _fetch(self: Any, possibly_batched_index: Any) -> object:
    dataset, indices = self.dataset, possibly_batched_index
    is_usual = type(dataset) is TensorDataset and self.auto_collation and self.collate_fn is default_collate
    if not (is_usual and type(indices) is list and set(map(type, indices)) == {int} and _is_all_torchs(dataset)):
        return NotImplemented
    if not all(map(_is_dense, dataset.tensors)) or min(indices) < 0 or max(indices) >= min(map(len, dataset.tensors)):
        return NotImplemented
    rows = torch.tensor(indices)
    return [each.index_select(0, rows) for each in dataset.tensors]


def _is_all_torchs(dataset: TensorDataset) -> bool:
    """Return whether no code of the program's would run for a batch. A worker's batches go to shared memory."""
    table = collating.default_collate_fn_map
    functions = TensorDataset.__getitem__, default_collate, collating.collate, table.get(Tensor)
    has_tensors = type(dataset.tensors) is tuple and bool(dataset.tensors)
    is_changed = hasattr(dataset, "__getitems__") or issubclass(tuple, tuple(table)) or modes.changes_ops()
    return has_tensors and all(map(is_stock, functions)) and not is_changed and get_worker_info() is None


def _is_dense(tensor: Any) -> bool:
    is_usual = type(tensor) is Tensor and is_plain(tensor) and tensor.dtype in _DTYPES and not tensor.requires_grad
    return is_usual and tensor.is_contiguous() and tensor.dim() > 0


@functools.cache
def _batches() -> list[Args]:
    dataset = TensorDataset(torch.arange(6.0, device="cpu").view(3, 2), torch.arange(3, device="cpu"))
    return [(MapDatasetFetcher(dataset, True, default_collate, False), [2, 0, 2])]


SHORTCUT = Shortcut(MapDatasetFetcher, "fetch", _fetch, _batches, ("auto_collation", "dataset"))
