"""Describes the autograd graph that a recorded call has left behind, as a `History`."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from smallops.autograd import cpp, formulas, lstm, rebuilding
from smallops.autograd.cpp import Edge, Node
from smallops.autograd.functions import Context
from smallops.autograd.history import (
    HIDDEN_LEAF,
    NOWHERE,
    OUTSIDE,
    FusedStage,
    History,
    Link,
    Recipe,
    Region,
    Saved,
    StageResult,
    StandIn,
    ViewStage,
)
from smallops.autograd.keeping import Keeper, Lift, Reachable
from smallops.autograd.origins import Operand, Origins
from smallops.autograd.regions import partition
from smallops.autograd.watching import NO_NODE
from smallops.capture.lstm import Lstms
from smallops.capture.node_builder import NodeBuilder
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.sizes import recorded
from smallops.dispatch.trees import Args, leaves, mapped
from smallops.dispatch.values import is_wrapped_number
from smallops.graph.interpreter import strided_view
from smallops.graph.ir import Form, Input, Layout, Output
from smallops.observer.objects import PLAIN_ATOMS
from smallops.torch_internals import OpOverload, input_metadata_of, sequence_number_of, version_of


def describe(nodes: NodeBuilder, lstms: Lstms, origins: Origins, results: dict[Output, Tensor], lift: Lift) -> History:
    """Return the history of a recorded call. `results` are all the tensors that it made and that outlast it."""
    cpp.load()
    history = _Graph(nodes, lstms, origins, results, lift).history()

    def verify() -> None:
        for stage in history.stages:
            if isinstance(stage, FusedStage):
                rebuilding.verify(stage.region.with_sizes(recorded) if nodes.sizes.domain else stage.region)

    cpp.in_clean_thread(verify)
    return history


class _SavedTensor(NamedTuple):
    """A tensor that a node has saved, with the history that it would be unpacked with."""

    tensor: Tensor | None  # None if it has been written to since
    edge: Edge | None = None
    is_result: bool = False


class _Graph:
    """The nodes between a call's inputs and its results.

    Attributes:
        inputs: The positions of the inputs that need grad, by their edges.
        stages: The index of the stage that makes each node.
    """

    def __init__(
        self, nodes: NodeBuilder, lstms: Lstms, origins: Origins, results: dict[Output, Tensor], lift: Lift
    ) -> None:
        self.nodes = nodes
        self.lift = lift
        self.lstms = lstms
        self.origins = origins
        self.reachable = Reachable(nodes, results)
        self._positions: dict[Output, int] = {}
        self._found = {root: each.tensor for root, each in nodes.tracker.inputs.items() if each.tensor.requires_grad}
        if any(map(cpp.leads_nowhere, self._found.values())):
            raise UnrecordableError(Code.GRADIENT, NO_NODE)
        self.inputs = {cpp.edge_of(tensor): self.position(Output.whole(root)) for root, tensor in self._found.items()}
        self._results = {origins.edge_of(tensor): output for output, tensor in results.items() if output.needs_grad}
        self.stages: dict[Node, int] = {}
        self.sequence_count = 0

    def position(self, output: Output) -> int:
        return self._positions.setdefault(output, len(self._positions))

    def history(self) -> History:
        for edge in self._results:
            if edge and self.origins.is_of_a_function(edge[0]):  # the program could read or assign its attributes
                raise UnrecordableError(Code.HOOK, f"a result comes straight from a `Function`, with {edge[0].name()}")
        views = dict.fromkeys(self._view_nodes())
        regions = partition({edge[0]: None for edge in self._results if edge} | views, self.is_inside)
        self.stages = {node: index for index, nodes in enumerate(regions) for node in nodes}
        stages = [self._view_stage(each[0]) if each[0] in views else _Region(self, each).stage() for each in regions]
        new_leaves = tuple(self.position(Output.whole(root)) for root in self._found if not root.requires_grad)
        return History(tuple(self._positions), tuple(stages), self.sequence_count, new_leaves)

    def is_inside(self, edge: Edge) -> bool:
        """Return whether an edge leads to a node that the call made, other than a leaf's."""
        if edge in self.inputs:
            return False
        if type(edge[0]).__name__ != "AccumulateGrad":
            return bool(self.origins.of(edge[0]))
        tracker = self.nodes.tracker
        leaf = edge[0].variable
        if tracker.is_input(leaf):
            raise UnrecordableError(
                Code.GRADIENT, "a result depends on a tensor whose `requires_grad` it then turns off"
            )
        if isinstance(tracker.root(leaf), Input) and not tracker.has_seen(leaf):
            raise UnrecordableError(
                Code.GRADIENT, "a result that needs grad comes by way of the base of a view that it was given"
            )
        return False

    def source_of(self, edge: Edge) -> int | StageResult:
        return self.inputs[edge] if edge in self.inputs else StageResult(self.stages[edge[0]], edge[1])

    def results_of(self, node: Node) -> tuple[tuple[int, int], ...]:
        edges = ((node, index) for index in range(len(input_metadata_of(node))))
        return tuple((self.position(self._results[edge]), edge[1]) for edge in edges if edge in self._results)

    def offset_of(self, node: Node) -> int:
        """Return a node's `Recipe.sequence_offset`."""
        offset = sequence_number_of(node) - self.origins.first_number
        self.sequence_count = max(self.sequence_count, offset + 1)
        return offset

    def _view_nodes(self) -> Iterator[Node]:
        """Yield the nodes between each result that is a view and its base."""
        bases = {edge for edge, output in self._results.items() if not output.is_derived}
        for edge in self._results:
            while edge and edge not in bases and edge not in self.inputs:
                if edge[0] is None:
                    raise UnrecordableError(Code.GRADIENT, NO_NODE)
                op = self.origins.of(edge[0]).op
                if not (op is strided_view or (isinstance(op, OpOverload) and op.is_view)):
                    raise UnrecordableError(
                        Code.GRADIENT, "a result that needs grad is a view that autograd has lost track of"
                    )
                yield edge[0]
                [edge] = cpp.edges_of(edge[0])

    def _view_stage(self, node: Node) -> ViewStage:
        [edge] = cpp.edges_of(node)
        op, (source, *args), kwargs, results = self.origins.of(node)
        assert isinstance(source, Operand)
        operands = StandIn(source.layout, None), *args
        recipe = Recipe(type(node), op, operands, kwargs, results, (), self.offset_of(node))
        base = self._results.get(edge)
        return ViewStage(recipe, self.position(base) if base else self.source_of(edge), self.results_of(node))


class _Region:
    """Describes the nodes of one region."""

    def __init__(self, graph: _Graph, nodes: list[Node]) -> None:
        self._graph = graph
        self._length = len(nodes)
        self._indices = {node: index for index, node in enumerate(nodes)}
        self._edges: dict[Edge | None, int] = {}  # the fused node's edges; None stands for all hidden leaves
        for node in nodes:
            if not graph.origins.is_of_a_function(node):
                formulas.check(node)
            if type(node).__name__ == lstm.NODE and graph.lstms.has_onednn_layer:
                raise UnrecordableError(Code.GRADIENT, "a result that needs grad comes from a large LSTM")
            for edge in cpp.edges_of(node):
                if edge[0] is not None and edge[0] not in self._indices:
                    is_hidden = edge not in graph.inputs and edge[0] not in graph.stages
                    self._edges.setdefault(None if is_hidden else edge, len(self._edges))

    def stage(self) -> FusedStage:
        graph = self._graph
        saved: dict[Node, list[_SavedTensor | None] | None] = {}
        while len(saved) < len(self._indices):  # `_link` adds the nodes that only saved tensors lead to
            node = list(self._indices)[len(saved)]
            saved[node] = self._saved_by(node)
            for edge in (*cpp.edges_of(node), *(each.edge for each in saved[node] or () if each and each.edge)):
                self._link(edge)
        tensors = {
            node: [each.tensor for each in its or () if each and each.tensor is not None] for node, its in saved.items()
        }
        shown = [each for node in filter(graph.origins.is_of_a_function, tensors) for each in tensors[node]]
        keeper = Keeper(graph.nodes, graph.reachable, graph.position, [*chain(*tensors.values())], shown, graph.lift)
        recipes = tuple(self._recipe(node, its, keeper) for node, its in saved.items())

        head = next(iter(self._indices))
        results = tuple(Layout.dense(form.dtype, self._shape_of(form, recipes[0])) for form in input_metadata_of(head))
        if not all(each.is_addressable for each in results):
            raise UnrecordableError(
                Code.UNUSUAL_TENSOR, "a result needs grad, and has more dimensions or another dtype than kernels take"
            )
        roots, kept = keeper.finish(len(results))
        region = Region(recipes, self._length, len(self._edges), results, roots)
        edges = tuple(edge and graph.source_of(edge) for edge in self._edges)
        return FusedStage(region, edges, kept, graph.results_of(head))

    def _shape_of(self, form: Any, head: Recipe) -> tuple[int, ...]:
        """Return the shape at any size of one of the head's results."""
        shapes = (each.layout.shape for each in leaves(head.results) if type(each) is Form)
        first, *others = [each for each in shapes if recorded(each) == tuple(form.shape)] or [tuple(form.shape)]
        _ = [each == first for each in others]  # comparing narrows the domain to the sizes at which they are all equal
        return first

    def _link(self, edge: Edge) -> Link | None:
        if edge[0] is None:
            return None
        if edge in self._edges:
            return Link(OUTSIDE, self._edges[edge])
        if edge[0] not in self._indices:
            if edge in self._graph.inputs or edge[0] in self._graph.stages:
                raise UnrecordableError(
                    Code.GRADIENT, "its backward pass needs a view that it wrote to, and that outlasts the call"
                )
            if not self._graph.is_inside(edge):
                return Link(HIDDEN_LEAF)
        return Link(self._indices.setdefault(edge[0], len(self._indices)), edge[1])

    def _recipe(self, node: Node, saved: list[_SavedTensor | None] | None, keeper: Keeper) -> Recipe:
        edges = cpp.edges_of(node)
        op, args, kwargs, results = self._graph.origins.of(node)
        if self._graph.origins.is_of_a_function(node):
            op = self._context_of(node, args, saved or ())
        of_leaves = {id(each.variable): (each, 0) for each, _ in edges if type(each).__name__ == "AccumulateGrad"}

        def stand_in(leaf: object) -> object:
            if not isinstance(leaf, Operand):
                return leaf
            if leaf.history is None or leaf.leads_nowhere:
                return StandIn(leaf.layout, Link(NOWHERE) if leaf.leads_nowhere else None, leaf.part)
            edge = leaf.history if isinstance(leaf.history, tuple) else of_leaves.get(id(leaf.history))
            return StandIn(leaf.layout, self._link(edge) if edge and edge in edges else Link(HIDDEN_LEAF), leaf.part)

        def described(each: _SavedTensor) -> Saved:
            if each.tensor is None:
                return Saved(None)
            link = each.edge and (self._link(each.edge) or Link(NOWHERE))
            return keeper.locate(each.tensor, each.is_result)._replace(link=link, is_result=each.is_result)

        operands = mapped(stand_in, (args, kwargs))
        links = tuple(map(self._link, edges))
        offset = self._graph.offset_of(node)
        contents = tuple(each and described(each) for each in saved or ())
        return Recipe(type(node), op, *operands, results, links, offset, contents, is_freed=saved is None)

    def _context_of(self, node: Node, args: Args, saved: Sequence[_SavedTensor | None]) -> Context:
        """Return the context of a `Function`'s node, if that and its saved tensors will make another just like it."""
        context = Context.of(node)
        for name, value in context.attributes:
            if not _is_constant(value) or self._graph.nodes.tape.symbolic_in(value):
                raise UnrecordableError(Code.HOOK, f"{node.name()} has `{name}`, which is no constant")
        needs_grad = tuple(isinstance(each, Operand) and each.history is not None for each in args)
        if node.metadata or node.needs_input_grad != needs_grad:
            raise UnrecordableError(Code.HOOK, f"it changes the `metadata` or the `needs_input_grad` of {node.name()}")
        made = [each for each in saved if each and id(each.tensor) not in self._graph.reachable.by_id]
        if len({id(each.tensor) for each in made}) < len(made) or not all(_is_plain(each, node) for each in made):
            raise UnrecordableError(Code.HOOK, f"{node.name()} saves a tensor that cannot be made again as it was")
        return context

    def _saved_by(self, node: Node) -> list[_SavedTensor | None] | None:
        """Return what a node has saved, or None if it has been freed."""
        if (inner := cpp.unwrapped(node)) is None:
            return None
        found: list[_SavedTensor | None] = []
        for name in lstm.SAVED if type(inner).__name__ == lstm.NODE else cpp.saved_names(type(inner)):
            try:
                variables = cpp.saved_variables(inner, name)
            except RuntimeError:
                return None
            pairs = [(variable, cpp.tensor_in(variable)) for variable in variables]
            if any(tensor is None and not variable.was_not_needed for variable, tensor in pairs):
                return None
            if any(tensor is not None and version_of(tensor) != variable.version for variable, tensor in pairs):
                found += [_SavedTensor(None)] * len(variables)
                continue
            for (_, tensor), unpacked in zip(pairs, cpp.unpacked(inner, name), strict=True):
                found += self._contents(tensor, unpacked)
        return found

    def _contents(self, tensor: Tensor | None, unpacked: Tensor) -> list[_SavedTensor | None]:
        """Return what stands for one `SavedVariable`. Only an LSTM's workspace gives more than one item."""
        graph = self._graph
        if tensor is None or is_wrapped_number(tensor):
            return [None]
        if parts := graph.lstms.parts_of(tensor):
            return list(map(_SavedTensor, parts))
        if unpacked is not tensor:
            # The pointer to a result's node is weak. Where nothing else keeps that alive, torch takes the op's own.
            edge = (unpacked.grad_fn, unpacked.output_nr) if unpacked.grad_fn in graph.stages else None
            return [_SavedTensor(tensor, edge, is_result=True)]
        if id(tensor) in graph.reachable.by_id or not tensor.requires_grad:
            return [_SavedTensor(tensor)]
        if cpp.leads_nowhere(tensor):
            return [_SavedTensor(tensor, (None, 0))]
        return [_SavedTensor(tensor, graph.origins.edge_of(tensor) or cpp.edge_of(tensor))]


def _is_plain(saved: _SavedTensor, node: Node) -> bool:
    """Return whether a tensor that a node has saved is intact, and has no attributes and no graph of its own."""
    has_own_graph = saved.edge and not saved.is_result and saved.edge not in cpp.edges_of(node)
    return saved.tensor is not None and not (vars(saved.tensor) or has_own_graph)


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in PLAIN_ATOMS
