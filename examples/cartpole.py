"""PPO on a CartPole that is written as a `kernel`, with the whole rollout fused: `python examples/cartpole.py`."""

import math
import time

import numpy as np
import torch
from torch import nn

from smallops import fuse, kernel, optim, rl

STEPS, EPOCHS, MINIBATCHES = 128, 4, 4
GAMMA, LAMBDA, CLIP, RATE = 0.99, 0.95, 0.2, 1e-3

GRAVITY, FORCE, TOTAL_MASS, POLE_MASS, HALF_LENGTH, TICK = 9.8, 10.0, 1.1, 0.1, 0.5, 0.02
MAX_POSITION, MAX_ANGLE, MAX_AGE = 2.4, math.radians(12), 500


@kernel
def advance(state, age, action):
    """Push each cart. Return the new states and ages, and whose episode has ended. Those have begun a new one."""
    state, age, done = state.copy(), age + 1, np.empty(len(state), np.bool_)
    for cart in range(len(state)):
        position, speed, angle, spin = state[cart]
        sin, cos = math.sin(angle), math.cos(angle)
        push = ((FORCE if action[cart] else -FORCE) + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
        torque = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
        state[cart, 0] = position + TICK * speed
        state[cart, 1] = speed + TICK * (push - POLE_MASS * HALF_LENGTH * torque * cos / TOTAL_MASS)
        state[cart, 2] = angle + TICK * spin
        state[cart, 3] = spin + TICK * torque
        done[cart] = abs(state[cart, 0]) > MAX_POSITION or abs(state[cart, 2]) > MAX_ANGLE or age[cart] >= MAX_AGE
        if done[cart]:
            age[cart] = 0
            for part in range(4):
                state[cart, part] = np.random.uniform(-0.05, 0.05)  # this follows `torch.manual_seed`
    return state, age, done


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def collector(actor, critic, steps=STEPS):
    """Return a fused function that plays some steps. It gives the next states and ages, and a flat batch."""

    @fuse
    def step(state, age):
        action, log_prob = rl.sample_categorical(actor(state))
        return action, log_prob, *advance(state, age, action)

    @fuse
    @torch.no_grad()
    def collect(state, age):
        rows = []
        for _ in range(steps):  # only the first few turns are observed, since `step` is fused too
            action, log_prob, next_state, next_age, done = step(state, age)
            rows.append((state, age, action, log_prob, done))
            state, age = next_state, next_age
        states, ages, actions, log_probs, dones = (torch.stack(each) for each in zip(*rows, strict=True))
        values = critic(torch.cat([states, state[None]])).squeeze(-1)
        rewards = torch.ones_like(log_probs)
        advantages, targets = rl.gae(rewards, values[:-1], values[1:], dones, gamma=GAMMA, lam=LAMBDA)
        batch = [each.flatten(0, 1) for each in (states, actions, log_probs, advantages, targets)]
        return state, age, batch, ((ages + 1) * dones).sum(), dones.sum()

    return collect


def train(envs=4, seed=0):
    """Yield after each update the total return of the episodes that have ended, and their number."""
    torch.manual_seed(seed)
    actor, critic = network(2), network(1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer, collect = optim.Adam(parameters, RATE), collector(actor, critic)

    @fuse
    def learn(batch, rows):
        state, action, old_log_prob, advantage, target = (each[rows] for each in batch)
        logits = actor(state)
        ratio = (rl.categorical_log_prob(logits, action) - old_log_prob).exp()
        advantage = rl.normalize_advantages(advantage)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        error = nn.functional.mse_loss(critic(state).squeeze(-1), target)
        optimizer.zero_grad()
        (0.5 * error - gain - 0.01 * rl.categorical_entropy(logits).mean()).backward()
        optim.clip_grad_norm_(parameters, 0.5)
        optimizer.step()

    @fuse
    def update(batch):
        for _ in range(EPOCHS):
            for rows in torch.randperm(STEPS * envs).view(MINIBATCHES, -1):
                learn(batch, rows)

    state, age = torch.rand(envs, 4) / 10 - 0.05, torch.zeros(envs, dtype=torch.int64)
    while True:
        state, age, batch, total, episodes = collect(state, age)
        update(batch)
        yield int(total), int(episodes)


if __name__ == "__main__":
    torch.set_num_threads(1)
    updates, start = train(), time.perf_counter()
    for part in range(1, 11):
        totals, counts = zip(*(next(updates) for _ in range(100)), strict=True)
        seconds = time.perf_counter() - start
        print(f"{part * 100 * STEPS * 4:>7,} steps in {seconds:.1f} s: mean return {sum(totals) / sum(counts):.0f}")
