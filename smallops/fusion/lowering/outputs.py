"""The steps that make what a fused call returns, and the gradients that it leaves."""

from collections.abc import Callable

import torch

from smallops.dispatch.program import FRAME, Held, Made, ProgramBuilder
from smallops.dispatch.trees import rebuilt
from smallops.fusion.graph import interpreter
from smallops.fusion.graph.ir import Container, Graph, Input, Output, Symbol, View
from smallops.fusion.lowering.memory import Memory
from smallops.native.runtime import replay


class OutputLowering:
    def __init__(self, builder: ProgramBuilder, memory: Memory) -> None:
        self._builder, self._memory = builder, memory
        self._made: dict[Output, Made] = {}
        self._remade: dict[Made, Made] = {}  # copies in the other mode, by their originals

    def lower(self, graph: Graph) -> Made:
        if touches := graph.touches:
            self._builder.call_python(lambda: [touch() for touch in touches])
        returned = self._make(graph.result)
        for holder, grad in [(holder, self._make(grad)) for holder, grad in graph.gradients]:
            self._builder.run(replay.set_attribute, FRAME, Held(holder), Held("grad"), grad)
        return returned

    def _make(self, value: object) -> Made:
        builder = self._builder
        if type(value) is Output:
            if value not in self._made:
                self._made[value] = self._make_tensor(value)
            return self._made[value]
        if type(value) is Symbol:
            return builder.call_python(lambda numbers: numbers[1][value.place], Made(self._memory.numbers))
        if type(value) is not Container:
            return builder.make(replay.put_object, Held(value))
        blank, items = value.blank, list(map(self._make, value.items))
        if type(blank) is tuple or hasattr(blank, "n_sequence_fields"):
            return builder.tuple_of(type(blank), items)
        made = builder.call_python(lambda *items: rebuilt(blank, items), *items)
        if value.attributes:
            builder.call_python(lambda new, found: new.__dict__.update(found), made, self._make(value.attributes))
        return made

    def _make_tensor(self, output: Output) -> Made:
        view, root = output.view, Made(self._memory.homes[output.view.root].slot)
        if output.is_input:
            return root
        if isinstance(view.root, Input):
            return self._builder.call_python(_viewer(view, output.tracked), root)
        # A new tensor is made in the caller's mode, which may not be the one that the function was in.
        if output.inference != torch.is_inference_mode_enabled():
            if root not in self._remade:
                self._remade[root] = self._builder.call_python(
                    torch.inference_mode(output.inference)(torch.clone), root
                )
            root = self._remade[root]
        if view.is_whole and root not in self._made.values():
            return root
        return self._builder.call_python(_viewer(view, tracked=False), root)


def _viewer(view: View, tracked: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return how to make a returned tensor of its root's, where that is not the root's itself."""
    build = interpreter.resolver(view, {view.root: 0})
    if tracked and view.is_whole:
        return torch.ops.aten.alias.default
    return lambda root: build([root if tracked else root.detach()])
