"""Returns, advantages and value targets.

All the arrays of a call have one shape, with time along `time_dim`. Row t holds the transition from
state t: its reward, the values of the states before and after it, and whether it ended an episode.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from smallops.dispatch.op import Accuracy
from smallops.ops.routine import Array, routine
from smallops.rl import checks
from smallops.rl.rules import returns as rules


class _Rollout:
    """The checked arrays of one call. `values` have one dtype, and are zero in the rows that are masked."""

    def __init__(self, terminated: Tensor, truncated: Tensor | None, mask: Tensor | None, **values: Tensor) -> None:
        checks.same_shape(**values, terminated=terminated, truncated=truncated, mask=mask)
        dtype = checks.float_dtype(*values.values())
        self.terminated = terminated != 0
        self.kept = checks.flags(mask, True, terminated)
        self.ended = self.terminated | checks.flags(truncated, False, terminated)
        self.values = [each.to(dtype).where(self.kept, 0) for each in values.values()]

    def targets(self, rewards: Tensor, next_values: Tensor, gamma: float) -> Tensor:
        return rewards + gamma * next_values.masked_fill(self.terminated, 0)


class _Timeline:
    def __init__(self, rollout: _Rollout, time_dim: int) -> None:
        rank = rollout.kept.dim()
        if not -rank <= time_dim < rank:
            raise ValueError(f"time_dim is {time_dim}, but the arrays have {rank} dimensions")
        self.dim = time_dim
        self.goes_on = ~rollout.ended & rollout.kept & self.next(rollout.kept)  # whether the next row continues it

    def next(self, rows: Tensor) -> Tensor:
        """Return the row after each row, and zero after the last."""
        rows = rows.movedim(self.dim, 0)
        return torch.cat([rows[1:], torch.zeros_like(rows[:1])]).movedim(0, self.dim)

    def accumulate(self, terms: Tensor, decay: Tensor | float) -> Tensor:
        """Return `totals[t] = terms[t] + decay[t] * totals[t + 1]`, with each episode on its own."""
        decays = torch.as_tensor(decay, dtype=terms.dtype, device=terms.device).expand_as(terms)
        rows = list(zip(*(each.unbind(self.dim) for each in (terms, decays, self.goes_on)), strict=True))
        totals = [terms.new_zeros(())]
        for term, factor, goes_on in reversed(rows):
            totals.append(term + factor * totals[-1].where(goes_on, 0))
        return torch.stack(totals[:0:-1], self.dim) if rows else terms


@routine(rules.gae, rules.gae_samples, Accuracy.EXACT)
def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: float,
    lam: float,
    time_dim: int = 0,
    mask: Array | None = None,
) -> tuple[Array, Array]:
    """Return generalised advantage estimates, and the returns to fit the values to (Schulman et al., 2016).

        error[t] = rewards[t] + gamma * next_values[t] - values[t]
        advantages[t] = error[t] + gamma * lam * advantages[t + 1]
        returns[t] = advantages[t] + values[t]

    Args:
        rewards: The reward of each step, in any shape. The other arrays have the same shape.
        values: The value of the state before each step.
        next_values: The value of the state after it: at a truncated step, that of the final observation.
        terminated: Non-zero where the step reached a terminal state. Its next value is ignored, even if NaN.
        truncated: Non-zero where the episode was cut short. Its next value counts, but no later step does.
        gamma: The discount, from 0 to 1.
        lam: The decay of the trace, from 0 to 1.
        time_dim: The dimension along which time runs.
        mask: Zero for a row that is no transition, such as gymnasium's reset row. Its results are zero.
    """
    gamma, lam = checks.fraction(gamma=gamma), checks.fraction(lam=lam)
    rollout = _Rollout(terminated, truncated, mask, rewards=rewards, values=values, next_values=next_values)
    rewards, values, next_values = rollout.values
    errors = rollout.targets(rewards, next_values, gamma) - values
    advantages = _Timeline(rollout, time_dim).accumulate(errors, gamma * lam)
    return advantages, advantages + values


@routine(rules.td_targets, rules.td_samples, Accuracy.EXACT)
def td_targets(
    rewards: Array, next_values: Array, terminated: Array, *, gamma: float, mask: Array | None = None
) -> Array:
    """Return `rewards + gamma * next_values`, or the reward alone where terminated.

    The rows need not be in order of time. The arguments are those of `gae`.
    """
    rollout = _Rollout(terminated, None, mask, rewards=rewards, next_values=next_values)
    rewards, next_values = rollout.values
    return rollout.targets(rewards, next_values, checks.fraction(gamma=gamma))


@routine(rules.discounted_returns, rules.discounted_samples, Accuracy.EXACT)
def discounted_returns(
    rewards: Array,
    next_values: Array | None,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: float,
    time_dim: int = 0,
    mask: Array | None = None,
) -> Array:
    """Return the discounted sum of the rewards from each step to the end of its episode.

        returns[t] = rewards[t] + gamma * returns[t + 1]

    A next value stands in for the rest only where an episode is cut short, by truncation or by the end
    of the rollout. Without `next_values`, the rest is zero. The arguments are those of `gae`.
    """
    gamma = checks.fraction(gamma=gamma)
    next_values = torch.zeros_like(rewards) if next_values is None else next_values
    rollout = _Rollout(terminated, truncated, mask, rewards=rewards, next_values=next_values)
    rewards, next_values = rollout.values
    time = _Timeline(rollout, time_dim)
    return time.accumulate(rollout.targets(rewards, next_values.masked_fill(time.goes_on, 0), gamma), gamma)


@routine(rules.lambda_returns, rules.lambda_samples, Accuracy.EXACT)
def lambda_returns(
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: float,
    lam: float,
    time_dim: int = 0,
    mask: Array | None = None,
) -> Array:
    """Return the targets of TD(lambda) (Sutton, 1988).

        returns[t] = rewards[t] + gamma * ((1 - lam) * next_values[t] + lam * returns[t + 1])

    The arguments are those of `gae`.
    """
    gamma, lam = checks.fraction(gamma=gamma), checks.fraction(lam=lam)
    rollout = _Rollout(terminated, truncated, mask, rewards=rewards, next_values=next_values)
    rewards, next_values = rollout.values
    time = _Timeline(rollout, time_dim)
    shares = torch.where(time.goes_on, (1 - lam) * next_values, next_values)
    return time.accumulate(rollout.targets(rewards, shares, gamma), gamma * lam)


@routine(rules.n_step_returns, rules.n_step_samples, Accuracy.EXACT)
def n_step_returns(
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: float,
    n: int,
    time_dim: int = 0,
    mask: Array | None = None,
) -> Array:
    """Return the discounted sum of the next `n` rewards and the value after them.

    Where the episode or the rollout ends sooner, so does the sum. The other arguments are those of `gae`.
    """
    gamma = checks.fraction(gamma=gamma)
    rollout = _Rollout(terminated, truncated, mask, rewards=rewards, next_values=next_values)
    rewards, next_values = rollout.values
    time = _Timeline(rollout, time_dim)
    returns = rollout.targets(rewards, next_values, gamma)
    for _ in range(1, min(checks.count(n=n), rewards.shape[time_dim])):
        returns = torch.where(time.goes_on, rewards + gamma * time.next(returns), returns)
    return returns


@routine(rules.vtrace, rules.vtrace_samples)
def vtrace(
    rewards: Array,
    values: Array,
    next_values: Array,
    log_ratios: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: float,
    lam: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
    time_dim: int = 0,
    mask: Array | None = None,
) -> tuple[Array, Array]:
    """Return V-trace's policy-gradient advantages and value targets (Espeholt et al., 2018).

        rho[t], c[t] = min(ratio[t], max_rho), lam * min(ratio[t], max_c)
        correction[t] = rho[t] * error[t] + gamma * c[t] * correction[t + 1]
        advantages[t] = rho[t] * (error[t] + gamma * lam * correction[t + 1])
        targets[t] = values[t] + correction[t]

    `log_ratios` are each action's log-probability under the policy being learned, less that under the
    policy that acted. The other arguments and `error` are those of `gae`, which this equals on-policy.
    """
    gamma, lam = checks.fraction(gamma=gamma), checks.fraction(lam=lam)
    arrays = {"rewards": rewards, "values": values, "next_values": next_values, "log_ratios": log_ratios}
    rollout = _Rollout(terminated, truncated, mask, **arrays)
    rewards, values, next_values, log_ratios = rollout.values
    time = _Timeline(rollout, time_dim)
    max_rho, max_c = checks.positive(max_rho=max_rho), checks.positive(max_c=max_c)
    ratios = log_ratios.clamp(max=math.log(max(max_rho, max_c)) + 1).exp()  # an infinite one would make gradients NaN
    rho, c = ratios.clamp(max=max_rho), ratios.clamp(max=max_c)
    errors = rollout.targets(rewards, next_values, gamma) - values
    corrections = time.accumulate(rho * errors, gamma * lam * c)
    return rho * (errors + gamma * lam * time.next(corrections).where(time.goes_on, 0)), values + corrections
