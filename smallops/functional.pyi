# Written by `make generate` from the op records.

from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

_Number: TypeAlias = int | float

def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale up the others.

    The arguments, the result and the errors are those of `torch.nn.functional.dropout`.
    """

def elu(input: Tensor, alpha: _Number = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * expm1(input)` elsewhere.

    The arguments, the result and the errors are those of `torch.nn.functional.elu`.
    """

def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of a table. `max_norm` is left to torch.

    The arguments, the result and the errors are those of `torch.nn.functional.embedding`.
    """

def gelu(input: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`input` times the normal distribution function of it.

    The arguments, the result and the errors are those of `torch.nn.functional.gelu`.
    """

def huber_loss(
    input: Tensor, target: Tensor, reduction: Literal["none", "mean", "sum"] = "mean", delta: _Number = 1.0
) -> Tensor:
    """Half the squared error, growing only linearly beyond `delta`.

    The arguments, the result and the errors are those of `torch.nn.functional.huber_loss`.
    """

def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: _Number = 1e-05,
) -> Tensor:
    """Standardise over the last dimensions, then scale and shift.

    The arguments, the result and the errors are those of `torch.nn.functional.layer_norm`.
    """

def leaky_relu(input: Tensor, negative_slope: _Number = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `negative_slope * input` elsewhere.

    The arguments, the result and the errors are those of `torch.nn.functional.leaky_relu`.
    """

def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`.

    The arguments, the result and the errors are those of `torch.nn.functional.linear`.
    """

def log_softmax(input: Tensor, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """The logarithm of `softmax`.

    The arguments, the result and the errors are those of `torch.nn.functional.log_softmax`.
    """

def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: Literal["none", "mean", "sum"] = "mean",
) -> Tensor:
    """The squared error.

    The arguments, the result and the errors are those of `torch.nn.functional.mse_loss`.
    """

def one_hot(input: Tensor, /, num_classes: int = -1) -> Tensor:
    """A row for each index, with a one there and zeros elsewhere. It needs `num_classes` to be fast.

    The arguments, the result and the errors are those of `torch.nn.functional.one_hot`.
    """

def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`.

    The arguments, the result and the errors are those of `torch.nn.functional.relu`.
    """

def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The values, weighted by the softmax of the keys' products with each query. Dropout is left to torch.

    The arguments, the result and the errors are those of `torch.nn.functional.scaled_dot_product_attention`.
    """

def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`.

    The arguments, the result and the errors are those of `torch.nn.functional.silu`.
    """

def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: Literal["none", "mean", "sum"] = "mean",
    beta: _Number = 1.0,
) -> Tensor:
    """The absolute error, rounded off within `beta` of zero.

    The arguments, the result and the errors are those of `torch.nn.functional.smooth_l1_loss`.
    """

def softmax(input: Tensor, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """Exponentials, scaled to sum to one along a dimension.

    The arguments, the result and the errors are those of `torch.nn.functional.softmax`.
    """

def softplus(input: Tensor, beta: _Number = 1.0, threshold: _Number = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input` is above the threshold.

    The arguments, the result and the errors are those of `torch.nn.functional.softplus`.
    """
