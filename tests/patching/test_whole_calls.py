"""Layers, distributions, optimizers and clipping under `accelerate`."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import smallops
from tests.support import EITHER, NATIVE, check_accelerated, jit

X = torch.linspace(-2, 2, 8).view(2, 4)
LAYERS = [
    *(nn.Linear(4, 3), nn.Linear(4, 3, bias=False), nn.LayerNorm(4), nn.LayerNorm(4, 0.1, False), nn.Tanh()),
    *(nn.Sigmoid(), nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(0.3), nn.ELU(0.5), nn.SiLU(), nn.GELU("tanh")),
    *(nn.Softplus(2), nn.Softmax(0), nn.LogSoftmax(1)),
    nn.Sequential(nn.Flatten(0), nn.Identity(), nn.Sequential(nn.Linear(8, 3), nn.Dropout(0.0)), nn.Tanh()),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_stock_layers(layer):
    with torch.no_grad():
        check_accelerated(layer, X, route="numba")
        check_accelerated(layer, X[:, :3].long(), route=EITHER)
    check_accelerated(
        lambda x: torch.autograd.grad(layer(x + 0).square().sum(), x), X.clone().requires_grad_(), route=EITHER
    )


@torch.no_grad()
def test_embedding():
    check_accelerated(nn.Embedding(5, 2), torch.tensor([4, 0]), route="numba")
    check_accelerated(nn.Embedding(5, 2), torch.tensor([5]), route="torch")


class Negating(nn.Module):
    def __call__(self, x):
        return -super().__call__(x)


class Mixed(nn.Linear, Negating):
    pass


CHANGES = {
    "hook": lambda net, _: net[0].register_forward_hook(lambda *args: args[2] + 1),
    "pre-hook": lambda net, _: net.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "own forward": lambda net, _: setattr(net[0], "forward", torch.neg),
    "class's forward": lambda _, patch: patch.setattr(nn.Tanh, "forward", lambda _, x: -x),
    "Module.__call__": lambda _, patch: patch.setattr(nn.Module, "__call__", lambda self, x: 1 + self.forward(x)),
    "global hook": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, 0, lambda *a: a[2] + 1),
    "pruning": lambda net, _: prune.l1_unstructured(net[0], "weight", 0.5),
    "parametrization": lambda net, _: parametrize.register_parametrization(net[0], "weight", nn.Tanh()),
    "subclass": lambda net, _: net.append(Mixed(4, 2)),
    "shadowed weight": lambda net, _: vars(net[0]).update(weight=torch.ones(4, 4)),
    "shadowed bias": lambda net, _: vars(net[0]).update(bias=torch.ones(4)),
    "own _call_impl": lambda net, _: setattr(net[0], "_call_impl", torch.neg),
    "weight": lambda net, _: setattr(net[0], "weight", nn.Parameter(torch.ones(4, 4))),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_module_is_read_as_it_is_now(change, monkeypatch):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    before = check_accelerated(net, X, route="numba")
    CHANGES[change](net, monkeypatch)
    assert not check_accelerated(net, X, route=EITHER).equal(before)


def test_backward_hooks_run():
    net, seen = nn.Sequential(nn.Linear(4, 4)), []
    net[0].register_full_backward_hook(lambda *_: seen.append(1))
    with smallops.accelerate():
        net(X.clone().requires_grad_()).sum().backward()
    assert seen == [1]


def test_train_and_eval():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    net = nn.Sequential(nn.Dropout(), Frozen(nn.Tanh()), jit().script(nn.Dropout()), nn.Sequential(nn.ReLU()))
    for mode in (False, True):
        expected = [each.training for each in copy.deepcopy(net).train(mode).modules()]
        with smallops.accelerate():
            assert net.train(mode) is net
        assert [each.training for each in net.modules()] == expected
    with smallops.accelerate(), pytest.raises(ValueError, match="boolean"):
        net.train(1)


def use(distribution, value=None):
    drawn = distribution.sample(), distribution.sample((2,))
    tensors = {name: each for name, each in vars(distribution).items() if isinstance(each, torch.Tensor)}
    shapes = tuple(distribution.batch_shape), tuple(distribution.event_shape)
    return drawn, distribution.log_prob(drawn[0] if value is None else value), distribution.entropy(), tensors, shapes


@pytest.mark.parametrize("validate", [None, False])
@pytest.mark.parametrize("grad", [False, True])
def test_distributions(validate, grad):
    rows = [X, X[0], X[None], X.T, X[0, 0], X.log(), X.clamp(min=0).log(), X.long()]
    for each in (each.clone().requires_grad_(grad and each.is_floating_point()) for each in rows):
        check_accelerated(lambda x: use(Categorical(logits=x, validate_args=validate)), each, route=EITHER)
        check_accelerated(lambda x: use(Categorical(x.abs(), validate_args=validate)), each, route=EITHER)
        for scale in (X.exp(), torch.tensor(0.5), X, 2.0, torch.ones(3)):
            check_accelerated(lambda x, scale: use(Normal(x, scale, validate)), each, scale, route=EITHER)
    for value in ([0, 3], [0, 4], [-1, 0], [1], [0.0, 1.5], [math.nan, 0], [0, 0, 0], [[0, 1]]):
        check_accelerated(
            lambda x: use(Categorical(logits=X, validate_args=validate), x), torch.tensor(value), route=EITHER
        )
        check_accelerated(lambda x: use(Normal(X[:, 0], X[:, 0].exp(), validate), x), torch.tensor(value), route=EITHER)


def test_acting_is_native():
    check_accelerated(lambda x: (each := Categorical(logits=x)).log_prob(each.sample()), X, route="numba")


def train(kind, context, hook=False, **options):
    torch.manual_seed(0)
    net, calls = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), []
    with context(), smallops.profile() as profile:
        optimizer = kind(net.parameters(), lr=0.01, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        if hook:
            optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        for step in range(4):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            Categorical(logits=net(X)).log_prob(torch.tensor([0, 2])).sum().backward()
            calls.append(nn.utils.clip_grad_norm_(net.parameters(), 0.5))
            nn.utils.clip_grad_value_(net.parameters(), 0.1)
            optimizer.step()
            schedule.step()
    fast = {name for name, route, _ in profile.calls if route == "numba" and "optim" in name}
    return (net.state_dict(), optimizer.state_dict()["state"], calls), fast


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop"])
def test_optimizers_and_clipping(name, hook):
    kind = getattr(torch.optim, name)
    outcome, fast = train(kind, smallops.accelerate, hook, weight_decay=0.1)
    assert_close(outcome, train(kind, contextlib.nullcontext, hook, weight_decay=0.1)[0])
    assert len(fast) == (3 - hook) * NATIVE


def test_a_subclass_of_an_optimizer_keeps_its_own_ways():
    class Lazy(torch.optim.Adam):
        def _init_group(self, *_):
            return False

    assert_close(train(Lazy, smallops.accelerate)[0], train(Lazy, contextlib.nullcontext)[0])
