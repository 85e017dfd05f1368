"""Knows which memory each tensor of a recording is a view of."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from smallops.dispatch.checking import Snapshot
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.values import TENSOR_TYPES, counter_of, is_plain
from smallops.graph.forms import form_of
from smallops.graph.ir import Constant, Input, Layout, Root, View
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.abi.probe import TORCH_DTYPES
from smallops.observer.state import State
from smallops.torch_internals import cpp_address_of, current_autograd_node, version_of


class Found(NamedTuple):
    """An input's tensor, and how it was when the call first met it. The graph must not keep an argument."""

    tensor: torch.Tensor
    version: int
    grad_fn: object


class Tracker:
    """Maps each tensor of a recorded call to its root. A view needs no node: its offset and strides locate it.

    Attributes:
        writes: How many ops have written to each input.
        gradients: For each tensor whose `.grad` the function touches, what that was before.
    """

    def __init__(self, arguments: dict[int, torch.Tensor], state: State, undo: Snapshot | None) -> None:
        """In a trial call, `undo` collects the values from before each write."""
        self.inputs: dict[Input, Found] = {}
        self.writes = collections.Counter[Input]()
        self.gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        self.before_lookup: Callable[[torch.Tensor], None] = lambda _: None
        self._undo = undo
        self._state = state
        self._offsets: dict[Root, int] = {}  # where each root begins in its storage
        # Inputs, constants and their views, kept so that ids stay unique.
        self._known: dict[int, tuple[torch.Tensor, Root]] = {}
        self._storages: dict[int, tuple[StorageWeakRef, Root | None]] = {}
        # By storage: each tensor that the call has made of an array, and how far into its root that begins.
        self._conversions: dict[int, tuple[torch.Tensor, int]] = {}
        for slot, tensor in arguments.items():
            if id(tensor) not in self._known:
                self._add_input(tensor, _name_of(slot), argument=slot)

    def add_constant(self, tensor: torch.Tensor) -> Root:
        self._add_known(tensor, root := Constant(_checked_layout(tensor), tensor))
        return root

    def add_array(self, tensor: torch.Tensor, array: object, slot: int) -> None:
        """Take note of a tensor on the memory of an array that is an argument or a variable, or that the call found."""
        state = self._state
        name = state.source(array) if state.has(array) or slot in state.variables.objects else _name_of(slot)
        holder = None if slot else state.holdings.refer(array)
        self._add_input(tensor, name, argument=slot, holder=holder, is_array=True)

    def add_conversion(self, tensor: torch.Tensor, like: torch.Tensor) -> None:
        """Take note of a result of `from_numpy`, which has the elements of a known tensor but a storage of its own."""
        view = self.view(like)
        storage = StorageWeakRef(tensor.untyped_storage())
        self._known[id(tensor)] = tensor, view.root
        self._storages[storage.cdata] = storage, view.root
        self._conversions[storage.cdata] = tensor, view.start

    def conversion_behind(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int] | None:
        """Return the result of `from_numpy` that has a tensor's storage, if any, and its start in its root."""
        return self._conversions.get(cpp_address_of(tensor.untyped_storage())) if self._conversions else None

    def check_arrays_not_written(self, arrays: list[Any]) -> None:
        """Make inputs of the arrays that NumPy has read, since a later call may write to a tensor on their memory."""
        written = [self.inputs[root].tensor.data_ptr() for root in self.writes if root.is_array]
        for array in {id(each): each for each in arrays if each.ctypes.data not in written}.values():
            if type(array) is not np.ndarray or not form_of(array):
                raise UnrecordableError(Code.NUMPY, "it writes to tensors, and reads an array that might overlap them")
            strides = tuple(each // array.itemsize for each in array.strides)
            self.add_array(Layout(TORCH_DTYPES[array.dtype], array.shape, strides).new_tensor(), array, 0)

    def _add_input(self, tensor: torch.Tensor, name: str, **where: Any) -> None:
        layout = _checked_layout(tensor)
        root = Input(layout, name, **where, inference=tensor.is_inference(), requires_grad=tensor.requires_grad)
        self.inputs[root] = Found(tensor, version_of(tensor), tensor.grad_fn)
        self._add_known(tensor, root)

    def _add_known(self, tensor: torch.Tensor, root: Root) -> None:
        self._known[id(tensor)] = tensor, root
        self._offsets[root] = int(tensor.storage_offset())
        storage = StorageWeakRef(tensor.untyped_storage())
        self._storages[storage.cdata] = storage, None if storage.cdata in self._storages else root

    def add_result(self, tensor: torch.Tensor, operands: list[torch.Tensor]) -> Root | None:
        """Take note of what a call returned. Return a new root, unless it is a view of an operand."""
        if not is_plain(tensor):
            raise UnrecordableError(Code.UNUSUAL_TENSOR, "it makes a tensor that is not a plain, dense one on the CPU")
        storage = StorageWeakRef(tensor.untyped_storage())
        for source in operands:
            if cpp_address_of(source.untyped_storage()) == storage.cdata:
                self.add_view(tensor, source)
                return None
        if storage.cdata in self._storages:
            raise UnrecordableError(Code.TENSOR_METADATA, "an op returns memory that is already in use")
        root = Root(Layout.of(tensor))
        self._storages[storage.cdata] = storage, root
        self._offsets[root] = int(tensor.storage_offset())
        return root

    def add_view(self, view: torch.Tensor, source: torch.Tensor) -> None:
        root = self.root(source)
        # To hold a gradient would keep torch from taking it for a `.grad` without a copy.
        if type(root) is Input and not (current_autograd_node() and self._root_by_storage(view) is root):
            self._known.setdefault(id(view), (view, root))

    def meet(self, tensor: torch.Tensor) -> None:
        """Note a tensor whose form the function may rely on, even if it never reads an element."""
        if id(tensor) in self._known:
            return
        if slot := self._state.slots.of(tensor):
            self._add_input(tensor, self._state.source(tensor), argument=slot)
        # A node's result counts as found if the call has put it in a class that it has just made.
        elif id(tensor) in self._state.found and type(self._root_by_storage(tensor)) is not Root:
            self._add_input(tensor, self._state.source(tensor), holder=self._state.holdings.refer(tensor))

    def root(self, tensor: torch.Tensor) -> Root:
        self.before_lookup(tensor)
        if known := self._known.get(id(tensor)):
            return known[1]
        self.meet(tensor)
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        if (root := self._root_by_storage(tensor)) is None:
            raise UnrecordableError(Code.HIDDEN_STATE, "it uses a tensor from a place that smallops cannot watch")
        return root

    def _root_by_storage(self, tensor: torch.Tensor) -> Root | None:
        plain = type(tensor) in TENSOR_TYPES and is_plain(tensor)
        return self._storages.get(cpp_address_of(tensor.untyped_storage()), (None, None))[1] if plain else None

    def is_input(self, tensor: torch.Tensor) -> bool:
        return isinstance(root := self.root(tensor), Input) and self.inputs[root].tensor is tensor

    def is_input_object(self, tensor: torch.Tensor) -> bool:
        """Like `is_input`, among the tensors that the call has met."""
        _, root = self._known.get(id(tensor), (None, None))
        return isinstance(root, Input) and self.inputs[root].tensor is tensor

    def has_seen(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor on an input's memory is that input, or was made of it in this call."""
        return id(tensor) in self._known

    def input_of(self, tensor: torch.Tensor) -> Input:
        root = self.root(tensor)
        assert isinstance(root, Input)
        return root

    def view(self, tensor: torch.Tensor, requires_grad: bool = False) -> View:
        root = self.root(tensor)
        layout = Layout.of(tensor)
        conversion = self.conversion_behind(tensor)
        start = int(tensor.storage_offset()) + (conversion[1] if conversion else -self._offsets[root])
        is_outside = layout.extent and (start < 0 or start + layout.extent > root.layout.extent)
        if layout.dtype != root.layout.dtype or is_outside:
            reason = "it views a tensor as another dtype, or beyond its own elements"
            raise UnrecordableError(Code.TENSOR_METADATA, reason)
        return View(root, layout, max(start, 0), requires_grad)

    def write(self, tensor: torch.Tensor) -> Root:
        """Note a write that is about to happen."""
        root = self.root(tensor)
        if isinstance(root, Input):
            self.writes[root] += 1
            if self._undo and self.writes[root] == 1:
                self._undo.add_values(self.inputs[root].tensor)
        return root

    def touch_gradient(self, holder: torch.Tensor) -> None:
        """Note, before it happens, that `.grad` is read or assigned."""
        root = self.root(holder)
        if not isinstance(root, Input) or holder in self.gradients:
            return
        if holder is not self.inputs[root].tensor:
            raise UnrecordableError(Code.GRADIENT, "it uses the gradient of a view")
        if root.holder and root.requires_grad and type(holder) is not torch.nn.Parameter:
            self._state.stored_attribute(holder, "is_leaf")  # or the guard of `.grad` would warn of a later non-leaf
        grad = self.gradients[holder] = holder.grad
        if self._undo:
            self._undo.grads.append((holder, grad))
        if grad is None or id(grad) in self._known or id(grad) in self._state.found or self._state.slots.of(grad):
            self._state.rely_on_identity(grad)
        else:
            self._add_input(grad, f"{root.name}.grad", gradient_of=root)

    def has_altered_inputs(self) -> bool:
        """Return whether the call has changed more of an input than its values and `requires_grad`."""
        for root, (tensor, _, grad_fn) in self.inputs.items():
            moved = self._storages.get(cpp_address_of(tensor.untyped_storage())) is None
            form = Layout.of(tensor), tensor.storage_offset(), tensor.grad_fn
            if moved or form != (root.layout, self._offsets[root], grad_fn):
                return True
        return False

    # After the call

    def check_inputs(self) -> None:
        if self.has_altered_inputs():
            reason = "it changes the shape, the memory or the autograd state of a tensor"
            raise UnrecordableError(Code.TENSOR_METADATA, reason)

    def shared_versions(self) -> tuple[tuple[Input, Input, bool], ...]:
        """Return whether each written input shares a version counter with each other, where a later call may differ."""
        pairs = ((written, other) for written in self.writes for other in self.inputs if other is not written)
        return tuple(
            (a, b, counter_of(self.inputs[a].tensor) == counter_of(self.inputs[b].tensor))
            for a, b in pairs
            if (a.argument or b.argument) and not (a.is_array or b.is_array)
        )

    def version_bumps(self) -> dict[Input, int]:
        """Return how much a plan must add to each input's version, to move the counters as the recorded call did."""
        by_counter = collections.defaultdict[int, list[Input]](list)
        bumps = dict[Input, int]()
        for root in sorted(self.inputs, key=lambda each: not self.writes[each]):
            by_counter[counter_of(self.inputs[root].tensor)].append(root)
        for first, *others in by_counter.values():
            left = version_of(self.inputs[first].tensor) - self.inputs[first].version
            for root in (*others, first):  # each gets its own share, since in another call they may not be views of one
                if share := left if root is first else min(self.writes[root], left):
                    bumps[root] = share
                    left -= share
        return bumps


def _name_of(slot: int) -> str:
    return f"arg{slot - FIRST_ARGUMENT}"


def _checked_layout(tensor: torch.Tensor) -> Layout:
    if type(tensor) not in TENSOR_TYPES or not is_plain(tensor) or not Layout.of(tensor).is_addressable:
        reason = "it uses a tensor that is not on the CPU, or of a type or a dtype without kernels"
        raise UnrecordableError(Code.UNUSUAL_TENSOR, reason)
    return Layout.of(tensor)
