"""Programs of Stable-Baselines3 and sb3-contrib, at their default settings unless those are given."""

import itertools


def stable_baselines(name, steps, env="CartPole-v1"):
    import stable_baselines3

    agent = getattr(stable_baselines3, name)("MlpPolicy", env, seed=0, device="cpu")
    return (agent.learn(steps, reset_num_timesteps=False) for _ in itertools.count())


def recurrent_ppo():
    """Its minibatches are sequences, padded to ever other lengths."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env("CartPole-v1", 8, seed=0)
    agent = RecurrentPPO("MlpLstmPolicy", envs, n_steps=32, batch_size=256, n_epochs=20, seed=0, device="cpu")
    return (agent.learn(256, reset_num_timesteps=False) for _ in itertools.count())


def sweep():
    """Each step is a short trial of a new agent, with other hyperparameters."""
    from stable_baselines3 import PPO

    def trial(number):
        settings = {"learning_rate": 1e-4 * (1 + number), "ent_coef": 1e-3 * number, "n_steps": 512 << number % 2}
        return PPO("MlpPolicy", "CartPole-v1", seed=number, device="cpu", **settings).learn(2048)

    return map(trial, itertools.count())
