"""A recording is never used once something that it relies on has changed."""

import collections
import copy
import dataclasses
import functools
import gc
import json
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops.fusion import store
from tests.fusion.support import CLOSE, observe, recordings, replayed, settle, warns_once
from tests.support import NATIVE, jit

GAIN = 2.0
SETTINGS = {"shifts": [1.0, 2.0]}
X = torch.linspace(-1, 1, 6).view(2, 3)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def helper(x):
    return x * GAIN + SETTINGS["shifts"][1]


@dataclasses.dataclass(slots=True)
class Options:
    power: int = 2


class Network(nn.Module):
    floor = -5.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1), nn.BatchNorm1d(3), nn.Linear(3, 2))
        self.temperature = 1.0
        self.options = Options()
        self.config = types.SimpleNamespace(offset=0.0)
        self.mask = torch.ones(2)
        self.table = np.array([1.0])
        self.tags = set()
        self.activation = functools.partial(torch.clamp, max=9.0)
        self.unrelated = 0

    @property
    def bias(self):
        return self.config.offset + float(self.table[0]) + len(self.tags)

    def forward(self, x):
        y = helper(self.layers(x) / self.temperature) ** self.options.power * self.mask + self.bias
        return self.activation(y).clamp(min=self.floor)


CHANGES = {
    "weights": lambda net, _: net.layers[0].weight.mul_(2),
    "data": lambda net, _: setattr(net.layers[0].weight, "data", torch.ones(3, 3)),
    "data of another layout": lambda net, _: setattr(net.layers[0].weight, "data", net.layers[0].weight.data.T),
    "shared memory": lambda net, _: net.share_memory().layers[3].bias.add_(1),
    "parameter": lambda net, _: setattr(net.layers[0], "weight", nn.Parameter(torch.ones(3, 3))),
    "no bias": lambda net, _: setattr(net.layers[3], "bias", None),
    "buffer": lambda net, _: setattr(net.layers[2], "running_mean", torch.ones(3)),
    "submodule": lambda net, _: net.layers.__setitem__(1, nn.Tanh()),
    "added module": lambda net, _: net.layers.append(nn.Sigmoid()),
    "deleted module": lambda net, _: net.layers.__delitem__(1),
    "training": lambda net, _: net.train(),
    "number on a module": lambda net, _: setattr(net, "temperature", 2.0),
    "number on a stock module": lambda net, _: setattr(net.layers[2], "eps", 0.5),
    "tensor attribute": lambda net, _: setattr(net, "mask", torch.zeros(2)),
    "slot": lambda net, _: setattr(net.options, "power", 3),
    "through a property": lambda net, _: setattr(net.config, "offset", 1.0),
    "array": lambda net, _: net.table.fill(2),
    "set": lambda net, _: net.tags.add(1),
    "partial": lambda net, _: net.activation.keywords.update(max=0.0),
    "shadowed class attribute": lambda net, _: setattr(net, "floor", 20.0),
    "class attribute": lambda _, patch: patch.setattr(Network, "floor", 20.0),
    "forward": lambda net, _: setattr(net.layers[1], "forward", torch.sin),
    "class": lambda net, _: setattr(net.layers[1], "__class__", nn.Tanh),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 3.0),
    "inside a global": lambda _, patch: patch.setitem(SETTINGS, "shifts", [0.0, 0.0]),
    "helper": lambda _, patch: patch.setitem(globals(), "helper", torch.neg),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_are_noticed(name, monkeypatch):
    torch.manual_seed(0)
    net = Network().eval()
    fused = smallops.fuse(net, strict=True)
    before = settle(fused, X)
    net.unrelated += 1
    with replayed():
        fused(X)
    CHANGES[name](net, monkeypatch)
    for _ in range(2):
        assert_close(fused(X), net(X), **CLOSE)
    with replayed():
        assert_close(fused(X), net(X), **CLOSE)
    assert not before.allclose(net(X))


def test_closures_and_alternating_states():
    scale = 1.0
    net = nn.Dropout(1.0)
    fused = smallops.fuse(lambda x: net(x) * scale + scale, strict=True)
    with recordings() as made:
        for scale, training in [(1.0, True), (2.0, True), (2.0, False)] * 30:
            net.train(training)
            assert_close(fused(X), net(X) * scale + scale)
    assert len(made) == 5 * NATIVE


@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook", "global"])
def test_hooks_run_at_every_call(kind, capsys):
    net = nn.Sequential(nn.Linear(3, 2))
    fused = smallops.fuse(net)
    settle(fused, X)
    register = nn.modules.module.register_module_forward_hook if kind == "global" else getattr(net[0], kind)
    with (
        register(lambda module, *_: print(end="x" * (module is not net))),
        warns_once("compiled-call", "calls `print`"),
    ):
        for _ in range(3):
            fused(X)
    assert capsys.readouterr().out == "xxx"
    with replayed():
        fused(X)


def test_arguments_that_alias_differently():
    weight = torch.ones(4)

    def program(a, b):
        a.add_(b)
        weight.mul_(2)
        return a + b + weight + (a is b)

    def run(function, choose):
        weight.fill_(1)
        memory = torch.arange(8.0)
        try:
            return function(*choose(memory)), memory, weight.clone()
        except RuntimeError as error:
            return torch.tensor(len(str(error)))

    choices = [
        lambda m: (m[:4], m[4:]),
        lambda m: (same := m[:4], same),
        lambda m: (m[:4], m[:4]),
        lambda m: (m[:4], m[1:5]),
        lambda m: (weight, m[:4]),
        lambda m: (m[:4], weight),
    ]
    for first in choices:
        fused = smallops.fuse(program, strict=True)
        for choose in (first, *choices):
            assert_close(run(fused, choose), run(program, choose))


def with_epsilon(x, epsilon, steps=0):
    chance = max(0.05, 1 - epsilon * 2)
    noisy = (
        torch.lerp(x, x.clamp(-epsilon, 0.9), epsilon) * (1 - epsilon) + torch.full((3,), chance) + epsilon / (x + 2)
    )
    return noisy.cosh().sub_(steps % 7, alpha=epsilon) + torch.tensor(epsilon), steps + 1, x.add(epsilon).lgamma()


@pytest.mark.parametrize("kind", [float, np.float64, np.float32])
def test_a_number_that_changes_is_neither_frozen_nor_recorded_again(kind):
    program = (
        with_epsilon if kind is float else lambda x, epsilon, steps: (x * (1 - epsilon)).clamp(max=epsilon) + steps
    )
    fused = smallops.fuse(program, strict=True)
    with recordings() as made:
        for step in range(200):
            epsilon = kind(0.99**step * 0.8)
            assert_close(fused(X, epsilon, steps=step), program(X, epsilon, steps=step), **CLOSE)
    assert len(made) <= 5  # frozen, twice with symbolic numbers, and twice more when `max` chooses the other way


def test_numbers_that_happen_to_be_equal_are_told_apart():
    def program(x, low):
        return x.clamp(low, 0.5) + nn.functional.dropout(x, low, training=False)

    fused = smallops.fuse(program, strict=True)
    for low in (0.1, 0.5, 0.2, 0.3):
        assert_close(fused(X, low), program(X, low))


@pytest.mark.parametrize(
    "program",
    [
        lambda x, n: x * len(str(n)),
        lambda x, n: x.repeat(9, 1)[:, n % 3] + x.roll(n).sum(),
        lambda x, n: x + len(range(n)),
    ],
)
def test_a_changing_number_that_is_used_as_a_plain_value(program):
    fused = smallops.fuse(program)
    with warns_once("keeps-changing", "plain Python value") as caught, recordings() as made:
        for n in range(100):
            assert_close(fused(X, n), program(X, n))
    assert len(made) < 12
    assert all(each.lineno == program.__code__.co_firstlineno for each in caught)


def test_no_symbolic_number_is_left_behind():
    holder = types.SimpleNamespace(last=None)
    history = []

    def program(x, rate):
        holder.last = rate * 2
        history.append(rate)
        return x * rate

    fused = smallops.fuse(program)
    for rate in (1.0, 2.0, 3.0, 4.0):
        fused(X, rate)
        assert {type(each) for each in (holder.last, *history)} == {float}


def test_a_symbolic_number_that_is_stored_only_now_and_then():
    @dataclasses.dataclass(slots=True)
    class Box:
        value: float

    log, recent, boxes = [], collections.deque(), []

    def program(x, rate):
        if rate > 5:
            log.append((rate, (rate * 2,)))
            recent.append(rate)
            boxes.append(Box(rate))
        return x * rate

    fused = smallops.fuse(program)
    for rate in (1.0, 2.0, 6.0, 3.0, 7.0):
        assert fused(X, rate).equal(X * rate)
    assert json.dumps([log, list(recent)]) == "[[[6.0, [12.0]], [7.0, [14.0]]], [6.0, 7.0]]"
    first, second = (box.value for box in boxes)
    assert (first, second, type(first), type(second)) == (6, 7, float, float)


@pytest.mark.parametrize(
    "use",
    [
        lambda n: n if type(n) is float else 0,
        lambda n: len(json.dumps(n)),
        lambda n: copy.deepcopy({"n": n})["n"],
        lambda n: copy.copy(n),
        lambda n: (n * 8).is_integer() + len(n.hex()) + hasattr(n, "value") + isinstance(n, torch.SymFloat),
        lambda n: pow(2, round(n * 40), 7) + len(collections.deque(range(20), round(n * 40))),
        lambda n: float(type("Rate", (), {"__float__": lambda _: n})()),
        "scripted",
    ],
)
def test_code_that_could_tell_a_symbolic_number_from_a_number(use):
    if use == "scripted":
        use = jit().CompilationUnit("def double(n: float) -> float:\n    return 2 * n\n").double
    fused = smallops.fuse(lambda x, n: x * use(n), strict=True)
    for n in (0.1, 0.25, 0.125):
        assert fused(X, n).equal(X * use(n))


def test_a_variable_that_keeps_changing():
    name = ""
    fused = smallops.fuse(lambda x: x + len(name))
    with warns_once("keeps-changing", "`name` keeps changing"), recordings() as made:
        for name in map(str, range(300)):
            assert fused(X).equal(X + len(name))
    assert len(made) <= 3


def test_ever_new_shapes_are_not_each_recorded():
    fused = smallops.fuse(lambda x: x.roll(1).sum())  # whose size is not followed
    with warns_once("keeps-changing", "keep changing in shape"), recordings() as made:
        assert [fused(torch.ones(n)).item() for n in range(1, 300)] == list(range(1, 300))
    assert len(made) <= 3


def test_thresholds_and_grad_mode_are_followed():
    net = nn.Linear(3, 2)
    fused = smallops.fuse(net, strict=True)
    fused(X)
    with smallops.thresholds.override(numba=0):
        assert [step.route for step in smallops.explain(fused, X).steps] == ["torch"] * NATIVE
    with torch.enable_grad():
        assert all(fused(X).grad_fn for _ in range(3))
    net.requires_grad_(False)
    with torch.enable_grad():
        settle(fused, X)
        with replayed():
            assert not fused(X).requires_grad


def test_intermediates_are_freed_while_it_records():
    references = []

    def program(x):
        for _ in range(3):
            references.append(weakref.ref(x := x.view(-1)[:]))
        return sum(each() is not None for each in references)

    assert smallops.fuse(lambda x: program(x + 1))(X) == 1


def test_a_fused_function_can_be_collected():
    net = nn.Linear(3, 2)
    fused = smallops.fuse(net)
    weight = weakref.ref(net.weight)
    x = torch.ones(3)
    argument = weakref.ref(x)
    fused(x), fused(x)
    del x
    gc.collect()
    assert argument() is None
    del net, fused
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("program", "numbers"),
    [
        (lambda _, n: torch.full((n,), 1), (3, 1, 2)),
        (lambda x, n: x.new_full((n,), 2), (3, 2, 5)),
        (lambda x, n: torch.empty_like(x).normal_(1.0, n), (2.0, 1.0, 0.5)),
        (lambda x, n: torch.empty_like(x).uniform_(1.0, n), (2.0, 1.0, 5.0)),
        (lambda x, n: torch.rsub(x, 1, alpha=n), (2, 1, 5)),
    ],
)
def test_a_number_is_not_mistaken_for_an_equal_constant(program, numbers):
    fused = smallops.fuse(program, strict=True)
    for n in numbers:
        assert_close(observe(fused, (X, n), {}, 0), observe(program, (X, n), {}, 0))


def test_writes_to_arguments_that_were_views_of_one_tensor():
    fused = smallops.fuse(lambda a, b: (a.add_(1), b.mul_(2).neg_()), strict=True)
    whole = torch.ones(8)
    settle(fused, whole[:4], whole[4:])
    with replayed():
        fused(whole[:4], whole[4:])
        fused(a := torch.ones(4), b := torch.ones(4))
    assert (whole._version, a._version, b._version) == (9, 1, 2)


@pytest.mark.native
def test_a_function_keeps_only_its_latest_recordings(monkeypatch):
    monkeypatch.setattr(store, "MAX_RECORDINGS", 3)
    fused = smallops.fuse(lambda x: x + 1, strict=True)
    for rank in range(1, 6):
        settle(fused, torch.ones([2] * rank))
    assert len(fused.__smallops__.store.plans) == 3
    with replayed():
        fused(torch.ones([2] * 5))
