"""Scaled dot-product attention, in both directions. Its work is the multiply-adds of its two products."""

from __future__ import annotations

import math
from typing import Any

import torch

from smallops.compiler.primitives import compiled, like
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.kernels import rows
from smallops.kernels.arithmetic import is_finite
from smallops.ops.arithmetic import ADD, MUL, SUB
from smallops.ops.gemm import put_product, transposed
from smallops.ops.iteration import apply, broadcasts_to, computed, require
from smallops.ops.normalization import put_log_softmax
from smallops.ops.registry import FLOATS
from smallops.ops.rows import reduce_rows
from smallops.ops.stepwise import op, results
from smallops.ops.transcendental import EXP
from smallops.torch_internals import flash_attention_for_cpu

_SHARED: dict[str, Any] = {"accuracy": Accuracy.ROUNDING, "dtypes": FLOATS}
_FLASH = "aten._scaled_dot_product_flash_attention_for_cpu"
_SCORE_COST = 16  # of the softmax, in multiply-adds


@compiled
def _if_allowed(score: Any, is_allowed: bool) -> Any:
    return score + like(score, 0 if is_allowed else -math.inf)


@compiled
def _if_earlier(score: Any, row: Any, column: Any) -> Any:
    return score if column <= row else like(score, -math.inf)


@compiled
def _through_softmax(odds: Any, grad: Any, mean: Any, scale: Any) -> Any:
    return odds * (grad - mean) * scale


def _results(plan: PlanBuilder, query: Buffer, key: Buffer, value: Buffer, dropout: float) -> Any:
    if dropout or not query.dtype.is_floating_point or min(query.rank, key.rank, value.rank) < 2:
        raise UnsupportedError("there is dropout, or the operands are not matrices of floats")
    if len({(each.shape[:-2], each.dtype) for each in (query, key, value)}) > 1 or key.shape[-2] != value.shape[-2]:
        raise UnsupportedError("the query, the key and the value differ in their batches, lengths or dtypes")
    if query.shape[-1] != key.shape[-1]:
        raise UnsupportedError("the query and the key differ in width")
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return results(plan, scores * (key.shape[-1] + value.shape[-1] + _SCORE_COST), query.dtype)


def _check_dense_rows(*operands: Buffer) -> None:
    if any(each.strides[-1:] != (1,) for each in operands):
        raise UnsupportedError("the rows are not contiguous, as torch's kernel takes them to be")


def _scale(plan: PlanBuilder, query: Buffer, scale: float | None) -> Buffer:
    if not (scale is None or 0 < scale < 1e30):
        raise UnsupportedError("the scale is not a positive number")
    return plan.operand(query.shape[-1] ** -0.5 if scale is None else scale, query.dtype)


def _scores(plan: PlanBuilder, query: Buffer, key: Buffer, scale: Buffer, mask: Buffer | None, causal: bool) -> Buffer:
    scores = plan.scratch(query.dtype, (*query.shape[:-1], key.shape[-2]))
    put_product(plan, scores, query, transposed(key))
    apply(plan, scores, MUL.general, scores, scale)
    if mask:
        if not broadcasts_to(mask, scores.shape) or mask.dtype not in (torch.bool, scores.dtype):
            raise UnsupportedError("the mask has another shape or dtype than the scores")
        apply(plan, scores, _if_allowed if mask.dtype == torch.bool else ADD.general, scores, mask)
    if causal:
        down, across = (plan.constant(range(size), torch.int32) for size in scores.shape[-2:])
        apply(plan, scores, _if_earlier, scores, down.unsqueeze(1), across)
    return scores


def _attend(plan: PlanBuilder, out: Buffer, scores: Buffer, value: Buffer, log_totals: Buffer | None = None) -> None:
    """Add the steps that weight the values by the scores' softmax."""
    matrix = scores.reshape(math.prod(scores.shape[:-1]), scores.shape[-1])
    odds = plan.scratch(matrix.dtype, matrix.shape)
    amounts = put_log_softmax(plan, odds, matrix)
    if log_totals:
        apply(plan, log_totals, ADD.general, *(each.reshape(*log_totals.shape) for each in amounts))
    apply(plan, matrix, EXP.for_dtype(matrix.dtype), odds)
    put_product(plan, out, scores, value)
    require(plan, is_finite, out)  # torch has its own rules for a fully masked row, and for what is not finite


def _operands(make: TensorMaker, queries: int = 1) -> tuple[torch.Tensor, ...]:
    length = max(3, make.size // 16)
    return make(1, 2, queries, 8), make(1, 2, length, 8), make(1, length, 2, 8).transpose(1, 2)


def _samples(make: TensorMaker) -> list[Sample]:
    several = _operands(make, 3)
    mask = make(3, several[1].shape[2])
    return [sample(*_operands(make)), sample(*several, is_causal=True), sample(*several, attn_mask=mask, scale=0.5)]


@op("functional.scaled_dot_product_attention", samples=_samples, **_SHARED)
def attention(
    plan: PlanBuilder,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    attn_mask: Buffer | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Buffer:
    """The values, weighted by the softmax of the keys' products with each query. Dropout is left to torch."""
    out = _results(plan, query, key, value, dropout_p)
    _attend(plan, out, _scores(plan, query, key, _scale(plan, query, scale), attn_mask, is_causal), value)
    return out


@op(_FLASH, samples=_samples, returns="Any", **_SHARED)
def flash_attention(
    plan: PlanBuilder,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Buffer | None = None,
    scale: float | None = None,
) -> Returned:
    """`scaled_dot_product_attention`, with the logarithms of the softmax's totals for the backward pass."""
    _check_dense_rows(query, key, value)
    out, log_totals = outs = _results(plan, query, key, value, dropout_p)
    _attend(plan, out, _scores(plan, query, key, _scale(plan, query, scale), attn_mask, is_causal), value, log_totals)
    return outs


def _backward_samples(make: TensorMaker) -> list[Sample]:
    def with_gradient(args: tuple[torch.Tensor, ...], options: dict[str, Any]) -> Sample:
        out, log_totals = flash_attention_for_cpu(*args, **options)
        return sample(make(*out.shape), *args, out, log_totals, 0.0, options.pop("is_causal", False), **options)

    return [with_gradient(*each) for each in _samples(make)]


@op(f"{_FLASH}_backward", samples=_backward_samples, returns="Any", **_SHARED)
def flash_attention_backward(
    plan: PlanBuilder,
    grad_out: Buffer,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    result: Buffer,
    logsumexp: Buffer,
    /,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Buffer | None = None,
    scale: float | None = None,
) -> Returned:
    """The gradients through `scaled_dot_product_attention`."""
    forms = [(each.dtype, each.shape) for each in (grad_out, result, logsumexp.unsqueeze(logsumexp.rank))]
    if forms != [(query.dtype, (*query.shape[:-1], width)) for width in (*value.shape[-1:] * 2, 1)]:
        raise UnsupportedError("the gradient or the results are not those of such operands")
    _check_dense_rows(query, key, value, result)
    of_query, of_key, of_value = outs = _results(plan, query, key, value, dropout_p)
    odds = _scores(plan, query, key, factor := _scale(plan, query, scale), attn_mask, is_causal)
    apply(plan, odds, SUB.general, odds, logsumexp.unsqueeze(logsumexp.rank))
    apply(plan, odds, EXP.for_dtype(odds.dtype), odds)
    put_product(plan, of_value, transposed(odds), grad_out)

    grads = plan.scratch(odds.dtype, odds.shape)
    means = plan.scratch(odds.dtype, (*odds.shape[:-1], 1))
    put_product(plan, grads, grad_out, transposed(value))
    terms = computed(plan, odds.dtype, MUL.general, grad_out, result)
    reduce_rows(plan, means, rows.float_total, terms.reshape(means.numel, result.shape[-1]))
    apply(plan, grads, _through_softmax, odds, grads, means, factor)
    require(plan, is_finite, grads)
    put_product(plan, of_query, grads, key)
    put_product(plan, of_key, transposed(grads), query)
    return outs
