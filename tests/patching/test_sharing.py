"""Modules of one form share their recordings, and a new run keeps the work of the last."""

import copy
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops.autograd import segments
from smallops.fusion.recording import PlanInputs
from tests.fusion.support import recorded, recordings
from tests.fusion.support import replayed as fused_replayed
from tests.patching.support import HOT, Agent, X, heat, replayed

pytestmark = pytest.mark.native


class Settings:
    """CPython makes the dict of such an object only when asked."""

    def __init__(self):
        self.shift = 1


class Counting(Agent):
    def __init__(self):
        super().__init__()
        self.scale, self.calls, self.settings = 2, 0, Settings()
        nn.init.normal_(self.body[0].weight, generator=torch.Generator().manual_seed(id(self) % 1000))

    def forward(self, x):
        self.calls += 1
        return self.body(x).tanh() * self.scale + self.settings.shift


def expected_of(agent):
    return agent.body[2](agent.body[0](X).tanh()).tanh() * agent.scale + agent.settings.shift


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_population_is_recorded_once(mode):
    with smallops.accelerate(), mode():
        heat(functools.partial(Counting(), X))
        with recordings() as made:
            for agent in [Counting() for _ in range(5)]:
                assert_close(heat(functools.partial(agent, X))[-1], expected_of(agent))
                assert replayed(functools.partial(agent, X)) == {"Counting.forward"}
                assert agent.calls == HOT + 1
    assert not made


def test_two_that_take_turns_keep_their_own_gradients():
    agents = Counting(), Counting()
    twins = copy.deepcopy(agents)

    def train(pair):
        heat(lambda: sum(each(X).sum() * factor for factor, each in enumerate(pair, 1)).backward())
        return [weight.grad for each in pair for weight in each.parameters()]

    expected = train(twins)
    with smallops.accelerate():
        assert_close(train(agents), expected, rtol=1e-4, atol=1e-4)
        assert all(replayed(functools.partial(each, X)) for each in agents)


@pytest.mark.parametrize(
    "alter",
    [
        lambda agent: setattr(agent, "scale", 3),
        lambda agent: setattr(agent.settings, "shift", 5),
        lambda agent: agent.body[1].register_forward_hook(lambda *_: torch.zeros(2, 4)),
        lambda agent: setattr(agent.body[1], "forward", torch.relu),
        lambda agent: agent.body.__setitem__(1, nn.ReLU()),
        lambda agent: agent.body[0].weight.data.zero_(),
        lambda agent: agent.double().float().requires_grad_(False),
    ],
)
def test_one_that_differs(alter):
    alter(other := Counting())
    expected = other(X)
    with smallops.accelerate():
        heat(first := functools.partial(Counting(), X))
        assert replayed(first) == {"Counting.forward"}
        del first
        assert_close(heat(functools.partial(other, X)), [expected] * HOT)


def test_a_fused_function_takes_another_module_like_the_first():
    fused, other = recorded(lambda agent: agent.body(X), Counting()), Counting()
    with fused_replayed():
        found = fused(other)
    assert_close(found, other.body(X))


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize("read", [hash, repr, object.__hash__, lambda item: f"{item}", lambda item: item in KNOWN])
def test_an_object_that_is_known_by_its_address(read):
    fused, other = recorded(lambda item: read(item), KNOWN[0]), Settings()
    assert fused(other) == read(other)


KNOWN = [Settings()]


@pytest.mark.parametrize(
    "read",
    [lambda item: SCALES.get(item, 0), lambda item: item in MEMBERS, lambda item: weakref.ref(item) == REFERENCE],
)
def test_an_object_that_is_known_by_a_weak_reference(read):
    fused = recorded(lambda item: X * read(item), KNOWN[0])
    assert not fused(Settings()).any()


SCALES, MEMBERS, REFERENCE = weakref.WeakKeyDictionary({KNOWN[0]: 2}), weakref.WeakSet(KNOWN), weakref.ref(KNOWN[0])


def test_a_child_that_is_a_proxy():
    net, peer = nn.Linear(2, 2), nn.Linear(2, 2)
    net.peer = weakref.proxy(peer)
    with smallops.accelerate():
        assert len(list(net.parameters())) == 4


def test_two_arguments_that_become_one():
    def program(first, second):
        first.shift = 2
        return second.shift

    fused = smallops.fuse(program)
    assert [fused(Settings(), Settings()) for _ in range(4)] == [1] * 4
    assert fused(item := Settings(), item) == 2


def test_a_new_run_makes_no_plan_again(monkeypatch):
    def run():
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((agent := Agent()).parameters(), 0.01)
        heat(lambda: (optimizer.zero_grad(), agent.act(X).sum().backward(), optimizer.step()))
        return replayed(lambda: agent.act(X)), [each.tolist() for each in agent.parameters()]

    with smallops.accelerate():
        first = run()
        for owner, name in ((PlanInputs, "plan"), (segments.Segment, "_plan")):
            monkeypatch.setattr(owner, name, lambda *_: pytest.fail("it is planned again"))
        assert run() == first
    assert first[0] == {"Agent.act"}
