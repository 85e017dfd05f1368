"""`fuse` on small models whose work is not layers and activations: recurrence, attention and linear algebra."""

import functools

import torch
from torch import nn
from torch.distributions import MultivariateNormal

from .bench_forms import _net, form
from .races import _Races


def lstm(steps):
    @form("f(x, state)")
    def case():
        model, state = nn.LSTM(16, 32), tuple(torch.zeros(2, 1, 1, 32))
        return {"f": torch.no_grad()(lambda *args: model(*args)), "x": torch.randn(steps, 1, 16), "state": state}

    return case()


@form("f(state, covariance, reading)")
def kalman_filter():
    move, sense = torch.eye(4) + 0.1 * torch.eye(4).roll(2, 1).triu(), torch.eye(2, 4)
    drift, noise = 0.01 * torch.eye(4), 0.5 * torch.eye(2)

    def update(state, covariance, reading):
        state, covariance = move @ state, move @ covariance @ move.T + drift
        gain = covariance @ sense.T @ torch.linalg.inv(sense @ covariance @ sense.T + noise)
        return state + gain @ (reading - sense @ state), (torch.eye(4) - gain @ sense) @ covariance

    return {"f": update, "state": torch.zeros(4), "covariance": torch.eye(4), "reading": torch.ones(2)}


@form("f(obs)")
def multivariate_normal():
    net, variances = _net(8, 64, 64, 4), torch.full((4,), 0.36)

    @torch.no_grad()
    def act(obs):
        policy = MultivariateNormal(net(obs), torch.diag(variances).unsqueeze(0))
        return (action := policy.sample()), policy.log_prob(action)

    return {"f": act, "obs": torch.randn(8)}


def attention(context):
    @form("f(token, memory)")
    def case():
        model = nn.MultiheadAttention(128, 4, batch_first=True).eval()
        token = torch.randn(1, 1, 128)
        attend = torch.no_grad()(lambda token, memory: model(token, memory, memory, need_weights=False)[0])
        return {"f": attend, "token": token, "memory": torch.randn(1, context, 128) if context > 1 else token}

    return case()


def torch_steps(op):
    """What ops without a kernel cost within a plan."""

    @form("f(x)")
    def case():
        def ten_times(x):
            for _ in range(10):
                x = op(x)
            return x

        return {"f": ten_times, "x": torch.eye(4)}

    return case()


CASES = {
    "nn.LSTM(16, 32), 1 step": functools.partial(lstm, 1),
    "nn.LSTM(16, 32), 30 steps": functools.partial(lstm, 30),
    "Kalman filter": kalman_filter,
    "MultivariateNormal policy": multivariate_normal,
    "one-token attention, to itself": functools.partial(attention, 1),
    "one-token attention, to 16 tokens": functools.partial(attention, 16),
    "ten of torch's steps, asinh": functools.partial(torch_steps, torch.asinh),
    "ten of torch's steps, qr": functools.partial(torch_steps, lambda x: torch.linalg.qr(x).Q),
}


class Models(_Races, cases=CASES, rivals=["torch"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
