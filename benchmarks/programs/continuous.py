"""Reinforcement learning on Pendulum, written by hand."""

import copy
import itertools

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional

from .parts import descend, environment, mlp


class Critic(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = mlp(4, width, width, 1, activation=nn.ReLU)

    def forward(self, obs, action):
        return self.net(torch.cat([obs, action], 1)).view(-1)


class SquashedActor(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(mlp(3, width, width, activation=nn.ReLU), nn.ReLU())
        self.mean, self.log_std = nn.Linear(width, 1), nn.Linear(width, 1)

    def act(self, obs):
        features = self.body(obs)
        policy = Normal(self.mean(features), (3.5 * self.log_std(features).tanh() - 1.5).exp())
        squashed = (draw := policy.rsample()).tanh()
        return 2 * squashed, (policy.log_prob(draw) - torch.log(2 * (1 - squashed.pow(2)) + 1e-6)).sum(1)


def _batches(act, size):
    """Take a step, and yield a batch of the transitions so far."""
    (env, obs), memory = environment("Pendulum-v1"), np.zeros((200_000, 8), np.float32)
    for step in itertools.count():
        action = env.action_space.sample() if step < size else act(torch.Tensor(obs)[None]).detach().numpy()[0]
        after, reward, _, is_cut, _ = env.step(action)
        memory[step] = *obs, *action, reward, *after
        obs = env.reset()[0] if is_cut else after
        if step >= size:
            rows = memory[np.random.randint(step, size=size)]
            yield [torch.tensor(rows[:, part]) for part in (slice(3), slice(3, 4), 4, slice(5, 8))]


def _follow(target, online):
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.data.copy_(0.005 * new.data + 0.995 * old.data)


def sac():
    """Its networks are 256 wide and so is its batch, so most of its time is arithmetic."""
    actor, critics = SquashedActor(256), nn.ModuleList([Critic(256), Critic(256)])
    targets = copy.deepcopy(critics)
    of_actor, of_critics = (torch.optim.Adam(each.parameters(), 3e-4) for each in (actor, critics))
    for obs, action, reward, after in _batches(lambda obs: actor.act(obs)[0], 256):
        with torch.no_grad():
            later, log_prob = actor.act(after)
            aim = reward + 0.99 * (torch.min(*(each(after, later) for each in targets)) - 0.2 * log_prob)
        descend(of_critics, sum(functional.mse_loss(each(obs, action), aim) for each in critics))
        action, log_prob = actor.act(obs)
        descend(of_actor, (0.2 * log_prob - torch.min(*(each(obs, action) for each in critics))).mean())
        yield _follow(targets, critics)


def ddpg():
    actor, critic = nn.Sequential(mlp(3, 128, 64, 1, activation=nn.ReLU), nn.Tanh()), Critic(64)
    old_actor, old_critic = copy.deepcopy((actor, critic))
    of_actor, of_critic = (torch.optim.Adam(each.parameters(), 5e-4) for each in (actor, critic))
    for obs, action, reward, after in _batches(lambda obs: 2 * actor(obs) + 0.1 * torch.randn(1), 32):
        aim = reward / 100 + 0.99 * old_critic(after, 2 * old_actor(after))
        descend(of_critic, functional.smooth_l1_loss(critic(obs, action), aim.detach()))
        descend(of_actor, -critic(obs, 2 * actor(obs)).mean())
        _follow(old_actor, actor)
        yield _follow(old_critic, critic)
