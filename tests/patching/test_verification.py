"""A method of torch's gets a shortcut only if it does what the shortcut does."""

import inspect
import textwrap

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import smallops
from smallops.patching import distributions, layers, verification

pytestmark = pytest.mark.native

EVERY = [*layers.FORWARDS, *layers.CALLS, layers.TRAIN, *distributions.SHORTCUTS]


@pytest.fixture(autouse=True)
def _unverified(monkeypatch):
    monkeypatch.setattr(verification, "_verdicts", {})


@pytest.fixture
def release(monkeypatch):
    """Give a function that changes a method's source, as a new release of torch might."""
    originals = {}

    def change(kind, name, old, new):
        method = originals.setdefault((kind, name), getattr(kind, name))
        source = textwrap.dedent(inspect.getsource(method)).replace("super()", f"super({kind.__name__}, self)")
        assert old in source
        exec(source.replace(old, new), method.__globals__, defined := {})
        monkeypatch.setattr(kind, name, defined[name])

    return change


def patched(kind, name):
    before = inspect.getattr_static(kind, name)
    with smallops.accelerate():
        return inspect.getattr_static(kind, name) is not before


def test_this_torch_does_what_every_shortcut_does():
    assert verification.verified(EVERY) == EVERY


def test_the_program_notices_no_trial(monkeypatch):
    heard, state = [], torch.get_rng_state()
    hook = nn.modules.module.register_module_forward_hook(lambda *_: heard.append(1))
    on_parameter = nn.modules.module.register_module_parameter_registration_hook(lambda *_: heard.append(2))
    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda _: heard.append(torch.randn(1)))
    with hook, on_parameter, smallops.profile() as profile, torch.inference_mode(), torch.device("meta"):
        assert patched(nn.Linear, "__call__")
    assert (heard, profile.routes, torch.get_rng_state().equal(state)) == ([], {}, True)


@pytest.mark.parametrize(
    ("kind", "name", "old", "new", "shortcut"),
    [
        (nn.Linear, "forward", "F.linear(input", "F.linear(2 * input", "__call__"),
        (nn.Linear, "forward", "self.bias", "self.bias if self.in_features < 9 else None", "__call__"),
        (nn.Tanh, "forward", "input: Tensor", "input: Tensor, scale=1", "__call__"),
        (nn.ReLU, "forward", "self.inplace", "False", "__call__"),
        (nn.Sequential, "forward", "in self:", "in self[:1]:", "__call__"),
        (nn.Module, "train", "module.train(mode)", "module.train(True)", "train"),
        (Categorical, "__init__", "self._num_events =", "self._cache = None; self._num_events =", "__init__"),
        (Categorical, "sample", "self.probs.", "(1 - self.probs).", "sample"),
        (Categorical, "log_prob", "value.long()", "value.long().clamp(max=1)", "log_prob"),
        (Normal, "__init__", "broadcast_all(loc, scale)", "broadcast_all(loc, scale + 1e-3)", "__init__"),
    ],
)
def test_a_method_that_differs_is_left_alone(release, kind, name, old, new, shortcut):
    release(kind, name, old, old)
    assert patched(kind, shortcut)
    release(kind, name, old, new)
    assert not patched(kind, shortcut)
    assert patched(nn.Sigmoid, "__call__")


@pytest.mark.parametrize("hooks", [{}, {0: print}])  # a global one rules out the trial
def test_a_new_kind_of_hook_leaves_every_layer_alone(release, monkeypatch, hooks):
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", hooks)
    monkeypatch.setattr(nn.Module, "_new_hooks", (), raising=False)
    release(nn.Module, "_call_impl", "or self._forward_hooks", "or self._new_hooks or self._forward_hooks")
    assert not patched(nn.Sigmoid, "__call__")


def test_stricter_validation_is_kept(monkeypatch):
    monkeypatch.setitem(Normal.arg_constraints, "loc", torch.distributions.constraints.interval(-1e30, 1e30))
    assert not patched(Normal, "__init__")


def test_a_forward_that_is_not_python(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", staticmethod(torch.Tensor.tanh))
    assert not patched(nn.Tanh, "__call__")
