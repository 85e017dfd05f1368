"""The transforms of `torch.func` within a fused function."""

import contextlib
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value, jacrev, vjp, vmap
from torch.nn import functional
from torch.testing import assert_close

import smallops
from smallops.capture import transforms
from smallops.dispatch.modes import QuietDispatchMode
from smallops.dispatch.obstacles import UnrecordableError
from tests.fusion.support import agree, form, randoms, warns_once
from tests.patching.support import both_ways

WEIGHT = torch.ones(3, requires_grad=True)
LABELS = torch.tensor([2, 0, 1, 1])
sine = smallops.fuse(torch.sin)


def energy(x):
    return (x.sin() * x.cumsum(-1)).sum()


TRANSFORMED = {
    "vmap": lambda x: vmap(torch.dot)(x, x.tanh()),
    "other dimensions": lambda x: vmap(lambda a, b: (a * b.sum(), b), (1, None), 1)(x, x[0]),
    "nested": vmap(vmap(lambda x: x.exp() + 1)),
    "in chunks": vmap(energy, chunk_size=3),
    "grad": grad(energy),
    "with a value": grad_and_value(lambda x: (energy(x), x * 2), has_aux=True),
    "a second derivative": lambda x: grad(lambda y: grad(energy)(y).square().sum())(x),
    "ties at an infinity": lambda x: grad(lambda y: y.round().max() * torch.inf)(x),
    "jacrev": lambda x: jacrev(lambda y: y.softmax(0))(x[0]),
    "a Hessian of each row": vmap(jacrev(grad(energy))),
    "vjp": lambda x: vjp(torch.tanh, x)[1](x * 2),
    "the same draws": vmap(lambda x: x + torch.rand(3), randomness="same"),
    "different draws": vmap(lambda x: functional.dropout(x) + torch.randn(3), randomness="different"),
    "labels": lambda x: vmap(grad(functional.cross_entropy))(x, LABELS),
    "one_hot": lambda x: vmap(lambda row, label: row * functional.one_hot(label, 3))(x, LABELS),
    "a write": lambda x: vmap(lambda row: row.mul_(2))(x),
    "a branch": grad(lambda x: x.exp().sum() if x.abs().sum() > 0 else x.sum()),
    "smallops' ops": vmap(grad(lambda x: smallops.sum(smallops.tanh(x)))),
    "a fused function": vmap(lambda x: sine(sine(sine(sine(x))))),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_transform_is_replayed(name):
    fused = agree(lambda: TRANSFORMED[name], randoms((4, 3)))
    x, y = torch.ones(4, 3), torch.ones(4, 3)
    assert form(fused(x), [x]) == form(TRANSFORMED[name](y), [y])


@pytest.mark.parametrize("detaches", [True, False])
def test_training_on_the_gradient_of_each_sample(detaches):
    def make():
        network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))

        def loss(parameters, x, label):
            return functional.cross_entropy(functional_call(network, parameters, x), label)

        def step(x):
            parameters = {name: each.detach() if detaches else each for name, each in network.named_parameters()}
            gradients = vmap(grad(loss), (None, 0, 0))(parameters, x, LABELS)
            if not detaches:
                sum(each.square().sum() for each in gradients.values()).backward()
            with torch.no_grad():
                for name, each in parameters.items():
                    each -= 0.1 * gradients[name].clamp(-0.1, 0.1).mean(0)

        return step, lambda: [(each, each.grad) for each in network.parameters()]

    agree(make, randoms((4, 3), count=8))


def test_a_result_that_needs_grad():
    weight = torch.randn(3, requires_grad=True)
    fused = smallops.fuse(function := vmap(grad(lambda x: energy(x * weight))), strict=True)
    for x in torch.randn(6, 4, 3):
        assert_close(*(torch.autograd.grad(each(x).square().sum(), weight) for each in (fused, function)))


def test_numbers_and_sizes_that_change_are_followed():
    def function(x, scale):
        return vmap(grad(lambda row: energy(row * scale) / len(x)))(x)

    fused = smallops.fuse(function)
    with warns_once("keeps-changing"):
        for size in range(2, 40):
            assert_close(fused(x := torch.randn(size, 3), 1 / size), function(x, 1 / size))


def test_the_shape_of_a_tensor_that_is_only_wrapped_is_guarded():
    held = [torch.ones(2)]
    fused = smallops.fuse(lambda x: grad(lambda y, other: y.sum() * len(other))(x, held[0]))
    for length in (2, 2, 2, 2, 5):
        held[0] = torch.ones(length)
        assert fused(torch.ones(1)) == length


@pytest.mark.parametrize(
    ("function", "code"),
    [
        (grad(lambda x: x.sum() * x.max().item()), "mode"),
        (vmap(grad(lambda x: print(end="") or energy(x))), "compiled-call"),
    ],
)
def test_an_obstacle_within_a_transform(function, code):
    with warns_once(code):
        agree(lambda: function, randoms((4, 3)), replays=0, strict=False)


def under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x


@pytest.mark.parametrize(
    ("code", "words", "function"),
    [
        ("mode", "`grad` within", lambda x: x * (WEIGHT.grad is None)),
        ("numpy", "an array within", lambda x: x[np.array([0])]),
        ("mode", "", under_autocast),
    ],
)
def test_a_call_that_a_transform_hides(code, words, function):
    with warns_once(code, words):
        agree(lambda: vmap(function), randoms((4, 3)), replays=0, strict=False)


@pytest.mark.parametrize(("is_asked", "mode"), [(True, contextlib.nullcontext), (False, QuietDispatchMode)])
def test_a_call_is_admitted_only_if_asked_for_and_under_one_dispatch_mode(is_asked, mode):
    nodes = types.SimpleNamespace(status=types.SimpleNamespace(is_asked=is_asked))
    with pytest.raises(UnrecordableError, match="mode"), mode():
        transforms.admit(nodes, None, "sin", (WEIGHT,), {}, [WEIGHT])


def test_accelerate_records_no_transform():
    class Mapped(nn.Module):
        def forward(self, x):
            return vmap(energy)(x.tanh().exp()).tanh()

    both_ways(lambda: functools.partial(Mapped(), torch.ones(4, 3)), [])


def with_a_stored_vjp():
    pull_back = vjp(torch.tanh, torch.ones(4, 3))[1]
    return lambda x: pull_back(x)


def with_an_lstm():
    lstm = nn.LSTM(3, 2)
    weights = {name: each.detach() for name, each in lstm.named_parameters()}
    return lambda x: grad(lambda weights: functional_call(lstm, weights, x)[0].sum())(weights)


def storing_a_wrapper():
    kept = {}
    return vmap(lambda row: kept.update(last=row.sin()) or row * 2)


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize("make", [with_a_stored_vjp, with_an_lstm, storing_a_wrapper])
def test_a_wrapper_that_outlasts_its_transform(make):
    agree(make, randoms((4, 3)), replays=0, strict=False)


def test_an_error_within_a_transform_leaves_no_level_behind():
    fused = smallops.fuse(vmap(grad(lambda x, index: x.index_select(0, index).sum()), (0, None)))
    for _ in range(4):
        fused(torch.ones(2, 3), torch.tensor([1]))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fused(torch.ones(2, 3), torch.tensor([7]))
    assert not torch._C._are_functorch_transforms_active()


def test_hooks_for_saved_tensors_are_torchs_error():
    fused = smallops.fuse(grad(energy))
    for _ in range(4):
        fused(torch.ones(3))
    with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="saved tensor hooks"):
        fused(torch.ones(3))
