"""Programs that know nothing of smallops: `python programs.py NAME WARM_UP STEPS [tuned]` prints the steps' seconds.

Each is a generator that yields after every step. Tuned torch has `fused=True` and validates no distribution.
"""

import functools
import itertools
import random
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional


def _cart_pole():
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    return env, env.reset(seed=0)[0]


def _mlp(*widths, activation=nn.Tanh):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = _mlp(4, 64, 64, 2), _mlp(4, 64, 64, 1)

    def judge(self, obs, action=None):
        policy = Categorical(logits=self.actor(obs))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(obs)[..., 0]


def ppo():
    """A method acts and judges, and the loss is built outside it."""
    (env, obs), agent = _cart_pole(), Agent()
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
            _descend(optimizer, functional.mse_loss(estimate, target[some]) / 2 - gain - 0.01 * entropy.mean())
        yield


def dqn():
    """It acts without `no_grad`, and learns from a list of transitions."""
    (env, obs), memory = _cart_pole(), []
    online, target = (_mlp(4, 120, 84, 2, activation=nn.ReLU) for _ in range(2))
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
            _descend(optimizer, functional.smooth_l1_loss(online(before).gather(1, taken[:, None])[:, 0], aim))
        if step % 500 == 0:
            target.load_state_dict(online.state_dict())
        yield


def actor_critic():
    """Its graph grows with the episode, and its distributions are made outside any module."""
    (env, obs), net, steps = _cart_pole(), _mlp(4, 128, 3, activation=nn.ReLU), []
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
            _descend(optimizer, torch.stack(losses).mean())
            obs, steps = env.reset()[0], []
        yield


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(57, 128), nn.Linear(128, 18)
        self.recurrent = nn.Linear(128, 128)

    def forward(self, letter, hidden):
        hidden = torch.tanh(self.inner(letter) + self.recurrent(hidden))
        return functional.log_softmax(self.outer(hidden), 1), hidden


def rnn():
    """A hand-written cell over words of 3 to 12 letters, and SGD by hand."""
    cell, letters = Cell(), torch.eye(57)[:, None]
    while True:
        hidden, word = torch.zeros(1, 128), random.choices(range(57), k=random.randint(3, 12))
        for letter in word:
            guess, hidden = cell(letters[letter], hidden)
        cell.zero_grad()
        functional.nll_loss(guess, torch.tensor([word[-1] % 18])).backward()
        for weight in cell.parameters():
            weight.data.add_(weight.grad, alpha=-0.005)
        yield


def stable_baselines(name, steps):
    """The library's default settings."""
    import stable_baselines3

    agent = getattr(stable_baselines3, name)("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    while True:
        yield agent.learn(steps, reset_num_timesteps=False)


def supervised(make_network, shapes):
    network = make_network()
    optimizer = torch.optim.Adam(network.parameters(), 1e-6)
    for shape in shapes:
        x = torch.full(shape, 0.5)
        yield _descend(optimizer, functional.cross_entropy(network(x), torch.arange(len(x)) % 10))


def _convolutional():
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(1568, 10)
    return nn.Sequential(*layers)


def hooked():
    """The worst case: every op needs grad, there is no module, and a hook leaves the backward pass to torch."""
    weight = torch.full((16,), 0.5, requires_grad=True)
    weight.register_hook(lambda grad: grad)
    while True:
        state = weight
        for _ in range(50):
            state = torch.tanh(state * weight + weight)
        yield state.sum().backward()


# Each with its steps of warm-up, and those that are timed.
WITH_GYMNASIUM = {"PPO": (ppo, 10, 20), "DQN": (dqn, 2000, 6000), "actor-critic": (actor_critic, 3000, 6000)}
WITH_STABLE_BASELINES = {
    "Stable-Baselines3 PPO": (functools.partial(stable_baselines, "PPO", 2048), 1, 2),
    "Stable-Baselines3 DQN": (functools.partial(stable_baselines, "DQN", 1000), 2, 4),
}
WITH_TORCH_ALONE = {
    "RNN cell": (rnn, 400, 1000),
    "wide MLP": (lambda: supervised(lambda: _mlp(784, 1024, 1024, 10), itertools.repeat((512, 784))), 5, 25),
    "conv net": (lambda: supervised(_convolutional, itertools.repeat((64, 3, 32, 32))), 60, 60),
    "a new batch size at each step": (
        lambda: supervised(lambda: _mlp(8, 32, 32, 10), ((rows, 8) for rows in itertools.count(1))),
        500,
        1500,
    ),
    "tiny operators with grad and a hook": (hooked, 300, 1000),
}

if __name__ == "__main__":
    name, warm_up, timed, *is_tuned = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    if is_tuned:
        torch.distributions.Distribution.set_default_validate_args(False)
        torch.optim.Adam.__init__ = functools.partialmethod(torch.optim.Adam.__init__, fused=True)
    program = (WITH_GYMNASIUM | WITH_STABLE_BASELINES | WITH_TORCH_ALONE)[name][0]()
    list(itertools.islice(program, int(warm_up)))
    start = time.perf_counter()
    list(itertools.islice(program, int(timed)))
    print(time.perf_counter() - start)
