import torch
from torch import nn

X = torch.linspace(-1, 1, 12).view(3, 4)


class Net(nn.Module):
    """`body` is its `forward`."""

    def __init__(self, body):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        self.head, self.other, self.lstm = nn.Linear(8, 4), nn.Linear(4, 4), nn.LSTM(4, 3, bidirectional=True)
        self.body, self.mean = body, torch.zeros(4)

    def forward(self, x):
        return self.body(self, x)


def plain(net, x):
    return net.head(net.trunk(x))


def with_features(net, x):
    return net.head(features := net.trunk(x)), features


def first_of(results):
    return results[0] if isinstance(results, tuple) else results


def is_fused(tensor):
    return type((tensor if tensor._base is None else tensor._base).grad_fn).__name__ == "FusedBackward"
