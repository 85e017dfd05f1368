"""Whole training steps under `fuse`, against the same code run eagerly and against JAX."""

import copy
import functools
import itertools

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

import mlp
import recurrent_cell
import smallops
from smallops.tuning.timing import statement

from .races import QUICK, _Races, peer

_RATE = 1e-6  # so that a million steps on one batch leave the values typical


def _network(*sizes, activation):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _steps(make_step, args, tunable=True, in_jax=None):
    """Return runners of one step, each with a model of its own, having checked that the fused one learns alike.

    `in_jax` is the name of the same step in that module, and the relative tolerance for its first losses.
    """

    def make(**options):
        torch.manual_seed(0)
        return make_step(**options)

    def losses(step):
        torch.manual_seed(0)
        return [step(*args) for _ in range(4)]

    forms = {"smallops": smallops.fuse(make(), strict=True), "torch": make()}
    actual, expected = map(losses, forms.values())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    if tunable:
        forms["tuned torch"] = make(fused=True, validate=False)
    runners = {rival: statement("step(*args)", step=form, args=args) for rival, form in forms.items()}
    if in_jax and (module := peer("benchmarks.in_jax")):
        step = getattr(module, in_jax[0])(*make().networks, _RATE, args)
        np.testing.assert_allclose(step(), expected[0], rtol=in_jax[1])
        runners["JAX"] = statement("step()", step=step)
    return runners


def _ppo_step(fused=None, validate=None):
    actor, critic = (_network(4, 64, 64, outputs, activation=nn.Tanh) for outputs in (2, 1))
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, _RATE, fused=fused)

    def step(obs, action, old_log_prob, advantage, target):
        policy = Categorical(logits=actor(obs), validate_args=validate)
        ratio = (policy.log_prob(action) - old_log_prob).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        loss = 0.5 * functional.mse_loss(critic(obs).squeeze(-1), target) - gain - 0.01 * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        return loss.detach()

    step.networks = actor, critic
    return step


def ppo_update():
    batch = torch.randn(64, 4), torch.randint(2, (64,)), -torch.rand(64), *torch.randn(2, 64)
    return _steps(_ppo_step, batch, in_jax=("ppo", 1e-4))


def _sac_step(width, fused=None, validate=None):
    actor = _network(3, width, width, 2, activation=nn.ReLU)
    critics = nn.ModuleList(_network(4, width, width, 1, activation=nn.ReLU) for _ in range(2))
    targets, log_alpha = copy.deepcopy(critics), torch.zeros((), requires_grad=True)
    groups = critics.parameters(), actor.parameters(), [log_alpha]
    optimizers = [torch.optim.Adam(each, _RATE, fused=fused) for each in groups]

    def act(obs):
        mean, log_std = actor(obs).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=validate)
        action = (raw := normal.rsample()).tanh()
        return action, (normal.log_prob(raw) - (1 - action**2 + 1e-6).log()).sum(1, keepdim=True)

    def value(networks, obs, action):
        return torch.minimum(*(each(torch.cat([obs, action], 1)) for each in networks))

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def step(obs, action, reward, next_obs):
        with torch.no_grad():
            alpha, (next_action, log_prob) = log_alpha.exp(), act(next_obs)
            goal = reward + 0.99 * (value(targets, next_obs, next_action) - alpha * log_prob)
        errors = [functional.mse_loss(each(torch.cat([obs, action], 1)), goal) for each in critics]
        losses = [descend(optimizers[0], errors[0] + errors[1])]
        action, log_prob = act(obs)
        losses.append(descend(optimizers[1], (alpha * log_prob - value(critics, obs, action)).mean()))
        losses.append(descend(optimizers[2], -(log_alpha * (log_prob.detach() - 1)).mean()))
        with torch.no_grad():
            torch._foreach_lerp_(list(targets.parameters()), list(critics.parameters()), 0.005)
        return losses

    step.networks = actor, critics
    return step


def sac_update(width, rows):
    batch = tuple(torch.randn(rows, columns) for columns in (3, 1, 1, 3))
    return _steps(functools.partial(_sac_step, width), batch, in_jax=("sac", 0.5))  # its noise is its own


def _c51_step(fused=None, validate=None, atoms=51):
    network = _network(4, 120, 84, 2 * atoms, activation=nn.ReLU)
    target, support = copy.deepcopy(network), torch.linspace(-10, 10, atoms)
    optimizer = torch.optim.Adam(network.parameters(), _RATE, fused=fused)

    def step(obs, action, reward, next_obs):
        rows = torch.arange(len(obs))
        with torch.no_grad():
            odds = target(next_obs).view(-1, 2, atoms).softmax(2)
            odds = odds[rows, (odds * support).sum(2).argmax(1)]
            place = ((reward + 0.99 * support).clamp(-10, 10) + 10) / (support[1] - support[0])
            low, high = (each.clamp(0, atoms - 1) for each in (place.floor(), place.ceil()))
            down, up, goal = (high + (low == high).float() - place) * odds, (place - low) * odds, torch.zeros_like(odds)
            for row in range(len(goal)):
                goal[row].index_add_(0, low[row].long(), down[row])
                goal[row].index_add_(0, high[row].long(), up[row])
        chosen = network(obs).view(-1, 2, atoms).softmax(2)[rows, action]
        loss = -(goal * chosen.clamp(1e-5, 1 - 1e-5).log()).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def c51_update():
    return _steps(_c51_step, (torch.randn(128, 4), torch.randint(2, (128,)), torch.rand(128, 1), torch.randn(128, 4)))


def _lstm_step():
    model = recurrent_cell.LSTM(hidden=256)

    def step(*args):
        model.zero_grad()
        (loss := model(*args)[0].square().mean()).backward()
        return loss.detach()

    return step


def lstm_gradients():
    return _steps(_lstm_step, recurrent_cell.inputs(128, 256, steps=2 if QUICK else 60), tunable=False)


def _numpy_step(network, rate):
    u, a, v, b = (each.detach().numpy().copy() for each in network.parameters())

    def step(image, target):
        hidden = 1 / (1 + np.exp(-(u @ image + a)))
        output = 1 / (1 + np.exp(-(v @ hidden + b)))
        error = output - target
        late = 2 * rate * error * output * (1 - output)
        early = (late @ v) * hidden * (1 - hidden)
        for weights, biases, change, given in ((v, b, late, hidden), (u, a, early, image)):
            weights -= np.outer(change, given)
            biases -= change
        return error @ error

    return step


def mlp_step():
    image, target = torch.rand(1, 784), torch.eye(10)[3:4]
    runners = _steps(lambda: mlp.learner(mlp.classifier(), _RATE), (image, target), tunable=False)
    arrays = {"image": image[0].numpy(), "target": target[0].numpy()}
    return {**runners, "NumPy": statement("step(image, target)", step=_numpy_step(mlp.classifier(), _RATE), **arrays)}


lstm_gradients.rounds = 7
CASES = {
    "PPO update": ppo_update,
    "MLP 784-200-10 step": mlp_step,
    "SAC update": functools.partial(sac_update, 256, 256),
    "SAC update, 64-64, batch 100": functools.partial(sac_update, 64, 100),
    "C51 update": c51_update,
    "LayerNorm LSTM, forward and backward": lstm_gradients,
}


class Training(_Races, cases=CASES, rivals=["torch", "tuned torch", "NumPy", "JAX"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
