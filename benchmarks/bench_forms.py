"""`fuse` on code as people write it: the decorator is all that differs from the rival."""

import collections
import dataclasses
import functools
import itertools
import types
import warnings

import numpy as np
import torch
from torch import nn
from torch.distributions import Beta, Categorical, Normal
from torch.nn import functional

import smallops
from smallops.tuning.timing import statement

from .programs import idioms
from .races import QUICK, _Races, peer


def _net(*sizes, activation=nn.Tanh):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def form(line, warm=30, wrap=smallops.fuse):
    """Make a case of a function that gives `f` and the other names in `line`, once for each rival."""

    def decorate(make):
        @functools.wraps(make)
        def case():
            runners = {}
            for rival in ("smallops", "torch"):
                torch.manual_seed(0), np.random.seed(0)
                names = make()
                names["f"] = wrap(names["f"]) if rival == "smallops" else names["f"]
                runners[rival] = statement(line, torch=torch, **names)
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "smallops")
                    runners[rival](4 if QUICK else warm)
            return runners

        return case

    return decorate


@form("f(obs)")
def acting():
    net = _net(4, 64, 64, 2)
    return {
        "f": lambda obs: Categorical(logits=net(torch.as_tensor(obs))).sample().item(),
        "obs": np.ones(4, np.float32),
    }


@form("f.zero_grad(); loss(f(x), y).backward()")
def forward_and_backward():
    return {
        "f": _net(4, 32, 32, 32, 32, 2),
        "x": torch.randn(16, 4),
        "y": torch.randn(16, 2),
        "loss": functional.mse_loss,
    }


def _five_layers():
    return {"f": _net(4, 32, 32, 32, 32, 2), "x": torch.randn(16, 4)}


def _policy():
    return {"f": _net(4, 64, 64, 2), "x": torch.randn(1, 4)}


@form("torch.stack([f(x) for _ in range(20)]).sum().backward()")
def outstanding_calls():
    net = _net(4, 32, 32, 2)

    def log_prob(x):
        policy = Categorical(logits=net(x))
        return policy.log_prob(policy.sample())

    return {"f": log_prob, "x": torch.randn(4)}


@form("f(obs, index)")
def arrays():
    net = _net(4, 32, 32, 2)

    @torch.no_grad()
    def values(obs, index):
        return net(torch.from_numpy(obs).float()[index]).numpy()

    return {"f": values, "obs": np.random.randn(16, 4), "index": np.arange(8)}


@form("f(np.random.rand(4).tolist())")
def lists():
    net = _net(4, 32, 32, 2)
    return {"f": lambda obs: net(torch.tensor(obs)).tolist(), "np": np}


@form("f(x)")
def values():
    net = _net(4, 32, 32, 2)
    return {"f": torch.no_grad()(lambda x: (y := net(x)) / (y.abs().max().item() + 1)), "x": torch.randn(4)}


@form("f(next(xs))", warm=300)
def branches():
    net, other = _net(4, 32, 32, 2), _net(2, 32, 2)

    @torch.no_grad()
    def choose(x):
        y = net(x)
        return other(y) if x.sum() > 0 else y

    return {"f": choose, "xs": itertools.cycle(torch.randn(64, 4).unbind())}


@form("f(x)")
def effects():
    net, agent = _net(4, 32, 32, 2), types.SimpleNamespace(steps=0, log=collections.deque(maxlen=100))
    memory = torch.zeros(1000, 2)

    @torch.no_grad()
    def step(x):
        agent.last = memory[agent.steps % 1000] = net(x)
        agent.log.append(agent.last.max().item())
        agent.steps += 1

    return {"f": step, "x": torch.randn(4)}


@dataclasses.dataclass
class _Output:
    policy: Normal
    value: torch.Tensor


@form("f(x)")
def objects():
    actor, critic, log_std = _net(4, 32, 2), _net(4, 32, 1), nn.Parameter(torch.zeros(2))
    return {"f": lambda x: _Output(Normal(actor(x), log_std.exp()), critic(x)), "x": torch.randn(4)}


@form("batch.obs = next(fresh); f(index)")
def rebound():
    net, batch = _net(4, 32, 32, 2), types.SimpleNamespace()
    fresh = (torch.empty(64, 4).fill_(1) for _ in itertools.count())
    return {"f": torch.no_grad()(lambda i: net(batch.obs[i])), "batch": batch, "fresh": fresh, "index": torch.arange(8)}


@form("f(next(xs))", warm=3000)
def batch_sizes():
    sizes = np.random.randint(1, 101, 1000)
    return {"f": torch.no_grad()(_net(4, 32, 32, 2)), "xs": itertools.cycle([torch.randn(size, 4) for size in sizes])}


@form("agent.cache = empty; [f(x) for _ in range(100)]", warm=30)
def growing_cache():
    project, out, agent = nn.Linear(32, 96), nn.Linear(32, 32), types.SimpleNamespace()

    @torch.no_grad()
    def attend(x):
        query, *pair = project(x).chunk(3)
        agent.cache = torch.cat([agent.cache, torch.stack(pair)[None]])
        return out((agent.cache[:, 0] @ query / 32**0.5).softmax(0) @ agent.cache[:, 1])

    return {"f": attend, "agent": agent, "empty": torch.zeros(1, 2, 32), "x": torch.randn(32)}


@form("f(x)", wrap=functools.partial(torch.compile, backend="smallops"))
def compiled():
    first, second = _net(4, 32, 32, 32), _net(32, 32, 32, 2)

    @torch.no_grad()
    def broken(x):
        hidden = first(x)
        torch._dynamo.graph_break()
        return second(hidden)

    return {"f": broken, "x": torch.randn(1, 4)}


def optimizer(kind):
    def make():
        net = _net(4, 32, 32, 2)
        stepper = kind(net.parameters(), lr=1e-6)

        def step(x):
            stepper.zero_grad()
            net(x).square().mean().backward()
            stepper.step()

        return {"f": step, "x": torch.randn(16, 4)}

    return form("f(x)")(make)


@form("f(x).backward()")
def beta():
    net = _net(4, 32, 4)

    def loss(x):
        policy = Beta(*(functional.softplus(net(x)) + 1).chunk(2, -1))
        return policy.log_prob(policy.rsample()).sum()

    return {"f": loss, "x": torch.randn(4)}


@form("with torch.no_grad(): f(x)")
def stable_baselines():
    return {"f": peer("stable_baselines3").PPO("MlpPolicy", "CartPole-v1").policy, "x": torch.randn(1, 4)}


@form("f(x)")
def torchrl():
    return {"f": peer("torchrl.modules").MLP(4, 2, num_cells=[32, 32, 32]), "x": torch.randn(1, 4)}


@form("f(x)")
def tianshou():
    net = peer("tianshou.utils.net.common").Net(state_shape=4, action_shape=2, hidden_sizes=[32, 32, 32])
    return {"f": net, "x": np.ones((1, 4))}


@form("f(u, 0.01)")
def runge_kutta():
    left, right = np.roll(np.arange(300), 1), np.roll(np.arange(300), -1)

    def slope(u):
        return u[left] - 2 * u + u[right] - u * (u[right] - u[left]) / 2

    def step(u, dt):
        k1 = slope(u)
        k2 = slope(u + dt / 2 * k1)
        k3 = slope(u + dt * 3 / 4 * k2)
        after = u + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = (dt * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - slope(after) / 8)).abs().max()
        if error > 1e-3:
            return u, dt / 2
        return after, dt

    return {"f": step, "u": torch.linspace(0, 6.28, 300).sin()}


@form("chain[0] = f(chain[0])", warm=300)
def monte_carlo():
    data = torch.randn(20, 3)

    def energy_and_force(position):
        position = position.detach().requires_grad_()
        energy = (data - position).square().sum() / 2 + position.square().sum() / 8
        return energy.detach(), -torch.autograd.grad(energy, position)[0]

    def step(start):
        position, momentum = start, torch.randn(3)
        energy, force = energy_and_force(position)
        before = energy + momentum.square().sum() / 2
        for _ in range(10):
            momentum = momentum + 0.15 * force
            position = position + 0.3 * momentum
            energy, force = energy_and_force(position)
            momentum = momentum + 0.15 * force
        if torch.rand(()).log() < before - energy - momentum.square().sum() / 2:
            return position
        return start

    return {"f": step, "chain": [torch.zeros(3)]}


@form("f(x)")
def second_derivative():
    net = _net(1, 32, 32, 1)
    stepper = torch.optim.Adam(net.parameters(), 1e-6)

    def step(x):
        stepper.zero_grad()
        u = net(x)
        [slope] = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
        [curvature] = torch.autograd.grad(slope, x, torch.ones_like(u), create_graph=True)
        loss = (curvature + u).square().mean()
        loss.backward()
        stepper.step()
        return loss.item()

    return {"f": step, "x": torch.linspace(0, 1, 32)[:, None].requires_grad_()}


CASES = {
    "array in, sampled action out": acting,
    "policy at batch 1, forward with grad": form("f(x)")(_policy),
    "policy at batch 1, forward, sum and backward": form("f(x).sum().backward()")(_policy),
    "policy at batch 1, the same after zero_grad": form("f.zero_grad(); f(x).sum().backward()")(_policy),
    "five layers, zero_grad, forward, mse_loss and backward": forward_and_backward,
    "five layers, forward, sum and backward": form("f(x).sum().backward()")(_five_layers),
    "20 calls, then one backward pass": outstanding_calls,
    "arrays in and out": arrays,
    "lists in and out": lists,
    "a value in arithmetic": values,
    "a branch, either way at random": branches,
    "assigning, appending and counting": effects,
    "a distribution in a dataclass": objects,
    "a rebound tensor": rebound,
    "batches of 1 to 100 rows": batch_sizes,
    "100 tokens, with a cache that grows": growing_cache,
    "torch.compile, with a graph break": compiled,
    **{
        f"a step of {kind}": optimizer(getattr(torch.optim, kind))
        for kind in ("Adagrad", "NAdam", "RAdam", "Rprop", "Adadelta", "Adamax", "ASGD", "Adafactor")
    },
    "Beta.rsample, forward and backward": beta,
    **({"Stable-Baselines3's policy": stable_baselines} if peer("stable_baselines3") else {}),
    **({"TorchRL's MLP": torchrl} if peer("torchrl") else {}),
    **({"Tianshou's Net": tianshou} if peer("tianshou") else {}),
    "Runge-Kutta step": runge_kutta,
    "Monte Carlo with `if`": monte_carlo,
    "training on a second derivative": second_derivative,
    "a spiking net's training step": form("f()")(lambda: {"f": idioms.spiking()}),
    "the gradients of 16 samples, by vmap": form("f()")(lambda: {"f": idioms.gradients_by_vmap()}),
    "32 environments, reset by a mask": form("f()", warm=5000)(lambda: {"f": idioms.reset_by_mask()}),
    "32 environments, reset by `nonzero`": form("f()", warm=5000)(lambda: {"f": idioms.reset_by_indices()}),
}


class Forms(_Races, cases=CASES, rivals=["torch"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
