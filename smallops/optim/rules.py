"""The rules that plan `smallops.optim`'s routines natively, and their samples."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.splits import Moving
from smallops.dispatch.values import Buffer, Number, NumberArgument, UnsupportedError
from smallops.kernels import updates
from smallops.kernels.arithmetic import maximum, minimum
from smallops.ops.conditions import is_nonnegative
from smallops.ops.iteration import apply, as_units, dense, fill, require
from smallops.ops.routine import evaluate_in_miniature, new_like, write

ParameterRows: TypeAlias = Sequence[Sequence[Buffer]]
Setting: TypeAlias = Number | Buffer


def _numbers(plan: PlanBuilder, *settings: Setting | None) -> tuple[Buffer, ...]:
    numbers = [plan.operand(0 if each is None else each, torch.float64) for each in settings]
    if any(isinstance(each, NumberArgument) and not each.fits(torch.float32) for each in settings):
        raise UnsupportedError("a setting is outside the range of float32")
    if any(each.numel != 1 for each in numbers):
        raise UnsupportedError("a setting is a tensor of several elements")
    return tuple(dense(plan, each, torch.float64) for each in numbers)


def _each_row(plan: PlanBuilder, rows: ParameterRows, counts_steps: bool) -> Iterator[list[Buffer]]:
    """Check a row, declare its writes and count its step. Yield it with the gradient in the parameter's layout."""
    for param, grad, *state in rows:
        order = param.memory_order
        elements = [param, *state[counts_steps:]]
        if not param.dtype.is_floating_point or any(each.layout[:2] != param.layout[:2] for each in (grad, *elements)):
            raise UnsupportedError("a gradient or a state differs from its parameter in shape or dtype")
        if not all(each.permute(order).is_dense for each in elements) or (counts_steps and state[0].numel != 1):
            raise UnsupportedError("a state is not laid out like its parameter")
        if plan.evaluation.version_bumps(grad):  # as Nesterov momentum does with `foreach`
            raise UnsupportedError("torch changes the gradient too")
        write(plan, param, *state, beside=[param, grad, *state])
        if counts_steps:
            plan.run(updates.count_step, state[0])
        yield [param, dense(plan, grad.permute(order)), *state]


def _moving(*buffers: Buffer) -> tuple[Moving, ...]:
    return tuple(Moving(each, 1) for each in buffers)


@compiled
def _are_rates(beta1: float, beta2: float) -> bool:
    return (abs(beta1) < 1) & (abs(beta2) < 1)


def adam_(
    plan: PlanBuilder,
    rows: ParameterRows,
    lr: Setting,
    beta1: Setting,
    beta2: Setting,
    eps: Setting,
    decay: Setting | None,
    decoupled: bool,
    maximize: bool,
    foreach: bool | None,
    fused: bool | None,
) -> None:
    evaluate_in_miniature(plan, [row[0] for row in rows], zeros=[beta1, beta2])
    numbers = _numbers(plan, lr, beta1, beta2, eps, decay)
    decays = decay is not None
    require(plan, _are_rates, *(each.reshape() for each in numbers[1:3]))
    for row in rows:
        require(plan, is_nonnegative, row[2])
    for param, grad, step, means, squares, *peaks in _each_row(plan, rows, counts_steps=True):
        kernel = updates.adam_kernel(bool(peaks), maximize, decays and not decoupled, decays and decoupled)
        state = _moving(means, squares, *(peaks or [squares]))
        plan.run(kernel, *_moving(param, grad), state, step, numbers, as_units(param.numel))


def sgd_(
    plan: PlanBuilder,
    rows: ParameterRows,
    lr: Setting,
    momentum: Setting,
    dampening: Setting,
    decay: Setting | None,
    nesterov: bool,
    maximize: bool,
    foreach: bool | None,
    fused: bool | None,
) -> None:
    evaluate_in_miniature(plan, [row[0] for row in rows], zeros=[] if rows and len(rows[0]) > 2 else [momentum])
    numbers = _numbers(plan, lr, momentum, dampening, decay)
    for param, grad, *velocities in _each_row(plan, rows, counts_steps=False):
        kernel = updates.sgd_kernel(bool(velocities), nesterov, maximize, decay is not None)
        plan.run(kernel, *_moving(param, grad, *(velocities or [grad])), numbers, as_units(param.numel))


def rmsprop_(
    plan: PlanBuilder,
    rows: ParameterRows,
    lr: Setting,
    alpha: Setting,
    eps: Setting,
    momentum: Setting | None,
    decay: Setting | None,
    centered: bool,
    maximize: bool,
    foreach: bool | None,
) -> None:
    evaluate_in_miniature(plan, [row[0] for row in rows])
    numbers = _numbers(plan, lr, alpha, eps, momentum, decay)
    kernel = updates.rmsprop_kernel(centered, momentum is not None, maximize, decay is not None)
    for param, grad, _, *given in _each_row(plan, rows, counts_steps=True):
        state = _moving(given[0], given[int(centered)], given[-1])
        plan.run(kernel, *_moving(param, grad), state, numbers, as_units(param.numel))


def _of_one_float_dtype(grads: Sequence[Buffer]) -> torch.dtype:
    if len({grad.dtype for grad in grads}) != 1 or not grads[0].dtype.is_floating_point:
        raise UnsupportedError("the gradients are not floats of one dtype")
    return grads[0].dtype


def clip_norm_(
    plan: PlanBuilder,
    grads: Sequence[Buffer],
    max_norm: Number,
    norm_type: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
) -> Buffer:
    if norm_type not in (1, 2, math.inf):
        raise UnsupportedError("the order of the norm is not 1, 2 or infinity")
    dtype = _of_one_float_dtype(grads)
    norm = new_like(plan, *evaluate_in_miniature(plan, grads))
    total = plan.scratch(torch.float64, ())
    factor = plan.scratch(dtype, ())
    fill(plan, total, 0)
    for grad in grads:
        plan.run(updates.norm_kernel(norm_type), total, grad, grad.numel)
    limit = torch.finfo(dtype).max / 2
    plan.check(updates.clip_factor, norm, factor, total, norm_type == 2, plan.operand(max_norm, dtype), limit)
    write(plan, *grads, beside=[])
    for grad in grads:
        plan.run(updates.scale, Moving(grad, 1), factor, as_units(grad.numel))
    return norm


@compiled
def _clipped(x: Any, limit: Any) -> Any:
    return minimum(maximum(x, -limit), limit)


def clip_values_(plan: PlanBuilder, grads: Sequence[Buffer], clip_value: Number, foreach: bool | None) -> None:
    limit = plan.operand(clip_value, _of_one_float_dtype(grads))
    evaluate_in_miniature(plan, grads)
    write(plan, *grads, beside=[])
    for grad in grads:
        apply(plan, grad, _clipped, grad, limit)


def _rows(make: TensorMaker, states: int, counts_steps: bool = True) -> list[tuple[torch.Tensor, ...]]:
    return [
        (make(size), make(size), *[torch.tensor(3.0)] * counts_steps, *(make(size) / 4**at for at in range(states)))
        for size in (make.size, 3)
    ]


def adam_samples(make: TensorMaker) -> list[Sample]:
    numbers = 0.01, 0.9, 0.999, 1e-8
    return [
        sample(_rows(make, 2), *numbers, None, False, False, None, None),
        sample(_rows(make, 2), *numbers, 0.1, True, False, None, None),
        sample(_rows(make, 3), *numbers, 0.1, False, True, None, None),
    ]


def sgd_samples(make: TensorMaker) -> list[Sample]:
    return [
        sample(_rows(make, 0, counts_steps=False), 0.01, 0, 0, None, False, False, None, None),
        sample(_rows(make, 1, counts_steps=False), 0.01, 0.9, 0, None, False, False, None, None),
        sample(_rows(make, 1, counts_steps=False), 0.01, 0.9, 0, 0.1, True, True, None, None),
    ]


def rmsprop_samples(make: TensorMaker) -> list[Sample]:
    return [
        sample(_rows(make, 1), 0.01, 0.99, 1e-8, None, None, False, False, None),
        sample(_rows(make, 3), 0.01, 0.99, 1e-8, 0.9, 0.1, True, True, None),
    ]


def norm_samples(make: TensorMaker) -> list[Sample]:
    return [sample([make(), make(3)], 0.5, order, False, None) for order in (2.0, 1, math.inf)]


def value_samples(make: TensorMaker) -> list[Sample]:
    return [sample([make(), make(3)], 0.5, None)]
