"""The ATen ops that are recorded as several others, since those have kernels."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from smallops.native.abi.probe import DTYPES

_MAX_LSTM_STEPS = 8

aten = torch.ops.aten

_MAX_ELEMENTS = 1 << 15  # for more, an op is quicker whole


def decomposition_of(op: OpOverload, tensors: list[Tensor]) -> Callable[..., object] | None:
    """It is given arguments that torch has accepted, and may return None to leave the op whole."""
    found = _decompositions().get(op)
    # Half floats would overflow in the parts, which have no kernels for them anyway. A mean of nothing divides by zero.
    return (
        found if found and all(each.dtype in DTYPES and 0 < each.numel() <= _MAX_ELEMENTS for each in tensors) else None
    )


@functools.cache
def _decompositions() -> dict[OpOverload, Callable[..., object]]:
    torchs = (
        aten._softmax_backward_data.default,
        aten._log_softmax_backward_data.default,
        aten.mse_loss_backward.default,
        aten.leaky_relu_backward.default,
        aten.hardtanh_backward.default,
        aten.softplus_backward.default,
    )
    return {
        # Their wrappers only widen half floats, and would import SymPy to do so.
        **{op: inspect.unwrap(decomposition_table[op]) for op in torchs if op in decomposition_table},
        # torch's own take about twice as many ops.
        aten.native_batch_norm.default: _batch_norm,
        aten.native_layer_norm_backward.default: _layer_norm_backward,
        aten.huber_loss_backward.default: _huber_backward,
        aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
        aten.split_with_sizes_copy.default: lambda *args: [each.clone() for each in aten.split_with_sizes(*args)],
        # torch's own end in a scatter that has no kernel.
        aten.select_backward.default: functools.partial(_placed, aten.select.int),
        aten.slice_backward.default: functools.partial(_placed, aten.slice.Tensor),
    }


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor,
    _: bool,
    __: float,
    eps: float,
) -> tuple[Tensor, ...] | None:
    """In evaluation only."""
    if mean is None:
        return None
    scale = (var + eps).rsqrt() if weight is None else weight * (var + eps).rsqrt()
    shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    by_channel = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(by_channel), x, scale.view(by_channel)), x.new_empty(0), x.new_empty(0)


def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    _: object,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    inner, standard = tuple(range(-len(shape), 0)), (x - mean) * scale
    scaled = grad if weight is None else grad * weight
    centred = scaled - scaled.mean(inner, True) - standard * (scaled * standard).mean(inner, True)
    sums = (
        lambda: centred * scale,
        lambda: (grad * standard).reshape(-1, *shape).sum(0),
        lambda: grad.reshape(-1, *shape).sum(0),
    )
    return tuple(each() if needed else None for each, needed in zip(sums, wanted, strict=True))


def _huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return (x - target).clamp(-delta, delta) * _mean_of(grad, x, reduction)


def _smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor | None:
    return ((x - target) / beta).clamp(-1, 1) * _mean_of(grad, x, reduction) if beta > 0 else None


def _mean_of(grad: Tensor, input: Tensor, reduction: int) -> Tensor:
    return grad / input.numel() if reduction == 1 else grad


def _placed(select: OpOverload, grad: Tensor, shape: list[int], *place: int) -> Tensor:
    out = grad.new_zeros(shape)
    select(out, *place).copy_(grad)
    return out


def is_short_lstm(input: object, state: object, weights: object, *options: object) -> bool:
    """torch makes a whole LSTM one call of oneDNN, which costs more than a few steps of kernels do."""
    if not (isinstance(input, Tensor) and isinstance(state, tuple | list) and isinstance(weights, list | tuple)):
        return False
    has_biases, layers, dropout, trains, is_bidirectional, is_batch_first = cast(tuple[int, ...], options)
    is_plain = len(weights) == layers * (4 if has_biases else 2) and not (is_bidirectional or (dropout and trains))
    return is_plain and input.dim() == 3 and 0 < input.size(int(is_batch_first)) * layers <= _MAX_LSTM_STEPS


def lstm_by_cells(input: Tensor, state: list[Tensor], weights: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    _, layers, *_, is_batch_first = options
    steps, last, count = list(input.unbind(int(is_batch_first))), [], len(weights) // layers
    for layer in range(layers):
        pair = [each[layer] for each in state]
        for place, step in enumerate(steps):
            pair = list(torch.lstm_cell(step, pair, *weights[layer * count : (layer + 1) * count]))
            steps[place] = pair[0]
        last.append(pair)
    hidden, cells = zip(*last, strict=True)
    # All three come from one autograd node, as oneDNN's do. Each more would cost a replay 15 microseconds.
    output, *ends = aten.split_with_sizes_copy(torch.stack([*steps, *hidden, *cells]), [len(steps), layers, layers])
    return output.transpose(0, 1) if is_batch_first else output, *ends
