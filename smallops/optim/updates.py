"""Each optimizer's update of one parameter group, as a call of a routine.

A routine takes a row for each parameter: the parameter, its gradient and its state. Its definition
is torch's own functional form.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from smallops.ops.routine import routine
from smallops.optim import rules

ParameterRows: TypeAlias = Sequence[Sequence[Tensor]]
Update: TypeAlias = tuple[Callable[..., None], ParameterRows, tuple[object, ...]]  # a routine, and its arguments

_GROUPS_DECOUPLE = issubclass(torch.optim.AdamW, torch.optim.Adam)  # torch 2.6 ignores that setting
_ADAM_STATE = {
    False: itemgetter("step", "exp_avg", "exp_avg_sq"),
    True: itemgetter("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
}


def adam_update(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Update:
    state = optimizer.state
    pick = _ADAM_STATE[bool(group["amsgrad"])]
    rows = [(param, grad, *pick(state[param])) for param in group["params"] if (grad := param.grad) is not None]
    decoupled = group["decoupled_weight_decay"] if _GROUPS_DECOUPLE else isinstance(optimizer, torch.optim.AdamW)
    numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"] or None
    return adam_, rows, (*numbers, decoupled, group["maximize"], group["foreach"], group["fused"])


def sgd_update(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Update:
    rows: list[tuple[Tensor, ...]] = [(param, grad) for param in group["params"] if (grad := param.grad) is not None]
    if group["momentum"]:
        rows = [(*row, optimizer.state[row[0]]["momentum_buffer"]) for row in rows]
        if any(row[2] is None for row in rows):
            raise KeyError("momentum_buffer")
    numbers = group["lr"], group["momentum"], group["dampening"], group["weight_decay"] or None
    return sgd_, rows, (*numbers, group["nesterov"], group["maximize"], group["foreach"], group["fused"])


def rmsprop_update(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Update:
    optional = ["grad_avg"] * bool(group["centered"]) + ["momentum_buffer"] * bool(group["momentum"] > 0)
    state = optimizer.state
    pick = itemgetter("step", "square_avg", *optional)
    rows = [(param, grad, *pick(state[param])) for param in group["params"] if (grad := param.grad) is not None]
    momentum = group["momentum"] if group["momentum"] > 0 else None
    numbers = group["lr"], group["alpha"], group["eps"], momentum, group["weight_decay"] or None
    return rmsprop_, rows, (*numbers, group["centered"], group["maximize"], group["foreach"])


def _columns(rows: ParameterRows, dense_for: str = "") -> list[list[Tensor]]:
    if dense_for and any(row[1].is_sparse for row in rows):
        raise RuntimeError(f"{dense_for} does not support sparse gradients")
    return [list(column) for column in zip(*rows, strict=True)]


@routine(rules.adam_, rules.adam_samples, ignores_grad=True, uses_threads=True, overwrites=True)
def adam_(
    rows: ParameterRows,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float | None,
    decoupled: bool,
    maximize: bool,
    foreach: bool | None,
    fused: bool | None,
) -> None:
    """The update of `Adam` and `AdamW`."""
    params, grads, steps, means, squares, *peaks = _columns(rows, dense_for="Adam")
    (adamw if decoupled else adam)(
        params,
        grads,
        means,
        squares,
        peaks[0] if peaks else [],
        steps,
        foreach=foreach,
        fused=fused,
        has_complex=any(map(torch.is_complex, params)),
        amsgrad=bool(peaks),
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=decay or 0,
        maximize=maximize,
    )


@routine(rules.sgd_, rules.sgd_samples, ignores_grad=True, uses_threads=True, overwrites=True)
def sgd_(
    rows: ParameterRows,
    lr: float,
    momentum: float,
    dampening: float,
    decay: float | None,
    nesterov: bool,
    maximize: bool,
    foreach: bool | None,
    fused: bool | None,
) -> None:
    """The update of `SGD`."""
    params, grads, *velocities = _columns(rows)
    sgd(
        params,
        grads,
        [*velocities[0]] if velocities else [],
        has_sparse_grad=any(grad.is_sparse for grad in grads),
        foreach=foreach,
        fused=fused,
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=decay or 0,
        nesterov=nesterov,
        maximize=maximize,
    )


@routine(rules.rmsprop_, rules.rmsprop_samples, ignores_grad=True, uses_threads=True, overwrites=True)
def rmsprop_(
    rows: ParameterRows,
    lr: float,
    alpha: float,
    eps: float,
    momentum: float | None,
    decay: float | None,
    centered: bool,
    maximize: bool,
    foreach: bool | None,
) -> None:
    """The update of `RMSprop`."""
    params, grads, steps, squares, *optional = _columns(rows, dense_for="RMSprop")
    rmsprop(
        params,
        grads,
        squares,
        optional[0] if centered else [],
        optional[-1] if momentum else [],
        steps,
        foreach=foreach,
        maximize=maximize,
        has_complex=any(map(torch.is_complex, params)),
        lr=lr,
        alpha=alpha,
        eps=eps,
        weight_decay=decay or 0,
        momentum=momentum or 0,
        centered=centered,
    )
