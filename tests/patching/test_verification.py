"""A method of torch's gets a shortcut only if it does what the shortcut does."""

import inspect
import textwrap

import pytest
import torch
from torch import nn

import smallops
from smallops.patching import module_walks, verification
from smallops.patching.switch import SWITCH

pytestmark = pytest.mark.native

EVERY = list(module_walks.SHORTCUTS)


@pytest.fixture(autouse=True)
def _unverified(monkeypatch):
    monkeypatch.setattr(SWITCH, "verifier", verification.Verifier())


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
    assert SWITCH.verifier.verified(EVERY) == EVERY


def test_the_program_notices_no_trial(monkeypatch):
    heard, state = [], torch.get_rng_state()
    hook = nn.modules.module.register_module_forward_hook(lambda *_: heard.append(1))
    on_parameter = nn.modules.module.register_module_parameter_registration_hook(lambda *_: heard.append(2))
    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda _: heard.append(torch.randn(1)))
    with hook, on_parameter, smallops.profile() as profile, torch.inference_mode(), torch.device("meta"):
        assert patched(nn.Module, "parameters")
    assert (heard, profile.routes, torch.get_rng_state().equal(state)) == ([], {}, True)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("train", "module.train(mode)", "module.train(True)"),
        ("train", "self.training = mode", "self.training = mode and self._is_full_backward_hook is None"),
        ("parameters", "recurse=recurse", "recurse=recurse, remove_duplicate=False"),
    ],
)
def test_a_method_that_differs_is_left_alone(release, name, old, new):
    release(nn.Module, name, old, old)
    assert patched(nn.Module, name)
    release(nn.Module, name, old, new)
    assert not patched(nn.Module, name)
