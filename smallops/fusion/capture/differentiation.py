"""Records the way back from the results that need grad, once the function has returned."""

import functools
import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from smallops.dispatch.checking import state_of
from smallops.dispatch.trees import mapped
from smallops.fusion.capture import training
from smallops.fusion.capture.dispatch_mode import DispatchMode
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.graph import regions
from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.fusion.graph.backward import Backward, Differentiation, Script
from smallops.fusion.graph.ir import (
    Constant,
    Container,
    Graph,
    Input,
    Layout,
    Node,
    Output,
    Root,
    Symbol,
    View,
    copy_of,
)
from smallops.fusion.graph.regions import Edge, Region
from smallops.native.abi.plan import FIRST_ARGUMENT, MAX_ARGUMENT_SLOTS

# An output that the caller does not use gets a gradient of zeros. For these, that is the same as none.
_LINEAR_IN_EACH = ("Split", "UnsafeSplit", "Unbind", "MkldnnRnnLayer")
_PACK_SIZE = 64  # roots
_aten = torch.ops.aten


class Differentiator:
    """It adds to the recorder's nodes those that keep what the way back needs."""

    def __init__(self, recorder: Recorder, results: dict[Output, torch.Tensor]) -> None:
        self._recorder, self._tracker, self._results = recorder, recorder.tracker, results
        self._objects: dict[object, int] = {}
        self._edges: dict[Edge, int] = {}

    def differentiation(self) -> Differentiation:
        found = self._tracker.inputs
        inputs = {regions.edge_of(each.tensor): root for root, each in found.items() if each.tensor.requires_grad}
        results = {regions.edge_of(tensor): output for output, tensor in self._results.items()}
        self._edges = {edge: self._position(Output.whole(root)) for edge, root in inputs.items()}
        sources = tuple(self._edges.values())
        self._edges |= {edge: self._position(output) for edge, output in results.items()}
        nodes = tuple(map(self._backward, regions.partition(results, inputs)))
        script = self._script() if any(each.graph for each in nodes) else ""
        return Differentiation(tuple(self._objects), nodes, sources, script)

    def _position(self, value: object) -> int:
        return self._objects.setdefault(value, len(self._objects))

    def _backward(self, region: Region) -> Backward:
        for node in region.nodes:
            training.check_node(node)
        if len(region.outputs) > 1 and not region.nodes[0].name().startswith(_LINEAR_IN_EACH):
            raise UnrecordableError(f"results that need grad come from several outputs of one {region.nodes[0].name()}")
        layouts = [Layout.dense(form.dtype, form.shape) for form in map(regions.form_at, region.outputs)]
        if not all(each.is_addressable for each in layouts):
            raise UnrecordableError("a result needs grad, and has more dimensions or another dtype than kernels take")
        for edge, layout in zip(region.outputs, layouts, strict=True):
            if edge not in self._edges:  # only its place in the graph matters
                self._edges[edge] = self._position(replace(Output.whole(root := Root(layout)), needs_grad=True))
                options = {"dtype": layout.dtype}
                blank = Node(
                    "empty", _aten.empty.memory_format, (layout.shape,), options, (root.whole,), only_allocates=True
                )
                self._recorder.nodes.append(blank)
        ends = Backward(
            tuple(map(self._edges.__getitem__, region.inputs)), tuple(map(self._edges.__getitem__, region.outputs))
        )
        gradients = [torch.ones(each.shape, dtype=each.dtype, device="cpu") for each in layouts]
        roots = tuple(self._tracker.add_result(each, []) or Root(Layout.of(each)) for each in gradients)
        try:
            nodes, results = self._record(region, gradients)
        except UnrecordableError:
            raise
        except RuntimeError as error:  # as when the function has itself called `backward`
            if self._recorder.failure:
                raise UnrecordableError(f"its backward pass fails: {error}") from None
            return ends._replace(error=str(error))
        return self._separated(ends._replace(gradients=roots), nodes, results, region)

    def _record(self, region: Region, gradients: list[torch.Tensor]) -> tuple[list[Node], list[Output | None]]:
        recorder, start = self._recorder, len(self._recorder.nodes)

        def pull_back() -> list[torch.Tensor | None]:
            with torch.no_grad(), DispatchMode(recorder):
                return regions.pull_back(region, gradients)

        try:
            results = regions.outside_any_pass(pull_back)
            nodes = recorder.nodes[start:]
        finally:
            del recorder.nodes[start:]
        if recorder.failure:
            raise UnrecordableError(recorder.failure)
        view = self._tracker.view
        return nodes, [
            None if each is None else Output(view(each), False, False, False, 0, id(each), True) for each in results
        ]

    def _separated(
        self, backward: Backward, nodes: list[Node], results: list[Output | None], region: Region
    ) -> Backward:
        """Give the nodes of a backward pass a graph of their own."""
        own = {*backward.gradients, *(root for node in nodes for root in node.makes)}
        for node in nodes:
            if node.tells_python or node.draws or not own.issuperset(node.writes) or Symbol in map(type, node.operands):
                raise UnrecordableError(f"its backward pass depends on values or has effects, at `{node.name}`")
        used = [*(root for node in nodes for root in node.reads), *(each.view.root for each in results if each)]
        needed = [root for root in dict.fromkeys(used) if root not in own and not isinstance(root, Constant)]
        homes: dict[Root, tuple[Root, int]] = {
            root: (root, 0) for root in needed if isinstance(root, Input) and not root.is_array
        }
        # The caller may write to a result through `.data`, and torch's nodes would see that.
        near = [each for each in self._results if self._objects[each] in (*backward.inputs, *backward.outputs)]
        shared = {each.view.root: each for each in near if each.view.root in needed and _has_all(each.view)}
        homes |= {root: (root, 0) for root in shared}
        homes |= self._packed([root for root in needed if root not in homes])
        saved = list(dict.fromkeys(root for root, _ in homes.values()))
        first = FIRST_ARGUMENT + len(backward.gradients)
        if first + len(saved) >= MAX_ARGUMENT_SLOTS:
            raise UnrecordableError("its backward pass needs too many of the tensors that it found")
        inputs = {
            root: Input(
                (shared[root].view if root in shared else root).layout,
                getattr(root, "name", f"saved{slot - first}"),
                slot,
            )
            for slot, root in enumerate(saved, first)
        }

        def moved(leaf: object) -> Any:
            if type(leaf) is Output:
                return replace(leaf, view=moved(leaf.view))
            if type(leaf) is not View or leaf.root not in homes:
                return leaf
            root, start = homes[leaf.root]
            return View(inputs[root], leaf.layout, start + leaf.start)

        nodes = [
            replace(
                each,
                args=mapped(moved, each.args),
                kwargs=mapped(moved, each.kwargs),
                formula=mapped(moved, each.formula),
            )
            for each in nodes
        ]
        result = Container((None,) * (1 + len(results)), (None, *map(moved, results)))  # as `backward` returns them
        checked = [self._objects[each] for each in near if each.view.root in homes and each not in shared.values()]
        as_they_are, found = {id(each): each for each in regions.saved_in(region)}, self._tracker.inputs
        pinned = (isinstance(root, Input) and id(found[root].tensor) not in as_they_are for root in saved)
        return backward._replace(
            saved=tuple(self._position(shared.get(root) or Output.whole(root)) for root in saved),
            pinned=tuple(itertools.compress(itertools.count(), pinned)),
            checked=tuple(checked),
            graph=Graph(tuple(inputs.values()), Arithmetic(), tuple(nodes), result),
        )

    def _packed(self, roots: Collection[Root]) -> dict[Root, tuple[Root, int]]:
        """Add nodes that copy some roots into a few, since each tensor costs a microsecond. Return where each went."""
        homes: dict[Root, tuple[Root, int]] = {}
        for dtype in dict.fromkeys(root.layout.dtype for root in roots):
            alike = [root for root in roots if root.layout.dtype is dtype]
            for some in (alike[start : start + _PACK_SIZE] for start in range(0, len(alike), _PACK_SIZE)):
                starts = [0, *itertools.accumulate(root.layout.extent for root in some)]
                pack = Root(Layout.dense(dtype, starts[-1:]))
                if not all(each.layout.is_addressable for each in some):
                    raise UnrecordableError("its backward pass needs a tensor that kernels do not take")
                parts = [View(root, Layout.dense(dtype, [root.layout.extent]), 0) for root in some]
                self._recorder.nodes.append(Node("cat", _aten.cat.default, (parts,), results=(pack.whole,)))
                homes |= {root: (pack, start) for root, start in zip(some, starts, strict=False)}
        return homes

    def _script(self) -> Script | str:
        recorder, writer = self._recorder, self._recorder.script
        results = tuple(map(writer.place_of, self._results.values()))
        if None in results or any(root.requires_grad for root in self._tracker.writes):
            writer.spoil("it writes to a tensor that needs grad, or gets a result other than from a torch function")
        if writer.failure:
            return writer.failure
        end = writer.end_of(self._results.values())
        used = {place: source for place, source in writer.sources.items() if place < end.places}
        written = [root for root in self._tracker.writes if root in used.values()]
        first = [copy_of(root.whole) for root in written]
        sources = {root: node.makes[0] for root, node in zip(written, first, strict=True)}
        generators = []
        for generator in (
            recorder.generators.watched() if any(node.draws for node in recorder.nodes[: end.nodes]) else ()
        ):
            state = Root(Layout.of(state_of(generator)))
            first.append(
                Node(
                    "get_state",
                    functools.partial(state_of, generator),
                    (),
                    results=(state.whole,),
                    left_to_torch="it is for `create_graph`",
                )
            )
            generators.append((generator, self._position(Output.whole(state))))
        recorder.nodes[:0] = first
        inputs, copies = {}, set()
        for place, source in used.items():
            source = sources.get(source, source) if isinstance(source, Input) else source
            inputs[place] = self._position(Output.whole(source) if isinstance(source, Root) else source)
            copies |= {inputs[place]} if type(source) is Root else set()
        calls = Arithmetic((None,) * end.places, inputs, tuple(writer.operations[: end.operations]))
        return Script(calls, tuple(each or 0 for each in results), frozenset(copies), tuple(generators))


def _has_all(view: View) -> bool:
    return view.start == 0 and view.layout.is_compact and view.layout.extent == view.root.layout.extent
