"""The methods that `accelerate` records by itself."""

import copy
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import smallops
from smallops.fusion import budget
from smallops.native.abi import vectorcalls
from smallops.native.runtime.hooks import MAX_NESTING
from smallops.patching import hooks
from smallops.patching.switch import SWITCH
from tests.patching.support import (
    DECLINED,
    HOT,
    Agent,
    X,
    both_ways,
    heat,
    if_native,
    impatient,
    is_hooked,
    replayed,
    training,
    warm,
)
from tests.patching.test_whole_calls import CHANGES
from tests.support import NATIVE, run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::DeprecationWarning")


def check_recorded(make_call, names, count=150):
    """The usual count is enough if no method is given up first. In a longer training run, rounding errors grow."""
    both_ways(make_call, names, count, smallops.accelerate)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda agent, x: agent(x), "forward"),
        (lambda agent, x: agent.forward(x), "forward"),
        (lambda agent, x: agent.act(x), "act"),
        (lambda agent, x: agent.act(x=x), "act"),
        (lambda agent, x: agent.act(*[x]), "act"),
        (lambda agent, x: agent.noisy(x), "forward"),
    ],
)
def test_the_outermost_that_can_be_is_recorded(call, name):
    def make_call():
        agent = Agent()
        return training(agent, lambda x: call(agent, x))

    check_recorded(make_call, [f"Agent.{name}"], HOT if name == "forward" else 150)


@pytest.mark.native
def test_a_bound_method_that_the_program_holds():
    act = Agent().act
    with smallops.accelerate():
        heat(lambda: act(X))
        # Python 3.11 runs it within its own loop, so there only what it calls is recorded.
        assert ("Agent.act" if sys.version_info >= (3, 12) else "Agent.forward") in replayed(lambda: act(X))


@pytest.mark.native
def test_subclasses_and_super():
    class Louder(Agent):
        def act(self, x):
            return super().act(x) * 2

    def make_call():
        agent, louder, later = Agent(), Louder(), []

        def call():
            later[:] = later or [type("Later", (Agent,), {})()]
            return agent.act(X), louder.act(X), later[0].act(X)

        return call

    check_recorded(make_call, ["Agent.act", "Louder.act", "Later.act"], HOT)


@pytest.mark.native
def test_replays_go_on_after_a_getattr_is_assigned(monkeypatch):
    agent = Agent()
    with smallops.accelerate():
        heat(lambda: agent.act(X))
        monkeypatch.setattr(Agent, "__getattr__", nn.Module.__getattr__, raising=False)
        heat(lambda: agent.act(X))
        assert replayed(lambda: agent.act(X)) == {"Agent.act"}


@pytest.mark.native
def test_a_constructor_is_replayed_where_python_has_specialised_its_call():
    def call():
        return distributions.Normal(X, X.exp())

    warm(call)
    with smallops.accelerate():
        heat(call)
        assert replayed(call) == {"Normal.__init__"}


def test_code_that_is_replaced_in_place_takes_effect():
    class Edited(Agent):
        def scale(self, x):
            return torch.tanh(x) * 2

    agent = Edited()
    with smallops.accelerate():
        heat(lambda: agent.scale(X))
        assert replayed(lambda: agent.scale(X)) == if_native("Edited.scale")
        Edited.scale.__code__ = (lambda self, x: torch.tanh(x) * 3).__code__
        assert_close(heat(lambda: agent.scale(X)), [X.tanh() * 3] * HOT)


def test_dropout_is_recorded():
    def make_call():
        agent = Agent()
        agent.body.insert(1, nn.Dropout())
        return training(agent, agent)

    check_recorded(make_call, ["Agent.forward"])


def test_a_layers_setting_may_be_a_buffer():
    layer = nn.LeakyReLU(nn.Buffer(torch.tensor(0.1)))
    with smallops.accelerate():
        heat(lambda: assert_close(layer(X), X.where(X > 0, X / 10)))
        assert replayed(lambda: layer(X)) == if_native("LeakyReLU.forward")
        layer.negative_slope.fill_(0.5)
        heat(lambda: assert_close(layer(X), X.where(X > 0, X / 2)))


def test_a_method_is_recorded_only_once_it_is_hot():
    agent = Agent()
    with smallops.accelerate():
        warm(lambda: agent.act(X), 20)
        assert not replayed(lambda: agent.act(X))
        warm(lambda: agent.act(X), 100)
        assert replayed(lambda: agent.act(X)) == if_native("Agent.act")
        with smallops.accelerate(record=False):
            assert not replayed(lambda: warm(lambda: agent.act(X), 200))
            assert not is_hooked(Agent.act)


def test_record_must_be_a_bool():
    with pytest.raises(TypeError, match="record must be a bool"):
        smallops.accelerate(record="no")


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_the_recording_is_seen(change, monkeypatch):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with smallops.accelerate():
        before = heat(lambda: net(X))[-1]
        assert replayed(lambda: net(X)) == if_native("Sequential.forward")
        CHANGES[change](net, monkeypatch)
        after = heat(lambda: net(X))
    assert_close(after, heat(lambda: net(X)))
    assert not after[0].equal(before)


class Counting(Agent):
    def forward(self, x):
        self.count.add_(1)
        return self.body(x) * self.count


class Learning(Agent):
    def forward(self, x):
        self.body(x).sum().backward()
        return self.body[0].bias.grad.clone()


@pytest.mark.parametrize("kind", [Counting, Learning])
def test_what_a_replay_would_change_is_left_to_the_layers_within(kind):
    def make_call():
        agent = kind()
        agent.register_buffer("count", torch.zeros(()))
        return lambda: agent(X)

    check_recorded(make_call, ["Sequential.forward"], HOT)


def test_each_module_of_a_class_has_its_own():
    def make_call():
        first = Agent()
        second, third = copy.deepcopy(first), copy.copy(first)
        nn.init.ones_(second.body[0].bias)
        vars(third)["body"] = torch.neg
        return lambda: (first(X), second(X), third(X))

    check_recorded(make_call, ["Agent.forward"])


def test_a_method_that_returns_views_of_one_tensor():
    class Splitting(Agent):
        def forward(self, x):
            return self.body(x).split([1, 2], 1)

    def make_call():
        agent = Splitting()
        return lambda: agent(X)

    check_recorded(make_call, ["Splitting.forward"])


@pytest.mark.native
def test_only_a_method_that_keeps_needing_torchs_nodes_gets_them():
    agent, other, x = Agent(), type("Other", (Agent,), {})(), X.clone().requires_grad_()
    with smallops.accelerate():
        heat(lambda: (agent(x), other(x)))
        torch.autograd.grad(agent(x).sum(), x, create_graph=True)
        assert type(heat(lambda: agent(x))[-1].grad_fn).__name__ == "FusedBackward"
        warm(lambda: torch.autograd.grad(agent(x).sum(), x, create_graph=True), HOT)
        assert [type(each(x).grad_fn).__name__ for each in (agent, other)] == ["MulBackward0", "FusedBackward"]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: distributions.Categorical(x.softmax(-1)),
        lambda x: distributions.Categorical(logits=x),
        lambda x: distributions.Normal(x, x.exp()),
        lambda x: distributions.Normal(x, 0.5),
        lambda x: distributions.Bernoulli(logits=x),
        lambda x: distributions.Beta(x.exp(), x.exp()),
        lambda x: distributions.Independent(distributions.Normal(x, x.exp()), 1),
    ],
)
def test_distributions_outside_any_module(make):
    def call():
        (x := torch.randn(2, 3).requires_grad_()).grad = None
        policy = make(x)
        action = policy.sample()
        (policy.log_prob(action).sum() + policy.entropy().sum()).backward()
        return action, x.grad, {name: each for name, each in vars(policy).items() if torch.is_tensor(each)}

    torch.manual_seed(0)
    expected = warm(call, 200)
    with smallops.accelerate():
        torch.manual_seed(0)
        assert_close(warm(call, 200), expected, rtol=1e-4, atol=1e-5)
        assert bool(replayed(call)) == bool(if_native(""))


def test_an_invalid_distribution_gets_torchs_error():
    with smallops.accelerate():
        heat(valid := lambda: distributions.Categorical(torch.ones(3)).log_prob(torch.tensor(1)))
        assert replayed(valid) == if_native("Categorical.__init__", "Categorical.log_prob")
        with pytest.raises(ValueError, match="Expected parameter probs"):
            distributions.Categorical(torch.tensor([1.0, -2.0, 4.0]))
        with pytest.raises(ValueError, match="within the support"):
            distributions.Categorical(torch.ones(3)).log_prob(torch.tensor(3))


@pytest.mark.native
def test_a_method_that_is_given_up_is_unhooked():
    agent = Agent()
    with smallops.accelerate():
        hooked = heat(lambda: (agent.noisy(X), is_hooked(Agent.noisy))[1])
    assert (any(hooked), hooked[-1]) == (True, False)
    assert "print" in DECLINED.pop("Agent.noisy").reason


@pytest.mark.native
def test_checking_covers_functions_and_recordings():
    program = """
        import smallops, torch
        from smallops.dispatch import checking
        from tests.patching.support import Agent, X, training, warm
        names, compare = set(), checking.beside_torch
        checking.beside_torch = lambda name, *args: names.add(name) or compare(name, *args)
        with smallops.accelerate():
            warm(training(agent := Agent(), lambda x: agent.act(torch.neg(x))), 100)
        assert names >= {"torch.neg", "Agent.act", "backward"}, names
    """
    run_python(program, SMALLOPS_CHECK="1")


def test_hooking_methods_does_not_spend_a_fused_functions_budget():
    agent = Agent()
    fused = smallops.fuse(lambda x: agent(x) + 1)
    for _ in range(12):
        with smallops.accelerate():
            warm(lambda: (agent(X), fused(X)), 40)
            assert is_hooked(Agent.__call__) == NATIVE
    warm(lambda: fused(X), 3)
    assert replayed(lambda: fused(X)) == if_native("fuse(<lambda>)")


@pytest.mark.parametrize("seed_first", [True, False])
def test_two_seeded_runs_in_one_process_give_the_same_bits(seed_first):
    def run():
        agent = copy.deepcopy(original)
        torch.manual_seed(1) if seed_first else None
        optimizer = torch.optim.Adam(agent.parameters())
        None if seed_first else torch.manual_seed(1)
        for _ in range(120):
            optimizer.zero_grad()
            policy = distributions.Normal(agent(torch.randn(5, 4)), 0.5)
            policy.log_prob(policy.sample()).tanh().mean().backward()
            optimizer.step()
        return agent.state_dict()

    original = Agent()
    with smallops.accelerate():
        assert_close(run(), run(), rtol=0, atol=0)


def swapping_a_weight(net, x):
    weight, full = net[2].weight, net[2].weight.data
    weight.data = full.sign()
    y = net(x)
    weight.data = full
    y.sum().backward()


def swapping_what_torch_saves_whole(net, x):
    y = net(x)
    x.data = torch.ones(2, 4)
    y.sum().backward()


def writing_to_the_result(net, x):
    (y := net(x)).data.clamp_(0.1, 0.3)
    y.log().sum().backward()


def going_back_in_parts(net, x):
    y = net(x).sum()
    y.backward(inputs=list(net[2].parameters()), retain_graph=True)
    net[0].bias.grad = torch.autograd.grad(y, net[0].bias)[0]


@pytest.mark.parametrize(
    "step", [swapping_a_weight, swapping_what_torch_saves_whole, writing_to_the_result, going_back_in_parts]
)
def test_what_happens_between_the_two_directions(step):
    def make_call():
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0))

        def call():
            net.zero_grad()
            step(net, torch.randn(2, 4))
            return [each.grad for each in net.parameters()]

        return call

    check_recorded(make_call, [] if step is going_back_in_parts else ["Sequential.forward"], HOT)


def test_a_static_method_stays_one():
    class WithLoss(Agent):
        @staticmethod
        def loss(net, x):
            return torch.tanh(net(x)).sum()

    check_recorded(lambda: functools.partial(lambda agent: agent.loss(agent, X), WithLoss()), ["WithLoss.forward"])


@pytest.mark.native
def test_a_method_that_keeps_raising_is_given_up():
    def fail():
        with pytest.raises(ValueError, match="logits"):
            agent.act(X * torch.nan)
        return is_hooked(Agent.act)

    agent = Agent()
    with smallops.accelerate():
        hooked = heat(fail)
    assert (any(hooked), hooked[-1]) == (True, False)


def test_a_class_that_cannot_be_changed_is_recorded_too():
    class Frozen(type):
        def __setattr__(cls, name, value):
            raise TypeError(name)

    check_recorded(lambda: functools.partial(Frozen("Fixed", (Agent,), {})(), X), ["Fixed.forward"])


@pytest.mark.native
def test_many_threads_within_one_method_are_not_taken_for_deep_nesting():
    class Waiting(Agent):
        def pause(self, x, barrier=None):
            return barrier.wait(60) if barrier else torch.tanh(x) * 2

    agent, barrier = Waiting(), threading.Barrier(MAX_NESTING + 10)
    with smallops.accelerate(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(hooks, "CALLS_BEFORE_RECORDING", 200)  # so that the threads find it hooked, but not yet fused
        warm(lambda: agent.pause(X))
        assert is_hooked(Waiting.pause)
        with ThreadPoolExecutor(barrier.parties) as pool:
            assert len(set(pool.map(lambda _: agent.pause(X, barrier), range(barrier.parties)))) == barrier.parties
        warm(lambda: agent.pause(X), 200)
        assert replayed(lambda: agent.pause(X)) == {"Waiting.pause"}


@torch.no_grad()
def test_threads_call_a_method_while_its_hook_comes_and_goes():
    def work(_):
        with torch.no_grad():
            return all(each.allclose(expected, atol=1e-6) for each in warm(lambda: agent.forward(X), 3000))

    agent = Agent()
    expected = agent(X)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(work, each) for each in range(3)]
        while not all(each.done() for each in futures):
            with impatient():  # so that it is hooked, recorded and unhooked as often as can be
                warm(lambda: agent.forward(X), 20)
    assert all(each.result() for each in futures)


@pytest.mark.native
@pytest.mark.parametrize(("last", "runs"), [(torch.tanh, 1), (torch.fliplr, 2)])
def test_a_first_run_is_enough_only_if_each_function_is_known(last, runs):
    class Ending(Agent):
        def forward(self, x):
            return last(super().forward(x))

    agent = Ending()
    with smallops.accelerate(), torch.no_grad(), smallops.profile() as profile:
        heat(lambda: agent(X))
    calls = [(reason, count) for (name, _, reason), count in profile.calls.items() if name.startswith("Ending")]
    assert sum(count for reason, count in calls if "one plan" in reason) > 20
    assert sum(count for reason, count in calls if "recorded" in reason) == runs, calls


@pytest.mark.native
def test_a_hook_whose_function_has_died_reads_no_routine(monkeypatch):
    hook, read = hooks.Hook(SWITCH.hook_table, lambda: None, goes_by_class=False, was_inlined=False), []
    monkeypatch.setattr(vectorcalls, "routine_of", read.append)
    hook.give_up([])
    assert not read


def test_a_method_that_has_met_one_size_does_not_wait_for_another(monkeypatch):
    monkeypatch.setattr(budget, "_MAX_WAITS", 1000)
    check_recorded(lambda: functools.partial(torch.no_grad()(Agent()), X), ["Agent.forward"])


def test_a_method_stops_waiting_for_a_size_that_differs_in_just_one_place():
    with smallops.accelerate(), torch.no_grad():
        agent = Agent()
        for rank in range(5):
            warm(call := functools.partial(agent, torch.ones(*[2] * rank, 4)), HOT)
        assert replayed(call) == if_native("Agent.forward")
