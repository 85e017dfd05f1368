"""Each op that is recorded as several gives torch's gradient, by kernels where they can serve."""

import contextlib

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import smallops
from tests.fusion.support import CLOSE, check, recorded, replayed
from tests.support import NATIVE

LOSSES = {
    "softmax": lambda x: x.softmax(-1).square(),
    "log_softmax": lambda x: x.log_softmax(-1).square(),
    "mse": lambda x: functional.mse_loss(x, torch.ones_like(x)),
    "huber": lambda x: functional.huber_loss(x, torch.ones_like(x)),
    "smooth_l1": lambda x: functional.smooth_l1_loss(x, torch.ones_like(x)),
    "leaky_relu": functional.leaky_relu,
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


LSTMS = [{}, {"num_layers": 2, "batch_first": True}, {"bias": False, "bidirectional": True}]


@pytest.mark.parametrize("options", LSTMS)
@pytest.mark.parametrize("shape", [(1, 2, 3), (9, 11, 3), (2, 3)])
def test_an_lstm_needs_no_op_of_torchs(options, shape):
    lstm = torch.nn.LSTM(3, 4, **options)

    def program(x):
        output, (hidden, cell) = lstm(x := x.detach().requires_grad_())
        loss = output.mean() + (hidden * cell).mean()
        return output.detach(), hidden.detach(), cell.detach(), torch.autograd.grad(loss, [x, *lstm.parameters()])

    check(program, torch.randn(shape))
    check(torch.no_grad()(lambda x: lstm(x)), torch.randn(shape))


@pytest.mark.parametrize("options", LSTMS)
def test_an_lstm_whose_loss_is_outside(options):
    lstm, x = torch.nn.LSTM(3, 4, **options), torch.randn(5, 2, 3)
    fused = smallops.fuse(lstm, strict=True)
    for call in range(6):  # torch differentiates the first two, which are recorded
        with replayed() if call > 2 else contextlib.nullcontext():
            losses = [each(x + call)[call % 2][0].sum() for each in (fused, lstm)]
            assert_close(
                *(torch.autograd.grad(each, list(lstm.parameters()), allow_unused=True) for each in losses), **CLOSE
            )


def test_a_long_lstm_is_torchs_in_both_directions():
    lstm = torch.nn.LSTM(2, 2)
    layers = ["mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"] * torch.backends.mkldnn.is_available()
    check(lambda x: torch.autograd.grad(lstm(x)[0].mean(), lstm.weight_hh_l0), torch.randn(300, 1, 2), in_torch=layers)


MASK = torch.tensor([[True, False, True], [False, True, True], [True, True, False]])
ATTENTION = [{}, {"is_causal": True}, {"attn_mask": MASK}, {"attn_mask": MASK * 0.5, "scale": 2.0}]


@pytest.mark.parametrize("options", ATTENTION)
@pytest.mark.parametrize("batch", [(2,), (2, 2)])
def test_attention_needs_no_op_of_torchs(options, batch):
    def program(x):
        out = functional.scaled_dot_product_attention(*(x := x.detach().requires_grad_()), **options)
        return out.detach(), torch.autograd.grad(out.square().sum(), x)

    check(program, torch.randn(3, *batch, 3, 4))


def test_attention_to_nothing_gives_what_torch_does():
    x, attend = torch.randn(1, 1, 3, 4), lambda x, mask: functional.scaled_dot_product_attention(x, x, x, mask)
    fused, mask = recorded(attend, x, MASK), MASK & torch.tensor([[True], [False], [True]])
    assert_close(fused(x, mask), attend(x, mask), **CLOSE)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention(need_weights):
    model = torch.nn.MultiheadAttention(8, 2)

    def program(x):
        out = model(x, x, x, attn_mask=~MASK, need_weights=need_weights)[0]
        return out.detach(), torch.autograd.grad(out.square().sum(), list(model.parameters()))

    check(program, torch.randn(3, 2, 8))


INDEX = torch.tensor([2, 0, 2])
SCATTERS = {
    "embedding": lambda x: functional.embedding(INDEX, x, padding_idx=0),
    "index_select": lambda x: x.index_select(1, INDEX),
    "indexing": lambda x: x[INDEX, -INDEX],
    "index_add": lambda x: torch.zeros(3, 3).index_add_(0, INDEX, x, alpha=2),
    "index_copy": lambda x: x.index_copy(0, INDEX[:2], x[1:]).index_fill(1, INDEX, 0.5),
    "diagonals": lambda x: x.diag(1).diag() + x.diagonal()[:2] + x.flip(0).tril()[1:, 1:],
    "cross_entropy": lambda x: functional.cross_entropy(x, INDEX) + functional.nll_loss(x, INDEX, ignore_index=0),
    "layer_norm": lambda x: functional.layer_norm(x, [3]) * functional.layer_norm(x, [3], x[0]),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_gradients_that_scatter(name):
    def program(x):
        return torch.autograd.grad(SCATTERS[name](x := x.detach().requires_grad_()).square().sum(), x)

    check(program, torch.randn(3, 3))


def test_self_attention_in_evaluation_is_decomposed_even_if_its_weights_are_wide():
    model = torch.nn.MultiheadAttention(128, 4, batch_first=True).eval()
    fused = check(torch.no_grad()(lambda x: model(x, x, x, need_weights=False)[0]), x := torch.randn(1, 2, 128))
    assert not NATIVE or len(smallops.explain(fused, x).steps) > 1
