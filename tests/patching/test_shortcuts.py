"""Which calls skip torch's own Python code under `accelerate`: the usual ones, and none that a guard is for."""

import contextlib
import sys
import types

import pytest
import torch
from torch import nn

import smallops
from tests.support import NATIVE, check_accelerated


class Guarded(nn.Module):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class Hiding(nn.Module):
    def named_modules(self, *_, **__):
        yield from ()


def with_own(name):
    setattr(module := nn.Linear(2, 2), name, lambda *_, **__: ())
    return module


def with_a_child(child):
    (module := nn.Sequential())._modules["child"] = child
    return module


class Lookalike:
    parameters, named_parameters = nn.Module.parameters, nn.Module.named_parameters
    modules, named_modules, _named_members = nn.Module.modules, nn.Module.named_modules, nn.Module._named_members

    def __init__(self):
        self._modules, self._parameters = {}, {}


def without_children():
    del vars(module := type("Leaf", (nn.Module,), {"_modules": {}})())["_modules"]
    return module


def during(context, call):
    with context:
        return call()


def nothing(*_):
    return None


def zero_grad(hook=False):
    optimizer = torch.optim.SGD([torch.ones(1)])
    if hook:
        optimizer.register_step_pre_hook(nothing)
    optimizer.zero_grad()


MODE = torch.overrides.BaseTorchFunctionMode

# For each of torch's functions, a usual call that does not reach it, and then calls that must.
CALLS = {
    nn.Module.train: [
        lambda: nn.Sequential(nn.Tanh(), nn.Dropout()).eval(),
        lambda: nn.Tanh().train(1),
        lambda: Guarded().train(),
        lambda: during(MODE(), lambda: nn.Tanh().train()),
    ],
    nn.Module.named_parameters: [
        lambda: list(nn.Sequential(nn.Linear(2, 2), None).parameters()),
        lambda: list(nn.Linear(2, 2).parameters(recurse=False)),
        lambda: list(nn.Sequential(Hiding()).parameters()),
        lambda: list(with_own("named_modules").parameters()),
        lambda: list(nn.Sequential(with_own("named_parameters")).parameters()),
        lambda: list(with_a_child(types.SimpleNamespace(named_modules=lambda *_: ())).parameters()),
        lambda: list(with_a_child(Lookalike()).parameters()),
        lambda: list(without_children().parameters()),
        lambda: during(MODE(), lambda: list(nn.Tanh().parameters())),
    ],
    torch.optim.Optimizer.zero_grad.__wrapped__: [zero_grad, lambda: zero_grad(hook=True)],
}


def reaches(function, call):
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code))
    try:
        with contextlib.suppress(TypeError, ValueError):
            call()
    finally:
        sys.setprofile(None)
    return function.__code__ in entered


@pytest.mark.parametrize(
    ("function", "index"),
    [(function, index) for function, calls in CALLS.items() for index in range(len(calls))],
    ids=lambda value: getattr(value, "__qualname__", None),
)
def test_only_the_usual_call_skips_torchs_code(function, index):
    zero_grad()  # the first optimizer imports much
    with smallops.accelerate():
        assert reaches(function, CALLS[function][index]) == (index > 0 or not NATIVE)


def test_a_shortcut_that_the_program_kept():
    with smallops.accelerate():
        train = nn.Module.train
    assert reaches(nn.Module.train, lambda: train(nn.Tanh()))


@pytest.mark.parametrize("call", [lambda x: x.__bool__(1), lambda x: x.__bool__(input=1), lambda x: bool(x.expand(2))])
def test_the_truth_of_anything_but_one_element(call):
    assert isinstance(check_accelerated(call, torch.ones(1), route="torch"), Exception)


def test_parameters_come_once_each_in_torchs_order():
    shared = nn.Linear(2, 2, bias=False)
    net = nn.Sequential(nn.Sequential(shared, nn.LayerNorm(2)), shared, nn.Linear(2, 2))
    net[2].weight, net.own, net[0].parent = shared.weight, nn.Parameter(torch.ones(1)), net
    expected = list(map(id, net.parameters()))
    with smallops.accelerate():
        assert list(map(id, net.parameters())) == expected
