"""Has torch run a graph, or one node of it. This is what a graph means."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from smallops.dispatch.op import Op
from smallops.dispatch.signature import by_slot
from smallops.dispatch.trees import items_in, leaves, rebuilt
from smallops.fusion.graph.ir import Constant, Container, Form, Graph, Input, Layout, Node, Output, Root, Symbol, View

# Makes a value again from some objects: a tensor for each root, and the `Numbers`.
Resolver = Callable[[Sequence[Any]], Any]
Positions = Mapping[Root | type[Symbol], int]  # where among the objects each of those is


def resolver(value: object, places: Positions) -> Resolver:
    if isinstance(value, View):
        (_, shape, strides), start = value.layout, value.start
        if isinstance(value.root, Constant):
            constant = value.root.tensor.as_strided(shape, strides, start)
            return lambda _: constant
        at = places[value.root]
        if value.is_whole:
            return lambda objects: objects[at]
        return lambda objects: objects[at].as_strided(shape, strides, objects[at].storage_offset() + start)
    if isinstance(value, Form):
        return lambda _: value.layout.new_tensor()
    if isinstance(value, Symbol):
        return lambda objects: objects[places[Symbol]][1][value.place]
    if isinstance(value, tuple | list | dict) and any(isinstance(each, View | Form | Symbol) for each in leaves(value)):
        parts = [resolver(item, places) for item in items_in(value)]
        return lambda objects: rebuilt(value, [part(objects) for part in parts])
    return lambda _: value


def store(view: View, root: torch.Tensor, result: torch.Tensor) -> None:
    """Put what torch gave for one of a node's results in the tensor of its root."""
    root.as_strided(result.shape, view.layout.strides).copy_(result)


@torch.no_grad()
def run(graph: Graph, *args: object) -> object:
    """Do what the recorded function would, op by op. The arguments may be tensors, numbers, tuples and lists."""
    given = by_slot(args, {})
    numbers = graph.arithmetic.evaluator()(*(given[slot] for slot in graph.arithmetic.inputs.values()))
    if numbers is None:
        raise ValueError("the graph was recorded for other numbers")
    objects = [numbers, *(_find(root, given) for root in graph.inputs)]
    places: dict[Root | type[Symbol], int] = {Symbol: 0, **{root: at for at, root in enumerate(graph.inputs, 1)}}
    for node in graph.nodes:
        for view, tensor in zip(node.results, _run_node(node, places, objects), strict=False):
            if view:
                root = tensor if Layout.of(tensor) == view.root.layout else view.root.layout.new_tensor()
                if root is not tensor:
                    store(view, root, tensor)
                places[view.root] = len(objects)
                objects.append(root)

    def made(value: object) -> object:
        if type(value) is Container:
            return rebuilt(value.blank, list(map(made, value.items)))
        return resolver(value.view if type(value) is Output else value, places)(objects)

    for holder, grad in graph.gradients:
        holder.grad = cast(torch.Tensor | None, made(grad))
    return made(graph.result)


def _find(root: Input, arguments: Mapping[int, object]) -> object:
    if root.holder is None:
        return arguments[root.argument]
    return root.holder.grad if root.is_gradient else root.holder


def _run_node(node: Node, places: Positions, objects: Sequence[object]) -> list[torch.Tensor]:
    args, kwargs = resolver((node.args, node.kwargs), places)(objects)
    function = node.op.reference if isinstance(node.op, Op) else node.op
    return cast(list[torch.Tensor], leaves(function(*args, **kwargs)))
