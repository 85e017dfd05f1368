"""The bookkeeping of one on-policy rollout, written once for torch, NumPy and smallops."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

STEPS = 128
ENVIRONMENTS = 8
FEATURES = 4
GAMMA = 0.99
LAMBDA = 0.95
MOMENTUM = 0.01

NUMPY = SimpleNamespace(
    add=np.add,
    sub=np.subtract,
    mul=np.multiply,
    div=np.divide,
    sqrt=np.sqrt,
    square=np.square,
    where=np.where,
    logical_or=np.logical_or,
    clamp=lambda x, low, high: np.minimum(np.maximum(x, low), high),  # several times quicker than np.clip
)


class Transition(NamedTuple):
    observation: object
    reward: object
    value: object
    next_value: object
    terminated: object
    truncated: object


def rollout(convert: Callable[[torch.Tensor], object] = lambda tensor: tensor) -> list[Transition]:
    """Return made-up steps of a vector environment, the same each time."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(ENVIRONMENTS, *shape, generator=generator)

    steps = [(normal(FEATURES), normal(), normal(), normal(), normal() > 2, normal() > 2.5) for _ in range(STEPS)]
    return [Transition(*map(convert, step)) for step in steps]


def keep_books(xp: Any, steps: list[Transition]) -> list[object]:
    """Normalise observations, clip rewards, track returns and compute GAE. Return all of them."""
    mean = xp.mul(steps[0].observation, 0.0)
    variance = xp.add(mean, 1.0)
    episode_return = advantage = xp.mul(steps[0].reward, 0.0)
    kept, pending = [], []
    for observation, reward, value, next_value, terminated, truncated in steps:
        deviation = xp.sub(observation, mean)
        mean = xp.add(mean, xp.mul(deviation, MOMENTUM))
        variance = xp.add(xp.mul(variance, 1 - MOMENTUM), xp.mul(xp.square(deviation), MOMENTUM))
        kept.append(xp.clamp(xp.div(deviation, xp.sqrt(xp.add(variance, 1e-8))), -10.0, 10.0))

        done = xp.logical_or(terminated, truncated)
        episode_return = xp.where(done, 0.0, xp.add(episode_return, reward))
        target = xp.add(xp.clamp(reward, -1.0, 1.0), xp.where(terminated, 0.0, xp.mul(next_value, GAMMA)))
        pending.append((xp.sub(target, value), done))
    for error, done in reversed(pending):
        advantage = xp.add(error, xp.where(done, 0.0, xp.mul(advantage, GAMMA * LAMBDA)))
        kept.append(advantage)
    return [*kept, episode_return]
