"""Records a call of a routine or a `kernel` as one node, and gives smallops' optimizers their changing settings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

from smallops.capture import training
from smallops.capture.node_builder import NodeBuilder
from smallops.dispatch import jit_calls
from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.op import Op, parameters_taking
from smallops.dispatch.trees import Args, Kwargs, mapped, tensors_in
from smallops.dispatch.values import ndarray
from smallops.observer.state import State
from smallops.observer.status import Outlook
from smallops.observer.tracing import call_muted, call_unmuted
from smallops.ops.functions import quiet_function
from smallops.torch_internals import DisableTorchFunction, TensorBase

T = TypeVar("T")


class Splicer:
    """The `ActiveRecording` of one call."""

    def __init__(self, nodes: NodeBuilder, state: State) -> None:
        self._nodes = nodes
        self._status = nodes.status
        self._tape = nodes.tape
        self._state = state

    def give_up(self, code: Code, reason: str) -> None:
        self._status.give_up(Obstacle(code, reason), Outlook.PASSING if code is Code.SETTING_UP else Outlook.LASTING)

    def call_unwatched(self, function: Callable[..., T], *args: object) -> T:
        def call() -> T:
            with self._nodes.unwatched:
                return function(*args)

        return call_muted(call)

    def splice(self, op: Op, in_torch: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if self._status.obstacle:
            return in_torch(*args, **kwargs)
        return call_muted(self._splice, op, in_torch, args, kwargs)

    def _splice(self, op: Op, in_torch: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        with DisableTorchFunction():
            tensors = tensors_in((args, kwargs))
            needs_grad = training.is_differentiated(tensors)
        if needs_grad and not op.ignores_grad:
            self._follow_numbers(op, in_torch, args, kwargs)
            return call_unmuted(in_torch, args, kwargs)  # which is then recorded op by op
        written = tensors if op.writes else tensors_in([kwargs.get("out")])
        prepare = functools.partial(self._nodes.prepare, op.name, op, args, kwargs, written, op.draws)
        return self._nodes.call_whole(prepare, quiet_function(op), args, kwargs)

    def _follow_numbers(self, op: Op, in_torch: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        """Have the observer see what a routine's definition does with its numbers."""
        if not self._tape.symbolic_in((args, kwargs)):
            return
        self._state.find(inspect.unwrap(in_torch), op.name)
        given = dict(zip(op.signature.parameters, args, strict=False)) | dict(kwargs)
        self._tape.pin([given.get(name) for name in parameters_taking(op.rule, ndarray)])  # these become tensors
        self._tape.receive((args, kwargs))

    def call_kernel(self, call: JitCall, args: Args, written: list[torch.Tensor]) -> object:
        return call_muted(self._call_kernel, call, args, written)

    def _call_kernel(self, call: JitCall, args: Args, written: list[torch.Tensor]) -> object:
        nodes = self._nodes
        results = []

        def make(*given: object) -> object:
            nodes.save(call.savers)
            results.append(call.first(*given))
            return jit_calls.flat(results[0])

        prepare = functools.partial(nodes.prepare_kernel, call, args, written)
        tensors = iter(cast(tuple[torch.Tensor, ...], nodes.call_whole(prepare, make, args, {})))

        def followed(leaf: object) -> object:
            if leaf is None:
                return None
            return nodes.read("item", TensorBase.item, next(tensors)) if jit_calls.is_number(leaf) else next(tensors)

        if not self._status.obstacle:
            with self._status.attempt:
                return mapped(followed, results[0])
        return results[0]

    def rely_on(self, ask: Callable[[], T], source: str) -> T:
        call_muted(self._state.result, self._state.find(ask, source), ask, (), source)
        return ask()

    def live_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return call_muted(self._live_groups, optimizer)

    def _live_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        if not self._status.obstacle:
            with self._status.attempt:
                if not all(map(self._state.has, optimizer.param_groups)):
                    raise UnrecordableError(Code.STATE_CHANGE, "it makes an optimizer, or a group for one")
                return [training.live_group(self._tape, self._state, each) for each in optimizer.param_groups]
        return optimizer.param_groups
