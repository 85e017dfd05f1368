"""Turns the views that a segment's graph gives into its outputs, in one of three ways."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from smallops.autograd.wiring import Gradients, Wiring
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.graph.ir import Container, Graph, Layout, Output, Root, View, copy_of
from smallops.torch_internals import base_of, get_creation_meta

Relations = dict[str, Any]  # the fields of an `Output` that tie it to other tensors


def as_needed_by(wiring: Wiring, gradients: Gradients, inputs: Iterable[Tensor]) -> Callable[[Graph], Graph]:
    """Return the function that gives a segment's graph its outputs. `gradients` are those of its recording."""
    if wiring.keeps_aliases:
        return functools.partial(_with_relations, relations=_relations_of(gradients, inputs))
    return _with_torchs_strides if wiring.is_returned else _with_own_memory


def _with_torchs_strides(graph: Graph) -> Graph:
    """Make each result a tensor of its own, with torch's strides. If they share memory, the graph is refused."""
    views = cast(tuple[View | None, ...], graph.result)
    roots = [each.root for each in views if each]
    if len(set(roots) & {root for node in graph.nodes for root in node.makes}) < len(roots):
        raise UnrecordableError(Code.GRADIENT, "its gradients share memory")
    outputs = tuple(each and replace(Output.whole(each.root), view=each) for each in views)
    return replace(graph, result=Container((None,) * len(outputs), outputs))


def _relations_of(gradients: Gradients, inputs: Iterable[Tensor]) -> list[Relations | None]:
    """Describe each gradient as the tensor object that it is: which others are the same, and what it is a view of."""
    input_ids = set(map(id, inputs))
    numbers: dict[int, int] = {}  # the same in each recording, as ids are not

    def number(tensor: Tensor) -> int:
        return numbers.setdefault(id(tensor), len(numbers) + 1)

    def relations(tensor: Tensor) -> Relations:
        fields = {"identity": number(tensor), "is_input": id(tensor) in input_ids}
        if (base := base_of(tensor)) is None:
            return fields
        bases.append(base)
        if id(base) in input_ids:
            return fields | {"tracked": True}
        return fields | {"view_of": number(base), "creation": get_creation_meta(tensor)}

    bases: list[Tensor] = []  # kept so that ids stay unique
    return [None if each is None else relations(each) for each in gradients]


def _with_relations(graph: Graph, relations: Sequence[Relations | None]) -> Graph:
    """Leave the results as torch has them."""
    pairs = zip(cast(tuple[View | None, ...], graph.result), relations, strict=True)
    outputs = tuple(view and replace(Output.whole(view.root), view=view, **fields or {}) for view, fields in pairs)
    return replace(graph, result=Container((None,) * len(outputs), outputs))


def _with_own_memory(graph: Graph) -> Graph:
    """Make each result dense, in memory of its own."""
    nodes = list(graph.nodes)
    unused = {root for node in nodes for root in node.makes}
    by_torch = {root for node in nodes if node.left_to_torch for root in node.makes}

    def own(view: View) -> Output:
        root = view.root
        layout = Layout.dense(view.dtype, view.layout.shape)
        has_all = view.layout.is_dense and layout.extent == root.layout.extent
        if not has_all or root not in unused or (root in by_torch and root.layout != layout):
            nodes.append(copy_of(view, root := Root(layout)))
        unused.discard(root)
        return replace(Output.whole(root), view=View(root, layout, 0))

    outputs = tuple(each and own(each) for each in cast(tuple[View | None, ...], graph.result))
    return replace(graph, nodes=tuple(nodes), result=Container((None,) * len(outputs), outputs))
