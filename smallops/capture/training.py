"""What a recording needs in order to hold a training step."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from smallops.dispatch.trees import Args, Kwargs
from smallops.observer.libraries import library_path
from smallops.observer.state import State
from smallops.observer.tape import Tape
from smallops.torch_internals import OpOverload, disable_current_modes


class AutogradWatcher(Protocol):
    """The part of a recording that follows autograd. See `smallops.autograd.watching`."""

    calling: Any

    def replacement_for(self, op: OpOverload, args: Args) -> Callable[..., object] | None:
        """Return what to call instead of an op that a backward pass makes only because a mode is on."""

    def noting(self, make: Callable[..., object], op: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Have `make` make an op or apply a known `Function`, and note the node that autograd gives it."""

    def noting_function(self, apply: Callable[[], object], args: Args) -> object:
        """Have `apply` apply one of the program's `Function`s to `args`, and note its node."""

    def before_pass(
        self, outputs: list[object], accumulates: bool, creates_graph: bool, is_observed: Callable[[object], bool]
    ) -> list[object]:
        """Raise `UnrecordableError` unless a pass can be recorded. Return its Python nodes, if each `is_observed`."""

    def guard_inputs(self) -> None:
        """Guard what an autograd graph relies on in the inputs, besides their forms."""

    def clear(self) -> None: ...


def is_differentiated(tensors: list[torch.Tensor]) -> bool:
    """Return whether autograd would build a graph for a call on some tensors."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def is_known_function(function: Any) -> bool:
    """Return whether an `autograd.Function` is known to do nothing in either direction but make ops."""
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        return False
    methods = (inspect.unwrap(function.forward), inspect.unwrap(function.backward))
    files = [library_path(each.__code__.co_filename) if hasattr(each, "__code__") else None for each in methods]
    return all(each and each.startswith("torch/distributions/") for each in files)


@functools.cache
def clamps_agree_at_bounds() -> bool:
    """Return whether `clamp` has the same gradient at a number as at a tensor bound. torch 2.16 gives 0 and 1/2."""
    aten = torch.ops.aten
    with disable_current_modes(), torch.inference_mode(False):
        one = aten.ones([], dtype=torch.float32, device="cpu")
        tie = aten.clone(one).requires_grad_()
        by_number, by_tensor = aten.clamp_min.default(tie, 1), aten.clamp_min.Tensor(tie, one)
        return bool(aten.equal(by_number.grad_fn(one), by_tensor.grad_fn(one)[0]))


def live_group(tape: Tape, state: State, group: dict[str, Any]) -> dict[str, object]:
    """Return a copy of an optimizer's group, with symbolic numbers that a replay reads from the real group.

    A replay reads them at its start. So a setting that the function has itself read or written is taken as it is now.
    """

    def read(key: str, value: object) -> object:
        if state.guards_entry(group, key) or not _is_setting(value):
            return state.entry(group, key)
        if not isinstance(value, tuple | list):
            return tape.compute(operator.getitem, group, key)
        return [tape.compute(_item_of_setting, group, key, index) for index in range(len(value))]

    state.length(group)
    return {key: read(key, value) for key, value in group.items()}


def _item_of_setting(group: dict[str, Any], key: str, index: int) -> object:
    return group[key][index]


def _is_setting(value: Any) -> bool:
    numbers = value if type(value) in (tuple, list) and value else [value]
    return all(isinstance(each, int | float | np.floating) and not isinstance(each, bool) for each in numbers)
