"""Subclasses of torch's optimizers with a quicker `step` and `zero_grad`. Their state dicts are torch's own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from smallops import migrations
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


def _version_pickles(kind: Any) -> None:
    """Have an optimizer class put a version in its pickles. A mixin would give it a base besides torch's class."""
    kind.__getstate__ = lambda self: migrations.versioned(super(kind, self).__getstate__())
    kind.__setstate__ = lambda self, state: super(kind, self).__setstate__(migrations.upgrade_pickled_state(state))


STEPS: dict[type[torch.optim.Optimizer], StepFunction] = {}  # by the class of torch's that each stands for
for _kind in (Adam, AdamW, SGD, RMSprop):
    STEPS[_kind.__bases__[0]] = _kind.step
    _version_pickles(_kind)


def replacement_for(function: object, kind: type) -> StepFunction | None:
    """Return what `accelerate` and `fuse` call instead of a function, if it is the `step` of a torch optimizer."""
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
