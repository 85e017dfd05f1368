import contextlib

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import smallops
from smallops.autograd import engine, gate
from smallops.dispatch import allowance
from smallops.fusion import budget
from smallops.native.abi import vectorcalls
from smallops.patching import hooks, hot_methods
from smallops.patching.switch import SWITCH
from tests.support import NATIVE

X = torch.linspace(-2, 2, 8).view(2, 4)
HOT = 400  # calls; enough for `accelerate` to give up a method and then record one that it calls
DECLINED = SWITCH.hook_table.declined


@contextlib.contextmanager
def impatient(record=True):
    """`accelerate`, with a new engine, no limit on its allowance, and plans and recordings made after a few calls.

    This is not the policy that ships. Prefer `smallops.accelerate()` and `heat`, or else say why not.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "_WARM_UP", 0)
        for name in ("_MIN_PATIENCE", "_MAX_PATIENCE"):
            patch.setattr(engine, name, 0)
        for name, value in {"_MIN_PERIOD": 1, "_MAX_PERIOD": 1, "_JITTER": 1}.items():
            patch.setattr(hot_methods, name, value)
        patch.setattr(allowance, "START", 1 << 60)
        patch.setattr(budget, "_PATIENCE", 0)
        patch.setattr(hooks, "CALLS_BEFORE_RECORDING", 1)
        patch.setattr(hooks, "_CALLS_BETWEEN_REVIEWS", 8)
        with smallops.accelerate(record=record):
            gate.plan_passes(NATIVE)
            yield


def reasons(profile, name):
    return {reason for each, _, reason in profile.calls if each == name}


def replayed(call):
    """Return the methods that were replayed during a call."""
    with smallops.profile() as profile:
        call()
    return {name for name, _, reason in profile.calls if "one plan" in reason and not name.endswith(".backward")}


def is_hooked(function):
    return vectorcalls.routine_of(function) != vectorcalls.usual_routine()


def if_native(*names):
    return set(names if NATIVE else ())


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))

    def forward(self, x):
        return self.body(x).tanh() * 2

    def act(self, x):
        policy = distributions.Categorical(logits=self(x))
        return policy.log_prob(policy.sample())

    def noisy(self, x):
        print(end="")
        return self(x)


def warm(call, count=40):
    return [call() for _ in range(count)]


def heat(call):
    """Make a call so often that `accelerate` records it."""
    return warm(call, HOT)


def both_ways(make_call, names, count=40, block=impatient):
    """Compare a run with a plain one, and see which methods end up replayed."""
    torch.manual_seed(0)
    expected = warm(make_call(), count), torch.rand(1)
    with block():
        torch.manual_seed(0)
        found = warm(call := make_call(), count), torch.rand(1)
        assert replayed(call) == if_native(*names)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


def training(agent, function):
    def step():
        agent.zero_grad()
        (loss := function(torch.randn(2, 4)).sum()).backward()
        with torch.no_grad():
            [each.sub_(each.grad, alpha=0.01) for each in agent.parameters()]
        return loss.detach()

    return step
