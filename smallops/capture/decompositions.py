"""The ATen ops that are recorded as several others, since those have kernels."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from smallops.capture.attention import attention, encoder_layer
from smallops.native.abi.probe import DTYPES
from smallops.torch_internals import (
    OpOverload,
    decomposition_table,
    log_softmax_backward_data,
    native_multi_head_attention,
    safe_softmax,
    softmax_backward_data,
    transformer_encoder_layer_fwd,
)

aten = torch.ops.aten

_MAX_ELEMENTS = 1 << 15  # above this, torch's single op is quicker than the parts
_WITH_WEIGHTS = native_multi_head_attention.default, transformer_encoder_layer_fwd.default
_MAX_WEIGHT_ELEMENTS = 1 << 18  # only a product reads those
_JOINS = aten.cat.default, aten.stack.default
_MAX_PIECES = 128  # the entry reads no call of twice as many


def decomposition_of(op: OpOverload, tensors: list[Tensor]) -> Callable[..., object] | None:
    """Return an op's decomposition, if any. It gets arguments that torch accepts, and gives None to keep the op."""
    found = _decompositions().get(op)
    if op in _JOINS and len(tensors) > _MAX_PIECES and len({each.dtype for each in tensors}) == 1:
        return functools.partial(_joined_in_parts, op)
    # Half floats would overflow in the parts, which have no kernels for them anyway. A mean of nothing divides by zero.
    most = _MAX_WEIGHT_ELEMENTS if op in _WITH_WEIGHTS and tensors[0].numel() <= _MAX_ELEMENTS else _MAX_ELEMENTS
    return found if found and all(each.dtype in DTYPES and 0 < each.numel() <= most for each in tensors) else None


@functools.cache
def _decompositions() -> dict[OpOverload, Callable[..., object]]:
    from_torch = (
        softmax_backward_data.default,
        log_softmax_backward_data.default,
        aten.leaky_relu_backward.default,
        aten.softplus_backward.default,
    )
    return {
        # Their wrappers only widen half floats, and would import SymPy to do so.
        **{op: inspect.unwrap(decomposition_table[op]) for op in from_torch if op in decomposition_table},
        # torch's decompositions of these take about twice as many ops.
        aten.native_batch_norm.default: _batch_norm,
        aten.mse_loss_backward.default: lambda grad, x, target, how: (x - target) * _mean_of(grad * 2, x, how),
        aten.huber_loss_backward.default: _huber_backward,
        aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
        aten.diagonal_copy.default: lambda *args: aten.diagonal(*args).clone(memory_format=torch.contiguous_format),
        native_multi_head_attention.default: attention,
        transformer_encoder_layer_fwd.default: encoder_layer,
        safe_softmax.default: _safe_softmax,
        aten.embedding_dense_backward.default: _embedding_backward,
        # torch's decompositions of these end in a scatter that has no kernel.
        aten.select_backward.default: functools.partial(_view_backward, aten.select.int),
        aten.diagonal_backward.default: functools.partial(_view_backward, aten.diagonal.default),
        aten.slice_backward.default: functools.partial(_view_backward, aten.slice.Tensor),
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
    """Decompose batch normalization in evaluation. The caller leaves it whole in training."""
    if mean is None:
        return None
    scale = (var + eps).rsqrt() if weight is None else weight * (var + eps).rsqrt()
    shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    by_channel = (-1, *[1] * (x.dim() - 2))
    return torch.addcmul(shift.view(by_channel), x, scale.view(by_channel)), x.new_empty(0), x.new_empty(0)


def _joined_in_parts(join: OpOverload, pieces: list[Tensor], dim: int = 0) -> Tensor:
    parts = [join(pieces[start : start + _MAX_PIECES], dim) for start in range(0, len(pieces), _MAX_PIECES)]
    return aten.cat.default(parts, dim)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.softmax(dim, dtype).masked_fill((x == -torch.inf).all(dim, keepdim=True), 0)


def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor | None:
    if by_frequency:
        return None
    out = grad.new_zeros(rows, grad.shape[-1]).index_add_(0, indices.reshape(-1), grad.reshape(-1, grad.shape[-1]))
    if padding >= 0:
        out[padding].zero_()
    return out


def _huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return (x - target).clamp(-delta, delta) * _mean_of(grad, x, reduction)


def _smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor | None:
    return ((x - target) / beta).clamp(-1, 1) * _mean_of(grad, x, reduction) if beta > 0 else None


def _mean_of(grad: Tensor, input: Tensor, reduction: int) -> Tensor:
    return grad / input.numel() if reduction == 1 else grad


def _view_backward(select: OpOverload, grad: Tensor, shape: list[int], *where: int) -> Tensor:
    out = grad.new_zeros(shape)
    select(out, *where).copy_(grad)
    return out
