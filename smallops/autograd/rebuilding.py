"""Makes torch's own nodes for a region, around the tensors that its fused node has kept. Nothing is computed.

Each op is called on blank tensors, under a mode that hands back blank results. Autograd lies above the mode, so it
makes its usual node. The blanks that the node has saved are then exchanged for the kept tensors.
The thread must be in no mode: see `cpp.in_clean_thread`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smallops.autograd import cpp, lstm
from smallops.autograd.cpp import Edge, Node
from smallops.autograd.functions import Context
from smallops.autograd.history import HIDDEN_LEAF, NOWHERE, OUTSIDE, Link, Recipe, Region, Saved, StandIn
from smallops.autograd.origins import writes_to_first
from smallops.dispatch.modes import QuietDispatchMode
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs, mapped, tensors_in
from smallops.graph.interpreter import strided_view
from smallops.graph.ir import Form
from smallops.native.abi import autograd, autograd_probe
from smallops.native.abi.autograd import SavedVariable
from smallops.native.abi.autograd_probe import address_of
from smallops.torch_internals import OpOverload, base_of, sequence_number_of


class Kept(NamedTuple):
    """A tensor that a fused node has kept, and its state when it was saved."""

    tensor: Tensor
    version: int
    was_leaf: bool = True


class RebuiltNodes(list[Node]):
    """A list of nodes that also holds their results. In older releases, only a result keeps a Python node alive."""

    results: list[Tensor]


def rebuild(region: Region, fused: Node, kept: Sequence[Kept] | None) -> RebuiltNodes:
    """Return the nodes that a backward pass runs, in their order. If `kept` is None, they come already freed.

    They have the fused node's edges, and a saved result of the head has the fused node for its history.
    """
    graph = _Graph(region, cpp.edges_of(fused))
    first_number = sequence_number_of(fused) - region.nodes[0].sequence_offset
    for recipe, node in zip(region.nodes, graph.nodes, strict=True):
        _renumber(node, first_number + recipe.sequence_offset)
    for index, (recipe, node) in enumerate(zip(region.nodes, graph.nodes, strict=True)):
        if recipe.is_freed or (kept is None and index < region.length):
            autograd_probe.release(address_of(node))
        elif kept is not None:
            inner = cpp.unwrapped(node)
            for variable, saved in zip(cpp.all_saved_variables(inner), recipe.saved, strict=True):
                if saved:
                    edge = (fused, saved.link.input_nr) if saved.link and saved.link.node == 0 else None
                    _fill(variable, saved, region, kept, edge or graph.edge(saved.link), inner)
    del graph.nodes[region.length :]
    return graph.nodes


def verify(region: Region) -> None:
    """Raise `UnrecordableError` unless a region's recipes give nodes like the ones that were recorded."""
    leaves = [cpp.unused_leaf().detach().requires_grad_() for _ in range(region.edge_count)]
    try:
        graph = _Graph(region, list(map(cpp.edge_of, leaves)))
    except (RuntimeError, TypeError) as error:
        raise UnrecordableError(Code.GRADIENT, f"torch cannot make its autograd nodes again: {error}") from None
    for recipe, node in zip(region.nodes, graph.nodes, strict=True):
        is_alike = type(node) is recipe.kind or recipe.kind.__name__ == lstm.NODE
        edges = cpp.edges_of(node) if is_alike else ()
        is_alike = is_alike and len(edges) == len(recipe.links)
        is_alike = is_alike and all(map(graph.leads_along, edges, recipe.links))
        if is_alike and not recipe.is_freed:
            is_alike = len(cpp.all_saved_variables(cpp.unwrapped(node))) == len(recipe.saved)
        if not is_alike:
            raise UnrecordableError(
                Code.GRADIENT, f"torch does not make its {recipe.kind.__name__} in the same way again"
            )


class _Graph:
    """A region's nodes, with blanks for all that they save."""

    def __init__(self, region: Region, outside: Sequence[Edge]) -> None:
        self._outside = outside
        self.nodes = RebuiltNodes([None] * len(region.nodes))
        self.nodes.results = []
        pending = [*range(len(region.nodes) - 1, region.length - 1, -1), *range(region.length)]
        while pending:
            recipe = region.nodes[pending[-1]]
            missing = [each.node for each in recipe.links if each and each.node >= 0 and not self.nodes[each.node]]
            if missing:
                pending += missing
            elif self.nodes[index := pending.pop()] is None:
                self.nodes[index] = self._make(recipe)

    def edge(self, link: Link | None) -> Edge | None:
        if link is None or link.node in (HIDDEN_LEAF, NOWHERE):
            return None
        return self._outside[link.input_nr] if link.node == OUTSIDE else (self.nodes[link.node], link.input_nr)

    def leads_along(self, edge: Edge, link: Link | None) -> bool:
        if link and link.node == HIDDEN_LEAF:
            return type(edge[0]).__name__ == "AccumulateGrad"
        return edge == self.edge(link) if link else edge[0] is None

    def _make(self, recipe: Recipe) -> Node:
        args, kwargs = mapped(self._operand, (recipe.args, recipe.kwargs))
        if recipe.kind.__name__ == lstm.NODE:
            results: object = lstm.Layer.apply(*args, mapped(_blank, recipe.results), len(recipe.saved))
        elif type(recipe.op) is Context:
            saved = [each and cpp.unused_leaf() for each in recipe.saved]
            results = recipe.op(args, _blank(recipe.results), saved)
        elif recipe.op is strided_view:
            results = strided_view(*args)  # type: ignore[arg-type]
        else:
            with _BlankResults(recipe):
                results = recipe.op(*args, **kwargs)
        tensors = [base_of(each) if recipe.kind.__name__ == "CopySlices" else each for each in tensors_in(results)]
        self.nodes.results += filter(torch.is_tensor, tensors)
        return next((each.grad_fn for each in tensors if each is not None and each.grad_fn is not None), None)

    def _operand(self, leaf: object) -> object:
        if not isinstance(leaf, StandIn):
            return leaf
        blank = _with_history(leaf.layout.new_tensor(), leaf.link, self.edge(leaf.link))
        return strided_view(blank, *leaf.part) if leaf.part else blank  # type: ignore[arg-type]


class _BlankResults(QuietDispatchMode):
    """Answers one op with blank results. Other ops do run: views, and autograd's own copies of blanks."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        is_answered = func is self._recipe.op or not isinstance(self._recipe.op, OpOverload)  # as in a `Function`
        if not is_answered or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs or {})
        return args[0] if writes_to_first(func) else mapped(_blank, self._recipe.results)


def _renumber(node: Node, number: int) -> None:
    """Set a node's sequence number, and lower ones for what a `CopySlices` wraps and for its view's node.

    A second derivative can lead to those two, and both must then run after it.
    """
    autograd.Node(address_of(node)).sequence_nr = number
    if (inner := cpp.unwrapped(node)) is not node:
        autograd.Node(address_of(inner)).sequence_nr = number - 1
        if (view := cpp.edges_of(inner)[0][0]) is not None:
            autograd.Node(address_of(view)).sequence_nr = number - 2


def _blank(leaf: Any) -> Any:
    return leaf.layout.new_tensor().detach() if isinstance(leaf, Form) else leaf


def _with_history(tensor: Tensor, link: Link | None, edge: Edge | None) -> Tensor:
    if edge:
        return cpp.with_history(tensor, edge)
    leaf = tensor.detach().requires_grad_(link is not None)
    with torch.no_grad():
        return leaf[...] if link and link.node == NOWHERE else leaf


def _fill(
    variable: SavedVariable, saved: Saved, region: Region, kept: Sequence[Kept], edge: Edge | None, own: Node
) -> None:
    if saved.view is None:  # the call wrote to it after it was saved
        variable.version -= 1
        return
    tensor, version, was_leaf = kept[region.kept.index(saved.view.root)]
    if not saved.is_itself:
        tensor = strided_view(tensor.detach(), *saved.view.layout[1:], saved.view.start)
        tensor = _with_history(tensor, saved.link, edge or ((own, 0) if saved.is_result else None))
    if saved.base is not None and len(kept) > len(region.kept):
        vars(tensor)["base"] = kept[len(region.kept) + saved.base].tensor
    cpp.save_over(variable, tensor, saved.is_result)
    variable.version = version
    if saved.is_itself:
        variable.was_leaf = was_leaf
