"""Makes a graph of a segment, by calling torch's own nodes within the mode that `fuse` records with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from smallops.autograd.cpp import Node
from smallops.autograd.rebuilding import Kept
from smallops.autograd.watching import Watcher
from smallops.autograd.wiring import Gradients, Wiring, call_torchs
from smallops.dispatch.recording import THREAD
from smallops.dispatch.trees import Args, Kwargs, mapped, tensors_in
from smallops.dispatch.values import version_of
from smallops.fusion.budget import MAX_NODES
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.dispatch_mode import DispatchMode
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.python.modes import DISPATCH_MODES
from smallops.fusion.capture.python.variables import History
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.graph.ir import Container, Graph, Layout, Output, Root, View, copy_of


def record(wiring: Wiring, nodes: Sequence[Node], arguments: Arguments) -> Graph:
    """Return a graph each of whose results is a dense tensor of its own. Call it `in_clean_thread`."""
    if arguments.obstacle:
        raise UnrecordableError(arguments.obstacle)
    # It works on copies, since tensors that share memory now may not at the next call.
    originals = arguments.tensors
    copies = {slot: Layout.of(each).copied_from(each.data_ptr()) for slot, each in originals.items()}
    arguments.tensors, arguments.replaceable = copies, {}
    recorder = Recorder(arguments, History(), MAX_NODES, stops=True, undo=None, watcher=Watcher)
    numbers = {slot: recorder.tape.input(slot, each) for slot, each in arguments.numbers.items()}
    mode = _SegmentMode(recorder, originals_by_copy := {id(copies[slot]): each for slot, each in originals.items()})
    try:
        THREAD.recorder = recorder
        DISPATCH_MODES.push(mode)
        with torch.no_grad():
            results = wiring.pull_back(nodes, list((arguments.objects | copies | numbers).values()), mode.call)
        if any(node.has_effects or node.tells_python for node in recorder.nodes):
            raise UnrecordableError("it depends on values or has effects")
        outputs = _outputs(recorder, results)
        result = Container((None,) * len(outputs), outputs)
        return Graph(tuple(recorder.tracker.inputs), recorder.tape.finish(), tuple(recorder.nodes), result)
    finally:
        DISPATCH_MODES.remove(mode)
        THREAD.recorder = None
        recorder.let_go()
        originals_by_copy.clear()


class _SegmentMode(DispatchMode):
    """A node brings its own saved tensors. This gives its ops the copies of those instead."""

    def __init__(self, recorder: Recorder, originals: dict[int, Tensor]) -> None:
        super().__init__(recorder)
        self._originals, self._saved = originals, list[tuple[Tensor, Tensor]]()

    def call(self, node: Node, gradients: Gradients, saved: list[Any]) -> Gradients:
        if hasattr(type(node), "torchs_nodes"):
            with self._recorder.unwatched, torch.enable_grad():
                # Some formulas ask a saved tensor whether it needs grad.
                kept = [each.detach().requires_grad_(self._originals[id(each)].requires_grad) for each in saved]
                wiring, nodes = node.torchs_nodes([Kept(each, version_of(each)) for each in kept])
            return wiring.pull_back(nodes, gradients, self.call)
        self._saved = [(self._originals[id(each)], each) for each in tensors_in(saved)]
        self.numbers, self.matches = list(filter(self._recorder.tape.is_symbolic, saved)), []
        self._recorder.autograd.calling = node
        try:
            return call_torchs(node, gradients)
        finally:
            self._recorder.tape.pin(self.numbers if not self.matches else ())
            self._saved, self.numbers = [], []
            self._recorder.autograd.calling = None

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = mapped(self._copy_for, (args, kwargs or {})) if self._saved else (args, kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _copy_for(self, value: object) -> object:
        """A node unpacks its input as the very tensor, but its result as another on the same memory."""
        if not isinstance(value, Tensor):
            return value
        found = [copy for original, copy in self._saved if original._cdata == value._cdata]
        found = found or [copy for original, copy in self._saved if _memory_of(original) == _memory_of(value)]
        if len(found) > 1:
            raise UnrecordableError("a node has saved one piece of memory twice")
        return found[0] if found else value


def _memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), Layout.of(tensor)


def _outputs(recorder: Recorder, gradients: Gradients) -> tuple[Output | None, ...]:
    unused = {root for node in recorder.nodes for root in node.makes}
    by_torch = {root for node in recorder.nodes if node.left_to_torch for root in node.makes}

    def own(view: View) -> Output:
        root, layout = view.root, Layout.dense(view.dtype, view.layout.shape)
        has_all = view.layout.is_dense and layout.extent == root.layout.extent
        if not has_all or root not in unused or (root in by_torch and root.layout != layout):
            recorder.nodes.append(copy_of(view, root := Root(layout)))
        unused.discard(root)
        return replace(Output.whole(root), view=View(root, layout, 0))

    return tuple(None if each is None else own(recorder.tracker.view(each)) for each in gradients)
