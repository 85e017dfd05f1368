"""Rules for `rl.scaling`."""

import math
from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Number
from smallops.kernels import statistics
from smallops.kernels.arithmetic import maximum, minimum
from smallops.kernels.floats import sqrt
from smallops.ops.iteration import apply, computed, dense
from smallops.ops.routine import Data, evaluate, new_like, write
from smallops.ops.rows import sample_matrix
from smallops.rl.rules import checks

Moments = tuple[Buffer, Buffer, Buffer]


def _merged(plan: PlanBuilder, held: Moments, samples: Buffer, kept: Buffer) -> Moments:
    """Return, in scratch memory, what some moments become with more samples."""
    mean, var, count = held
    checks.state(mean.shape, torch.float64, mean, var)
    checks.state((), torch.int64, count)
    found = plan.scratch(mean.dtype, mean.shape), plan.scratch(mean.dtype, mean.shape), plan.scratch(count.dtype, ())
    plan.run(statistics.column_moments, found, dense(plan, samples), kept, kept.numel, mean.numel)
    plan.check(statistics.merge_moments, found, held, mean.numel)
    return found


@compiled
def _standard(x: Any, mean: float, var: float, epsilon: float, clip: float) -> float:
    return minimum(maximum((x - mean) / sqrt(var + epsilon), -clip), clip)


@compiled
def _scaled(reward: Any, var: float, epsilon: float, clip: float, kept: bool) -> float:
    return _standard(reward, 0.0, var, epsilon, clip) if kept else 0.0


@compiled
def _grown(total: float, reward: Any, gamma: float, kept: bool) -> float:
    return total * gamma + reward if kept else total


@compiled
def _carried(total: float, ended: bool, kept: bool) -> float:
    return 0.0 if ended & kept else total


def normalize_advantages(plan: PlanBuilder, advantages: Data, mask: Data | None, epsilon: Number) -> Buffer:
    out = new_like(plan, *evaluate(plan, advantages.numel, advantages.dtype))
    checks.floats(advantages)
    kept = checks.kept(plan, mask, out.shape)
    plan.run(statistics.standardise_kept, out, dense(plan, advantages), kept, out.numel, checks.positive(plan, epsilon))
    return out


def update_moments_(
    plan: PlanBuilder, mean: Buffer, var: Buffer, count: Buffer, samples: Data, mask: Data | None
) -> None:
    evaluate(plan, samples.numel, checks.float_dtype(samples))
    held = mean, var, count
    merged = _merged(plan, held, samples, checks.kept(plan, mask, samples.shape[: samples.rank - mean.rank]))
    write(plan, *held)
    plan.run(statistics.copy_moments, held, merged, mean.numel)


def standardize(plan: PlanBuilder, mean: Buffer, var: Buffer, samples: Data, epsilon: Number, clip: Number) -> Buffer:
    out = new_like(plan, *evaluate(plan, samples.numel, checks.float_dtype(samples)))
    checks.state(mean.shape, torch.float64, mean, var)
    apply(plan, out, _standard, samples, mean, var, plan.operand(epsilon, torch.float64), checks.positive(plan, clip))
    return out


def scale_rewards_(
    plan: PlanBuilder,
    returns: Buffer,
    mean: Buffer,
    var: Buffer,
    count: Buffer,
    rewards: Data,
    terminated: Data,
    truncated: Data | None,
    mask: Data | None,
    gamma: Number,
    epsilon: Number,
    clip: Number,
) -> Buffer:
    out = new_like(plan, *evaluate(plan, rewards.numel, checks.float_dtype(rewards)))
    checks.state(rewards.shape, torch.float64, returns)
    checks.state((), torch.float64, mean)
    discount = checks.fraction(plan, gamma)
    limits = (plan.operand(epsilon, torch.float64), checks.positive(plan, clip))
    held = (mean, var, count)
    kept = checks.kept(plan, mask, rewards.shape)
    grown = computed(plan, torch.float64, _grown, returns, rewards, discount, kept)
    merged = _merged(plan, held, grown, kept)
    write(plan, returns, *held)
    plan.run(statistics.copy_moments, held, merged, 1)
    apply(plan, returns, _carried, grown, checks.ended(plan, terminated, truncated), kept)
    apply(plan, out, _scaled, rewards, var, *limits, kept)
    return out


def _moments(make: TensorMaker, width: int) -> list[torch.Tensor]:
    return [make(width, dtype=torch.float64), make(width, dtype=torch.float64), torch.tensor(3)]


def advantage_samples(make: TensorMaker) -> list[Sample]:
    return [sample(make()), sample(make(), mask=make() > 0.3)]


def update_samples(make: TensorMaker) -> list[Sample]:
    batch = sample_matrix(make)
    return [sample(*_moments(make, batch.shape[1]), batch, mask) for mask in (None, make(len(batch)) > 0.3)]


def standardize_samples(make: TensorMaker) -> list[Sample]:
    batch = sample_matrix(make)
    return [sample(*_moments(make, batch.shape[1])[:2], batch, 1e-8, clip) for clip in (math.inf, 0.5)]


def reward_samples(make: TensorMaker) -> list[Sample]:
    state = [make(dtype=torch.float64), *(each.squeeze() for each in _moments(make, 1))]
    flags = [(make() > 0.8, None), (None, make() > 0.3)]
    return [sample(*state, make(), make() > 0.8, truncated, mask, 0.9, 1e-8, 10.0) for truncated, mask in flags]
