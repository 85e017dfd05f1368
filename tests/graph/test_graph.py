"""What a node knows, how a graph prints, and that torch can run it."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops import rl
from smallops.graph.ir import Input
from smallops.graph.printing import Printer
from tests.fusion.support import captured
from tests.graph.reference import run_graph

pytestmark = pytest.mark.native

aten = torch.ops.aten
X, ROWS = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]]), torch.tensor([1, 0])


def test_a_node_knows_its_op_and_what_it_does():
    def program(x, rows):
        x[0].add_(x.index_select(0, rows).cosh()[1])
        return rl.sample_normal(x, 1.0)

    graph = captured(program, X.clone(), ROWS)
    x, rows = graph.inputs
    selected, cosh, added, drawn = graph.nodes
    assert [node.op for node in graph.nodes[:3]] == [aten.index_select.default, aten.cosh.default, aten.add_.Tensor]
    assert [node.reads for node in graph.nodes] == [(x, rows), selected.makes, (x, *cosh.makes), (x,)]
    assert [node.writes for node in graph.nodes] == [(), (), (x,), ()]
    assert [node.may_raise for node in graph.nodes] == [True, True, False, True]
    assert [node.draws for node in graph.nodes] == [False, False, False, True]
    assert [bool(node.formula) for node in graph.nodes] == [False, False, True, False]
    assert (drawn.op.name, added.has_effects, cosh.left_to_torch) == (
        "rl.sample_normal",
        True,
        "there is no kernel for it",
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        added.writes = ()


def test_a_formula_has_its_operands_in_its_own_order():
    [node] = captured(lambda x: 10 - x, X).nodes
    function, (first, second), _ = node.formula
    assert (first, type(second.root), function(first, 3)) == (10, Input, 7)


def test_printing():
    scale = torch.ones(3, requires_grad=True)

    def program(x, weight):
        scale.grad = (x[1] * scale.detach()).relu_() * (weight + 1 if weight > 0 else 0)
        return {"total": x.t().sum(1), "ones": torch.ones_like(x)}

    assert Printer(captured(program, X, 2.0, earlier=(X, 1.0))).graph().splitlines() == [
        "input arg0: f32[2,3]",
        "input scale: f32[3]",
        "input $0: float",
        "$2 = gt($0, 0)",
        "$4 = add($0, 1)",
        "require $2 == True",
        "%0: f32[3] = aten.mul.Tensor(arg0[3:1+3], scale)  # elementwise",
        "aten.relu_(%0)  # elementwise; writes %0",
        "%1: f32[3] = aten.mul.Tensor(%0, $4)  # elementwise",
        "%2: f32[3] = aten.sum.dim_IntList(arg0[3,2:1,3], [1])",
        "%3: f32[2,3] = aten.ones_like(f32[2,3], pin_memory=False)",
        "scale.grad = %1",
        "return {'total': %2, 'ones': %3}",
    ]


def test_a_listing_has_the_graph_and_the_plan():
    listing = smallops.explain(smallops.fuse(lambda x: x.cosh().sum()), X).listing()
    graph, plan = listing.split("# plan")
    assert "aten.cosh(arg0)  # may raise; torch's" in graph
    assert [line.rpartition("# ")[2] for line in plan.splitlines() if "# " in line] == ["cosh", "sum"]
    assert smallops.explain(smallops.neg, X).listing() == str(smallops.explain(smallops.neg, X))


def test_torch_runs_a_training_step():
    def trainer():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
        optimizer = torch.optim.Adam(net.parameters(), 0.1)

        def step(x, bonus):
            optimizer.zero_grad()
            policy = torch.distributions.Categorical(logits=net(x))
            loss = -(policy.log_prob(policy.sample()) + bonus * policy.entropy()).mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        step(X, 0.1)
        return step, list(net.parameters())

    (step, weights), (reference, expected) = trainer(), trainer()
    graph = captured(step, X, 0.2, earlier=(X, 0.1))
    for bonus in (0.3, 0.4):
        torch.manual_seed(1)
        with smallops.profile() as profile:
            loss = run_graph(graph, X + bonus, bonus)
        torch.manual_seed(1)
        assert_close(loss, reference(X + bonus, bonus))
        assert_close([(each, each.grad) for each in weights], [(each, each.grad) for each in expected])
        assert not profile.routes


def test_torch_refuses_numbers_that_take_another_path():
    graph = captured(lambda x, n: x + 1 if n > 0 else x, X, 2, earlier=(X, 1))
    with pytest.raises(ValueError, match="other numbers"):
        run_graph(graph, X, -1)
