"""Continuous actions from a diagonal normal distribution, plain or squashed by tanh."""

from __future__ import annotations

import math

import torch
from torch import Generator, Tensor

from smallops.ops.routine import Array, routine
from smallops.rl import checks
from smallops.rl.rules import normal as rules
from smallops.rl.rules.normal import LOG_SQRT_TAU, NODES, WEIGHTS


class _Normal:
    def __init__(self, mean: Tensor, std: Tensor, event_dims: int) -> None:
        self.mean = mean.to(checks.float_dtype(mean))
        self.std = checks.broadcast(std=std.to(self.mean.dtype), mean=mean)
        if not 0 <= event_dims <= mean.dim():
            raise ValueError(f"event_dims must be from 0 to {mean.dim()}, the dimensions of mean, not {event_dims}")
        checks.holds(~mean.isnan() & (self.std > 0), "mean must hold no NaN, and std must be positive")
        self._event = tuple(range(-event_dims, 0))

    def draw(self, rsample: bool, generator: Generator | None) -> Tensor:
        points = self.mean + self.std * self.mean.new_empty(self.mean.shape).normal_(generator=generator)
        return points if rsample else points.detach()

    def checked(self, actions: Tensor) -> Tensor:
        checks.same_shape(mean=self.mean, actions=actions)
        checks.holds(~actions.isnan(), "actions must hold no NaN")
        return actions.to(self.mean.dtype)

    def log_density(self, points: Tensor) -> Tensor:
        return -0.5 * ((points - self.mean) / self.std).square() - self.std.log() - LOG_SQRT_TAU

    def entropy(self) -> Tensor:
        return self.std.log() + (LOG_SQRT_TAU + 0.5)

    def total(self, terms: Tensor) -> Tensor:
        return terms.sum(self._event) if self._event else terms


def _log_slope(points: Tensor) -> Tensor:
    """Return `log(1 - tanh(points) ** 2)`, which stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - points.abs() - (-2 * points.abs()).exp().log1p())


@routine(rules.sample_normal, rules.parameter_samples)
def sample_normal(
    mean: Array, std: Array, *, event_dims: int = 0, rsample: bool = False, generator: Generator | None = None
) -> tuple[Array, Array]:
    """Draw actions, and return them and their log-probabilities.

    Under one seed it draws what `torch.distributions.Normal(mean, std).sample()` draws.

    Args:
        mean: The means, whose shape and dtype the actions have.
        std: The standard deviations. They broadcast to the shape of `mean`.
        event_dims: How many of the last dimensions make up one action. Log-probabilities are summed over them.
        rsample: Whether gradients flow through the actions, as with `Normal.rsample`.
        generator: The source of randomness, by default torch's global one.
    """
    normal = _Normal(mean, std, event_dims)
    actions = normal.draw(rsample, generator)
    return actions, normal.total(normal.log_density(actions))


@routine(rules.normal_log_prob, rules.action_samples)
def normal_log_prob(mean: Array, std: Array, actions: Array, *, event_dims: int = 0) -> Array:
    """Return the log-probabilities of actions. The other arguments are those of `sample_normal`."""
    normal = _Normal(mean, std, event_dims)
    return normal.total(normal.log_density(normal.checked(actions)))


@routine(rules.normal_entropy, rules.parameter_samples)
def normal_entropy(mean: Array, std: Array, *, event_dims: int = 0) -> Array:
    """Return the entropies. The arguments are those of `sample_normal`."""
    normal = _Normal(mean, std, event_dims)
    return normal.total(normal.entropy())


@routine(rules.sample_tanh_normal, rules.parameter_samples)
def sample_tanh_normal(
    mean: Array, std: Array, *, event_dims: int = 0, rsample: bool = False, generator: Generator | None = None
) -> tuple[Array, Array]:
    """Like `sample_normal`, with the actions squashed into [-1, 1] by tanh (Haarnoja et al., 2018)."""
    normal = _Normal(mean, std, event_dims)
    points = normal.draw(rsample, generator)
    return points.tanh(), normal.total(normal.log_density(points) - _log_slope(points))


@routine(rules.tanh_normal_log_prob, rules.action_samples)
def tanh_normal_log_prob(mean: Array, std: Array, actions: Array, *, event_dims: int = 0) -> Array:
    """Return the log-probabilities of squashed actions. One that has rounded to 1 counts as `1 - eps`."""
    normal = _Normal(mean, std, event_dims)
    actions = normal.checked(actions)
    edge = 1 - torch.finfo(normal.mean.dtype).eps
    checks.holds(actions.abs() <= 1, "actions must be from -1 to 1")
    points = actions.clamp(-edge, edge).atanh()
    return normal.total(normal.log_density(points) - _log_slope(points))


@routine(rules.tanh_normal_entropy, rules.parameter_samples)
def tanh_normal_entropy(mean: Array, std: Array, *, event_dims: int = 0) -> Array:
    """Return the entropies of squashed actions.

    They have no closed form, and are integrated numerically: to within 1e-4 for a `std` of up to 8.
    """
    normal = _Normal(mean, std, event_dims)
    points = normal.mean.unsqueeze(-1) + normal.std.unsqueeze(-1) * normal.mean.new_tensor(NODES)
    return normal.total(normal.entropy() + (_log_slope(points) * normal.mean.new_tensor(WEIGHTS)).sum(-1))
