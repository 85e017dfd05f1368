"""Chooses how a fused node keeps each tensor that torch's nodes have saved.

Memory that the program can reach is kept itself, with its version counter, so that a later write has the effect that
it has in torch. The rest is copied into a few *packs*, since each tensor takes time to make.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from smallops.autograd.history import Saved
from smallops.capture.node_builder import NodeBuilder
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.sizes import varies
from smallops.dispatch.values import counter_of
from smallops.graph.ir import Input, Layout, Node, Output, Root, View, as_array
from smallops.native.abi.plan import FIRST_ARGUMENT, MAX_ARGUMENT_SLOTS
from smallops.native.runtime.autograd.fused_node import ALIAS, BASE, ITSELF, UNVERSIONED
from smallops.torch_internals import base_of

_PACK_SIZE = 64  # roots in one pack
_MAX_PACKED_BYTES = 16 << 10  # copying more takes longer than making a tensor
_MAX_UNPACKED = 64

Lift = Callable[[View], View]  # returns a view as it is at any size


class Reachable:
    """The tensors and the memory that the program can reach after the call."""

    def __init__(self, nodes: NodeBuilder, results: dict[Output, Tensor]) -> None:
        inputs = {Output.whole(root): found.tensor for root, found in nodes.tracker.inputs.items()}
        self.tensors = {each: tensor for each, tensor in inputs.items() if not _is_array(each.view.root)} | results
        self.by_id = {id(tensor): output for output, tensor in self.tensors.items()}
        self.by_root: dict[Root, list[Output]] = {each.view.root: [] for each in inputs}
        self.by_root |= {root: [] for node in nodes.listed if node.op is as_array for root in node.reads}
        for output in self.tensors:
            self.by_root.setdefault(output.view.root, []).append(output)


class Keeper:
    """Collects what one fused node keeps, and adds the nodes that fill its packs to the call's graph."""

    def __init__(
        self,
        nodes: NodeBuilder,
        reachable: Reachable,
        position: Callable[[Output], int],
        saved: Sequence[Tensor],
        shown: Sequence[Tensor],
        lift: Lift,
    ) -> None:
        """`saved` must have every tensor that `locate` will be given, and `shown` those that a `Function` will get."""
        self._nodes = nodes
        self._reachable = reachable
        self._position = position
        self._lift = lift
        self._kept: dict[tuple[Output, int], Root] = {}  # by the tensor and the way in which it is kept
        self._bases: dict[Output, int] = {}
        self._packs: dict[Root, tuple[Root, int]] = {}  # for each packed root: its pack, and its start there
        roots = dict.fromkeys(nodes.tracker.view(each).root for each in saved)
        if not all(root.layout.is_addressable for root in roots):
            raise UnrecordableError(Code.GRADIENT, "its backward pass needs a tensor that kernels do not take")
        private = [root for root in roots if root not in reachable.by_root and root.layout.extent]
        nodes.shared.check_may_last(roots)
        large = [root for root in private if root.layout.nbytes > _MAX_PACKED_BYTES][:_MAX_UNPACKED]
        changing = (root for root in private if varies(lift(root.whole).layout))
        unpacked = {*large, *changing, *nodes.shared.roots()}  # NumPy may yet write to a shared root
        unpacked.update(nodes.tracker.view(each).root for each in shown)
        self._pack([root for root in private if root not in unpacked])

    def locate(self, tensor: Tensor, is_result: bool) -> Saved:
        """Keep a saved tensor, and return where it will be found."""
        if not is_result and (itself := self._reachable.by_id.get(id(tensor))):
            return Saved(self._keep(itself, ITSELF).whole, is_itself=True)
        view = self._nodes.tracker.view(tensor)
        at_any_size = self._lift(view)
        if view.root not in self._reachable.by_root:
            holder, start = self._packs.get(view.root, (view.root, 0))
            return Saved(View(self._keep(Output.whole(holder), ITSELF), at_any_size.layout, start + at_any_size.start))
        base = self._base_of(tensor, view.root)
        return Saved(at_any_size.on(self._keep(*self._sharing_with(tensor, view.root))), base=base)

    def finish(self, gradient_count: int) -> tuple[tuple[Root, ...], tuple[tuple[int, int], ...]]:
        """Return `Region.kept` and `FusedStage.kept`."""
        if FIRST_ARGUMENT + gradient_count + len(self._kept) >= MAX_ARGUMENT_SLOTS:
            raise UnrecordableError(
                Code.LIMIT, "its backward pass needs too many of the tensors that it found or returned"
            )
        ways = [*self._kept, *((output, BASE) for output in self._bases)]
        return tuple(self._kept.values()), tuple((self._position(output), way) for output, way in ways)

    def _keep(self, output: Output, way: int) -> Root:
        return self._kept.setdefault((output, way), Root(self._lift(output.view).layout))

    def _sharing_with(self, tensor: Tensor, root: Root) -> tuple[Output, int]:
        """Return a tensor with all of a root's memory, to keep for a saved one, and the way to keep it."""
        tensors = self._reachable.tensors
        outputs = self._reachable.by_root[root]
        sharing = [each for each in outputs if counter_of(tensors[each]) == counter_of(tensor)]
        if whole := next((each for each in sharing if self._lift(each.view).has_all and not each.is_derived), None):
            return whole, ALIAS
        if _is_array(root):  # each tensor that is made of it has a counter of its own
            if sharing:
                raise UnrecordableError(
                    Code.GRADIENT, "it returns part of an array as a tensor, and its backward pass needs more"
                )
            return replace(Output.whole(root), is_input=False), ITSELF
        if any(each.has_own_version for each in sharing):
            raise UnrecordableError(
                Code.GRADIENT, "its backward pass needs a tensor that shares memory with several of its results"
            )
        return Output.whole(root), ALIAS if sharing else UNVERSIONED

    def _base_of(self, tensor: Tensor, root: Root) -> int | None:
        """Return `Saved.base`, since a saved view keeps its base alive. An input with a holder needs none."""
        if base_of(tensor) is None or (isinstance(root, Input) and root.holder is not None):
            return None
        for output in self._reachable.by_root[root]:
            other = self._reachable.tensors[output]
            if not output.is_derived and base_of(tensor) is (other if base_of(other) is None else base_of(other)):
                return self._bases.setdefault(output, len(self._bases))
        return None

    def _pack(self, roots: list[Root]) -> None:
        for dtype in dict.fromkeys(root.layout.dtype for root in roots):
            alike = [root for root in roots if root.layout.dtype is dtype]
            for some in (alike[start : start + _PACK_SIZE] for start in range(0, len(alike), _PACK_SIZE)):
                starts = [0, *itertools.accumulate(root.layout.extent for root in some)]
                pack = Root(Layout.dense(dtype, starts[-1:]))
                parts = [View(root, Layout.dense(dtype, [root.layout.extent]), 0) for root in some]
                self._nodes.listed.append(Node("cat", torch.ops.aten.cat.default, (parts,), results=(pack.whole,)))
                self._packs |= {root: (pack, start) for root, start in zip(some, starts, strict=False)}


def _is_array(root: Root) -> bool:
    return isinstance(root, Input) and root.is_array
