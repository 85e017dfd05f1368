"""Runs from the first call on, so that the time of recording counts. Each repetition starts afresh."""

import functools
import itertools
import random
import time
import types
import warnings

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

import smallops

from .races import QUICK, _Races, peer


def whole_run(program):
    """Make a case of a function that is given `fuse` or nothing, and returns what is to be timed."""

    def run(wrap, count):
        seconds = 0
        for _ in range(1 if QUICK else min(count, 2)):
            torch.manual_seed(0), random.seed(0)
            smallops.thresholds.reset()  # which discards every plan
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "smallops")
                loop, start = program(wrap), time.perf_counter()
                loop()
            seconds += time.perf_counter() - start
        return seconds * count / (1 if QUICK else min(count, 2))

    def case():
        return {"smallops": functools.partial(run, smallops.fuse), "torch": functools.partial(run, lambda f: f)}

    case.rounds = 3
    return case


def lengths(wrap):
    cell, head = nn.GRUCell(8, 32), nn.Linear(32, 1)
    optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.01)
    sequences = [torch.randn(random.randint(10, 60), 1, 8) for _ in range(3 if QUICK else 300)]

    @wrap
    def step(sequence):
        hidden = None
        for x in sequence:
            hidden = cell(x, hidden)
        optimizer.zero_grad()
        head(hidden).square().sum().backward()
        optimizer.step()

    return lambda: [step(each) for each in sequences]


def _net():
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


def new_sizes(wrap):
    forward, batches = wrap(torch.no_grad()(_net())), [torch.randn(rows, 4) for rows in range(1, 301)]
    return lambda: [forward(each) for each in batches]


def random_sizes(settling, wrap):
    forward = wrap(torch.no_grad()(_net()))
    batches = [torch.randn(random.randint(2, 100), 4) for _ in range(settling + 2000)]
    for each in batches[:settling]:
        forward(each)
    return lambda: [forward(each) for each in batches[settling:]]


def new_state(wrap):
    net, holder, x = _net(), types.SimpleNamespace(), torch.randn(1, 4)
    forward = wrap(torch.no_grad()(lambda x: net(x) * len(holder.name)))
    return lambda: [forward(x) for holder.name in map(str, range(300))]


class Agent(nn.Module):
    """The nets of the shortest public PPO scripts: 256 wide, or 64 wide before an LSTM of 32."""

    def __init__(self, is_recurrent):
        super().__init__()
        self.body, self.memory = nn.Linear(4, 64 if is_recurrent else 256), nn.LSTM(64, 32) if is_recurrent else None
        self.actor, self.critic = (nn.Linear(32 if is_recurrent else 256, width) for width in (2, 1))

    def forward(self, obs, state):
        features = self.body(obs).relu()
        if self.memory:
            features, state = self.memory(features[:, None], state)
        return features.flatten(1), state


def ppo(is_recurrent, wrap):
    """It acts without `no_grad`, and learns from at most 20 steps at a time, so episodes end on odd sizes."""
    agent, env = Agent(is_recurrent), peer("gymnasium").make("CartPole-v1")
    optimizer = torch.optim.Adam(agent.parameters(), 5e-4)

    @wrap
    def act(obs, state):
        features, state = agent(torch.from_numpy(obs)[None], state)
        chances = agent.actor(features[0]).softmax(0)
        return chances, Categorical(chances).sample().item(), state

    @wrap
    def update(obs, action, reward, after, old_chance, goes_on, first, second):
        for _ in range(2 if is_recurrent else 3):
            target = (reward + 0.98 * goes_on * agent.critic(agent(after, second)[0])[:, 0]).detach()
            value = agent.critic(agent(obs, first)[0])[:, 0]
            errors = (target - value).detach().numpy()[::-1]
            advantages = []
            for error in errors:
                advantages.insert(0, error + 0.98 * 0.95 * (advantages[0] if advantages else 0.0))
            advantage = torch.tensor(advantages)
            ratio = agent.actor(agent(obs, first)[0]).softmax(1).gather(1, action[:, None])[:, 0] / old_chance
            gain = torch.min(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage).mean()
            optimizer.zero_grad()
            (functional.smooth_l1_loss(value, target) - gain).backward()
            optimizer.step()

    def loop():
        steps, seeds, is_over = 0, itertools.count(), True
        while steps < (40 if QUICK else 12_000):
            if is_over:
                obs, state = (
                    env.reset(seed=next(seeds))[0],
                    is_recurrent and (torch.zeros(1, 1, 32), torch.zeros(1, 1, 32)),
                )
            rows, states, is_over = [], [state], False
            while len(rows) < 20 and not is_over:
                chances, action, state = act(obs, state)
                after, reward, has_fallen, is_cut, _ = env.step(action)
                rows.append((obs, action, reward / 100, after, chances[action].item(), float(not has_fallen)))
                obs, is_over, steps = after, has_fallen or is_cut, steps + 1
                states.append(state)
            batch = [torch.tensor(np.array(each) if np.ndim(each[0]) else each) for each in zip(*rows, strict=True)]
            update(*batch, *(each and tuple(part.detach() for part in each) for each in states[:2]))

    return loop


CASES = {
    "300 GRU training steps, of 51 lengths": whole_run(lengths),
    "300 calls of a small net, each of a new size": whole_run(new_sizes),
    "2,000 calls of a small net, of 2 to 100 rows": whole_run(functools.partial(random_sizes, 0)),
    "2,000 calls of a small net, of 2 to 100 rows, after 40": whole_run(functools.partial(random_sizes, 40)),
    "300 calls of a small net, each in a new state": whole_run(new_state),
}
if peer("gymnasium"):
    CASES["PPO, first 12,000 steps"] = whole_run(functools.partial(ppo, False))
    CASES["PPO with an LSTM, first 12,000 steps"] = whole_run(functools.partial(ppo, True))


class WholeRuns(_Races, cases=CASES, rivals=["torch"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
