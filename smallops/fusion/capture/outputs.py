"""Describes what a recorded call returns, and the gradients that it leaves."""

import collections

import torch

from smallops.dispatch.trees import items_in, leaves, rebuilt
from smallops.dispatch.values import version_of
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.numbers import is_symbolic, pinned
from smallops.fusion.capture.python.objects import ATOMS
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.graph.ir import Container, Input, Output

_CONTAINERS = (list, dict, collections.OrderedDict)


class Outputs:
    def __init__(self, recorder: Recorder, arguments: Arguments) -> None:
        self._recorder, self._arguments = recorder, arguments

    def gradients(self) -> tuple[tuple[torch.Tensor, object], ...]:
        before = self._recorder.tracker.gradients
        return tuple((holder, self.describe(holder.grad)) for holder in before if holder.grad is not before[holder])

    def describe(self, value: object) -> object:
        if is_symbolic(value):
            return self._recorder.tape.symbol(value)
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value)
        if isinstance(value, (*ATOMS, torch.Size)) or self._recorder.state.has(value):
            return value
        if _is_tuple(value) or (type(value) in _CONTAINERS and not self._arguments.is_container(value)):
            items = tuple(map(self.describe, items_in(value)))
            if isinstance(value, dict):
                blank = type(value).fromkeys(map(self._describe_key, value))
            else:
                blank = rebuilt(value, [None] * len(items))
            has_attributes = type(value) is collections.OrderedDict and vars(value)
            return Container(blank, items, self.describe(vars(value)) if has_attributes else None)
        raise UnrecordableError(f"it returns a {type(value).__name__} that it cannot make again")

    def _describe_key(self, key: object) -> object:
        key = pinned(key)
        if not all(isinstance(each, ATOMS) or self._recorder.state.has(each) for each in leaves(key)):
            raise UnrecordableError(f"it returns a dict with a key that it cannot make again, a {type(key).__name__}")
        return key

    def _describe_tensor(self, tensor: torch.Tensor) -> Output:
        view = self._recorder.tracker.view(tensor)
        found = self._recorder.tracker.inputs[view.root].tensor if isinstance(view.root, Input) else None
        is_input = tensor is found
        if tensor.requires_grad and not is_input and (torch.is_grad_enabled() or found is None):
            raise UnrecordableError(
                "it returns a tensor that requires grad: call it under `torch.no_grad()`, or detach"
            )
        if not is_input and type(tensor) is not torch.Tensor:
            raise UnrecordableError(f"it returns a new {type(tensor).__name__}")
        if not is_input and vars(tensor):
            raise UnrecordableError("it returns a new tensor that has Python attributes")
        tracked = found is not None and tensor._is_view()
        return Output(view, is_input, tensor.is_inference(), tracked, version_of(tensor), id(tensor))


def _is_tuple(value: object) -> bool:
    """Any other subclass may have a constructor of its own."""
    is_named = isinstance(value, tuple) and (hasattr(value, "_make") or hasattr(value, "n_sequence_fields"))
    return type(value) is tuple or is_named
