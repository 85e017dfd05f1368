"""Subclasses of torch's optimizers. Only `step` and `zero_grad` differ, so the state is torch's own."""

import functools
import inspect
from collections.abc import Callable

import torch

from smallops.dispatch import active_recording
from smallops.dispatch.obstacles import Code
from smallops.dispatch.stock import is_stock
from smallops.optim import updates
from smallops.optim.stepping import has_listeners, step_method, zero_grad

StepFunction = Callable[..., object]


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, quicker on small CPU parameters."""

    step = step_method(torch.optim.Adam, updates.adam_update)
    zero_grad = zero_grad


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, quicker on small CPU parameters."""

    step = step_method(torch.optim.AdamW, updates.adam_update)
    zero_grad = zero_grad


class SGD(torch.optim.SGD):
    """`torch.optim.SGD`, quicker on small CPU parameters."""

    step = step_method(torch.optim.SGD, updates.sgd_update)
    zero_grad = zero_grad


class RMSprop(torch.optim.RMSprop):
    """`torch.optim.RMSprop`, quicker on small CPU parameters."""

    step = step_method(torch.optim.RMSprop, updates.rmsprop_update)
    zero_grad = zero_grad


STEPS: dict[type[torch.optim.Optimizer], StepFunction] = {
    kind.__bases__[0]: kind.step for kind in (Adam, AdamW, SGD, RMSprop)
}


def replacement_for(function: object, kind: type) -> StepFunction | None:
    """If a function is the `step` of one of torch's classes, return what `accelerate` and `fuse` call instead."""
    step = STEPS.get(kind)
    if not (step and callable(function) and is_stock(function) and inspect.unwrap(function) is inspect.unwrap(step)):
        return None
    return functools.partial(_unless_hooked, function, step)


def _unless_hooked(
    original: StepFunction, quick: StepFunction, optimizer: torch.optim.Optimizer, /, *args: object, **kwargs: object
) -> object:
    if not has_listeners(optimizer):
        return quick(optimizer, *args, **kwargs)
    if recorder := active_recording.current():
        recorder.give_up(Code.HOOK, "it steps an optimizer that has hooks")
    return original(optimizer, *args, **kwargs)
