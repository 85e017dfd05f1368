"""Makes a subgraph of an inner function's nodes, by finding where each view and number that they use has come from."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

from smallops.capture.loops.contexts import NotReusableError, form_of_constant, is_constant
from smallops.capture.loops.observations import Existing, Made, NewTensor, Observation
from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.trees import leaves, mapped
from smallops.graph.arithmetic import Arithmetic
from smallops.graph.ir import (
    Constant,
    Container,
    Graph,
    Input,
    Node,
    Output,
    Root,
    Symbol,
    View,
    put_window,
    take_window,
)
from smallops.graph.subgraphs import Subgraph, inlined, inlined_size

MAX_BODY = 3_000  # nodes


class Abstraction:
    """An observed call, in terms of its context.

    Attributes:
        sources: For each of the body's inputs, the index of an object of the context, or one of the graph's inputs.
        places: For each of the body's numbers, its place on the tape in the observed call.
        origins: Where each view and number comes from. Two calls that did the same have equal ones.
    """

    def __init__(self, observed: Observation, moving: Collection[int]) -> None:
        """`moving` has the indices of the context's tensors and numbers that differ between calls."""
        if not 0 < len(observed.nodes) + inlined_size(observed.nodes) <= MAX_BODY:
            raise NotReusableError
        self._observed = observed
        self._moving = moving
        self._own: dict[Root, int] = {}
        self.sources: dict[int | Input, Input] = {}
        self.places: dict[int, int] = {}
        self.origins: list[object] = []
        self._nodes = [self._node(each) for node in observed.nodes for each in inlined(node)]
        self.origins += [
            self._origin(each) for operation in observed.arithmetic.operations for each in operation.operands
        ]
        self.origins += map(self._origin, observed.arithmetic.outcomes)
        self.origins += map(self._origin_of_object, observed.made)
        self.origins += [observed.result, *(index for _, index in observed.assigned)]

    def subgraph(self, values: list[Any]) -> Subgraph:
        """Return the subgraph, given the values on the tape."""
        results = dict.fromkeys(each.view.root for each in self._observed.made if type(each) is NewTensor)
        numbers = tuple(values[place] for place in self.places)
        arithmetic = Arithmetic(numbers, constants=tuple(range(len(numbers))))
        result = Container((0,) * len(results), tuple(map(Output.whole, results)))
        body = Graph(tuple(self.sources.values()), arithmetic, tuple(self._nodes), result)
        return Subgraph(body, frozenset(root for source, root in self.sources.items() if source in self._moving))

    def _node(self, node: Node) -> Node:
        if node.tells_python or (type(node.op) is JitCall and not node.op.is_reversible):
            raise NotReusableError
        self.origins.append(node.name)
        args, kwargs, formula = mapped(self._leaf, (node.args, node.kwargs, node.formula))
        pairs = zip(node.operands, leaves((args, kwargs) if kwargs else args), strict=True)
        written = (cast(View, new).root for old, new in pairs if type(old) is View and old.root in node.writes)
        writes = tuple(dict.fromkeys(written))
        if node.op in (take_window, put_window):  # its start counts from the root, wherever its base is
            given = self._observed.context.leaves
            moving_roots = {each.root for index in self._moving if type(each := given[index]) is View}
            if cast(View, node.args[0]).root in moving_roots:
                raise NotReusableError
        self._own |= {root: index for index, root in enumerate(node.makes, len(self._own))}
        return replace(node, args=args, kwargs=kwargs, formula=formula, writes=writes)

    def _leaf(self, leaf: object) -> object:
        if type(leaf) is Symbol:
            self.origins.append(self._origin(leaf.place))
            return Symbol(self.places.setdefault(leaf.place, len(self.places)), leaf.example)
        if type(leaf) is not View:
            return leaf
        if leaf.root in self._own or isinstance(leaf.root, Constant):
            self.origins.append((self._own.get(leaf.root), leaf.layout, leaf.start))
            return leaf
        source, given = self._source_of(leaf)
        if source not in self.sources:
            root = Input(given.layout, f"in{len(self.sources)}")
            if type(source) is Input:
                root = replace(root, requires_grad=source.requires_grad, inference=source.inference)
            self.sources[source] = root
        self.origins.append((source, None, leaf.layout, start := leaf.start - given.start))
        return View(self.sources[source], leaf.layout, start, leaf.requires_grad)

    def _source_of(self, view: View) -> tuple[int | Input, View]:
        """Return the tensor of the context, or the input, that a view has been made of."""
        given = enumerate(self._observed.context.leaves)
        holders = {index: each for index, each in given if type(each) is View and _lies_within(view, each)}
        moving = [index for index in holders if index in self._moving]
        if moving and len(holders) == 1:
            return holders.popitem()
        if not moving and type(view.root) is Input and not view.root.is_array:
            return view.root, view.root.whole
        if not moving and holders:
            return max(holders.items(), key=lambda each: each[1].layout.extent)
        raise NotReusableError

    def _origin_of_object(self, made: Made) -> object:
        match made:
            case NewTensor(view):
                return self._own[view.root]
            case Symbol(place):
                return self._origin(place)
            case Existing(value):
                return form_of_constant(value) if is_constant(value) else id(value)
        return made

    def _origin(self, place: int) -> object:
        """Return where a place on the tape comes from: the call itself, its context, or somewhere that stays."""
        if place >= self._observed.arithmetic.first_place:
            return "own", place - self._observed.arithmetic.first_place
        given = self._observed.context.leaves
        return next((("given", index) for index in self._moving if given[index] == place), place)


def _lies_within(view: View, other: View) -> bool:
    end = view.start + view.layout.extent
    return view.root is other.root and other.start <= view.start and end <= other.start + other.layout.extent
