"""Reinforcement-learning bookkeeping, each piece in one native call.

Functions take tensors, NumPy arrays or numbers. They return tensors if given any, and else arrays.
With grad, on a GPU or with `SMALLOPS_MODE=off` they run the torch code that defines them.
"""

from smallops.rl.buffers import ReplayBuffer, RolloutBuffer
from smallops.rl.categorical import categorical_entropy, categorical_log_prob, epsilon_greedy, sample_categorical
from smallops.rl.episodes import EpisodeTracker
from smallops.rl.normal import (
    normal_entropy,
    normal_log_prob,
    sample_normal,
    sample_tanh_normal,
    tanh_normal_entropy,
    tanh_normal_log_prob,
)
from smallops.rl.polyak import polyak_update_
from smallops.rl.priorities import PrioritizedReplayBuffer
from smallops.rl.returns import discounted_returns, gae, lambda_returns, n_step_returns, td_targets, vtrace
from smallops.rl.scaling import RewardScaler, RunningMeanStd, normalize_advantages

__all__ = [
    "EpisodeTracker",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RewardScaler",
    "RolloutBuffer",
    "RunningMeanStd",
    "categorical_entropy",
    "categorical_log_prob",
    "discounted_returns",
    "epsilon_greedy",
    "gae",
    "lambda_returns",
    "n_step_returns",
    "normal_entropy",
    "normal_log_prob",
    "normalize_advantages",
    "polyak_update_",
    "sample_categorical",
    "sample_normal",
    "sample_tanh_normal",
    "tanh_normal_entropy",
    "tanh_normal_log_prob",
    "td_targets",
    "vtrace",
]
