"""Choosing among discrete actions, which lie along the last dimension."""

from __future__ import annotations

import math

import torch
from torch import Generator, Tensor

from smallops.dispatch.op import Accuracy
from smallops.ops.routine import Array, routine
from smallops.rl import checks
from smallops.rl.rules import categorical as rules


def _allowed(mask: Tensor | None, **scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores, with -inf for each action that the mask rules out, and the mask in their shape."""
    [(name, values)] = scores.items()
    if values.dim() == 0 or values.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one action, along the last dimension")
    allowed = checks.flags(None if mask is None else checks.broadcast(mask=mask, **scores), True, values)
    return values.to(checks.float_dtype(values)).where(allowed, -math.inf), allowed


def _log_probs(logits: Tensor, mask: Tensor | None) -> Tensor:
    log_probs = _allowed(mask, logits=logits)[0].log_softmax(-1)
    checks.holds(~log_probs.isnan(), "each row of logits must allow an action, and hold no NaN or +inf")
    return log_probs


def _draw(weights: Tensor, generator: Generator | None) -> Tensor:
    rows = weights.detach().reshape(-1, weights.shape[-1]).contiguous()
    return torch.multinomial(rows, 1, True, generator=generator).reshape(weights.shape[:-1])


@routine(rules.sample_categorical, rules.logit_samples)
def sample_categorical(
    logits: Array, *, mask: Array | None = None, generator: Generator | None = None
) -> tuple[Array, Array]:
    """Draw an action from each row of logits, and return the actions and their log-probabilities.

    Under one seed it draws what `torch.distributions.Categorical(logits=logits).sample()` draws.

    Args:
        logits: Unnormalised log-probabilities.
        mask: Zero for an action that may not be taken. It broadcasts to the shape of `logits`.
        generator: The source of randomness, by default torch's global one.
    """
    log_probs = _log_probs(logits, mask)
    actions = _draw(log_probs.exp(), generator)
    return actions, log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


@routine(rules.categorical_log_prob, rules.action_samples)
def categorical_log_prob(logits: Array, actions: Array, *, mask: Array | None = None) -> Array:
    """Return the log-probability of one action in each row. The rest is as in `sample_categorical`."""
    log_probs = _log_probs(logits, mask)
    checks.has_shape(logits.shape[:-1], "of the rows of logits", actions=actions)
    indices = actions.long()
    valid = (indices == actions) & (indices >= 0) & (indices < logits.shape[-1])
    checks.holds(valid, f"actions must be whole numbers from 0 to {logits.shape[-1] - 1}")
    return log_probs.gather(-1, indices.unsqueeze(-1)).squeeze(-1)


@routine(rules.categorical_entropy, rules.logit_samples)
def categorical_entropy(logits: Array, *, mask: Array | None = None) -> Array:
    """Return the entropy of each row. The arguments are those of `sample_categorical`."""
    log_probs = _log_probs(logits, mask)
    return -(log_probs.exp() * log_probs.masked_fill(log_probs == -torch.inf, 0)).sum(-1)


@routine(rules.epsilon_greedy, rules.greedy_samples, Accuracy.EXACT)
def epsilon_greedy(
    values: Array, epsilon: float, *, mask: Array | None = None, generator: Generator | None = None
) -> Array:
    """Return for each row its first best action or, with probability `epsilon`, any allowed action.

    It makes one categorical draw for each row. The rest is as in `sample_categorical`.
    """
    epsilon = checks.fraction(epsilon=epsilon)
    values, allowed = _allowed(mask, values=values)
    best, greedy = values.max(-1, keepdim=True)
    checks.holds(best > -math.inf, "each row of values must allow an action, and hold no NaN")
    exploring = allowed.to(values.dtype) * epsilon / allowed.sum(-1, keepdim=True)
    return _draw(exploring + torch.zeros_like(exploring).scatter(-1, greedy, 1 - epsilon), generator)
