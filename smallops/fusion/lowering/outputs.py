"""The steps that make what a fused call returns, and that do what it does to Python's state."""

import functools
from collections.abc import Callable, Sequence

import torch

from smallops.dispatch.program import FRAME, Held, Made, ProgramBuilder
from smallops.fusion.graph import interpreter
from smallops.fusion.graph.ir import Argument, Container, Effect, Graph, Input, Output, Symbol, View
from smallops.fusion.lowering.memory import Memory
from smallops.fusion.lowering.numbers import NumberLowering
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.runtime import replay, steps

_CHANGING = (Output, Container, Symbol, Argument)


class OutputLowering:
    def __init__(self, builder: ProgramBuilder, memory: Memory, numbers: NumberLowering, graph: Graph) -> None:
        self._graph = graph
        self._builder, self._memory, self._numbers = builder, memory, numbers
        self._made: dict[Output | Container | Symbol, Made] = {}
        self._remade: dict[Made, Made] = {}  # copies in the other mode, by their originals

    def lower(self) -> Made:
        builder, graph, returned = self._builder, self._graph, self._make(self._graph.result)
        for holder, grad in [(holder, self._make(grad)) for holder, grad in graph.gradients]:
            builder.run(replay.set_attribute, FRAME, Made(self._memory.homes[holder].slot), Held("grad"), grad)
        if graph.effects:
            operands = [each for effect in graph.effects for each in effect.operands if type(each) in _CHANGING]
            made = list(map(self._make, operands))
            if any(
                type(each) is Argument and each.slot < builder.argument_end for each in operands
            ):  # which may lose the last reference to an argument
                builder.tuple_of(tuple, list(map(Made, range(FIRST_ARGUMENT, builder.argument_end))))
            builder.run(steps.count_writes, FRAME)  # or autograd would take the call's writes for later ones
            builder.call_python(_doer(graph.effects), *made)
        return returned

    def _make(self, value: object) -> Made:
        if type(value) is Argument:
            return Made(value.slot)
        if not (type(value) is Output or type(value) is Container or type(value) is Symbol):
            return self._builder.make(replay.put_object, Held(value))
        if value not in self._made:
            if type(value) is Output:
                self._made[value] = self._make_tensor(value)
            elif type(value) is Container:
                self._made[value] = self._make_container(value)
            elif type(value) is Symbol:
                self._made[value] = self._numbers.object_of(value)
        return self._made[value]

    def _make_container(self, container: Container) -> Made:
        blank, parts = container.blank, list(map(self._make, (*container.items, *container.attributes.values())))
        if type(blank) is tuple or (isinstance(blank, tuple) and hasattr(blank, "n_sequence_fields")):
            return self._builder.tuple_of(type(blank), parts)
        return self._builder.call_python(interpreter.maker(container), *parts)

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
        make = _viewer(view, tracked=False)
        if output.needs_grad and len(self._graph.outputs[view.root]) == 1:  # autograd would forbid writing to a view
            return self._builder.call_python(lambda root: make(root).detach(), root)
        return self._builder.call_python(make, root)


def _doer(effects: Sequence[Effect]) -> Callable[..., object]:
    """Return a function of the operands that change, which has all the effects. One call is quicker than many."""
    calls, start = list[tuple[Callable[..., object], slice]](), 0
    for _, function, operands in effects:
        changing = [place for place, each in enumerate(operands) if type(each) in _CHANGING]
        first = changing[0] if changing else len(operands)
        if len(changing) == len(operands) - first:
            bound: Callable[..., object] = functools.partial(function, *operands[:first])
        else:
            bound = functools.partial(_call_with, function, operands, changing)
        calls.append((bound, slice(start, start := start + len(changing))))
    if len(calls) == 1:
        return calls[0][0]

    def do(*values: object) -> None:
        for call, part in calls:
            call(*values[part])

    return do


def _call_with(function: Callable[..., object], operands: Sequence[object], places: list[int], *values: object) -> None:
    given = list(operands)
    for place, value in zip(places, values, strict=True):
        given[place] = value
    function(*given)


def _viewer(view: View, tracked: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return how to make a returned tensor of its root's, where that is not the root's itself."""
    build = interpreter.resolver(view, {view.root: 0})
    if isinstance(view.root, Input) and view.root.is_array:
        return lambda array: build([array]).detach()
    if tracked and view.is_whole:
        return torch.ops.aten.alias.default
    return lambda root: build([root if tracked else root.detach()])
