"""How torch's ops below autograd map to smallops' ops, or break down into others that do."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from smallops.dispatch.function import OpFunction
from smallops.ops.aten import call_for
from smallops.ops.functions import FUNCTIONS

# Calling torch from within a plan costs several microseconds more than a program pays, so kernels win for longer.
_ALLOWANCE = 4


def translate(func: Any, args: Any, kwargs: Any) -> tuple[OpFunction, Any, Any] | None:
    found = call_for(func, args, kwargs)
    return found and (_within_a_plan(FUNCTIONS[found[0].name]), *found[1])


@functools.cache
def _within_a_plan(function: OpFunction) -> OpFunction:
    return OpFunction(replace(function._op, allowance=_ALLOWANCE))


# Decompositions. Each gets arguments that torch has accepted, and may return None to leave the op whole.


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, _: bool, __: float, eps: float) -> Any:
    """In evaluation only."""
    if mean is None:
        return None
    scale = (var + eps).rsqrt() if weight is None else weight * (var + eps).rsqrt()
    shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    by_channel = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(by_channel), x, scale.view(by_channel)), x.new_empty(0), x.new_empty(0)


def _mean_of(grad: Tensor, input: Tensor, reduction: int) -> Tensor:
    return grad / input.numel() if reduction == 1 else grad


def _placed(select: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(grad: Tensor, shape: list[int], *place: Any) -> Tensor:
        out = grad.new_zeros(shape)
        select(out, *place).copy_(grad)
        return out

    return backward


def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Any, mean: Tensor, scale: Tensor, weight: Any, _: Any, wanted: list[bool]
) -> Any:
    inner, standard = tuple(range(-len(shape), 0)), (x - mean) * scale
    scaled = grad if weight is None else grad * weight
    centred = scaled - scaled.mean(inner, True) - standard * (scaled * standard).mean(inner, True)
    sums = (
        lambda: centred * scale,
        lambda: (grad * standard).reshape(-1, *shape).sum(0),
        lambda: grad.reshape(-1, *shape).sum(0),
    )
    return tuple(each() if needed else None for each, needed in zip(sums, wanted, strict=True))


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "native_batch_norm": _batch_norm,
    "_softmax_backward_data": lambda grad, y, dim, _: y * (grad - (grad * y).sum(dim, True)),
    "_log_softmax_backward_data": lambda grad, y, dim, _: torch.addcmul(grad, y.exp(), grad.sum(dim, True), value=-1),
    "mse_loss_backward": lambda grad, x, y, reduction: (x - y) * _mean_of(2 * grad, x, reduction),
    "huber_loss_backward": lambda grad, x, y, how, delta: (x - y).clamp(-delta, delta) * _mean_of(grad, x, how),
    "smooth_l1_loss_backward": lambda grad, x, y, how, beta: (
        ((x - y) / beta).clamp(-1, 1) * _mean_of(grad, x, how) if beta > 0 else None
    ),
    "leaky_relu_backward": lambda grad, x, slope, _: torch.where(x > 0, grad, grad * slope),
    "hardtanh_backward": lambda grad, x, low, high: grad.masked_fill((x <= low) | (x >= high), 0),
    "softplus_backward": lambda grad, x, beta, limit: torch.where(x * beta > limit, grad, grad * (x * beta).sigmoid()),
    "silu_backward": _silu_backward,
    "select_backward": _placed(torch.ops.aten.select.int),
    "slice_backward": _placed(torch.ops.aten.slice.Tensor),
    "native_layer_norm_backward": _layer_norm_backward,
}
