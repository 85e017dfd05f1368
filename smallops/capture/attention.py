"""The decompositions of the two ops that torch's transformer layers take in evaluation."""

import torch
from torch import Tensor
from torch.nn import functional as F

_KEY_PADDING = 1  # torch's `mask_type` for a mask of padded keys


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None] | None:
    """Decompose self-attention, or else return None. The mask hides wherever it is not zero, even if it has floats."""
    if not (query is key is value):
        return None
    batch, length, _ = query.shape
    query, key, value = F.linear(query, weight, bias).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    scores = (query * (width // heads) ** -0.5) @ key.mT
    if mask is not None:
        is_hidden = mask.view(batch, 1, 1, length) if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(is_hidden != 0, -torch.inf)
    weights = scores.softmax(-1)
    mixed = (weights @ value).transpose(1, 2).reshape(batch, length, width)
    shown = (weights.mean(1) if averages else weights) if needs_weights else None
    return F.linear(mixed, out_weight, out_bias), shown


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norms_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        found = attention(x, x, x, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type)
        assert found
        return found[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        if norms_first:
            x = block(F.layer_norm(x, (width,), scale, shift, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), scale, shift, eps)
    return x
