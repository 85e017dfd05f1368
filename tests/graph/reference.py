"""Has torch run a graph op by op. This is what a graph means, so the passes are tested against it."""

import functools
from typing import Any, cast

import torch

from smallops.dispatch.op import Op
from smallops.dispatch.signature import by_slot
from smallops.dispatch.trees import leaves
from smallops.graph.arithmetic import AT_START, Numbers
from smallops.graph.interpreter import Indices, find, maker, resolver, store, with_variables
from smallops.graph.ir import (
    Argument,
    Container,
    Graph,
    Layout,
    Output,
    Symbol,
)
from smallops.graph.references import resolved
from smallops.graph.subgraphs import inline_calls


@torch.no_grad()
def run_graph(graph: Graph, *args: object) -> object:
    """Do what the recorded function would, op by op. The arguments may be tensors, numbers, tuples and lists."""
    graph = inline_calls(graph)
    given = with_variables(graph.variables, by_slot(args, {}))
    arithmetic = graph.arithmetic
    stages, _ = arithmetic.stages()
    inputs = *map(given.get, arithmetic.inputs.values()), *map(resolved, arithmetic.references().values())
    numbers = _held(arithmetic.starter(stages[AT_START], {}, 0)(*inputs))
    objects = [numbers, *(find(root, given) for root in graph.inputs)]
    indices: Indices = {Symbol: 0, **{root: at for at, root in enumerate(graph.inputs, 1)}}
    for node in (part for each in graph.nodes for part in ([each] if each.parts is None else each.parts)):
        function = node.op.reference if isinstance(node.op, Op) else node.op
        operands, options = resolver((node.args, node.kwargs), indices)(objects)
        result = function(*operands, **options)
        if node.gives is not None:
            _held(arithmetic.reader(node.gives, stages[node.gives], {})(numbers, result))
        for view, tensor in zip(node.results, cast(list[torch.Tensor], leaves(result)), strict=False):
            if view:
                root = tensor if Layout.of(tensor) == view.root.layout else view.root.layout.new_tensor()
                if root is not tensor:
                    store(view, root, tensor)
                indices[view.root] = len(objects)
                objects.append(root)

    @functools.cache
    def made_container(container: Container) -> object:
        return maker(container)(*map(made, (*container.items, *container.attributes.values())))

    def made(value: object) -> Any:
        if type(value) is Container:
            return made_container(value)
        if type(value) is Argument:
            return given[value.slot]
        if type(value) is Output or type(value) is Symbol:
            return resolver(value.view if type(value) is Output else value, indices)(objects)
        return resolved(value)

    for holder, grad in graph.gradients:
        find(holder, given).grad = made(grad)
    for effect in graph.effects:
        effect.function(*map(made, effect.operands))
    return made(graph.result)


def _held(numbers: Numbers | None) -> Numbers:
    if numbers is None:
        raise ValueError("the graph was recorded for other numbers")
    return numbers
