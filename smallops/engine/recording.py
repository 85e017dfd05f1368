"""Makes a graph of a segment, by calling torch's own nodes within the mode that `fuse` records with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor
from torch._ops import OpOverload

from smallops.dispatch.trees import Args, Kwargs, mapped, tensors_in
from smallops.engine.nodes import FUSED_NODE
from smallops.engine.wiring import Gradients, Wiring, call_node, materialized
from smallops.fusion.budget import MAX_NODES_AT_ONCE
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.dispatch_mode import DispatchMode
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.numbers import is_symbolic, pinned
from smallops.fusion.capture.python.variables import History
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.graph.backward import Backward
from smallops.fusion.graph.ir import Container, Graph, Layout, Output, Root, View, copy_of


def record(wiring: Wiring, nodes: Sequence[Any], arguments: Arguments) -> Graph:
    """Each result of the graph is a dense tensor of its own, which can become a `.grad`."""
    if arguments.obstacle:
        raise UnrecordableError(arguments.obstacle)
    # It works on copies, since tensors that share memory now may not at the next call.
    originals = arguments.tensors
    copies = {slot: Layout.of(each).copied_from(each.data_ptr()) for slot, each in originals.items()}
    arguments.tensors, arguments.replaceable = copies, {}
    recorder = Recorder(arguments, History(), MAX_NODES_AT_ONCE, stops=True, undo=None)
    numbers = {slot: recorder.tape.input(slot, each) for slot, each in arguments.numbers.items()}
    mode = _SegmentMode(recorder, by_copy := {id(copies[slot]): each for slot, each in originals.items()})
    try:
        with mode:
            results = wiring.pull_back(nodes, list((arguments.objects | copies | numbers).values()), mode.call)
        if any(node.has_effects or node.tells_python for node in recorder.nodes):
            raise UnrecordableError("it depends on values or has effects")
        outputs = _outputs(recorder, results)
        result = Container((None,) * len(outputs), outputs)
        return Graph(tuple(recorder.tracker.inputs), recorder.tape.finish(), tuple(recorder.nodes), result)
    finally:
        recorder.tracker.forget_storages()
        by_copy.clear()  # the rest waits for the collector


class _SegmentMode(DispatchMode):
    """A node brings its own saved tensors. This gives its ops the copies of those instead."""

    def __init__(self, recorder: Recorder, originals: dict[int, Tensor]) -> None:
        super().__init__(recorder)
        self._originals, self._saved = originals, list[tuple[Tensor, Tensor]]()

    def call(self, node: Any, gradients: Gradients, saved: list[Any]) -> Gradients:
        if type(node) is FUSED_NODE:
            return _spliced(self._recorder, node.node.backward, materialized(node, gradients), saved)
        self._saved = [(self._originals[id(each)], each) for each in tensors_in(saved)]
        self.numbers, self.matches = list(filter(is_symbolic, saved)), []
        try:
            return call_node(node, gradients, saved)
        finally:
            pinned(self.numbers if not self.matches else ())
            self._saved, self.numbers = [], []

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


def _spliced(recorder: Recorder, backward: Backward, gradients: list[Tensor], saved: list[Tensor]) -> Gradients:
    """Add the graph that a fused node has already, and return tensors that stand for its results."""
    graph, tracker = cast(Graph, backward.graph), recorder.tracker
    results = cast(tuple[Output | None, ...], cast(Container, graph.result).items[1:])
    with recorder.unwatched:
        roots: dict[Root, Root] = dict(zip(graph.inputs, map(tracker.root, saved), strict=True))
        if any(old.layout != new.layout for old, new in roots.items()):
            raise UnrecordableError("a saved tensor has another layout")
        tensors = {each.view.root: each.view.root.layout.new_tensor() for each in results if each}
        if not all(type(root) is Root for root in tensors):
            raise UnrecordableError("a gradient is constant")
        roots |= {root: cast(Root, tracker.add_result(tensor.zero_(), [])) for root, tensor in tensors.items()}

        written = {root for node in graph.nodes for root in node.writes}
        for root, view in zip(backward.gradients, map(tracker.view, gradients), strict=True):
            if view.is_whole and view.layout == root.layout and root not in written and root not in roots:
                roots[root] = view.root
            else:
                recorder.nodes.append(copy_of(view, roots.get(root, root)))
        recorder.nodes += (node.substituted(roots) for node in graph.nodes)
        views = (each.view if each else None for each in results)
        return [tensors[each.root].as_strided(*each.layout[1:], each.start) if each else None for each in views]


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
