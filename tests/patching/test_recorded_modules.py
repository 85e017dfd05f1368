"""A module whose methods have been recorded looks, copies, compiles and is freed like any other."""

import contextlib
import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from tests.patching.support import Agent, X, if_native, impatient, replayed, training, warm
from tests.patching.test_coexistence import TOOLS
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::DeprecationWarning")


def test_no_model_tensor_or_class_is_kept_alive():
    class Local(Agent):
        pass

    with impatient():
        agent, x = Local(), X.clone()
        warm(training(agent, lambda _: agent.act(x)))  # noqa: F821
        (logged := agent.act(X).sum()).backward()
        assert replayed(lambda: agent.act(x)) == if_native("Local.act")  # noqa: F821
        argument = weakref.ref(x)
        del x
        gc.collect()
        assert argument() is None

        replaced, agent.body = weakref.ref(agent.body), nn.Linear(4, 3)
        warm(lambda: agent.act(X))  # noqa: F821
        gc.collect()
        assert replaced() is None

        others = weakref.ref(agent), weakref.ref(agent.body.weight), weakref.ref(Local)
        del agent, Local
        gc.collect(), gc.collect()
        assert [each() for each in others] == [None] * 3
        assert logged.grad_fn


def test_the_module_and_its_class_look_as_they_did():
    agent, members = Agent(), dict(vars(Agent))
    names, saved, signature, bound = set(vars(agent)), pickle.dumps(agent), inspect.signature(agent.act), agent.act
    with impatient():
        warm(lambda: (agent.act(X), agent(X)))
        assert (set(vars(agent)), Agent.act, Agent.__call__) == (names, members["act"], nn.Module.__call__)
        assert (agent.act.__name__, inspect.signature(agent.act), agent.act) == ("act", signature, bound)
        assert b"smallops" not in pickle.dumps(agent)
        assert_close(pickle.loads(pickle.dumps(agent.act)).__self__(X), copy.deepcopy(agent)(X))
        kept = agent.act
    assert (dict(vars(Agent)), "__call__" in vars(nn.Sequential), len(pickle.dumps(agent))) == (
        members,
        False,
        len(saved),
    )
    assert kept(X).shape == (2,)


@pytest.mark.native
def test_a_scripts_model_goes_through_cloudpickle_without_smallops(tmp_path):
    pytest.importorskip("cloudpickle")
    saving = f"""
        import cloudpickle, torch
        from tests.patching.support import impatient, replayed
        class Net(torch.nn.Module):
            def forward(self, x): return torch.tanh(x) + 1
            def twice(self, x): return torch.tanh(x) * 2
        net, x = Net(), torch.zeros(1)
        with impatient():
            for _ in range(40): names = replayed(lambda: (net(x), net.twice(x)))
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
            warm(lambda: (agent(X), agent.forward(X), agent.body(X)))
            made = TOOLS[tool](agent)
            return made(X * 2), [str(node.target) for node in made.graph.nodes] if "fx" in tool else None

    (result, graph), (expected, expected_graph) = program(impatient), program(contextlib.nullcontext)
    assert_close(result, expected)
    assert graph == expected_graph


def test_a_fused_function_takes_a_recorded_module():
    agent = Agent()
    fused = smallops.fuse(lambda x: agent(x) + 1, strict=True)
    with impatient():
        kept = warm(lambda: (agent(X), agent.__call__))[-1][1]
        assert_close(warm(lambda: fused(X), 3)[-1], kept(X) + 1)
        through_it = smallops.fuse(lambda x: kept(x), strict=True)
        warm(lambda: through_it(X), 3)
        agent.body[1] = nn.Sigmoid()
        assert_close(through_it(X), agent.body(X).tanh() * 2)
        warm(lambda: fused(X), 3)
        assert replayed(lambda: fused(X)) == if_native("fuse(<lambda>)")
