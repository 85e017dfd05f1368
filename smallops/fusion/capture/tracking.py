"""Knows which memory each tensor of a recording is a view of."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from smallops.dispatch.checking import Snapshot
from smallops.dispatch.description import is_plain
from smallops.dispatch.values import TENSOR_TYPES
from smallops.fusion.graph import External, Layout, Root, UnrecordableError, View
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.probe import DTYPES


def is_addressable(layout: Layout) -> bool:
    return layout.dtype in DTYPES and len(layout.shape) <= MAX_RANK


class Tracker:
    """Views cost nothing to record, since a tensor's own offset and strides say which elements it has.

    Attributes:
        gradients: For each tensor whose `.grad` the function touches, what that was before.
        leaves: Those that a backward pass reaches.
        undo: If the call is to be taken back, the values from before each write.
    """

    def __init__(self, arguments: dict[int, Any], reachable: dict[int, Any], undo: Snapshot | None) -> None:
        self.externals: list[External] = []
        self.gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        self.leaves: set[torch.Tensor] = set()
        self.undo, self._reachable = undo, reachable
        # Externals and their views, kept so that ids stay unique.
        self._known: dict[int, tuple[torch.Tensor, Root]] = {}
        self._storages: dict[int, tuple[StorageWeakRef, Root | None]] = {}
        for slot, tensor in arguments.items():
            if id(tensor) not in self._known:
                self.add_external(tensor, argument=slot)

    def add_external(self, tensor: torch.Tensor, **source: Any) -> External:
        if type(tensor) not in TENSOR_TYPES or not is_plain(tensor) or not is_addressable(Layout.of(tensor)):
            raise UnrecordableError("it uses a tensor that is not on the CPU, or of a type or a dtype without kernels")
        root = External(Layout.of(tensor), int(tensor.storage_offset()), tensor, **source)
        self.externals.append(root)
        self._known[id(tensor)] = tensor, root
        storage = StorageWeakRef(tensor.untyped_storage())
        self._storages[storage.cdata] = storage, None if storage.cdata in self._storages else root
        return root

    def add_result(self, tensor: torch.Tensor, inputs: list[torch.Tensor]) -> Root | None:
        """Take note of what a call returned. Return a new root, unless it is a view of an input."""
        if not is_plain(tensor):
            raise UnrecordableError("it makes a tensor that is not a plain, dense one on the CPU")
        storage = StorageWeakRef(tensor.untyped_storage())
        for source in inputs:
            if source.untyped_storage()._cdata == storage.cdata:
                if isinstance(root := self.root(source), External):
                    self._known.setdefault(id(tensor), (tensor, root))
                return None
        if storage.cdata in self._storages:
            raise UnrecordableError("an op returns memory that is already in use")
        root = Root(Layout.of(tensor), int(tensor.storage_offset()))
        self._storages[storage.cdata] = storage, root
        return root

    def meet(self, tensor: torch.Tensor) -> None:
        """Note a tensor whose form the function may rely on, even if it never reads an element."""
        if id(tensor) in self._reachable and id(tensor) not in self._known:
            storage = tensor.untyped_storage()._cdata if type(tensor) in TENSOR_TYPES and is_plain(tensor) else 0
            if type(self._storages.get(storage, (None, None))[1]) is not Root:  # or it was put in a class made just now
                self.add_external(tensor)

    def root(self, tensor: torch.Tensor) -> Root:
        self.meet(tensor)
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        plain = type(tensor) in TENSOR_TYPES and is_plain(tensor)
        root = self._storages.get(tensor.untyped_storage()._cdata, (None, None))[1] if plain else None
        if root is None:
            raise UnrecordableError("it uses a tensor from a place that smallops cannot watch")
        return root

    def view(self, tensor: torch.Tensor) -> View:
        root, layout = self.root(tensor), Layout.of(tensor)
        start = int(tensor.storage_offset()) - root.offset if layout.extent else 0
        if layout.dtype != root.layout.dtype or start < 0 or start + layout.extent > root.layout.extent:
            raise UnrecordableError("it views a tensor as another dtype, or beyond its own elements")
        return View(root, layout, start)

    def write(self, tensor: torch.Tensor) -> bool:
        """Note a write that is about to happen. Return whether it outlasts the call."""
        root = self.root(tensor)
        if isinstance(root, External):
            root.writes += 1
            if self.undo and root.writes == 1:
                self.undo.add_values(root.tensor)
        return isinstance(root, External)

    def touch_gradient(self, holder: torch.Tensor) -> None:
        """Note, before it happens, that `.grad` is read or assigned."""
        root = self.root(holder)
        if not isinstance(root, External) or holder in self.gradients:
            return
        if root.argument or holder is not root.tensor:
            raise UnrecordableError("it uses the gradient of an argument or of a view")
        grad = self.gradients[holder] = holder.grad
        if self.undo:
            self.undo.grads.append((holder, grad))
        if grad is not None and id(grad) not in self._known and id(grad) not in self._reachable:
            self.add_external(grad, holder=holder)

    def forget_storages(self) -> None:
        """Their finalizers are Python, which would swallow the exception of a signal that came while one ran."""
        self._storages.clear()

    def check_externals(self) -> None:
        """A plan changes nothing of a tensor but its values."""
        for root in self.externals:
            tensor = root.tensor
            moved = self._storages.get(tensor.untyped_storage()._cdata) is None
            form = Layout.of(tensor), tensor.storage_offset(), (tensor.requires_grad, tensor.grad_fn)
            if moved or form != (root.layout, root.offset, root.autograd):
                raise UnrecordableError("it changes the shape, the memory or the autograd state of a tensor")
