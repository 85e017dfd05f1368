"""Checks that the arrays and buffers whose bytes are guarded stay the same during the call. Guards run before it."""

from typing import NamedTuple

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.observer import objects


class _Memory(NamedTuple):
    source: str
    item: object
    snapshot: object
    addresses: range


class Memories:
    def __init__(self) -> None:
        self._listed: list[_Memory] = []
        self._changed = ""  # the source of the first whose bytes differed from its guard at some step

    def add(self, item: object, source: str) -> None:
        snapshot = objects.snapshot_of_memory(item)
        self._listed.append(_Memory(source, item, snapshot, objects.bounds(objects.memory_of(item))))

    def note_step(self) -> None:
        """Compare the bytes now, since a replay's step here might read them through an array or a tensor."""
        for source, item, snapshot, _ in self._listed:
            if not self._changed and objects.snapshot_of_memory(item) != snapshot:
                self._changed = source

    def have_changed(self) -> bool:
        self.note_step()
        return bool(self._changed)

    def check(self, written: list[torch.Tensor]) -> None:
        """Raise `UnrecordableError` unless all the memory has stayed the same throughout the call."""
        if source := self.shared_with(written):
            raise UnrecordableError(Code.NUMPY, f"it reads `{source}`, whose memory it also writes as a tensor")
        if self._changed:
            raise UnrecordableError(Code.NUMPY, f"it writes to `{self._changed}`, and later puts it back as it was")

    def arrays(self) -> list[object]:
        return [each.item for each in self._listed if issubclass(type(each.item), np.ndarray)]

    def shared_with(self, tensors: list[torch.Tensor]) -> str | None:
        """Return the source of an array or a buffer that overlaps any of some tensors, or None."""
        for storage in map(torch.Tensor.untyped_storage, tensors if self._listed else ()):
            start = storage.data_ptr()
            for source, _, _, addresses in self._listed:
                if start < addresses.stop and addresses.start < start + storage.nbytes():
                    return source
        return None
