"""Each op that is recorded as several gives torch's gradient, by kernels where they can serve."""

import pytest
import torch
from torch.nn import functional

from tests.fusion.support import check

LOSSES = {
    "softmax": lambda x: x.softmax(-1).square(),
    "log_softmax": lambda x: x.log_softmax(-1).square(),
    "mse": lambda x: functional.mse_loss(x, torch.ones_like(x)),
    "huber": lambda x: functional.huber_loss(x, torch.ones_like(x)),
    "smooth_l1": lambda x: functional.smooth_l1_loss(x, torch.ones_like(x)),
    "leaky_relu": functional.leaky_relu,
    "hardtanh": functional.hardtanh,
    "softplus": functional.softplus,
    "layer_norm": lambda x: functional.layer_norm(x, (4,)).exp(),
    "select": lambda x: x[:, 1],
    "slice": lambda x: x[:, 1::2],
}
X = torch.tensor([[-100.0, -0.5, 0.5, 5.0], [12.0, 15.0, 1.5, 100.0]])


def gradient(name, x, dtype=torch.float32):
    weights = x.clone().requires_grad_()
    return lambda: torch.autograd.grad(LOSSES[name](weights.to(dtype)).sum(), weights)


@pytest.mark.parametrize("name", LOSSES)
def test_floats_need_no_op_of_torchs(name):
    check(gradient(name, X))


@pytest.mark.parametrize("name", LOSSES)
def test_an_empty_batch(name):
    check(gradient(name, X[:0]), in_torch=None)


@pytest.mark.parametrize("name", ["softplus", "softmax", "mse"])
def test_half_floats_are_left_whole(name):
    check(gradient(name, X, torch.float16), in_torch=None)


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "batch_first": True}, {"bias": False}])
@pytest.mark.parametrize("shape", [(1, 2, 3), (3, 2, 3), (2, 3)])
def test_a_short_lstm_is_made_of_its_cells(options, shape):
    lstm = torch.nn.LSTM(3, 4, **options)

    def program(x):
        output, (hidden, cell) = lstm(x)
        loss = output.sum() + (hidden * cell).sum()
        return output.detach(), hidden.detach(), cell.detach(), torch.autograd.grad(loss, list(lstm.parameters()))

    check(program, torch.randn(shape))
