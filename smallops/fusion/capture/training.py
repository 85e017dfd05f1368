"""What a recording needs in order to hold a backward pass and an optimizer's step."""

import functools
import inspect
import operator
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.numbers import Tape
from smallops.fusion.capture.python.libraries import library_path
from smallops.fusion.capture.python.state import State
from smallops.fusion.capture.tracking import Tracker
from smallops.fusion.graph.ir import Input

HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def check_graph(tracker: Tracker, outputs: list[object], accumulates: bool) -> None:
    """Before a backward pass, make sure that all of it is torch's own ops, on a graph made in this call."""
    outside = {found.grad_fn for found in tracker.inputs.values()}
    pending: list[Any] = [getattr(each, "grad_fn", None) for each in outputs]
    if None in pending:
        raise UnrecordableError("it differentiates something that no op has made")
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node in outside:
            raise UnrecordableError("it differentiates a graph that was made before the call")
        check_node(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            if isinstance(tracker.root(leaf), Input):
                tracker.leaves.add(leaf)
            if accumulates:
                tracker.touch_gradient(leaf)
            if any(getattr(leaf, name) for name in HOOKS):
                raise UnrecordableError("a parameter has a gradient hook")
        following = dict.fromkeys(each for each, _ in node.next_functions if each is not None and each not in seen)
        seen.update(following)
        pending += following


def check_results(tracker: Tracker, results: Iterable[torch.Tensor], views: Iterable[torch.Tensor]) -> None:
    """Make sure that a replay can give some results the graph that they have. `views` are those of inputs."""
    outside, of_views = {found.grad_fn for found in tracker.inputs.values()}, {each.grad_fn for each in views}
    frozen = {id(found.tensor) for found in tracker.inputs.values() if not found.tensor.requires_grad}
    pending: list[Any] = [each.grad_fn for each in results]
    seen = set(pending)
    while pending:
        if (node := pending.pop()) in of_views:
            raise UnrecordableError("a result that needs grad is a view of an input, and another is made of it")
        if id(getattr(node, "variable", None)) in frozen:
            raise UnrecordableError("a result depends on a tensor whose `requires_grad` it then turns off")
        following = {
            each for each, _ in node.next_functions if each is not None and each not in seen and each not in outside
        }
        seen |= following
        pending += following


def check_node(node: object) -> None:
    if isinstance(node, BackwardCFunction) and not is_known_function(function := cast(Any, node)._forward_cls):
        raise UnrecordableError(f"it differentiates the Python function {function.__name__}")


def is_known_function(function: Any) -> bool:
    """Return whether an `autograd.Function` is known to do nothing in either direction but make ops."""
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        return False
    methods = (inspect.unwrap(function.forward), inspect.unwrap(function.backward))
    files = [library_path(each.__code__.co_filename) if hasattr(each, "__code__") else None for each in methods]
    return all(each and each.startswith("torch/distributions/") for each in files)


@functools.cache
def clamps_agree_at_bounds() -> bool:
    """Whether `clamp` has one gradient at a bound, be that a number or a tensor. In torch 2.16 they are 0 and 1/2."""
    aten = torch.ops.aten
    with _disable_current_modes(), torch.inference_mode(False):
        one = aten.ones([], dtype=torch.float32, device="cpu")
        tie = aten.clone(one).requires_grad_()
        by_number, by_tensor = aten.clamp_min.default(tie, 1), aten.clamp_min.Tensor(tie, one)
        return bool(aten.equal(by_number.grad_fn(one), by_tensor.grad_fn(one)[0]))


def live(tape: Tape, state: State, group: dict[str, Any]) -> dict[str, object]:
    """Return a group whose numbers are read from the real one at each call.

    That is at the start of the call. So one that the function has itself read or written is taken as it is now.
    """

    def read(key: str, value: object) -> object:
        if state.guards_entry(group, key) or not _is_setting(value):
            return state.entry(group, key)
        if not isinstance(value, tuple | list):
            return tape.compute(functools.partial(operator.getitem, group, key))
        return [tape.compute(lambda place=place: group[key][place]) for place in range(len(value))]

    state.length(group)
    return {key: read(key, value) for key, value in group.items()}


def _is_setting(value: Any) -> bool:
    numbers = value if type(value) in (tuple, list) and value else [value]
    return all(isinstance(each, int | float | np.floating) and not isinstance(each, bool) for each in numbers)
