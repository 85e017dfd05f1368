"""The context of an inner function's call: all that may differ from one call to the next within a recorded call."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from smallops.capture.node_builder import NodeBuilder
from smallops.dispatch.obstacles import UnrecordableError
from smallops.dispatch.trees import items_in
from smallops.dispatch.values import counter_of
from smallops.graph.ir import Constant, Input, View
from smallops.observer import objects
from smallops.observer.guards import ABSENT
from smallops.observer.locations import Location
from smallops.observer.state import State
from smallops.torch_internals import is_view

_MAX_OBJECTS = 512


class NotReusableError(Exception):
    """A call has to be observed, since something in it or around it is not known to repeat."""


class Description(NamedTuple):
    """What is kept of a context. Calls whose contexts have one `form` do the same, apart from the `leaves`.

    Attributes:
        leaves: For each of the context's objects: a tensor's view, a symbolic number's place, or None.
    """

    form: list[object]
    leaves: list[View | int | None]


class Context:
    """Describes some values, and the state of the recording around them. Make it out of sight of the modes.

    Attributes:
        objects: The tensors, symbolic numbers and containers among the values that the recorded call has made.
    """

    def __init__(self, nodes: NodeBuilder, state: State, values: Sequence[object], modes: Hashable) -> None:
        self._nodes = nodes
        self._state = state
        self.objects: list[Any] = []
        self.indices: dict[int, int] = {}  # by id
        self._sharing: dict[object, int] = {}  # numbers the roots and the version counters
        self.description = Description([modes, _surroundings(nodes, state)], [])
        for value in values:
            self._add(value)

    def is_lasting(self, value: object) -> bool:
        """Return whether an object is one of the program's, which is the same for all of the recorded call."""
        state = self._state
        if not isinstance(value, torch.Tensor):
            return value is ABSENT or state.has(value)
        return bool(state.has(value) or state.slots.of(value)) or self._nodes.tracker.is_input_object(value)

    def view_of(self, tensor: torch.Tensor) -> View:
        """Return the view of a tensor that is nothing but its elements."""
        is_bare = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.grad is not None or vars(tensor))
        if not is_bare or self._nodes.windows.may_hold(tensor):
            raise NotReusableError
        try:
            view = self._nodes.tracker.view(tensor)
        except UnrecordableError:  # which is an obstacle only if an op uses the tensor
            raise NotReusableError from None
        if isinstance(view.root, Constant) or not (view.root.layout.is_addressable and view.layout.is_addressable):
            raise NotReusableError
        return view

    def _add(self, value: Any) -> None:
        form, leaves = self.description
        tape = self._nodes.tape
        if id(value) in self.indices:
            form.append(self.indices[id(value)])
        elif is_constant(value) and not tape.is_symbolic(value):
            form.append(form_of_constant(value))
        elif self.is_lasting(value):
            form.append((id(value),))
        elif len(self.objects) >= _MAX_OBJECTS:
            raise NotReusableError
        else:
            self.indices[id(value)] = len(self.objects)
            self.objects.append(value)
            if tape.is_symbolic(value):
                leaves.append(tape.numbers[id(value)])
                form.append(type(value))
            elif isinstance(value, torch.Tensor):
                leaves.append(view := self.view_of(value))
                shared = (self._sharing.setdefault(each, len(self._sharing)) for each in (view.root, counter_of(value)))
                found = self._nodes.tracker.inputs[view.root] if isinstance(view.root, Input) else None
                has_inputs_counter = found and counter_of(found.tensor) == counter_of(value)
                form.append((view.layout, has_inputs_counter, is_view(value), value.is_inference(), *shared))
            else:
                leaves.append(None)
                form.append((type(value), len(parts := parts_of(value))))
                for each in parts:
                    self._add(each)


class Gradient(NamedTuple):
    """A tensor's `.grad`, as a location."""

    holder: torch.Tensor

    def get(self) -> object:
        return self.holder.grad

    def set(self, value: Any) -> None:
        self.holder.grad = value


def changed_locations(nodes: NodeBuilder, state: State) -> list[Location | Gradient]:
    """Return where the recorded call may have stored something."""
    return [*(each.location for each in state.changes.assignments.values()), *map(Gradient, nodes.tracker.gradients)]


def is_constant(value: object) -> bool:
    return type(value) in objects.PLAIN_ATOMS


def form_of_constant(value: object) -> object:
    return type(value), value if type(value) is int else repr(value)  # `==` will not do for -0.0 or NaN


def parts_of(container: Any) -> list[object]:
    """Return a container's items, after its keys if it has any."""
    kind = type(container)
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__
    if not (is_named_tuple or kind in (tuple, list, dict, torch.Size)):
        raise NotReusableError
    return [*(container if kind is dict else ()), *items_in(container)]


def _surroundings(nodes: NodeBuilder, state: State) -> object:
    """Describe what the recorded call has changed, other than by assigning to a location."""
    tracker = nodes.tracker
    if (changes := state.other_changes()) is None or nodes.sizes.is_on or tracker.has_altered_inputs():
        raise NotReusableError
    flags = [root for root, found in tracker.inputs.items() if found.tensor.requires_grad != root.requires_grad]
    return changes, torch.get_default_dtype(), len(tracker.gradients), flags
