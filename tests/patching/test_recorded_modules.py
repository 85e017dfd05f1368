"""A module whose methods have been recorded looks, copies, compiles and is freed like any other."""

import contextlib
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops.system.interruptions import collector_paused
from tests.patching.support import Agent, X, heat, if_native, is_hooked, replayed, training, warm
from tests.patching.test_coexistence import TOOLS
from tests.support import NATIVE, run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::DeprecationWarning")


def test_no_argument_or_replaced_layer_is_kept_alive():
    with smallops.accelerate():
        agent, x = Agent(), X.clone()
        heat(training(agent, lambda _: agent.act(x)))  # noqa: F821
        assert replayed(lambda: agent.act(x)) == if_native("Agent.act")  # noqa: F821
        argument = weakref.ref(x)
        del x
        gc.collect()
        assert argument() is None

        replaced, agent.body = weakref.ref(agent.body), nn.Linear(4, 3)
        heat(lambda: agent.act(X))
        gc.collect()
        assert replaced() is None


def test_no_model_or_class_is_kept_alive():
    class Local(Agent):
        pass

    with smallops.accelerate():
        agent = Local()
        heat(training(agent, lambda x: agent.act(x)))  # noqa: F821
        (logged := agent.act(X).sum()).backward()
        assert replayed(lambda: agent.act(X)) == if_native("Local.act")  # noqa: F821
        others = weakref.ref(agent), weakref.ref(agent.body), weakref.ref(Local)
        del agent, Local
        gc.collect(), gc.collect()
        assert [each() for each in others] == [None] * 3
        assert logged.grad_fn


def test_a_dropped_agent_is_freed_at_once():
    with smallops.accelerate(), collector_paused():
        agent = Agent()
        heat(lambda: agent.act(X))  # noqa: F821
        assert replayed(lambda: agent.act(X)) == if_native("Agent.act")  # noqa: F821
        dropped = weakref.ref(agent), weakref.ref(agent.body[0].weight)
        del agent
        assert [each() for each in dropped] == [None, None]


@pytest.mark.native
def test_a_hook_holds_no_module_class_or_function():
    class Local(Agent):
        def act(self, x):
            return super().act(x)

    with smallops.accelerate(), collector_paused():
        agent = Local()
        warm(lambda: agent.act(X))  # too few calls for a recording  # noqa: F821
        assert is_hooked(Local.act)
        module, others = weakref.ref(agent), [weakref.ref(Local), weakref.ref(Local.act)]
        del agent, Local
        assert module() is None
        gc.collect()
        assert [each() for each in others] == [None, None]


@pytest.mark.native
def test_the_module_and_its_class_look_as_they_did():
    def looks():
        method = agent.act
        of_class = dict(vars(Agent)), dict(vars(Agent.act))
        return of_class, set(vars(agent)), pickle.dumps(agent.body[1]), method, method.__func__, method.__self__

    agent = Agent()
    size, before = len(pickle.dumps(agent)), looks()
    with smallops.accelerate():
        heat(lambda: (agent.act(X), agent(X)))
        assert replayed(lambda: (agent.act(X), agent(X))) == if_native("Agent.act", "Agent.forward")
        assert (looks(), len(pickle.dumps(agent))) == (before, size)
        assert weakref.WeakMethod(agent.act)() == agent.act
        assert_close(pickle.loads(pickle.dumps(agent.act)).__self__(X), copy.deepcopy(agent)(X))
        kept = agent.act
    assert not any(map(is_hooked, (Agent.act, Agent.__call__)))
    assert kept(X).shape == (2,)


def test_a_saved_model_loads_with_weights_only():
    agent, file = Agent(), io.BytesIO()
    with smallops.accelerate():
        heat(lambda: agent(X))
        assert replayed(lambda: agent(X)) == if_native("Agent.forward")
        torch.save(agent, file)
    file.seek(0)
    with torch.serialization.safe_globals([Agent, nn.Sequential, nn.Linear, nn.Tanh, set]):
        assert_close(torch.load(file, weights_only=True)(X), agent(X))


@pytest.mark.native
def test_replays_go_on_after_something_is_compiled():
    agent = Agent()
    with smallops.accelerate():
        heat(lambda: agent(X))
        compiled = torch.compile(lambda x: agent.noisy(x) + 1, backend="eager")
        assert not replayed(lambda: compiled(X))
        assert replayed(lambda: agent(X)) == {"Agent.forward"}


@pytest.mark.native
def test_a_scripts_model_goes_through_cloudpickle_without_smallops(tmp_path):
    pytest.importorskip("cloudpickle")
    saving = f"""
        import cloudpickle, smallops, torch
        from tests.patching.support import heat, replayed
        class Net(torch.nn.Module):
            def forward(self, x): return torch.tanh(x) + 1
            def twice(self, x): return torch.tanh(x) * 2
        net, x = Net(), torch.zeros(1)
        with smallops.accelerate():
            names = heat(lambda: replayed(lambda: (net(x), net.twice(x))))[-1]
            assert names == {{"Net.forward", "Net.twice"}}
            open({str(tmp_path / "net")!r}, "wb").write(cloudpickle.dumps(net))
    """
    loading = f"""
        import pickle, sys, torch
        sys.modules["smallops"] = None
        net = pickle.load(open({str(tmp_path / "net")!r}, "rb"))
        assert (net(torch.zeros(1)), net.twice(torch.zeros(1))) == (1, 0)
    """
    run_python(saving), run_python(loading)


@pytest.mark.parametrize("tool", TOOLS)
@torch.no_grad()
def test_compilers_and_transforms_take_a_recorded_module(tool):
    def program(context):
        torch.compiler.reset()
        with context():
            agent = Agent()
            heat(lambda: (agent(X), agent.forward(X), agent.body(X)))
            assert bool(replayed(lambda: agent(X))) == (NATIVE and context is smallops.accelerate)
            made = TOOLS[tool](agent)
            return made(X * 2), [str(node.target) for node in made.graph.nodes] if "fx" in tool else None

    (result, graph), (expected, expected_graph) = program(smallops.accelerate), program(contextlib.nullcontext)
    assert_close(result, expected)
    assert graph == expected_graph


def test_a_fused_function_takes_a_recorded_module():
    agent = Agent()
    fused = smallops.fuse(lambda x: agent(x) + 1, strict=True)
    with smallops.accelerate():
        kept = heat(lambda: (agent(X), agent.__call__))[-1][1]
        assert replayed(lambda: agent(X)) == if_native("Agent.forward")
        assert_close(warm(lambda: fused(X), 3)[-1], kept(X) + 1)
        through_it = smallops.fuse(lambda x: kept(x), strict=True)
        warm(lambda: through_it(X), 3)
        agent.body[1] = nn.Sigmoid()
        assert_close(through_it(X), agent.body(X).tanh() * 2)
        warm(lambda: fused(X), 3)
        assert replayed(lambda: fused(X)) == if_native("fuse(<lambda>)")
