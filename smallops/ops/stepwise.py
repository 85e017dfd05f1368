"""The family of ops whose rules add their own steps. It supplies `out=` and the in-place form.

A rule takes the plan as its first argument, gets its buffers from `results` and returns them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.ops.iteration import copy
from smallops.ops.registry import Rule, register


def op(*names: str, **options: Any) -> Callable[[Rule], Rule]:
    """Register a rule. The options are those of `registry.register`."""

    def define(rule: Rule) -> Rule:
        register(rule, _lower, names=names, **options)
        return rule

    return define


def results(
    plan: PlanBuilder,
    work: int,
    dtype: torch.dtype | None = None,
    *,
    numpy: bool = False,
    fill: int = 1,
    smaller: Mapping[Buffer, Buffer] | None = None,
    invertible: bool = False,
    reference: Callable[..., object] | None = None,
    **overrides: object,
) -> Any:
    """Check the work against the threshold, evaluate the call abstractly and return buffers for what it returns.

    The threshold is that of `dtype`, by default the result's. `numpy` says whether that route is open.
    `fill`, `smaller` and `invertible` go to `AbstractEvaluation`, and `overrides` replace the call's keywords there.
    `reference` is a function with the same layouts, to evaluate instead of an op that would draw random numbers.
    """
    call = plan.call
    if work == 0 or any(tensor.numel == 0 for tensor in call.tensors):
        raise UnsupportedError("there are no elements")
    plan.limit_work(work, dtype, numpy)  # before the abstract evaluation, which would do that work
    evaluate = functools.partial(AbstractEvaluation, args=call.args, fill=fill, smaller=smaller, invertible=invertible)
    reference = reference or (call.op.functional or call.op).reference
    expected = evaluate(reference, kwargs={**call.inputs_by_keyword, **overrides}).result
    tensors = _listed(expected)
    if dtype is None:
        plan.limit_work(work, tensors[0].dtype)
    if call.written is None:
        buffers: list[Any] = [None if tensor is None else plan.result(tensor) for tensor in tensors]
    else:
        # The rule works in scratch memory, so that it can still decline, and `_lower` copies that out.
        buffers = [plan.scratch(tensor.dtype, tuple(tensor.shape)) for tensor in tensors]
        forms = [(each.dtype, each.shape) if type(each) is Buffer else None for each in _listed(call.written)]
        if forms != [(buffer.dtype, buffer.shape) for buffer in buffers]:
            raise UnsupportedError("the tensor that is written does not have the result's shape and dtype")
        if any(tensor.requires_grad for tensor in tensors):
            raise UnsupportedError("the result requires grad")
        plan.evaluation = evaluate(call.op.reference, kwargs={**call.kwargs, **overrides})
    return buffers[0] if isinstance(expected, torch.Tensor) else type(expected)(buffers)


def _lower(plan: PlanBuilder, rule: Rule, bound: inspect.BoundArguments) -> Returned:
    returned = rule(plan, *bound.args, **bound.kwargs)
    if plan.call.written is None:
        return returned
    targets = _listed(plan.call.written)
    for target, source in zip(targets, _listed(returned), strict=True):
        plan.write(target, plan.evaluation.version_bumps(target))
        copy(plan, target, source)
    return type(plan.evaluation.result)(targets) if isinstance(returned, tuple) else targets[0]


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]
