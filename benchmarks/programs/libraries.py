"""Programs of Stable-Baselines3 and sb3-contrib, at their default settings unless those are given."""

import itertools

import torch

from .parts import mlp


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


def torchrl_ppo(name="Pendulum-v1"):
    """PPO at the sizes of TorchRL's tutorial. Each step collects 1,000 frames, and learns from them for ten epochs."""
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import collectors, data, envs, modules, objectives

    scaling = envs.ObservationNorm(in_keys=["observation"])
    env = envs.TransformedEnv(envs.GymEnv(name), envs.Compose(scaling, envs.DoubleToFloat(), envs.StepCounter()))
    env.set_seed(0)
    scaling.init_stats(num_iter=200)
    inputs, bounds = env.observation_spec["observation"].shape[-1], env.action_spec.space
    body = torch.nn.Sequential(mlp(inputs, 256, 256, 256, 2 * env.action_spec.shape[-1]), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": bounds.low, "high": bounds.high},
        return_log_prob=True,
    )
    critic = modules.ValueOperator(mlp(inputs, 256, 256, 256, 1), ["observation"])
    estimate = objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    objective = objectives.ClipPPOLoss(actor, critic, entropy_coeff=1e-4)
    optimizer = torch.optim.Adam(objective.parameters(), 3e-4)
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(1000), sampler=data.SamplerWithoutReplacement())

    def learn(frames):
        for _ in range(10):
            buffer.extend(estimate(frames).reshape(-1))
            for _ in range(1000 // 64):
                losses = objective(buffer.sample(64))
                (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    return map(learn, collectors.Collector(env, actor, frames_per_batch=1000))


def tianshou_dqn():
    """DQN at the sizes of Tianshou's README. Each step collects one transition from ten environments, and learns."""
    import gymnasium
    from tianshou import algorithm, data, env
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    envs = env.DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 10)
    envs.seed(0)
    network = Net(state_shape=4, action_shape=2, hidden_sizes=[128, 128, 128])
    policy = DiscreteQLearningPolicy(model=network, action_space=envs.action_space[0], eps_training=0.1)
    adam = algorithm.optim.AdamOptimizerFactory(lr=1e-3)
    dqn = algorithm.DQN(policy=policy, optim=adam, gamma=0.9, n_step_return_horizon=3, target_update_freq=320)
    collector = data.Collector(dqn, envs, data.VectorReplayBuffer(20_000, 10), exploration_noise=True)
    collector.reset()

    def step(_):
        with policy_within_training_step(policy):
            collector.collect(n_step=10)
            dqn.update(collector.buffer, 64)

    return map(step, itertools.count())
