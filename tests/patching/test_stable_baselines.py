"""`accelerate` on code that was written without it in mind."""

import contextlib

import numpy as np
import pytest
import torch

import smallops
from smallops.tuning.crossover import torch_threads
from tests.support import run_python

library = pytest.importorskip("stable_baselines3")
pytestmark = pytest.mark.native

AGENTS = {
    "PPO": ("CartPole-v1", {"n_steps": 256, "n_epochs": 1}),
    "A2C": ("Pendulum-v1", {"n_steps": 256}),
    "DQN": ("CartPole-v1", {"learning_starts": 32, "exploration_fraction": 0.1, "buffer_size": 256}),
    "SAC": ("Pendulum-v1", {"learning_starts": 16, "train_freq": 128, "batch_size": 16, "buffer_size": 512}),
}


@torch_threads(1)
def trained(name, context, steps=256, **changes):
    environment, options = AGENTS[name]
    with context():
        return getattr(library, name)("MlpPolicy", environment, seed=0, **options | changes).learn(steps)


def actions(agent):
    return (getattr(agent, "rollout_buffer", None) or agent.replay_buffer).actions.ravel()[:128]


@pytest.mark.parametrize("name", AGENTS)
def test_the_first_rollout_takes_the_same_actions(name):
    with smallops.profile() as profile:
        ours = trained(name, smallops.accelerate)
    assert profile.routes["numba"] > 1000
    np.testing.assert_allclose(actions(ours), actions(trained(name, contextlib.nullcontext)), atol=1e-4)


def test_ppo_learns_and_its_model_loads_without_smallops(tmp_path):
    agent = trained("PPO", smallops.accelerate, 8192, n_epochs=10)
    assert np.mean([episode["r"] for episode in agent.ep_info_buffer][-10:]) > 100  # at random it is about 22
    with smallops.accelerate():
        agent.save(tmp_path / "agent")
        value = agent.policy.predict_values(torch.zeros(1, 4)).item()
    program = f"""
        import sys, torch
        sys.modules["smallops"] = None
        from stable_baselines3 import PPO
        print(PPO.load({str(tmp_path / "agent")!r}).policy.predict_values(torch.zeros(1, 4)).item())
    """
    assert float(run_python(program).stdout) == pytest.approx(value, rel=1e-4)
