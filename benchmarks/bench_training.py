"""Whole training steps under `fuse`, against the same code run eagerly."""

import copy
import itertools

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

import mlp
import smallops
from smallops.tuning.timing import statement

from .races import _Races


def _network(*sizes, activation):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _steps(make_step, args, tunable=True):
    """Return runners of one step, each with a model of its own, having checked that the fused one learns alike."""

    def make(**options):
        torch.manual_seed(0)
        return make_step(**options)

    def losses(step):
        torch.manual_seed(0)
        return [step(*args) for _ in range(4)]

    forms = {"smallops": smallops.fuse(make(), strict=True), "torch": make()}
    torch.testing.assert_close(*map(losses, forms.values()), rtol=1e-3, atol=1e-4)
    if tunable:
        forms["tuned torch"] = make(fused=True, validate=False)
    return {rival: statement("step(*args)", step=form, args=args) for rival, form in forms.items()}


# The rates are tiny, so that a million steps on one batch leave the values typical.
def _ppo_step(fused=None, validate=None):
    actor, critic = (_network(4, 64, 64, outputs, activation=nn.Tanh) for outputs in (2, 1))
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, 1e-6, fused=fused)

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

    return step


def ppo_update():
    return _steps(_ppo_step, (torch.randn(64, 4), torch.randint(2, (64,)), -torch.rand(64), *torch.randn(2, 64)))


def _sac_step(fused=None, validate=None):
    actor = _network(3, 256, 256, 2, activation=nn.ReLU)
    critics = nn.ModuleList(_network(4, 256, 256, 1, activation=nn.ReLU) for _ in range(2))
    targets, log_alpha = copy.deepcopy(critics), torch.zeros((), requires_grad=True)
    groups = critics.parameters(), actor.parameters(), [log_alpha]
    optimizers = [torch.optim.Adam(each, 1e-6, fused=fused) for each in groups]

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

    return step


def sac_update():
    return _steps(_sac_step, tuple(torch.randn(256, width) for width in (3, 1, 1, 3)))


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
    runners = _steps(lambda: mlp.learner(mlp.classifier(), 1e-6), (image, target), tunable=False)
    arrays = {"image": image[0].numpy(), "target": target[0].numpy()}
    return {**runners, "NumPy": statement("step(image, target)", step=_numpy_step(mlp.classifier(), 1e-6), **arrays)}


CASES = {"PPO update": ppo_update, "MLP 784-200-10 step": mlp_step, "SAC update": sac_update}


class Training(_Races, cases=CASES, rivals=["torch", "tuned torch", "NumPy"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
