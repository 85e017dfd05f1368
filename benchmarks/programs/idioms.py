"""Ways of writing small programs that are common outside RL, and an environment that is written in torch.

Each function returns the program's step.
"""

import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from .parts import descend, mlp


def repeated(make):
    step = make()
    return (step() for _ in itertools.count())


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (potential,) = ctx.saved_tensors
        return gradient / (25 * potential.abs() + 1) ** 2


class SpikingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(12, 32), nn.Linear(32, 4)

    def forward(self, currents):
        potential = total = 0
        for current in currents:
            potential = 0.9 * potential + self.hidden(current)
            spikes = Spike.apply(potential - 1)
            potential = potential - spikes.detach()
            total = total + self.out(spikes)
        return total


def spiking():
    network, labels = SpikingNet(), torch.arange(16) % 4
    optimizer = torch.optim.Adam(network.parameters())
    return lambda: descend(optimizer, functional.cross_entropy(network(torch.rand(20, 16, 12)), labels))


def gradient_of_each_sample():
    network, x, y = mlp(12, 32, 32, 1), torch.randn(16, 12), torch.randn(16, 1)
    parameters = list(network.parameters())
    return lambda: [
        torch.autograd.grad(functional.mse_loss(network(a), b), parameters) for a, b in zip(x, y, strict=True)
    ]


def gradients_by_vmap():
    network, x, y = mlp(12, 32, 32, 1), torch.randn(16, 12), torch.randn(16, 1)
    parameters = {name: each.detach() for name, each in network.named_parameters()}

    def loss(parameters, x, y):
        return functional.mse_loss(torch.func.functional_call(network, parameters, x), y)

    return lambda: torch.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, x, y)


def _environments(reset):
    """32 carts, whose episodes last about 20 steps."""
    state, age = torch.zeros(32, 4), torch.zeros(32)

    def step():
        position, speed, angle, spin = state.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        push = (torch.where(torch.rand(32) > 0.5, 10.0, -10.0) + 0.05 * spin**2 * sin) / 1.1
        torque = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        state.add_(0.02 * torch.stack([speed, push - 0.05 * torque * cos / 1.1, spin, torque], 1))
        age.add_(1)
        done = (position.abs() > 2.4) | (angle.abs() > 0.21)
        reset(state, age, done)
        return state.clone(), done

    return step


def reset_by_mask():
    def reset(state, age, done):
        state[done] = torch.rand_like(state[done]) / 10 - 0.05
        age[done] = 0

    return _environments(reset)


def reset_by_indices():
    def reset(state, age, done):
        ended = done.nonzero().squeeze(1)
        if len(ended):
            state[ended] = torch.rand(len(ended), 4) / 10 - 0.05
            age[ended] = 0

    return _environments(reset)


def fed_by_a_loader():
    network, x = mlp(12, 32, 32, 1), torch.randn(4096, 12)
    optimizer = torch.optim.Adam(network.parameters())
    loader = DataLoader(TensorDataset(x, (x.sum(1, True) > 0).float()), 128, shuffle=True)
    while True:
        for inputs, labels in loader:
            yield descend(optimizer, functional.binary_cross_entropy_with_logits(network(inputs), labels))
