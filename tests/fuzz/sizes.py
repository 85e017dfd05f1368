"""Compares `fuse` with torch on random programs that are called with ever new numbers of rows.

python -m tests.fuzz.sizes FIRST_SEED COUNT
"""

import contextlib
import functools
import random
import sys
import types

import numpy as np
import torch
from torch.nn import functional

import smallops
from tests.fuzz.support import tally
from tests.patching.support import impatient

# Each makes a new `y`, mostly of four columns. {n} is a number that may follow the size, and `k` has a class per row.
ARITHMETIC = """
y @ w; y.tanh(); y + y.mean(0); y / torch.cat([y, w]).detach().var(0).add(1); y * {n}; y / ({n} + 99); y.softmax(0)
y.log_softmax(1); y.cumsum(0); y if {n} > 9 else -y; y + y.mean(); y + y.sum(0, True); y - y.amax(0); y + y.logsumexp(0)
y + y.max(0).values; y + y.min(); y + y.argmax(0); F.layer_norm(y, (4,)); F.normalize(y, dim=0)
F.layer_norm(y, y.shape); F.linear(y, w, w[0]); (y @ y.T).softmax(1) @ y; y @ (y.T @ y).tanh(); y + (y @ w[0])[:, None]
y + (y @ y.T).tril().sum(1, True); y.clamp(max={n}); y.sigmoid() ** ({n} % 4); y.where(y > 0, {n}); F.gelu(y); {n} - y
y + y.detach().std(0); y + y.detach().norm(); y.add(x[:1], alpha={n}); y.masked_fill(y > 0, {n}); y.float().double()
(y.view(-1, 2, 2) @ y.view(-1, 2, 2)).flatten(1).tanh(); (y.view(-1, 2, 2) @ w[:2, :2]).flatten(1); y * y.sum().item()
"""
LAYOUTS = """
torch.cat([y, x]); y[1:]; y[:-1]; y[:{n}]; y[-{n}:]; y[::2]; y + y[{n}]; y + y[-1]; y + y[5]; y.flip(0); y.repeat(2, 1)
y.T.reshape(-1, 4); y.view(len(y), 2, 2).transpose(1, 2).flatten(1); y.chunk(3)[-1]; y.split(8)[0]
y.sum(0).expand({n}, 4); y.topk(3, 0).values; y.squeeze(0); y.roll({n}, 0); F.pad(y, (0, 0, 1, {n})); y.narrow(0, 2, 3)
y.unflatten(0, (-1, 2)).sum(1); y.reshape({n}, -1).reshape(-1, 4); y.T.contiguous().T
torch.stack([y, -y]).flatten(0, 1); torch.cat(y.chunk(2, 1)[::-1], 1); torch.stack(y.unbind(1), 1); y[:, 1:2] + y
y[None].squeeze(); y.T[:, :6].T; y.view(y.shape[:1] + (2, 2)).flip(2).view_as(y); y.reshape(-1).view(*y.size())
y[:, [1, 0, 3, 2]]; y[..., ::2].sum(1, True) + y; y.reshape(4, -1).T; y.reshape(-1, {n}).sum() + y
torch.hstack([y, y])[:, 2:6]; y[:, :1].expand_as(y); y.T[1:].sum(0)[:, None] + y
"""
OTHERS = """
y + torch.arange(len(y))[:, None]; y + torch.rand(len(y), 1); y + torch.randn_like(y); F.dropout(y, 0.3)
y + F.mse_loss(y, y.detach() * 2); y + F.smooth_l1_loss(y, x); y + F.huber_loss(y, x, 'none'); y + F.cross_entropy(y, k)
y + y.gather(1, k[:, None]); y + y[torch.arange({n}), k][:, None]; y + F.embedding(k, w); y + w[k]; y + F.one_hot(k, 4)
y + torch.ones({n}, 4).sum(0); y + y.new_zeros((len(y), 1)); y + torch.full(y.shape, {n}); y.index_select(0, k); y[k]
y + torch.multinomial(y.detach().softmax(1), 1); y + Normal(y, 2).log_prob(x); y + Normal(y, 1).rsample(); y + x
y + Categorical(logits=y).log_prob(k)[:, None]; y + Categorical(logits=y).entropy().mean(); y + torch.arange({n}).sum()
y.clone().mul_(y.detach().mean(0)); put(y, (slice(None), 0), {n}); put(y, 1, 0.5); put(y, slice(3), 1.0)
y + x.numpy().sum(); y + len(y.detach().tolist()); y.scatter(1, k[:, None], 1.0); y + sum(y)
y + F.binary_cross_entropy_with_logits(y, x.sigmoid())
torch.cat([y, y.new_ones(16 - len(y) % 16, 4)]); y + F.cross_entropy(y, y.detach().softmax(1)); y.new_ones({n}, 4) @ w
y + y.view(-1, 2, 2).mean((0, 1)).sum(); y + torch.ones(np.int64(8)).sum(); y + y[:, 0] @ y; y + y[:, 0] @ x[:, 1]
torch.gru_cell(y, x, w.repeat(3, 1), w.repeat(3, 1)); torch.lstm_cell(y, (x, y), w.repeat(4, 1), w.repeat(4, 1))[0]
torch.rnn_tanh_cell(x, y, w, w)
"""
LINES = [each for line in (ARITHMETIC + LAYOUTS + OTHERS).splitlines() if line for each in line.split("; ")]
NUMBERS = ["3", "8", "len(y)", "len(x)", "(y.shape[0] - 2)", "(x.numel() // 4)", "(len(y) // 2)", "min(len(x), 20)"]
NUMBERS += ["(len(x) % 3)", "int(0.1 * len(x))", "(2 * x.size(0))"]
ENDINGS = ["return y * 2", "return y", "return y[:, 0], len(y), y.shape"]
LEARNING = "w.grad = None; y.square().mean().backward(); return y.detach(), w.grad"


def put(tensor, key, value):
    (tensor := tensor.clone())[key] = value
    return tensor


def gradients(result, leaves, order):
    """Return those of a loss that is made of a result outside the function."""
    result = result[0] if type(result) is tuple else result
    for leaf in leaves:
        leaf.grad = None
    if not result.requires_grad:
        return None
    loss = result.sum() if order < 0 else result.sin().mean()
    if order == 2:
        loss = torch.autograd.grad(loss, leaves[0], create_graph=True)[0].square().sum()
    loss.backward()
    return [leaf.grad for leaf in leaves]


def outcome(function, rows, seed, state, setting):
    """The function finds the tensors whose names are `stored` in the state, and is given the others."""
    torch.manual_seed(seed)
    state.x, state.k = torch.randn(rows, 4, dtype=torch.float64), torch.randint(4, (rows,))
    if setting.is_strided:
        state.x, state.k = state.x.new_ones(6, rows + 1, 4).normal_()[:, 0], torch.randint(4, (6,))
    state.x.requires_grad_(len(setting.leaves) > 1)
    try:
        with torch.set_grad_enabled(setting.ending == LEARNING or bool(setting.leaves)):
            result = function(*(None if name in setting.stored else getattr(state, name) for name in "xk"))
            leaves = [state.w, state.x][: len(setting.leaves)]
            return result, leaves and gradients(result, leaves, setting.orders[seed % 7]), torch.rand(())
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return len(type(error).__name__)


def check(seed):
    """Return whether a plan came to serve several sizes, and whether its results needed grad."""
    chance = random.Random(seed)
    lines = [f"y = {each.format(n=chance.choice(NUMBERS))}" for each in chance.choices(LINES, k=chance.randint(1, 3))]
    ending = LEARNING if chance.random() < 0.3 else chance.choice(ENDINGS)
    setting = types.SimpleNamespace(
        ending=ending,
        stored=chance.choice(["", "", "x", "xk"]),
        leaves="" if ending == LEARNING else chance.choice(["", "w", "w", "wx"]),
        orders=chance.choice([[1] * 7, [-1] * 7, [1] * 6 + [2], [1, 1, -1, 1, 1, -1, 1]]),
        is_strided=chance.random() < 0.1,
    )
    taking = "x, k = (state.x if x is None else x), (state.k if k is None else k)"
    text = "\n    ".join(["def program(x, k):", taking, "y = x @ w", *lines, ending])
    weight = torch.linspace(-1, 1, 16, dtype=torch.float64).sin().view(4, 4).clone().requires_grad_()
    state = types.SimpleNamespace(w=weight)
    scope = {**vars(torch.distributions), "np": np, "torch": torch, "F": functional, "w": weight, "put": put}
    exec(text, scope := scope | {"state": state})
    is_planned = bool(setting.leaves) and chance.random() < 0.5  # with backward plans for torch's own nodes too
    is_fused = not is_planned or chance.random() < 0.5
    is_strict = not (setting.stored or setting.leaves)  # or ever new recordings would be an error
    fused = smallops.fuse(scope["program"], strict=is_strict)
    low, step = chance.choice([(2, 1), (4, 2), (6, 6), (22, 1), (9, 2)])
    sizes = [*chance.choices(range(low, low + 9 * step, step), k=7), *chance.sample(range(40), 7)]
    sizes += *chance.sample(range(50), 12 * bool(setting.leaves)), chance.randrange(260), *chance.sample(sizes, 3)
    expected = [outcome(scope["program"], rows, call, state, setting) for call, rows in enumerate(sizes)]
    with impatient(record=False) if is_planned else contextlib.nullcontext():
        for call, rows in enumerate(sizes):
            try:
                found = outcome(fused if is_fused else scope["program"], rows, call, state, setting)
                torch.testing.assert_close(found, expected[call], rtol=1e-6, atol=1e-6, equal_nan=True)
            except (AssertionError, TypeError) as error:
                error.add_note(f"# seed {seed}, call {call} of {sizes}, {setting}, {is_planned=}\n{text}")
                raise
    return any(each.domain and not each.domain.is_tied for each in fused.__smallops__.store.plans), bool(setting.leaves)


fuzz = functools.partial(tally, check)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    print(
        "Programs by whether one plan served many sizes, and results needed grad:",
        dict(sorted(fuzz(range(first, first + count)).items())),
    )
