"""Programs that can gain little or nothing, and so show what smallops costs."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional

from .parts import descend, mlp


def supervised(make_network, shapes):
    network = make_network()
    optimizer = torch.optim.Adam(network.parameters(), 1e-6)
    for shape in shapes:
        x = torch.full(shape, 0.5)
        yield descend(optimizer, functional.cross_entropy(network(x), torch.arange(len(x)) % 10))


def convolutional():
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


def wide():
    return supervised(lambda: mlp(784, 1024, 1024, 10), itertools.repeat((512, 784)))


def images():
    return supervised(convolutional, itertools.repeat((64, 3, 32, 32)))


def growing_batches():
    return supervised(lambda: mlp(8, 32, 32, 10), ((rows, 8) for rows in itertools.count(1)))


def random_batches():
    return supervised(lambda: mlp(8, 32, 32, 10), ((random.randint(2, 150), 8) for _ in itertools.count()))


@torch.no_grad()
def population():
    """Each policy is new and is called 70 times, as in evolution strategies."""
    obs = torch.ones(8)
    while True:
        policy = mlp(8, 32, 32, 4)
        yield [policy(obs).argmax().item() for _ in range(70)]


class Wordy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(8, 32, 4)

    def forward(self, x):
        total = 0
        for count in range(8000):
            total += count % 7
        return self.net(x) * total


@torch.no_grad()
def mostly_python():
    module, x = Wordy(), torch.ones(1, 8)
    while True:
        yield module(x)


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(8, 32), nn.Linear(32, 10)

    def forward(self, batch):
        hidden = None
        for step in range(batch.shape[1]):
            hidden = self.cell(batch[:, step], hidden)
        return self.head(hidden)


def random_lengths():
    return supervised(Unrolled, ((4, random.randint(5, 100), 8) for _ in itertools.count()))
