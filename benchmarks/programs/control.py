"""Reinforcement learning with discrete actions, written by hand."""

import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

from .parts import descend, environment, mlp


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(4, 64, 64, 2), mlp(4, 64, 64, 1)

    def judge(self, obs, action=None):
        policy = Categorical(logits=self.actor(obs))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(obs)[..., 0]


def ppo():
    """A method acts and judges, and the loss is built outside it."""
    (env, obs), agent = environment(), Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 3e-4)
    while True:
        rows, outcomes = [], []
        for _ in range(256):
            with torch.no_grad():
                action, log_prob, _, value = agent.judge(seen := torch.tensor(obs))
            obs, reward, has_fallen, is_cut, _ = env.step(action.item())
            obs = env.reset()[0] if has_fallen or is_cut else obs
            rows.append((seen, action, log_prob, value))
            outcomes.append((reward / 20, not (has_fallen or is_cut)))
        returns = itertools.accumulate(outcomes[::-1], lambda later, now: now[0] + 0.99 * now[1] * later, initial=0.0)
        target = torch.tensor(list(returns)[:0:-1])
        seen, action, old, value = map(torch.stack, zip(*rows, strict=True))
        for some in np.concatenate([np.random.permutation(256).reshape(4, 64) for _ in range(4)]):
            _, log_prob, entropy, estimate = agent.judge(seen[some], action[some])
            ratio, advantage = (log_prob - old[some]).exp(), target[some] - value[some]
            gain = torch.min(ratio * advantage, torch.clamp(ratio, 0.8, 1.2) * advantage).mean()
            descend(optimizer, functional.mse_loss(estimate, target[some]) / 2 - gain - 0.01 * entropy.mean())
        yield


def dqn():
    """It acts without `no_grad`, and learns from a list of transitions."""
    (env, obs), memory = environment(), []
    online, target = (mlp(4, 120, 84, 2, activation=nn.ReLU) for _ in range(2))
    optimizer = torch.optim.Adam(online.parameters(), 5e-4)
    for step in itertools.count():
        action = online(torch.from_numpy(obs)).argmax().item() if random.random() > 0.1 else random.randrange(2)
        after, reward, has_fallen, is_cut, _ = env.step(action)
        memory.append((obs, action, np.float32(reward), after, np.float32(not has_fallen)))
        obs = env.reset()[0] if has_fallen or is_cut else after
        if step % 4 == 3:
            columns = zip(*random.choices(memory, k=32), strict=True)
            before, taken, rewards, afters, goes_on = (torch.as_tensor(np.array(each)) for each in columns)
            with torch.no_grad():
                aim = rewards + 0.99 * goes_on * target(afters).amax(1)
            descend(optimizer, functional.smooth_l1_loss(online(before).gather(1, taken[:, None])[:, 0], aim))
        if step % 500 == 0:
            target.load_state_dict(online.state_dict())
        yield


def actor_critic():
    """Its graph grows with the episode, and its distributions are made outside any module."""
    (env, obs), net, steps = environment(), mlp(4, 128, 3, activation=nn.ReLU), []
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    while True:
        out = net(torch.from_numpy(obs))
        policy = Categorical(functional.softmax(out[:2], -1))
        obs, _, has_fallen, is_cut, _ = env.step((action := policy.sample()).item())
        steps.append((policy.log_prob(action), out[2]))
        if has_fallen or is_cut:
            returns = [(1 - 0.99**left) * 5 for left in range(len(steps), 0, -1)]
            terms = zip(steps, returns, strict=True)
            losses = [(value - aim) ** 2 - log_prob * (aim - value.item()) for (log_prob, value), aim in terms]
            descend(optimizer, torch.stack(losses).mean())
            obs, steps = env.reset()[0], []
        yield


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.dropout, self.scores = nn.Linear(4, 128), nn.Dropout(0.5), nn.Linear(128, 2)

    def forward(self, obs):
        return functional.softmax(self.scores(functional.relu(self.dropout(self.hidden(obs)))), dim=1)


def reinforce():
    """It has dropout, and normalises each episode's returns."""
    (env, obs), policy, log_probs = environment(), Policy(), []
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    while True:
        choices = Categorical(policy(torch.from_numpy(obs).float().unsqueeze(0)))
        obs, _, has_fallen, is_cut, _ = env.step((action := choices.sample()).item())
        log_probs.append(choices.log_prob(action))
        if has_fallen or is_cut:
            returns = torch.tensor([1 - 0.99**left for left in range(len(log_probs), 0, -1)])
            returns = (returns - returns.mean()) / (returns.std() + 1e-7)
            descend(optimizer, torch.cat([-each * aim for each, aim in zip(log_probs, returns, strict=True)]).sum())
            obs, log_probs = env.reset()[0], []
        yield


class RecurrentAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.memory = nn.Linear(4, 64), nn.LSTM(64, 32)
        self.actor, self.critic = nn.Linear(32, 2), nn.Linear(32, 1)

    def chances(self, obs, state):
        features, state = self.memory(self.body(obs).relu().view(-1, 1, 64), state)
        return self.actor(features).softmax(2), state

    def value(self, obs, state):
        return self.critic(self.memory(self.body(obs).relu().view(-1, 1, 64), state)[0]).squeeze(1)


def recurrent_ppo():
    """It acts without `no_grad`, and learns from at most 20 steps at a time, so episodes end on odd sizes."""
    (env, obs), agent, rows = environment(), RecurrentAgent(), []
    optimizer = torch.optim.Adam(agent.parameters(), 5e-4)
    state = blank = torch.zeros(1, 1, 32), torch.zeros(1, 1, 32)
    while True:
        first = first if rows else tuple(each.detach() for each in state)  # noqa: F821
        chances, state = agent.chances(torch.from_numpy(obs).float(), state)
        action = Categorical(chances := chances.view(-1)).sample().item()
        after, reward, has_fallen, is_cut, _ = env.step(action)
        rows.append((obs, [action], [reward / 100], after, [chances[action].item()], [float(not has_fallen)]))
        obs, state = (env.reset()[0], blank) if has_fallen or is_cut else (after, state)
        if len(rows) == 20 or has_fallen or is_cut:
            seen, taken, rewards, afters, old, goes_on = (np.array(each) for each in zip(*rows, strict=True))
            seen, rewards, afters, old, goes_on = (
                torch.tensor(each).float() for each in (seen, rewards, afters, old, goes_on)
            )
            for _ in range(2):
                aim, value = (rewards + 0.98 * goes_on * agent.value(afters, first)).detach(), agent.value(seen, first)
                errors = (aim - value).detach().numpy()[::-1, 0].tolist()
                advantage = torch.tensor([*itertools.accumulate(errors, lambda a, b: b + 0.93 * a)][::-1])[:, None]
                ratio = agent.chances(seen, first)[0].squeeze(1).gather(1, torch.tensor(taken)) / old
                gain = torch.min(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage)
                descend(optimizer, (functional.smooth_l1_loss(value, aim) - gain).mean())
            rows = []
        yield
