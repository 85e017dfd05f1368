"""Makes a graph of a segment, by calling torch's own nodes within the mode that `fuse` records with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from smallops.autograd.cpp import Node
from smallops.autograd.rebuilding import Kept
from smallops.autograd.watching import Watcher
from smallops.autograd.wiring import Gradients, Wiring, call_torchs
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.recording import THREAD
from smallops.dispatch.trees import tensors_in
from smallops.dispatch.values import version_of
from smallops.fusion.budget import MAX_NODES
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.nodes import Nodes
from smallops.fusion.capture.python.modes import DISPATCH_MODES
from smallops.fusion.capture.python.variables import History
from smallops.fusion.capture.recorder import Recorder, Settings
from smallops.fusion.graph.ir import Container, Graph, Layout, Output, Root, View, copy_of


def record(wiring: Wiring, nodes: Sequence[Node], arguments: Arguments) -> Graph:
    """Return a graph each of whose results is a dense tensor of its own. Call it `in_clean_thread`."""
    if arguments.obstacle:
        raise UnrecordableError(arguments.obstacle.code, arguments.obstacle.reason)
    # It works on copies, since tensors that share memory now may not at the next call.
    originals = arguments.tensors
    copies = {slot: Layout.of(each).copied_from(each.data_ptr()) for slot, each in originals.items()}
    arguments.tensors, arguments.replaceable = copies, {}
    recorder = Recorder(arguments, History(), Settings(MAX_NODES, is_strict=True), Watcher)
    numbers = {slot: recorder.tape.input(slot, each) for slot, each in arguments.numbers.items()}
    caller = _Caller(recorder, {id(copies[slot]): each for slot, each in originals.items()})
    try:
        THREAD.recorder = recorder.splicer
        DISPATCH_MODES.push(recorder.dispatch_mode)
        with torch.no_grad():
            results = wiring.pull_back(nodes, list((arguments.objects | copies | numbers).values()), caller.call)
        if obstacle := recorder.status.obstacle:
            raise UnrecordableError(obstacle.code, obstacle.reason)
        if any(node.has_effects or node.tells_python for node in recorder.nodes.listed):
            raise UnrecordableError(Code.GRADIENT, "it depends on values or has effects")
        outputs = _outputs(recorder.nodes, results)
        result = Container((None,) * len(outputs), outputs)
        return Graph(tuple(recorder.tracker.inputs), recorder.tape.finish(), tuple(recorder.nodes.listed), result)
    finally:
        DISPATCH_MODES.remove(recorder.dispatch_mode)
        THREAD.recorder = None
        recorder.let_go()


class _Caller:
    """Calls torch's nodes. A node brings its own saved tensors, but its ops get the copies of those."""

    def __init__(self, recorder: Recorder, originals: dict[int, Tensor]) -> None:
        self._nodes = recorder.nodes
        self._mode = recorder.dispatch_mode
        self._autograd = recorder.autograd
        self._originals = originals
        self._saved: list[tuple[Tensor, Tensor]] = []

    def call(self, node: Node, gradients: Gradients, saved: list[Any]) -> Gradients:
        mode, tape = self._mode, self._nodes.tape
        if hasattr(type(node), "torchs_nodes"):
            with self._nodes.unwatched, torch.enable_grad():
                # Some formulas ask a saved tensor whether it needs grad.
                kept = [each.detach().requires_grad_(self._originals[id(each)].requires_grad) for each in saved]
                wiring, nodes = node.torchs_nodes([Kept(each, version_of(each)) for each in kept])
            return wiring.pull_back(nodes, gradients, self.call)
        self._saved = [(self._originals[id(each)], each) for each in tensors_in(saved)]
        mode.operand_for = self._copy_for if self._saved else None
        mode.numbers, mode.matches = list(filter(tape.is_symbolic, saved)), []
        self._autograd.calling = node
        try:
            return call_torchs(node, gradients)
        finally:
            tape.pin(mode.numbers if not mode.matches else ())
            mode.operand_for = None
            mode.numbers = []
            self._autograd.calling = None

    def _copy_for(self, value: object) -> object:
        """A node unpacks its input as the very tensor, but its result as another on the same memory."""
        if not isinstance(value, Tensor):
            return value
        found = [copy for original, copy in self._saved if original._cdata == value._cdata]
        found = found or [copy for original, copy in self._saved if _memory_of(original) == _memory_of(value)]
        if len(found) > 1:
            raise UnrecordableError(Code.GRADIENT, "a node has saved one piece of memory twice")
        return found[0] if found else value


def _memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), Layout.of(tensor)


def _outputs(nodes: Nodes, gradients: Gradients) -> tuple[Output | None, ...]:
    unused = {root for node in nodes.listed for root in node.makes}
    by_torch = {root for node in nodes.listed if node.left_to_torch for root in node.makes}

    def own(view: View) -> Output:
        root, layout = view.root, Layout.dense(view.dtype, view.layout.shape)
        has_all = view.layout.is_dense and layout.extent == root.layout.extent
        if not has_all or root not in unused or (root in by_torch and root.layout != layout):
            nodes.listed.append(copy_of(view, root := Root(layout)))
        unused.discard(root)
        return replace(Output.whole(root), view=View(root, layout, 0))

    return tuple(None if each is None else own(nodes.tracker.view(each)) for each in gradients)
