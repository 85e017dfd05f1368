"""Rules for `rl.categorical`."""

import math
from typing import Any

import torch

from smallops.compiler.primitives import compiled, like
from smallops.compiler.structs import Pointer
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, GeneratorArgument, Number
from smallops.kernels import rows
from smallops.kernels.floats import INF
from smallops.ops.extremes import put_extremes, put_values
from smallops.ops.gathering import sample_indices
from smallops.ops.iteration import computed, dense, require
from smallops.ops.normalization import put_log_softmax
from smallops.ops.routine import Data, evaluate, new_like
from smallops.ops.rows import reduce_rows, sample_matrix
from smallops.ops.sampling import put_choices
from smallops.ops.transcendental import EXP
from smallops.rl.rules import checks


def _results(plan: PlanBuilder, scores: Buffer, *indices: Buffer) -> list[Buffer]:
    return [new_like(plan, each) for each in evaluate(plan, scores.numel, scores.dtype, zeros=indices)]


def _allowed(plan: PlanBuilder, scores: Buffer, mask: Buffer | None) -> Buffer:
    """Return the scores as a dense matrix, with -inf where the mask is zero."""
    checks.floats(scores)
    kept = computed(plan, scores.dtype, _unless_ruled_out, scores, mask) if mask else dense(plan, scores)
    return kept.reshape(scores.numel // scores.shape[-1], scores.shape[-1])


def _log_probs(plan: PlanBuilder, logits: Buffer, mask: Buffer | None) -> Buffer:
    matrix = _allowed(plan, logits, mask)
    log_probs = plan.scratch(matrix.dtype, matrix.shape)
    put_log_softmax(plan, log_probs, matrix)
    checks.no_nan(plan, log_probs)
    return log_probs


def _probs(plan: PlanBuilder, log_probs: Buffer) -> Buffer:
    return computed(plan, log_probs.dtype, EXP.for_dtype(log_probs.dtype), log_probs)


@compiled
def _unless_ruled_out(score: Any, allowed: Any) -> Any:
    return score if allowed != 0 else like(score, -INF)


@compiled
def _is_action(index: int, given: Any, count: int) -> bool:
    return (index == given) & (index >= 0) & (index < count)


@compiled
def _surprise(prob: Any, log_prob: Any) -> Any:
    return -prob * log_prob if log_prob > -INF else prob


@compiled
def _is_possible(score: Any) -> bool:
    return score > -INF


@compiled
def _greedy_weights(
    out: Pointer[Any], allowed: Pointer[bool], greedy: Pointer[int], epsilon: Pointer[float], count: int, width: int
) -> None:
    exploring = like(out[0], epsilon[0])
    exploiting = like(out[0], 1 - epsilon[0])
    for row in range(count):
        share = exploring / like(exploring, rows.count_nonzero(allowed, width))
        for action in range(width):
            out[action] = share if allowed[action] else like(share, 0)
        out[greedy[row]] += exploiting
        out = out + width
        allowed = allowed + width


def sample_categorical(
    plan: PlanBuilder, logits: Data, mask: Data | None, generator: GeneratorArgument | None
) -> Returned:
    actions, chosen = _results(plan, logits)
    log_probs = _log_probs(plan, logits, mask)
    put_choices(plan, actions, _probs(plan, log_probs), generator)
    put_values(plan, chosen, log_probs, actions)
    return actions, chosen


def categorical_log_prob(plan: PlanBuilder, logits: Data, actions: Data, mask: Data | None) -> Buffer:
    [out] = _results(plan, logits, actions)
    indices = dense(plan, actions, torch.int64)
    require(plan, _is_action, indices, actions, plan.operand(logits.shape[-1], torch.int64))
    put_values(plan, out, _log_probs(plan, logits, mask), indices)
    return out


def categorical_entropy(plan: PlanBuilder, logits: Data, mask: Data | None) -> Buffer:
    [out] = _results(plan, logits)
    log_probs = _log_probs(plan, logits, mask)
    reduce_rows(plan, out, rows.float_total, computed(plan, out.dtype, _surprise, _probs(plan, log_probs), log_probs))
    return out


def epsilon_greedy(
    plan: PlanBuilder, values: Data, epsilon: Number, mask: Data | None, generator: GeneratorArgument | None
) -> Buffer:
    [actions] = _results(plan, values)
    matrix = _allowed(plan, values, mask)
    best = plan.scratch(matrix.dtype, matrix.shape[:1])
    weights = plan.scratch(matrix.dtype, matrix.shape)
    put_extremes(plan, matrix, least=False, values=best, indices=actions)
    require(plan, _is_possible, best)
    allowed = checks.kept(plan, mask, values.shape)
    plan.run(_greedy_weights, weights, allowed, actions, checks.fraction(plan, epsilon), *matrix.shape)
    put_choices(plan, actions, weights, generator)
    return actions


def logit_samples(make: TensorMaker) -> list[Sample]:
    logits = sample_matrix(make)
    mask = (make(*logits.shape) > 0.4).index_fill(1, torch.tensor(0), True)
    return [
        sample(logits),
        sample(logits, mask=mask),
        sample(make().where(make() < 0.7, -math.inf).index_fill(0, torch.tensor(0), 0)),
    ]


def action_samples(make: TensorMaker) -> list[Sample]:
    def actions(logits: torch.Tensor) -> torch.Tensor:
        return sample_indices(make, logits.shape[-1], logits[..., 0].numel()).view(logits.shape[:-1])

    return [sample(logits, actions(logits), **options) for (logits,), options in logit_samples(make)]


def greedy_samples(make: TensorMaker) -> list[Sample]:
    return [sample(values, 0.3, **options) for (values,), options in logit_samples(make)]
