"""Records the program's own `autograd.Function`s, whose `forward` and `backward` are observed like any other Python.

If its node outlasts the call, that becomes part of a fused node, and `backward` is observed when that gets its plan.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from smallops.capture.node_builder import NodeBuilder
from smallops.capture.training import AutogradWatcher, is_differentiated
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs, tensors_in
from smallops.observer.mode_stacks import FUNCTION_MODES
from smallops.observer.state import State
from smallops.observer.switches import Switches
from smallops.observer.tracing import call_unmuted
from smallops.system.trust import Trust, trusted
from smallops.torch_internals import DisableTorchFunction, function_of_node

# What torch's compiled code looks up in the class, and in the class of its nodes.
_OF_THE_FUNCTION = ("forward", "setup_context", "_backward_cls", "clear_saved_tensors_on_access", "boxed_grads_call")
_OF_ITS_NODES = ("__new__", "__init__", "__del__", "apply", "apply_boxed")


class CustomFunctions:
    """The `autograd.Function`s of one recorded call."""

    def __init__(self, nodes: NodeBuilder, state: State, switches: Switches, autograd: AutogradWatcher) -> None:
        self._nodes = nodes
        self._state = state
        self._switches = switches
        self._autograd = autograd
        self._applied: set[type] = set()

    def apply(self, function: Any, args: Args, kwargs: Kwargs) -> object:
        """Make a call of the compiled `apply` of a class."""
        nodes = self._nodes
        nodes.tape.receive((args, kwargs))  # `forward` gets the very same numbers
        with DisableTorchFunction(), nodes.status.attempt:
            self._guard(function.__self__, tensors_in((args, kwargs)))
        result = self._autograd.noting_function(functools.partial(call_unmuted, function, args, kwargs), args)
        with DisableTorchFunction(), nodes.status.attempt:
            for tensor in (each for each in tensors_in([result]) if each.requires_grad):
                if self._state.has(tensor) or self._state.is_argument(tensor):
                    reason = f"{function.__self__.__name__} gives a history to a tensor from before the call"
                    raise UnrecordableError(Code.TENSOR_METADATA, reason)
        return result

    def _guard(self, kind: type, tensors: list[torch.Tensor]) -> None:
        found = {name: self._state.class_attribute(kind, name) for name in _OF_THE_FUNCTION}
        for name in _OF_ITS_NODES:
            self._state.class_attribute(found["_backward_cls"], name)
        self._applied.add(kind)
        self._nodes.sizes.tie()
        for tensor in tensors:
            self._nodes.tracker.meet(tensor)
        if is_differentiated(tensors):
            self._switches.builds_a_graph()

    def has_made(self, node: object) -> bool:
        return function_of_node(node) in self._applied

    @contextlib.contextmanager
    def within(self, nodes: list[Any], function_mode: object) -> Iterator[None]:
        """Have the function mode see what some nodes do in a pass. torch has taken it off to handle that pass."""

        @trusted(Trust.OPAQUE)
        def enter(_: object) -> None:
            FUNCTION_MODES.push(function_mode)  # the engine puts the stack back after each node

        hooks = [node.register_prehook(enter) for node in nodes]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
