"""A program can recurse as deeply under `accelerate` as without it."""

import functools
import sys

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

import smallops
from smallops.patching import hooks
from tests.patching.support import DECLINED, Agent, X, heat, if_native, replayed
from tests.support import run_python


def at_depth(depth, call):
    return at_depth(depth - 1, call) if depth else call()


def works(call):
    try:
        call()
    except RecursionError:
        return False
    return True


def deepest(call_at):
    """Return the greatest depth at which a call works, as seen from two frames below the caller."""
    low, high = 0, sys.getrecursionlimit()
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if works(functools.partial(call_at, middle)) else (low, middle)
    return low


def always_works(call_at, depth):
    for _ in range(300):  # a generator would be one more frame
        if not works(functools.partial(call_at, depth)):
            return False
    return True


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, depth):
        x = torch.tanh(self.layer(x))
        return self(x, depth - 1) if depth else x

    def unroll(self, x, depth):
        return self.unroll(x, depth - 1) if depth else torch.tanh(x) * 2 + 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(4, 4)


def programs():
    agent, nested, recurrent = Agent(), Nested(), Recurrent()
    adam, sgd = torch.optim.Adam(agent.parameters()), torch.optim.SGD(agent.parameters())
    normal, index = distributions.Normal(X, 1.0), torch.tensor([1, 0])
    agent(X).sum().backward()
    calls = {
        "function": lambda: torch.tanh(X),
        "functional": lambda: functional.softmax(X, -1),
        "operator": lambda: X * X,
        "method": lambda: X.sum(*[0]),
        "index": lambda: X[index],
        "constructor": lambda: torch.FloatTensor([1.0]),
        "module": lambda: agent(X),
        "hot method": lambda: agent.act(X),
        "distribution": lambda: normal.log_prob(X),
        "backward": lambda: agent(X).sum().backward(),
        "adam": adam.step,
        "sgd": sgd.step,
        "clip": lambda: nn.utils.clip_grad_norm_(agent.parameters(), 1.0),
        "zero_grad": sgd.zero_grad,
        "train": agent.train,
        "train with a `__setattr__`": recurrent.train,
        "parameters": lambda: list(agent.parameters()),
        "seed": lambda: torch.manual_seed(0),
    }
    return {
        **{name: functools.partial(at_depth, call=call) for name, call in calls.items()},
        "a module that calls itself": lambda depth: nested(X, depth),
        "a method that calls itself": lambda depth: nested.unroll(X, depth),
    }


def too_deep():
    """Return the programs that fail under `accelerate` at the greatest depth at which they work without it."""
    listed, depths, failed = programs(), {}, []
    for name, call_at in listed.items():
        call_at(0)
        depths[name] = deepest(call_at)
    with smallops.accelerate():
        for name, call_at in listed.items():
            if not always_works(call_at, depths[name]):
                failed.append(name)
    return failed


@pytest.mark.native
def test_the_deepest_recursion_that_works_in_torch_works_from_the_first_call_on():
    assert run_python("from tests.patching.test_recursion import too_deep; print(too_deep())").stdout == "[]\n"


def test_a_method_is_recorded_at_the_greatest_depth_and_the_limit_stays():
    agent = Agent()
    call_at = functools.partial(at_depth, call=lambda: agent.act(X))
    depth, plain_depth = deepest(call_at), deepest(functools.partial(at_depth, call=int))
    with smallops.accelerate():
        assert always_works(call_at, depth)
        assert replayed(lambda: agent.act(X)) == if_native("Agent.act")
        assert deepest(functools.partial(at_depth, call=int)) == plain_depth


def test_a_limit_that_is_set_during_a_backward_pass_holds():
    before, room = sys.getrecursionlimit(), deepest(functools.partial(at_depth, call=int))
    x = X.clone().requires_grad_()
    x.register_hook(lambda _: sys.setrecursionlimit(before + 400))
    try:
        with smallops.accelerate():
            x.sum().backward()
        assert deepest(functools.partial(at_depth, call=int)) == room + 400
    finally:
        sys.setrecursionlimit(before)


@pytest.mark.native
def test_recursion_with_a_raised_limit_takes_no_c_stack():
    program = """
        import sys, smallops
        from tests.patching.support import DECLINED, X, heat, replayed
        from tests.patching.test_recursion import Nested

        sys.setrecursionlimit(2**31 - 1)
        hot, cold = Nested(), Nested()
        for deep in (hot, cold):
            with smallops.accelerate():
                heat(lambda: hot.unroll(X, 0))
                assert replayed(lambda: hot.unroll(X, 0)) == {"Nested.unroll"}
                assert deep.unroll(X, 300_000).allclose(X.tanh() * 2 + 1)
        assert "nest" in DECLINED["Nested.unroll"].reason
    """
    run_python(program)


def test_modules_that_nest_deeply_leave_the_others_their_recordings():
    class Relay(nn.Module):
        def forward(self, x, depth):
            return self.other[0](x, depth - 1) if depth else torch.tanh(x) * 2 + 1

    agent, one, other = Agent(), Relay(), Relay()
    one.other, other.other = [other], [one]
    with smallops.accelerate(), pytest.MonkeyPatch.context() as patch:
        heat(lambda: agent(X))
        patch.setattr(hooks, "CALLS_BEFORE_RECORDING", 1000)  # so that the relays are hooked, but not fused
        heat(lambda: (one(X, 0), other(X, 0)))
        assert one(X, 100).allclose(X.tanh() * 2 + 1)
        assert replayed(lambda: agent(X)) == if_native("Agent.forward")
    assert {name for name, each in DECLINED.items() if each.code == "limit"} >= if_native("Relay.forward")
