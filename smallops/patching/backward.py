"""Sends backward passes to `smallops.engine`, once torch has checked their arguments."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from smallops.dispatch import checking, decisions
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.stock import is_stock
from smallops.engine.passes import Engine
from smallops.native.interruptions import fork_safe_lock
from smallops.patching import hot_methods
from smallops.patching.patches import Patches, is_compiled_or_traced, unseen_by_dynamo

_OLD_OPTIONS = {"allow_unreachable": True, "accumulate_grad": True}
_ACCUMULATING = _OLD_OPTIONS, _OLD_OPTIONS | {"disallow_implicit_grad_accumulation": False}  # as torch 2.16 has them
_UNUSUAL = Decision("torch", "it has `create_graph`, `inputs` or several tensors")
_NESTED = Decision("torch", "another backward pass is under way")

_engine = Engine()
_lock = fork_safe_lock()  # torch's engine adds to a `.grad` under a mutex, so none of its passes may overlap ours
_under_way: set[object] = set()


def install(patches: Patches) -> None:
    original = getattr(torch.autograd, "_engine_run_backward", None)
    if original and is_stock(original):
        patches.set(torch.autograd, "_engine_run_backward", _wrapped(original))


def restart() -> None:
    global _engine
    _engine = Engine()


def _wrapped(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    @unseen_by_dynamo
    def run_backward(*args: Any, **kwargs: object) -> object:
        may_plan, this_pass = not is_compiled_or_traced() and kwargs in _ACCUMULATING, object()
        if any(args[3:5]) and not checking.THREAD.is_checking:  # `create_graph` and `inputs`
            hot_methods.keep_torchs_nodes()
        try:
            with _lock:
                _under_way.add(this_pass)
                is_done = may_plan and _made_by_plans(args)
            return () if is_done else original(*args, **kwargs)
        finally:
            _under_way.discard(this_pass)

    return run_backward


def _made_by_plans(args: tuple[Any, ...]) -> bool:
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    if compiler and getattr(compiler, "compiled_autograd_enabled", True):
        decision = Decision.refusal(Reason.WATCHED)
    elif len(_under_way) > 1 or torch._C._current_graph_task_id() >= 0:
        decision = _NESTED
    else:
        match args:
            case (root,), (gradient,), bool(keeps_graph), False, ():
                decision = _engine.backward(root, gradient, keeps_graph)
            case _:
                decision = _UNUSUAL
    if decisions.tallies:
        decisions.record("backward", decision)
    return decision.route != "torch"
