"""An inner function's template, from which its later calls are made and recorded without running its Python."""

import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from smallops.capture.loops.abstracting import Abstraction
from smallops.capture.loops.contexts import Context, NotReusableError
from smallops.capture.loops.observations import Existing, Made, NewContainer, Observation
from smallops.capture.node_builder import NodeBuilder
from smallops.dispatch.checking import Snapshot, set_version
from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.op import Op
from smallops.dispatch.trees import leaves
from smallops.graph.interpreter import Indices, resolver, strided_view
from smallops.graph.ir import Input, Layout, Node, Root, Symbol, View, put_window
from smallops.graph.kernel_choice import kernel_call
from smallops.ops.functions import quiet_function
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import is_view, set_creation_meta, version_of

_MAX_WRITTEN_BYTES = 1 << 20  # of one operand. Each call saves them, in case it has to be observed after all.


class Template:
    """What two calls of an inner function had in common."""

    def __init__(self, nodes: NodeBuilder, name: str, first: Observation, second: Observation) -> None:
        if first.context.form != second.context.form:
            raise NotReusableError
        pairs = enumerate(zip(first.context.leaves, second.context.leaves, strict=True))
        self._moving = [index for index, (a, b) in pairs if a != b]
        abstraction = Abstraction(second, self._moving)
        if Abstraction(first, self._moving).origins != abstraction.origins:
            raise NotReusableError
        self._nodes = nodes
        self._name = name
        self._earlier = first.context.leaves
        self._observed = second
        self._sources = list(abstraction.sources)
        self._places = list(abstraction.places)
        self._subgraph = abstraction.subgraph(nodes.tape.values)
        body = self._subgraph.body
        self._writes = [body.inputs.index(root) for node in body.nodes for root in node.writes if type(root) is Input]
        self._generators = {each for node in body.nodes if node.draws for each in _generators_of(node)}
        if len(self._generators) > 1:
            raise NotReusableError
        self._indices: Indices = {Symbol: 0}
        for root in (*body.inputs, *(root for node in body.nodes for root in node.makes)):
            self._indices[root] = len(self._indices)
        self._runners = [_runner(node, self._indices) for node in body.nodes]
        self._checked: set[tuple[Root, ...]] = set()

    def call(self, context: Context) -> object:
        """Make a call and record it. Raise `NotReusableError`, having changed nothing, if it would go otherwise."""
        observed = self._observed
        given = context.description.leaves
        self._check_context(context)
        tape = self._nodes.tape
        places = {cast(int, observed.context.leaves[at]): each for at in self._moving if type(each := given[at]) is int}
        if (values := tape.rehearse(observed.arithmetic, places)) is None:
            raise NotReusableError
        views = [each.whole if isinstance(each, Input) else cast(View, given[each]) for each in self._sources]
        tensors = [self._tensor(context, each) for each in self._sources]
        self._check_apart(views)
        bumped = [(self._tensor(context, key), bumps) for key, bumps in observed.bumps.items() if bumps or self._writes]
        versions = [version_of(tensor) + bumps for tensor, bumps in bumped]
        roots = self._run([values[each] if each in values else tape.values[each] for each in self._places], tensors)
        for (tensor, _), version in zip(bumped, versions, strict=True):
            set_version(tensor, version)

        places = tape.repeat(observed.arithmetic, places, values)
        with self._nodes.status.attempt:
            self._add_node(views, tensors, [places.get(each, each) for each in self._places], roots)
        objects = list(context.objects)
        unused = dict(roots)
        for made in observed.made:
            objects.append(self._object(made, objects, roots, unused, places))
        for location, index in observed.assigned:
            location.set(objects[index])
        return objects[observed.result]

    def _tensor(self, context: Context, source: int | Input) -> Tensor:
        return self._nodes.tracker.inputs[source].tensor if isinstance(source, Input) else context.objects[source]

    def _check_context(self, context: Context) -> None:
        """Check that only what differed between the two observed calls differs now, and only as it did then."""
        if context.description.form != self._observed.context.form:
            raise NotReusableError
        triples = zip(self._earlier, self._observed.context.leaves, context.description.leaves, strict=True)
        for first, second, now in triples:
            if first == second != now:
                raise NotReusableError
            is_of_an_input = type(second) is View and isinstance(second.root, Input)
            if is_of_an_input and cast(View, now).root is not cast(View, second).root:  # the call may reach it as such
                raise NotReusableError

    def _check_apart(self, views: list[View]) -> None:
        """Check that no written operand overlaps another in a way that the observed calls may not have."""
        moving = [root in self._subgraph.moving for root in self._subgraph.body.inputs]
        for written, other in itertools.product(set(self._writes), range(len(views))):
            may_differ = written != other and (moving[written] or moving[other])
            if may_differ and views[written].root is views[other].root and _meet(views[written], views[other], 0, 0):
                raise NotReusableError
        inputs = tuple(each.root for each in views if isinstance(each.root, Input))
        if self._writes and inputs not in self._checked:
            starts = {root: self._nodes.tracker.inputs[root].tensor.data_ptr() for root in inputs}
            for a, b in itertools.permutations(starts, 2):
                is_written = any(views[each].root is a for each in self._writes)
                if is_written and _meet(a.whole, b.whole, starts[a], starts[b]):
                    raise NotReusableError
            self._checked.add(inputs)

    def _run(self, numbers: list[object], tensors: list[Tensor]) -> dict[Root, Tensor]:
        """Run the body's nodes, and return its results' tensors. An error must come from the program's own line."""
        if self._generators:
            with self._nodes.status.attempt:
                self._nodes.generators.check()
        if self._nodes.status.obstacle:
            raise NotReusableError
        snapshot = Snapshot(self._generators)
        objects: list[Any] = [(None, numbers), *tensors]
        try:
            for run in self._runners:
                run(objects, snapshot)
        except Exception as error:
            raise_if_from_a_signal(error)
            snapshot.restore()
            raise NotReusableError from None
        return {root: objects[self._indices[root]] for root in self._subgraph.results}

    def _add_node(self, views: list[View], tensors: list[Tensor], places: list[int], roots: dict[Root, Tensor]) -> None:
        nodes = self._nodes
        body = self._subgraph.body
        for index in self._writes:
            nodes.shared.note_write(nodes.tracker.write(tensors[index]))
        symbols = (Symbol(each, nodes.tape.values[each]) for each in places)

        def make_node(**fields: Any) -> Node:
            return Node(
                self._name,
                self._subgraph,
                (*views, *symbols),
                dict(zip(["generator"], self._generators - {torch.default_generator}, strict=False)),
                writes=tuple(views[index].root for index in self._writes),
                may_raise=any(each.may_raise for each in body.nodes),
                draws=any(each.draws for each in body.nodes),
                **fields,
            )

        nodes.add(nodes.finish(make_node, tuple(roots.values()), []))

    def _object(
        self,
        made: Made,
        objects: list[Any],
        roots: dict[Root, Tensor],
        unused: dict[Root, Tensor],
        places: dict[int, int],
    ) -> object:
        """Make one of the objects that the call leaves behind. Only one of them can be a root's own tensor."""
        match made:
            case Existing(value):
                return value
            case Symbol(place):
                return self._nodes.tape.tracked(places.get(place, place))
            case NewContainer(kind, indices):
                parts = [objects[index] for index in indices]
                if kind is dict:
                    return dict(zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True))
                return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
        view, version, creation = made
        if creation is None and view.is_whole and view.root in unused and not is_view(unused[view.root]):
            tensor = unused.pop(view.root)
        else:
            tensor = strided_view(roots[view.root], *view.layout[1:], view.start)
            if creation is None:
                tensor = tensor.detach()
            else:
                set_creation_meta(tensor, creation)
        set_version(tensor, version)
        return tensor


def _generators_of(node: Node) -> list[torch.Generator]:
    given = [each for each in node.operands if isinstance(each, torch.Generator)]
    return given or [torch.default_generator]


def _meet(a: View, b: View, address_of_a: int, address_of_b: int) -> bool:
    """Return whether the extents of two views overlap, given the addresses of their roots."""
    a_start = address_of_a + a.start * a.dtype.itemsize
    b_start = address_of_b + b.start * b.dtype.itemsize
    return a_start < b_start + b.layout.nbytes and b_start < a_start + a.layout.nbytes


def _runner(node: Node, indices: Indices) -> Callable[[list[Any], Snapshot], None]:
    """Return a function that runs a node as the observed calls did, and adds its results to a call's objects."""
    function = quiet_function(node.op) if isinstance(node.op, Op) else node.op
    operands = node.args, node.kwargs
    if not (node.left_to_torch or node.only_allocates) and (call := kernel_call(node.op, *operands)):
        function, operands = call.dispatcher.quiet, (call.args, call.kwargs)
    resolve = resolver(operands, indices)
    savers = node.op.savers if type(node.op) is JitCall else ()
    written = [
        each for each in node.operands if type(each) is View and type(each.root) is Input and each.root in node.writes
    ]
    is_window = node.op is put_window
    sizes = (math.prod(each.layout.shape) * each.dtype.itemsize for each in written)
    if not is_window and max(sizes, default=0) > _MAX_WRITTEN_BYTES:
        raise NotReusableError
    resolve_written = resolver(written, indices)

    def run(objects: list[Any], snapshot: Snapshot) -> None:
        args, kwargs = resolve(objects)
        for tensor in resolve_written(objects):
            snapshot.add_values(strided_view(tensor, args[2].shape, (1,), int(args[1])) if is_window else tensor)
        snapshot.add_saved(savers)
        result = function(*args, **kwargs)
        for view, tensor in zip(node.results, cast(list[Tensor], leaves(result)), strict=False):
            if view:
                if Layout.of(tensor) != view.layout:
                    raise NotReusableError
                objects.append(tensor)

    return run
