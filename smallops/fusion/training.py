"""What a recording needs in order to hold a backward pass and an optimizer's step."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from smallops.dispatch import recording
from smallops.fusion.graph import External, UnrecordableError
from smallops.fusion.numbers import Tape
from smallops.fusion.surroundings import is_setting
from smallops.fusion.tracking import Tracker
from smallops.optim.optimizers import STEPS
from smallops.optim.stepping import has_listeners

HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def check_graph(tracker: Tracker, outputs: list[Any], options: dict[str, Any], accumulates: bool) -> None:
    """Before a backward pass, make sure that all of it is torch's own ops, on a graph made in this call."""
    if options.get("create_graph"):
        raise UnrecordableError("it differentiates twice")
    outside = {root.autograd[1] for root in tracker.externals}
    pending: list[Any] = [getattr(each, "grad_fn", None) for each in outputs]
    if None in pending:
        raise UnrecordableError("it differentiates something that no op has made")
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            raise UnrecordableError(
                f"it differentiates the Python function {type(node).__name__.removesuffix('Backward')}"
            )
        if node in outside:
            raise UnrecordableError("it differentiates a graph that was made before the call")
        if (leaf := getattr(node, "variable", None)) is not None:
            if isinstance(tracker.root(leaf), External):
                tracker.leaves.add(leaf)
            if accumulates:
                tracker.touch_gradient(leaf)
            if any(getattr(leaf, name) for name in HOOKS):
                raise UnrecordableError("a parameter has a gradient hook")
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        pending += following


@functools.cache
def clamps_agree_at_bounds() -> bool:
    """Whether `clamp` has one gradient at a bound, be that a number or a tensor. In torch 2.16 they are 0 and 1/2."""
    aten = torch.ops.aten
    with _disable_current_modes(), torch.inference_mode(False):
        one = aten.ones([], dtype=torch.float32, device="cpu")
        tie = aten.clone(one).requires_grad_()
        by_number, by_tensor = aten.clamp_min.default(tie, 1), aten.clamp_min.Tensor(tie, one)
        return bool(aten.equal(by_number.grad_fn(one), by_tensor.grad_fn(one)[0]))


def live(tape: Tape, group: dict[str, Any]) -> dict[str, Any]:
    """Return a group whose numbers are read from the real one at each call."""

    def read(key: str, value: Any) -> Any:
        if not isinstance(value, tuple | list):
            return tape.compute(functools.partial(operator.getitem, group, key))
        return [tape.compute(lambda place=place: group[key][place]) for place in range(len(value))]

    return {key: read(key, value) if is_setting(value) else value for key, value in group.items()}


@contextlib.contextmanager
def intercepted(optimizers: list[Any]) -> Iterator[None]:
    """Have torch's optimizers take smallops' step meanwhile: a trace of theirs would freeze the step count."""
    try:
        for optimizer in (each for each in optimizers if type(each) in STEPS):
            own = vars(optimizer).get("step")
            if own is None or hasattr(own, "_wrapped_by_lr_sched"):
                step = functools.partial(_step, optimizer, optimizer.step, recording.current())
                vars(step)["replaces"] = own
                optimizer.step = step
        yield
    finally:
        stop_intercepting(optimizers)


def stop_intercepting(optimizers: list[Any]) -> None:
    for optimizer in optimizers:
        step = vars(optimizer).get("step")
        if isinstance(step, functools.partial) and step.func is _step:
            if (own := vars(step)["replaces"]) is None:
                del optimizer.step
            else:
                optimizer.step = own


def _step(optimizer: Any, original: Any, recorder: Any, /, *args: Any, **kwargs: Any) -> Any:
    if recorder.failure or id(recorder) != id(recording.current()) or has_listeners(optimizer):
        return original(*args, **kwargs)
    if hasattr(original, "_wrapped_by_lr_sched") and not vars(optimizer).get("_opt_called"):
        recorder.give_up("the scheduler has yet to see a step", for_now=True)
        return original(*args, **kwargs)
    return STEPS[type(optimizer)](optimizer, *args, **kwargs)
