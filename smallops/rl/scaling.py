"""Scaling observations, rewards and advantages by their statistics."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from smallops.ops.routine import Array, routine
from smallops.rl import checks
from smallops.rl.rules import scaling as rules
from smallops.rl.state import Stateful, environments, zeros

_NO_SHIFT = zeros((), torch.float64, "cpu")


class RunningMeanStd(Stateful):
    """The mean and variance of all the samples seen so far, in float64.

    >>> statistics = RunningMeanStd(4)
    >>> statistics.update(observations)  # of shape [4], or [..., 4]
    >>> scaled = statistics.normalize(observations)

    Attributes:
        mean: A tensor of the given shape, zero before the first sample.
        var: Likewise, one before the first sample. It is the population variance.
        count: The number of samples, as an int64 tensor. To set any of these, copy into the tensor.
    """

    _never_negative = ("var", "count")

    def __init__(
        self, shape: int | Sequence[int] = (), *, epsilon: float = 1e-8, device: torch.device | str | None = None
    ) -> None:
        shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        self.mean = zeros(shape, torch.float64, device)
        self.var = zeros(shape, torch.float64, device).fill_(1)
        self.count = zeros((), torch.int64, device)
        self.epsilon = checks.positive(epsilon=epsilon)

    def update(self, samples: Array, *, mask: Array | None = None) -> None:
        """Add a sample or a batch of them. `mask` has the batch's shape, and is zero for those to leave out."""
        update_moments_(self.mean, self.var, self.count, samples, mask)

    def normalize(self, samples: Array, *, clip: float = math.inf) -> Array:
        """Return `(samples - mean) / sqrt(var + epsilon)`, limited to `clip` either way."""
        return standardize(self.mean, self.var, samples, self.epsilon, clip)

    def merge(self, other: RunningMeanStd) -> None:
        """Add the samples that another worker's statistics have seen."""
        if not isinstance(other, RunningMeanStd):
            raise TypeError(f"other must be a RunningMeanStd, not {type(other).__name__}")
        checks.has_shape(self.mean.shape, "of these statistics", other=other.mean)
        theirs = (each.to(self.mean.device) for each in (other.mean, other.var, other.count))
        _merge_("other", (self.mean, self.var, self.count), *theirs)

    def _state(self, saved: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        return {"mean": self.mean, "var": self.var, "count": self.count}


class RewardScaler(Stateful):
    """Divides rewards by the running standard deviation of the discounted return (Engstrom et al., 2020).

    Args:
        envs: The number of environments, or None for one whose rewards are plain numbers.
        gamma: The discount.
        clip: The limit on a scaled reward, either way.

    Attributes:
        statistics: The `RunningMeanStd` of the discounted returns.
    """

    _never_negative = RunningMeanStd._never_negative

    def __init__(
        self,
        envs: int | None = None,
        *,
        gamma: float,
        clip: float = 10.0,
        epsilon: float = 1e-8,
        device: torch.device | str | None = None,
    ) -> None:
        self.gamma = checks.fraction(gamma=gamma)
        self.clip = checks.positive(clip=clip)
        self.statistics = RunningMeanStd(epsilon=epsilon, device=device)
        self._returns = zeros(environments(envs), torch.float64, device)

    def scale(
        self, rewards: Array, terminated: Array, truncated: Array | None = None, *, mask: Array | None = None
    ) -> Array:
        """Take in one step of each environment, and return its rewards scaled. The flags are as in `gae`."""
        held = self.statistics
        state = (self._returns, held.mean, held.var, held.count)
        numbers = (self.gamma, held.epsilon, self.clip)
        return scale_rewards_(*state, rewards, terminated, truncated, mask, *numbers)

    def normalize(self, rewards: Array) -> Array:
        """Return rewards of any shape scaled by the statistics so far, and change nothing. It is for evaluation."""
        return standardize(_NO_SHIFT, self.statistics.var, rewards, self.statistics.epsilon, self.clip)

    def _state(self, saved: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        return {**self.statistics._state(saved), "returns": self._returns}


@routine(rules.normalize_advantages, rules.advantage_samples)
def normalize_advantages(advantages: Array, *, mask: Array | None = None, epsilon: float = 1e-8) -> Array:
    """Return `(advantages - mean) / (std + epsilon)`, over all the elements. A lone advantage becomes zero.

    Where `mask` is zero, an advantage does not count and becomes zero.
    """
    checks.same_shape(advantages=advantages, mask=mask)
    kept = checks.flags(mask, True, advantages)
    values = advantages.double().where(kept, 0)
    count = kept.sum().double()
    distances = (values - values.sum() / count.clamp(min=1)).where(kept, 0)
    std = torch.linalg.vector_norm(distances) / (count - 1).clamp(min=1).sqrt()
    return (distances / (std + checks.positive(epsilon=epsilon))).where(kept, 0).to(checks.float_dtype(advantages))


def _batch_shape(samples: Tensor, mean: Tensor) -> tuple[int, ...]:
    batch = samples.shape[: max(samples.dim() - mean.dim(), 0)]
    if samples.shape[len(batch) :] != mean.shape:
        raise ValueError(f"the shape of samples must end in {tuple(mean.shape)}, but is {tuple(samples.shape)}")
    return batch


def _moments(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = rows.sum(0) / max(len(rows), 1)
    var = (rows - mean).square().sum(0) / max(len(rows), 1)
    return mean, var, torch.tensor(len(rows), device=rows.device)


def _merge_(name: str, held: Sequence[Tensor], other_mean: Tensor, other_var: Tensor, added: Tensor) -> None:
    """Merge other moments into `held`, by the update of Chan et al. (1979), which subtracts no large squares."""
    mean, var, count = held
    total = count + added
    shift = other_mean - mean
    share = added.double() / total.clamp(min=1)
    rest = (count.double() / total).nan_to_num(1)
    merged = var * rest + other_var * share + shift * share * (shift * rest)
    if not merged.isfinite().all():
        raise ValueError(f"{name} must be finite and give a finite variance, or the statistics are spoiled for good")
    var.copy_(merged)
    mean.copy_(mean + shift * share)
    count.copy_(total)


@routine(rules.update_moments_, rules.update_samples, ignores_grad=True)
def update_moments_(mean: Tensor, var: Tensor, count: Tensor, samples: Array, mask: Array | None) -> None:
    """The routine behind `RunningMeanStd.update`."""
    batch = _batch_shape(samples, mean)
    checks.has_shape(batch, "of the batch", mask=mask)
    rows = samples.to(mean).reshape(math.prod(batch), *mean.shape)
    _merge_("samples", (mean, var, count), *_moments(rows if mask is None else rows[mask.flatten() != 0]))


@routine(rules.standardize, rules.standardize_samples)
def standardize(mean: Tensor, var: Tensor, samples: Array, epsilon: float, clip: float) -> Array:
    """The routine behind `RunningMeanStd.normalize`."""
    _batch_shape(samples, mean)
    scaled = (samples.double() - mean.to(samples.device)) / (var.to(samples.device) + epsilon).sqrt()
    return scaled.clamp(-checks.positive(clip=clip), clip).to(checks.float_dtype(samples))


@routine(rules.scale_rewards_, rules.reward_samples, ignores_grad=True)
def scale_rewards_(
    returns: Tensor,
    mean: Tensor,
    var: Tensor,
    count: Tensor,
    rewards: Array,
    terminated: Array,
    truncated: Array | None,
    mask: Array | None,
    gamma: float,
    epsilon: float,
    clip: float,
) -> Array:
    """The routine behind `RewardScaler.scale`."""
    gamma = checks.fraction(gamma=gamma)
    clip = checks.positive(clip=clip)
    kept, ended = checks.step(returns, rewards, terminated, truncated, mask)
    dtype = checks.float_dtype(rewards)
    grown = (returns * gamma + rewards.to(returns)).where(kept, returns)
    _merge_("rewards", (mean, var, count), *_moments(grown[kept]))
    returns.copy_(grown.masked_fill(ended & kept, 0))
    scaled = (rewards.double() / (var.to(rewards.device) + epsilon).sqrt()).clamp(-clip, clip)
    return scaled.where(kept.to(rewards.device), 0).to(dtype)
