"""`step` and `zero_grad`, without the profiler records and mode changes that torch's pay for at each call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim import Optimizer

from smallops.dispatch import active_recording, diagnostics
from smallops.dispatch.decisions import Decision
from smallops.dispatch.function import Explainer
from smallops.dispatch.obstacles import Code
from smallops.dispatch.trees import Kwargs
from smallops.ops.functions import FUNCTIONS
from smallops.optim.updates import Update
from smallops.torch_internals import (
    global_optimizer_post_hooks,
    global_optimizer_pre_hooks,
    is_profiled,
    post_step_hooks_of,
    pre_step_hooks_of,
)

_ROWS_A_CALL = 32  # more would not fit in a call's frame
_FOR_TORCH = "the optimizer is not on the CPU, or is capturable, differentiable or scaled"

_zero_ = FUNCTIONS["zero_"]
_torch_zero_grad = Optimizer.zero_grad

Updater = Callable[[Optimizer, dict[str, Any]], Update]  # takes an optimizer and one of its groups


def step_method(torch_class: Any, updater: Updater) -> Any:
    """Return a `step` that does what `torch_class`'s does."""
    torch_step = torch_class.step.__wrapped__ if getattr(torch_class.step, "hooked", False) else torch_class.step

    def bare_step(self: Optimizer, closure: Callable[[], object] | None = None) -> object:
        if is_compiling():
            return torch_step(self, closure)
        recorder = active_recording.current()
        if _is_for_torch(self):
            if recorder:
                recorder.give_up(Code.HOOK, _FOR_TORCH)
            return torch_step(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            calls = [updater(self, group) for group in (recorder.live_groups(self) if recorder else self.param_groups)]
        except KeyError:  # a parameter has no state yet, which torch makes as it takes this step
            calls = None
        if calls is None:
            if recorder:
                recorder.give_up(Code.SETTING_UP, "a parameter has no optimizer state yet")
            torch_step(self)
        for routine, rows, settings in calls or ():
            # A sparse gradient may be an error, which torch raises before it changes any of the group.
            whole = len(rows) > _ROWS_A_CALL and any(row[1].is_sparse for row in rows)
            for start in range(0, len(rows), count := len(rows) if whole else _ROWS_A_CALL):
                routine(rows[start : start + count], *settings)
        return loss

    hooked_step = Optimizer.profile_hook_step(bare_step)

    @functools.wraps(torch_step)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> object:
        # torch runs the hooks around a subclass's own `step`, which may call this one.
        return (hooked_step if has_listeners(self) and type(self).step is step else bare_step)(self, *args, **kwargs)

    def explain(args: Sequence[Any], _: Kwargs) -> Decision:
        optimizer = args[0]
        if _is_for_torch(optimizer):
            return Decision("torch", _FOR_TORCH)
        state, optimizer.state = optimizer.state, dict(optimizer.state)  # so that looking adds no entries
        try:
            calls = [updater(optimizer, group) for group in optimizer.param_groups]
        except KeyError:
            return Decision("torch", "a parameter has no state yet")
        finally:
            optimizer.state = state
        decisions = [diagnostics.explain(routine, rows[:_ROWS_A_CALL], *rest) for routine, rows, rest in calls if rows]
        return max(decisions, key=lambda each: each.route == "torch", default=Decision("torch", "there is no gradient"))

    vars(step).update(hooked=True, __smallops__=Explainer(explain))  # `hooked` keeps torch from wrapping it
    return step


def has_listeners(optimizer: Optimizer) -> bool:
    """Return whether a hook or the profiler expects to hear of a step."""
    return bool(
        pre_step_hooks_of(optimizer)
        or post_step_hooks_of(optimizer)
        or global_optimizer_pre_hooks
        or global_optimizer_post_hooks
        or is_profiled()
    )


def _is_for_torch(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        params = group["params"]
        if group.get("capturable") or group["differentiable"] or (params and not params[0].is_cpu):
            return True
    return optimizer.defaults["differentiable"] or "found_inf" in vars(optimizer) or "grad_scale" in vars(optimizer)


@functools.wraps(_torch_zero_grad, assigned=("__name__", "__doc__"), updated=())
def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
    if set_to_none:
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None
        return
    grads = [grad for group in self.param_groups for param in group["params"] if (grad := param.grad) is not None]
    if any(grad.requires_grad or not grad.is_cpu for grad in grads):
        _torch_zero_grad(self, set_to_none)
    else:
        for grad in grads:
            _zero_(grad)
