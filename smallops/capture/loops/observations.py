"""What one observed call of an inner function did: its nodes, its arithmetic, and the objects that it left behind."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from smallops.capture.loops.contexts import (
    Context,
    Description,
    Gradient,
    NotReusableError,
    changed_locations,
    is_constant,
    parts_of,
)
from smallops.capture.node_builder import NodeBuilder
from smallops.dispatch.values import counter_of
from smallops.graph.ir import Input, Node, Root, Symbol, View
from smallops.observer.guards import ABSENT
from smallops.observer.locations import Location
from smallops.observer.state import State
from smallops.observer.tape import Excerpt
from smallops.torch_internals import CreationMeta, get_creation_meta, is_view, version_of

_MAX_MADE = 512
_MAX_DEPTH = 16  # of containers, which may hold themselves


class NewTensor(NamedTuple):
    """A tensor on memory that the inner function has made. It has a `creation` if it is a view."""

    view: View
    version: int
    creation: CreationMeta | None


class NewContainer(NamedTuple):
    kind: Any
    parts: list[int]  # indices among the objects


class Existing(NamedTuple):
    value: object


Made = NewTensor | Symbol | NewContainer | Existing


class Observation(NamedTuple):
    """One call of an inner function. Its *objects* are those of its context, followed by those that it has `made`.

    Attributes:
        result: The index of its result among the objects.
        assigned: The locations that it has changed, each with the index of its value.
        bumps: How far it moved the version counters of its context's tensors, by index, and of the graph's inputs.
    """

    context: Description
    nodes: list[Node]
    arithmetic: Excerpt
    made: list[Made]
    result: int
    assigned: list[tuple[Location | Gradient, int]]
    bumps: dict[int | Input, int]


class Observing:
    """Notes how things are before a call of an inner function, and works out afterwards what the call has done."""

    def __init__(self, nodes: NodeBuilder, state: State, context: Context, values: Sequence[object]) -> None:
        """The last of the context's `values` are those in the locations that have been assigned to."""
        self._nodes = nodes
        self._state = state
        self._context = context
        self._values = values
        self._first_node = len(nodes.listed)
        self._mark = nodes.tape.mark()
        self._appended = state.changes.appended_count()
        self._versions = {key: version_of(tensor) for key, tensor in self._tensors().items()}
        self._made: list[Made] = []
        self._indices = dict(context.indices)
        self._roots: set[Root] = set()  # that the call has made
        self._counters: dict[Root, int] = {}

    def finish(self, result: object, modes: Hashable) -> Observation:
        nodes, state, context = self._nodes, self._state, self._context
        after = Context(nodes, state, self._values, modes)
        is_as_it_was = after.description == context.description and after.indices == context.indices
        if not is_as_it_was or state.changes.appended_count() != self._appended:
            raise NotReusableError
        own = nodes.listed[self._first_node :]
        if not (arithmetic := nodes.tape.since(self._mark)):
            raise NotReusableError
        self._roots = {root for node in own for root in node.makes}
        locations = changed_locations(nodes, state)
        before = self._values[len(self._values) - len(locations) :]
        changed = [location for location, old in zip(locations, before, strict=True) if location.get() is not old]
        if any(location.get() is ABSENT for location in changed):
            raise NotReusableError
        assigned = [(location, self._index(location.get())) for location in changed]
        versions = {root: found.version for root, found in nodes.tracker.inputs.items()} | self._versions
        bumps = {key: version_of(tensor) - versions[key] for key, tensor in self._tensors().items()}
        index = self._index(result)
        return Observation(context.description, own, arithmetic, self._made, index, assigned, bumps)

    def _tensors(self) -> dict[int | Input, torch.Tensor]:
        given = ((index, each) for index, each in enumerate(self._context.objects) if isinstance(each, torch.Tensor))
        return dict([*given, *((root, found.tensor) for root, found in self._nodes.tracker.inputs.items())])

    def _index(self, value: object, depth: int = 0) -> int:
        if id(value) not in self._indices:
            if len(self._made) >= _MAX_MADE or depth >= _MAX_DEPTH:
                raise NotReusableError
            self._made.append(self._described(value, lambda part: self._index(part, depth + 1)))
            self._indices[id(value)] = len(self._context.objects) + len(self._made) - 1
        return self._indices[id(value)]

    def _described(self, value: Any, index_of: Callable[[object], int]) -> Made:
        tape = self._nodes.tape
        if tape.is_symbolic(value):
            return tape.symbol(value) if tape.numbers[id(value)] >= self._mark.places else Existing(value)
        if is_constant(value) or self._context.is_lasting(value):
            return Existing(value)
        if not isinstance(value, torch.Tensor):
            return NewContainer(type(value), list(map(index_of, parts_of(value))))
        view = self._context.view_of(value)
        has_its_roots_counter = self._counters.setdefault(view.root, counter_of(value)) == counter_of(value)
        is_in_the_callers_mode = value.is_inference() == torch.is_inference_mode_enabled()
        if not (view.root in self._roots and has_its_roots_counter and is_in_the_callers_mode):
            raise NotReusableError
        return NewTensor(view, version_of(value), get_creation_meta(value) if is_view(value) else None)
