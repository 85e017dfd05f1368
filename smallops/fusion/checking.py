"""What `SMALLOPS_CHECK=1` has to take back, and to compare, when it makes a fused call twice."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops.capture.arguments import contents_of, set_contents
from smallops.capture.tracking import Tracker
from smallops.dispatch.checking import Snapshot
from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.signature import by_slot
from smallops.dispatch.trees import Args, Kwargs, tensors_in
from smallops.graph import interpreter
from smallops.graph.arithmetic import Arithmetic
from smallops.graph.forms import form_of
from smallops.graph.ir import Graph, Root
from smallops.graph.references import Reference
from smallops.observer import objects
from smallops.observer.locations import Location
from smallops.observer.state import State
from smallops.observer.switches import Generators
from smallops.torch_internals import tree_leaves


class Footprint(NamedTuple):
    """All that a recording may change, besides its arguments.

    Attributes:
        locations: Where it assigns.
        containers: What it appends to.
    """

    graph: Graph  # with no nodes
    written: set[Root]
    generators: list[torch.Generator]
    holders: list[Reference]  # of the gradients that it touches
    locations: list[Location]  # whose holders are references
    containers: list[Reference]
    kernels: list[JitCall]


def footprint_of(tracker: Tracker, state: State, generators: Generators, graph: Graph) -> Footprint:
    holders = [root.holder for root in map(tracker.input_of, tracker.gradients) if root.holder]
    assigned = (each.location for each in state.changes.assignments.values())
    locations = [each._replace(holder=state.holdings.refer(each.holder)) for each in assigned]
    appended = (each.container for each in state.changes.appendings.values())
    containers = [state.holdings.refer(each) for each in appended if state.has(each)]
    kernels = [node.op for node in graph.nodes if type(node.op) is JitCall and node.op.savers]
    inputs = Graph(graph.inputs, Arithmetic(), variables=graph.variables)
    return Footprint(inputs, set(tracker.writes), generators.watched(), holders, locations, containers, kernels)


class CallSnapshot(Snapshot):
    """The state before a fused call, as far as any of some recordings may change it."""

    def __init__(self, footprints: list[Footprint], args: Args, kwargs: Kwargs) -> None:
        super().__init__(generator for each in footprints for generator in each.generators)
        self.add_saved(save for each in footprints for call in each.kernels for save in call.savers)
        given = by_slot(args, kwargs)
        locations = [at._replace(holder=at.holder.get()) for each in footprints for at in each.locations]
        self._locations = [(each, each.get()) for each in locations if each.holder is not None]
        containers = _objects_of(container for each in footprints for container in each.containers)
        for values in (interpreter.with_variables(each.graph.variables, given).values() for each in footprints):
            containers += (each for each in values if type(each) in (list, dict))
        self._containers = [(each, contents_of(each)) for each in containers]
        self._old = {id(each): each for _, contents in self._containers for each in contents}

        found = tensors_in(list(given.values()))
        written = found.copy()
        for footprint in footprints:
            written += _inputs(footprint.graph, given, footprint.written)
            found += _inputs(footprint.graph, given)
        holders = [*_objects_of(each for footprint in footprints for each in footprint.holders), *found]
        self.grads = [(holder, holder.grad) for holder in holders if holder.is_leaf]
        self._flags = [(each, each.requires_grad) for each in found if each.is_leaf]
        for tensor in {id(each): each for each in tensors_in((written, [grad for _, grad in self.grads]))}.values():
            self.add_values(tensor)

    def restore(self) -> None:
        super().restore()
        for tensor, flag in self._flags:
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)
        for location, value in self._locations:
            location.set(value)
        for container, contents in self._containers:
            set_contents(container, contents)

    def parts(self, result: object) -> dict[str, list[object]]:
        stored = [location.get() for location, _ in self._locations]
        for container, _ in self._containers:
            stored += (None if id(each) in self._old else each for each in contents_of(container))
        return super().parts(list(_opened([result], set()))) | {"value that it stores": list(_opened(stored, set()))}


def _objects_of(references: Iterable[Reference]) -> list[Any]:
    """Return the objects that still exist. Those of a recording that does not fit the call may be gone."""
    return [item for each in references if (item := each.get()) is not None]


def _opened(values: Iterable[object], seen: set[int]) -> Iterator[object]:
    """Yield the leaves, looking into objects too, since two calls make two distributions."""
    for leaf in tree_leaves(list(values)):
        if not objects.has_only_attributes(type(leaf)):
            yield leaf
        elif id(leaf) not in seen:
            seen.add(id(leaf))
            yield type(leaf)
            yield from _opened(objects.attributes_of(leaf).values(), seen)


def _inputs(graph: Graph, arguments: dict[int, object], only: set[Root] | None = None) -> Iterator[torch.Tensor]:
    """Yield the tensors of a graph's inputs, or of `only` some. If it does not fit the call, some may be gone."""
    given = interpreter.with_variables(graph.variables, arguments)
    for root in (each for each in graph.inputs if not each.gradient_of and (only is None or each in only)):
        found = interpreter.find(root, given)
        is_written_array = only and type(found) is np.ndarray and form_of(found) and found.flags.writeable
        yield from tensors_in(torch.from_numpy(found) if is_written_array else found)
