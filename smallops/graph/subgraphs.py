"""A *subgraph* is a graph that several nodes call, as the turns of a loop call one inner function."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from smallops.dispatch.trees import mapped
from smallops.graph.ir import Container, Graph, Input, Node, Output, Root, Symbol, View

MAX_SHORT_LOOP = 300  # nodes in all of a graph's calls. So few are quick to lower, and the passes can join them.


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The op of a *call* node. The node's operands are a view for each of the body's inputs, and then numbers.

    Attributes:
        body: Its result is a tuple of whole roots, and the places of its arithmetic are the numbers.
        moving: The inputs for which the calls have different views. Such a view overlaps no written one.
    """

    body: Graph
    moving: frozenset[Input]

    def __call__(self, *operands: object) -> object:
        raise TypeError("a call node has to be inlined or lowered")

    @functools.cached_property
    def results(self) -> list[Root]:
        return [cast(Output, each).view.root for each in cast(Container, self.body.result).items]

    def views_in(self, call: Node) -> dict[Root, View]:
        """Return the caller's view for each of the body's inputs."""
        return dict(zip(self.body.inputs, cast(Sequence[View], call.args), strict=False))

    def outside(self, call: Node, value: Any) -> Any:
        """Return the caller's views and symbols for some of the body's. Its views must be of its inputs."""
        return mapped(functools.partial(_outside, self.views_in(call), call.args[len(self.body.inputs) :]), value)


def inlined(node: Node) -> Iterator[Node]:
    """Yield the nodes that a call stands for, or any other node itself."""
    if type(subgraph := node.op) is not Subgraph:
        yield node
        return
    views = subgraph.views_in(node) | {
        root: Root(root.layout).whole for each in subgraph.body.nodes for root in each.makes
    }
    views |= {root: made.whole for root, made in zip(subgraph.results, node.makes, strict=True)}
    outside = functools.partial(_outside, views, node.args[len(subgraph.body.inputs) :])
    for each in subgraph.body.nodes:
        args, kwargs, results, formula = mapped(outside, (each.args, each.kwargs, each.results, each.formula))
        changes = {"writes": tuple(views[root].root for root in each.writes), "follows_python": node.follows_python}
        yield replace(each, args=args, kwargs=kwargs, results=results, formula=formula, **cast(Any, changes))


def inline_calls(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(each for node in graph.nodes for each in inlined(node)))


def inline_short_loops(graph: Graph) -> Graph:
    """Replace the calls with their bodies, if that makes few nodes."""
    return inline_calls(graph) if 0 < inlined_size(graph.nodes) <= MAX_SHORT_LOOP else graph


def inlined_size(nodes: Sequence[Node]) -> int:
    """Return how many nodes the calls among some stand for."""
    return sum(len(node.op.body.nodes) for node in nodes if type(node.op) is Subgraph)


def _outside(views: dict[Root, View], numbers: Sequence[object], leaf: object) -> object:
    if type(leaf) is View and leaf.root in views:
        given = views[leaf.root]
        return View(given.root, leaf.layout, given.start + leaf.start, leaf.requires_grad)
    return numbers[leaf.place] if type(leaf) is Symbol else leaf
