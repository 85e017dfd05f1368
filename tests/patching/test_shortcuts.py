"""Which calls skip torch's own Python code under `accelerate`: the usual ones, and none that a guard is for."""

import contextlib
import sys

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Distribution, Normal

import smallops
from tests.support import NATIVE, check_accelerated

X, ROWS = torch.ones(2, 2), torch.tensor([0, 1])


class Subclass(torch.Tensor):
    pass


class Own(nn.Tanh):
    pass


class Guarded(nn.Module):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class Choice(Categorical):
    pass


def changed(module, change):
    change(module)
    return module


def without(name, module):
    return changed(module, lambda _: module._buffers.update({name: module._parameters.pop(name).detach()}))


def shadowed(name, module):
    return changed(module, lambda _: vars(module).update({name: getattr(module, name).detach()}))


def during(context, call):
    with context:
        return call()


@contextlib.contextmanager
def replaced(owner, name):
    original = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: original(*args))
        yield


def nothing(*_):
    return None


def zero_grad(hook=False):
    optimizer = torch.optim.SGD([torch.ones(1)])
    if hook:
        optimizer.register_step_pre_hook(nothing)
    optimizer.zero_grad()


SPECIAL = X.as_subclass(Subclass)
HOOKS = ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")
MODE = torch.overrides.BaseTorchFunctionMode

# For each of torch's functions, a usual call that does not reach it, and then calls that must.
CALLS = {
    nn.Module._wrapped_call_impl: [
        lambda: nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Tanh())(nn.Embedding(2, 2)(ROWS)),
        lambda: during(MODE(), lambda: nn.Tanh()(X)),
        lambda: Own()(X),
        lambda: nn.Tanh()(X, X),
        lambda: nn.Tanh()(SPECIAL),
        lambda: nn.Tanh()(X, other=X),
        *(lambda hook=hook: changed(nn.Tanh(), lambda m: getattr(m, f"register_{hook}")(nothing))(X) for hook in HOOKS),
        *(
            lambda hook=hook: during(
                getattr(nn.modules.module, f"register_module_{hook}")(nothing), lambda: nn.Tanh()(X)
            )
            for hook in HOOKS
        ),
        *(
            lambda name=name: changed(nn.Tanh(), lambda m: setattr(m, name, torch.neg))(X)
            for name in ("forward", "_call_impl", "_compiled_call_impl")
        ),
        lambda: during(replaced(nn.Tanh, "forward"), lambda: nn.Tanh()(X)),
        lambda: during(replaced(nn.Module, "__call__"), lambda: nn.Tanh()(X)),
        *(
            lambda change=change, name=name: change(name, nn.Linear(2, 2))(X)
            for change in (without, shadowed)
            for name in ("weight", "bias")
        ),
        lambda: without("bias", nn.LayerNorm(2))(X),
        lambda: without("weight", nn.Embedding(2, 2))(ROWS),
        lambda: shadowed("weight", nn.Embedding(2, 2))(ROWS),
    ],
    nn.Module.train: [
        lambda: nn.Sequential(nn.Tanh(), nn.Dropout()).eval(),
        lambda: nn.Tanh().train(1),
        lambda: Guarded().train(),
        lambda: during(MODE(), lambda: nn.Tanh().train()),
    ],
    Categorical.__init__: [
        lambda: Categorical(logits=X),
        lambda: Categorical(X, X),
        lambda: Categorical(logits=SPECIAL),
        lambda: Categorical(logits=X[0, 0]),
        lambda: Categorical(logits=X * torch.nan),
        lambda: Choice(logits=X),
    ],
    Categorical.sample: [
        lambda: Categorical(logits=X).sample(),
        lambda: Categorical(logits=X).sample(()),
        lambda: Categorical(logits=X).sample(torch.Size([2])),
        lambda: Categorical(logits=SPECIAL).sample(),
        lambda: Categorical(logits=X[None]).sample(),
    ],
    Categorical.log_prob: [
        lambda: Categorical(logits=X).log_prob(ROWS),
        *(
            lambda value=value: Categorical(logits=X).log_prob(value)
            for value in (ROWS.as_subclass(Subclass), ROWS.float(), ROWS[:1], ROWS + 1)
        ),
    ],
    Normal.__init__: [lambda: Normal(X, X), lambda: Normal(0.0, X), lambda: Normal(X, 1.0), lambda: Normal(X, -X)],
    Distribution._validate_sample: [
        lambda: Normal(X, X).log_prob(X),
        *(lambda value=value: Normal(X, X).log_prob(value) for value in (SPECIAL, X[0], X * torch.nan)),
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
    ("function", "place"),
    [(function, place) for function, calls in CALLS.items() for place in range(len(calls))],
    ids=lambda value: getattr(value, "__qualname__", None),
)
def test_only_the_usual_call_skips_torchs_code(function, place, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    zero_grad()  # the first optimizer imports much
    with smallops.accelerate():
        assert reaches(function, CALLS[function][place]) == (place > 0 or not NATIVE)


def test_a_shortcut_that_the_program_kept():
    with smallops.accelerate():
        train = nn.Module.train
    assert reaches(nn.Module.train, lambda: train(nn.Tanh()))


@pytest.mark.parametrize("call", [lambda x: x.__bool__(1), lambda x: x.__bool__(input=1), lambda x: bool(x.expand(2))])
def test_the_truth_of_anything_but_one_element(call):
    assert isinstance(check_accelerated(call, torch.ones(1), route="torch"), Exception)
