"""Double DQN on CartPole: `python examples/dqn.py [--plain]`. It needs the `examples` extra."""

import copy

import gymnasium
import torch
from torch import nn

from ppo import main
from smallops import fuse, optim, rl

BATCH, WARM_UP, EXPLORING = 64, 1000, 10_000
GAMMA, TAU, RATE = 0.99, 0.01, 1e-3


def train(seed=0, limit=200_000):
    """Yield the steps taken and the mean return of the last 20 episodes, after each episode."""
    torch.manual_seed(seed)
    env = gymnasium.make("CartPole-v1")
    online = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target, optimizer = copy.deepcopy(online), optim.Adam(online.parameters(), RATE)
    fields = {"obs": env.observation_space, "action": env.action_space, "next_obs": env.observation_space}
    replay = rl.ReplayBuffer(limit, fields | {"reward": torch.float32, "terminated": bool})
    episodes, (obs, _) = rl.EpisodeTracker(window=20), env.reset(seed=seed)

    @fuse
    def act(obs, epsilon):
        with torch.no_grad():
            return rl.epsilon_greedy(online(obs), epsilon)

    @fuse
    def learn(batch):
        with torch.no_grad():
            best = online(batch["next_obs"]).argmax(1, keepdim=True)
            next_values = target(batch["next_obs"]).gather(1, best).squeeze(1)
            targets = rl.td_targets(batch["reward"], next_values, batch["terminated"], gamma=GAMMA)
        values = online(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
        optimizer.zero_grad()
        nn.functional.mse_loss(values, targets).backward()
        optim.clip_grad_norm_(online.parameters(), 10.0)
        optimizer.step()
        rl.polyak_update_(target, online, TAU)

    for steps in range(1, limit + 1):
        action = act(torch.from_numpy(obs), max(0.01, 1 - steps / EXPLORING)).item()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.add(obs, action, next_obs, reward, terminated)
        obs = next_obs
        if steps > WARM_UP:
            learn(replay.sample(BATCH))
        if episodes.update(reward, terminated, truncated):
            obs, _ = env.reset()
            optimizer.param_groups[0]["lr"] = RATE * (1 - steps / limit)
            yield steps, episodes.returns.mean().item()


if __name__ == "__main__":
    main(train, 200_000)
