"""Describes all that outlasts a recorded call: what it returns, its gradients, and what it stores."""

import collections
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from smallops.capture.arguments import Arguments
from smallops.capture.tracking import Tracker
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import items_in, leaves, rebuilt
from smallops.dispatch.values import counter_of
from smallops.graph.ir import Argument, Container, Destination, Effect, Input, Output, Root
from smallops.native.runtime import guards as kinds
from smallops.observer import objects
from smallops.observer.changes import Change, ChangeError
from smallops.observer.guards import ABSENT
from smallops.observer.state import State
from smallops.torch_internals import CreationMeta, TensorBase, base_of, get_creation_meta, is_view, version_of

_CONTAINERS = (list, dict, collections.OrderedDict)
_MAX_OBJECTS = 5_000


class Outputs:
    """Describes a call's result, gradients and effects for its graph. An object that occurs twice is described once.

    Attributes:
        tensors: The tensor of each `Output` that is no input, including the bases of views.
    """

    def __init__(self, tracker: Tracker, state: State, arguments: Arguments) -> None:
        self._tracker = tracker
        self._state = state
        self._tape = state.tape
        self._arguments = arguments
        self._containers: dict[int, Container | None] = {}  # by id; None while its items are being described
        self._counters: dict[Root, list[int]] = {}  # the version counters of the tensors on each root
        self._described: dict[int, Output] = {}  # by id
        self.tensors: dict[Output, torch.Tensor] = {}

    def gradients(self) -> tuple[tuple[Input, object], ...]:
        tracker = self._tracker
        changed = [holder for holder, before in tracker.gradients.items() if holder.grad is not before]
        return tuple((tracker.input_of(holder), self.describe(holder.grad, "a gradient")) for holder in changed)

    def effects(self) -> Iterator[Effect]:
        state = self._state
        for root, (tensor, _, _) in self._tracker.inputs.items():
            if tensor.requires_grad != root.requires_grad:
                operands: tuple[object, ...] = self.describe(tensor, root.name), tensor.requires_grad
                yield Effect(f"{root.name}.requires_grad", TensorBase.requires_grad_, operands)
        for location, value, change in state.assigned():
            destination = Destination(location.kind, holder := state.holdings.refer(location.holder), location.key)
            state.holdings.keep(location.key)
            if value is ABSENT or location.where in state.changes.reinserted:
                function, operands = location.deleter()
                yield Effect(f"del {change.source}", function, (holder, *operands), destination)
            if value is not ABSENT:
                function, operands = location.setter()
                yield Effect(change.source, function, (holder, *operands, *self._stored([value], change)), destination)
        for slot in self._arguments.changed():
            container = self._arguments.containers[slot]
            yield from (self._dict_changes if type(container) is dict else self._list_changes)(slot, container)
        # These come last, since a full deque may free a tensor, which lets other threads run.
        for each in state.changes.appendings.values():
            container = self.describe(each.container, each.change.source)
            destination = Destination(kinds.LENGTH, container)
            for item in self._stored(each.items, each.change):
                yield Effect(f"{each.change.source}.append", each.base.append, (container, item), destination)
        for touch, args in state.repeated_calls.values():
            yield Effect("", touch, tuple(self.describe(each, "the key of a cache") for each in args))

    def _list_changes(self, slot: int, items: list[object]) -> Iterator[Effect]:
        """Yield the effects on a list argument. Only changed items are assigned: other threads may change the rest."""
        given = self._arguments.given_items(slot)
        for (index, old, was), new in zip(given, items, strict=False):
            if new is not old:
                yield self._change(slot, list.__setitem__, [index, new], kinds.ITEM, was)
        for index, _, was in reversed(given[len(items) :]):
            yield self._change(slot, list.__delitem__, [index], kinds.ITEM, was)
        for new in items[len(given) :]:
            yield self._change(slot, list.append, [new], kinds.LENGTH, None)

    def _dict_changes(self, slot: int, mapping: dict[object, object]) -> Iterator[Effect]:
        """Yield the effects on a dict argument. An entry that has moved to the end is deleted and inserted again."""
        entries = collections.deque(mapping.items())
        given = self._arguments.given_items(slot)
        for key, old, was in given:
            if not entries or entries[0][0] is not key:
                yield self._change(slot, dict.__delitem__, [key], kinds.LOOKUP, was)
            elif (new := entries.popleft()[1]) is not old:
                yield self._change(slot, dict.__setitem__, [key, new], kinds.LOOKUP, was)
        old_keys = {key for key, _, _ in given if objects.is_plain_key(key)}
        for key, new in entries:
            was = None if objects.is_plain_key(key) and key in old_keys else 0
            yield self._change(slot, dict.__setitem__, [key, new], kinds.LOOKUP, was)

    def _change(
        self, slot: int, function: Callable[..., object], operands: list[object], kind: int, was: int | None
    ) -> Effect:
        """Return an effect on an argument. Unless it is an append, the first operand is a key or an index."""
        change = Change(self._arguments.shown(slot), is_ours=True)
        described = self._stored(operands, change)
        is_at_a_key = kind != kinds.LENGTH and described[0] is operands[0] and objects.is_plain_key(operands[0])
        destination = (
            Destination(kind, Argument(slot), operands[0], was)
            if is_at_a_key
            else Destination(kinds.LENGTH, Argument(slot))
        )
        return Effect(change.source, function, (Argument(slot), *described), destination)

    def describe(self, value: object, name: str) -> object:
        """Return what stands for a value in the graph. `name` is what a message calls it."""
        tape = self._tape
        state = self._state
        if tape.varies(value):
            return tape.plain(value) if tape.is_constant(value) else tape.symbol(value)
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value, name)
        if state.slots.of(value) and type(value) in (list, dict):
            return Argument(state.slots.of(value))
        is_dead = type(value) is weakref.ref and value() is None
        if is_dead or (isinstance(value, (*objects.ATOMS, torch.Size)) and not any(map(tape.varies, leaves(value)))):
            return value
        if state.has(value):
            return state.holdings.refer(value)
        if symbol := tape.whole_list(value):
            return symbol
        if id(value) not in self._containers and len(self._containers) < _MAX_OBJECTS:
            self._containers[id(value)] = None
            self._containers[id(value)] = self._describe_container(value, name)
        if (container := self._containers.get(id(value))) is None:
            raise UnrecordableError(Code.RESULT, f"{name} is a {type(value).__name__} that it cannot make again")
        return container

    def _stored(self, values: list[object], change: Change) -> tuple[object, ...]:
        try:
            return tuple(self.describe(each, f"`{change.source}`") for each in values)
        except UnrecordableError as error:
            raise ChangeError(change, str(error)) from None

    def _describe_container(self, value: Any, name: str) -> Container | None:
        blank = kind = type(value)
        items = tuple[object, ...]()
        if _is_tuple(value) or kind in _CONTAINERS:
            keys = [self._describe_key(key, name) for key in value] if isinstance(value, dict) else range(len(value))
            entries = zip(keys, items_in(value), strict=True)
            items = tuple(self.describe(item, f"{name}[{key!r}]") for key, item in entries)
            blank = kind.fromkeys(keys) if isinstance(value, dict) else rebuilt(value, [0] * len(items))
        elif not objects.has_only_attributes(kind):
            return None
        attributes = objects.attributes_of(value)
        return Container(blank, items, {key: self.describe(attributes[key], f"{name}.{key}") for key in attributes})

    def _describe_key(self, key: object, name: str) -> object:
        key = self._tape.pinned(key)
        if not all(isinstance(each, objects.ATOMS) or self._state.has(each) for each in leaves(key)):
            raise UnrecordableError(Code.RESULT, f"{name} has a key that it cannot make again, a {type(key).__name__}")
        self._state.holdings.keep(key)
        return key

    def _describe_tensor(self, tensor: torch.Tensor, name: str) -> Output:
        if id(tensor) not in self._described:
            self._described[id(tensor)] = output = self._new_output(tensor, name)
            if not output.is_input:
                self.tensors[output] = tensor
        return self._described[id(tensor)]

    def _new_output(self, tensor: torch.Tensor, name: str) -> Output:
        view = self._tracker.view(tensor)
        root = view.root
        found = self._tracker.inputs[root].tensor if isinstance(root, Input) else None
        output = Output(view, tensor is found, tensor.is_inference(), version_of(tensor), id(tensor))
        if output.is_input:
            return output
        _check_is_plain(tensor, name)
        base = base_of(tensor)
        is_of_an_array = isinstance(root, Input) and root.is_array
        is_of_an_input = found is not None and base is _base_of(found) and not is_of_an_array
        if tensor.requires_grad and (torch.is_grad_enabled() or not is_of_an_input or _node_of(tensor, name)):
            output = replace(output, needs_grad=True, is_derived=base is not None)
            self._check_history(tensor, found, name)
        elif is_of_an_input:
            return replace(output, creation=_creation_of(tensor, found))
        elif base is not None:
            base = self._describe_tensor(base, f"the base of {name}")
            return replace(output, base=base, creation=get_creation_meta(tensor))
        if output.is_derived:
            return output
        if is_of_an_array:
            return self._of_an_array(output, tensor, name)
        return self._with_version(output, tensor, found, name)

    def _of_an_array(self, output: Output, tensor: torch.Tensor, name: str) -> Output:
        """Tie an output to the result of `from_numpy` that it is an alias of, unless it is that one."""
        conversion = self._tracker.conversion_behind(tensor)
        if conversion is None or conversion[0] is tensor:
            return output
        has_own_version = counter_of(tensor) != counter_of(conversion[0])
        return replace(output, base=self._describe_tensor(conversion[0], name), has_own_version=has_own_version)

    def _check_history(self, tensor: torch.Tensor, found: torch.Tensor | None, name: str) -> None:
        if _node_of(tensor, name) is None or not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            reason = f"{name} needs grad, but is a new leaf or was made in another grad mode: detach it"
            raise UnrecordableError(Code.RESULT, reason)
        if found is None:
            if base_of(tensor) is not None:
                self._describe_tensor(base_of(tensor), f"the base of {name}")
        elif not (found.requires_grad and base_of(tensor) is _base_of(found)):
            raise UnrecordableError(Code.RESULT, f"{name} needs grad, and is a view of a tensor that did not")

    def _with_version(self, output: Output, tensor: torch.Tensor, found: torch.Tensor | None, name: str) -> Output:
        """Mark an output that has a version counter of its own, as `x.data` does. Others share their root's."""
        root = output.view.root
        counter = counter_of(tensor)
        first, *others = counters = self._counters.setdefault(root, [counter if found is None else counter_of(found)])
        if counter in (first, 0):
            return output
        if counter in others:
            reason = f"{name} shares its memory and its version with only some of its other results"
            raise UnrecordableError(Code.RESULT, reason)
        counters.append(counter)
        return replace(output, has_own_version=True)


def unmakeable(value: Any, name: str, state: State, depth: int = 8) -> Iterator[str]:
    """Yield what is wrong with the result of a run that has already failed, as far as that can be told."""
    kind = type(value)
    if issubclass(kind, (*objects.ATOMS, torch.Tensor, np.ndarray)) or state.has(value):
        return
    if _is_tuple(value) or kind in _CONTAINERS:
        for key, item in itertools.islice(value.items() if isinstance(value, dict) else enumerate(value), 8 * depth):
            yield from unmakeable(item, f"{name}[{key!r}]", state, depth - 1)
    elif not objects.has_only_attributes(kind):
        yield f"{name} is a {kind.__name__} that it cannot make again"


def _check_is_plain(tensor: torch.Tensor, name: str) -> None:
    if type(tensor) is not torch.Tensor:
        raise UnrecordableError(Code.RESULT, f"{name} is a new {type(tensor).__name__}")
    if vars(tensor):
        raise UnrecordableError(Code.RESULT, f"{name} is a new tensor that has Python attributes")
    if tensor.is_inference() and counter_of(tensor):  # torch then allows writes to it
        raise UnrecordableError(Code.RESULT, f"{name} is an inference tensor that was detached outside that mode")


def _node_of(tensor: torch.Tensor, name: str) -> object:
    try:
        return tensor.grad_fn
    except RuntimeError:
        raise UnrecordableError(Code.RESULT, f"{name} is a view that autograd can no longer follow") from None


def _creation_of(view: torch.Tensor, source: Any) -> CreationMeta:
    """Return the mode in which a view of an input was made, less what it has inherited from that input."""
    creation = get_creation_meta(view)
    callers = CreationMeta.DEFAULT if torch.is_grad_enabled() else CreationMeta.NO_GRAD_MODE
    callers = CreationMeta.INFERENCE_MODE if torch.is_inference_mode_enabled() else callers
    if creation == callers or not (is_view(source) and get_creation_meta(source) == creation):
        return creation
    return callers if creation == CreationMeta.INFERENCE_MODE else CreationMeta.DEFAULT


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return what a view of a tensor would have for its base."""
    return tensor if base_of(tensor) is None else base_of(tensor)


def _is_tuple(value: object) -> bool:
    """Return whether a value is a tuple that can be rebuilt. Other subclasses may have constructors of their own."""
    is_named = isinstance(value, tuple) and (hasattr(value, "_make") or hasattr(value, "n_sequence_fields"))
    return type(value) in (tuple, torch.Size) or is_named
