"""PPO on CartPole: `python examples/ppo.py [--plain]`. It needs the `examples` extra."""

import argparse
import os

import gymnasium
import numpy as np
import torch
from rich.progress import Progress
from torch import nn

from smallops import fuse, optim, rl

ENVS, STEPS, EPOCHS, BATCH = 8, 32, 10, 64
GAMMA, LAMBDA, CLIP, RATE = 0.98, 0.8, 0.2, 1e-3


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def train(seed=0, limit=200_000):
    """Yield the steps taken and the mean return of the last 20 episodes, after each update."""
    torch.manual_seed(seed)
    envs, actor, critic = gymnasium.make_vec("CartPole-v1", ENVS, "sync"), network(2), network(1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer, episodes = optim.Adam(parameters, RATE), rl.EpisodeTracker(ENVS, window=20)
    fields = {"obs": envs.single_observation_space, "action": envs.single_action_space, "log_prob": torch.float32}
    outcomes = {"reward": torch.float32, "terminated": bool, "truncated": bool, "valid": bool}
    rollout = rl.RolloutBuffer(STEPS, ENVS, fields | outcomes)
    obs, valid = torch.from_numpy(envs.reset(seed=seed)[0]), np.ones(ENVS, bool)

    @fuse
    def act(obs):
        return rl.sample_categorical(actor(obs))

    @fuse
    def learn(batch):
        ratio = (rl.categorical_log_prob(actor(batch["obs"]), batch["action"]) - batch["log_prob"]).exp()
        advantage = rl.normalize_advantages(batch["advantage"])
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        loss = 0.5 * nn.functional.mse_loss(critic(batch["obs"]).squeeze(-1), batch["target"]) - gain
        optimizer.zero_grad()
        loss.backward()
        optim.clip_grad_norm_(parameters, 0.5)
        optimizer.step()

    for steps in range(ENVS * STEPS, limit + 1, ENVS * STEPS):
        rollout.clear()
        with torch.no_grad():
            for _ in range(STEPS):
                action, log_prob = act(obs)
                next_obs, reward, terminated, truncated, _ = envs.step(action.numpy())
                rollout.add(obs, action, log_prob, reward, terminated, truncated, valid)
                episodes.update(reward, terminated, truncated, mask=valid)
                # After an episode ends, gymnasium spends one step on the reset. That row is no transition.
                obs, valid = torch.from_numpy(next_obs), ~(terminated | truncated)
            values = critic(torch.cat([rollout["obs"], obs[None]])).squeeze(-1)

        flags, mask = (rollout["terminated"], rollout["truncated"]), rollout["valid"]
        advantage, target = rl.gae(
            rollout["reward"], values[:-1], values[1:], *flags, gamma=GAMMA, lam=LAMBDA, mask=mask
        )
        optimizer.param_groups[0]["lr"] = RATE * (1 - steps / limit)
        for _ in range(EPOCHS):
            for batch in rollout.minibatches(BATCH, mask=mask, drop_last=True, advantage=advantage, target=target):
                learn(batch)
        yield steps, episodes.returns.mean().item()


def main(train, limit):
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="run the same program on plain torch")
    options = parser.parse_args()
    if options.plain:
        os.environ["SMALLOPS_MODE"] = "off"  # it is read at the first call
    torch.set_num_threads(1)
    with Progress() as progress:
        task = progress.add_task("starting", total=limit)
        for steps, score in train(options.seed, limit):
            progress.update(task, completed=steps, description=f"return {score:3.0f}")
            if score >= 475:
                break
    print(f"{'Solved' if score >= 475 else 'Not solved'} after {steps:,} steps, with a mean return of {score:.0f}.")


if __name__ == "__main__":
    main(train, 200_000)
