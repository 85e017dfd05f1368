"""The mappings in docs/rl.md, run as they are written there, against the libraries themselves."""

import re

import numpy as np
import pytest
import torch

from smallops import rl
from tools.generate import ROOT

STEPS, ENVS = 20, 3


def documented(library, **names):
    [code] = re.findall(rf"### {library}\n.*?```py\n(.*?)```", (ROOT / "docs" / "rl.md").read_text(), re.DOTALL)
    names |= {"rl": rl, "np": np, "torch": torch, "gamma": 0.9, "lam": 0.8}
    exec(code, names)
    return names["advantages"], names["returns"]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_stable_baselines(random):
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    space = buffers.spaces.Discrete(2)
    buffer = buffers.RolloutBuffer(STEPS, space, space, "cpu", gae_lambda=0.8, gamma=0.9, n_envs=ENVS)
    buffer.rewards[:], buffer.values[:] = random.normal(size=(2, STEPS, ENVS))
    buffer.episode_starts[:] = random.random((STEPS, ENVS)) < 0.2
    last_values, dones = torch.ones(ENVS, 1), np.array([True, False, False])
    buffer.compute_returns_and_advantage(last_values, dones)
    ours = documented("Stable-Baselines3", buffer=buffer, last_values=last_values, dones=dones)
    np.testing.assert_allclose(ours, (buffer.advantages, buffer.returns), atol=1e-5)


def test_cleanrl(random):
    """It is scripts rather than a library, so this states its convention: `dones[t]` marks a first step."""
    rewards, values = torch.from_numpy(random.normal(size=(2, STEPS + 1, ENVS)))
    starts = torch.from_numpy(random.random((STEPS + 1, ENVS)) < 0.2).double()
    expected = torch.zeros_like(values)
    for t in range(STEPS)[::-1]:
        expected[t] = rewards[t] - values[t] + 0.9 * (1 - starts[t + 1]) * (values[t + 1] + 0.8 * expected[t + 1])
    rollout = {"rewards": rewards[:-1], "values": values[:-1], "dones": starts[:-1]}
    advantages, _ = documented("CleanRL", **rollout, next_value=values[-1:], next_done=starts[-1])
    torch.testing.assert_close(advantages, expected[:-1])


def test_torchrl(random):
    theirs = pytest.importorskip("torchrl.objectives.value.functional")
    reward, value, next_value, log_pi = torch.from_numpy(random.normal(size=(4, ENVS, STEPS, 1)))
    terminated, truncated = torch.from_numpy(random.random((2, ENVS, STEPS, 1)) < 0.15)
    done = terminated | truncated
    next_value[:, :-1] = next_value[:, :-1].where(done[:, :-1], value[:, 1:])
    ours = documented(
        "TorchRL", reward=reward, state_value=value, next_state_value=next_value, done=done, terminated=terminated
    )
    close = {"rtol": 0, "atol": 1e-5}  # it keeps gamma in float32
    torch.testing.assert_close(
        ours, theirs.generalized_advantage_estimate(0.9, 0.8, value, next_value, reward, done, terminated), **close
    )
    torch.testing.assert_close(
        rl.vtrace(reward, value, next_value, log_pi, terminated, done, gamma=0.9, time_dim=-2),
        theirs.vtrace_advantage_estimate(0.9, log_pi, log_pi * 0, value, next_value, reward, done, terminated),
        **close,
    )
