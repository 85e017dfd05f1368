"""The verifier rejects each kind of broken graph, and a graph that it rejects fails the test that made it."""

import operator
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from smallops.dispatch.program import Pointwise
from smallops.dispatch.sizes import Domain
from smallops.graph.arithmetic import Arithmetic, Operation
from smallops.graph.ir import Constant, Container, Effect, Graph, Input, Layout, Node, Output, Root, Symbol, View
from smallops.graph.verifier import InvalidGraphError, verify
from tests.fusion.support import agree
from tools.generate import ROOT

ROW = Layout.dense(torch.float32, [4])
X, STRANGER = Input(ROW, "x", argument=5), Input(ROW, "stranger", argument=6)
A, B, C = Root(ROW), Root(ROW), Root(ROW)
ONES = Constant(ROW, torch.ones(4))
SCALE = torch.ones(2, requires_grad=True)
# $0 is an argument, $1 is read from a tensor, $2 is their sum, and $3 is a constant.
NUMBERS = Arithmetic((1.0, 2.0, 3.0, 4.0), {0: 7}, (Operation(2, operator.add, (0, 1)),), reads=(1,))


def node(name, *operands, makes=None, **fields):
    args = tuple(each.whole if isinstance(each, Root) else each for each in operands)
    return Node(name, print, args, **({"results": (makes.whole,)} if makes else {}) | fields)


def graph(*nodes, inputs=(X,), **fields):
    return Graph(inputs, Arithmetic(), nodes, **fields)


def with_numbers(*nodes, **changes):
    return Graph((X,), NUMBERS._replace(**changes), nodes)


EXP, NEG, ITEM = node("exp", X, makes=A), node("neg", A, makes=B), node("item", X, gives=1)
LOST = Output.whole(C)


def group(*parts, makes=B):
    return node("group", X, makes=makes, parts=parts)


BROKEN = [
    (graph(NEG, EXP), r"node 0 \(neg\) uses a root that is not available"),
    (graph(node("exp", STRANGER, makes=A)), r"node 0 \(exp\) uses a root that is not available"),
    (graph(node("zero_", A, writes=(A,)), EXP), r"node 0 \(zero_\) uses a root that is not available"),
    (graph(EXP, node("sin", X, makes=A)), r"node 1 \(sin\) makes a root that has already been made"),
    (graph(node("sin", X, makes=X)), "has an input or a constant as its result"),
    (graph(*[node("check", X)] * 2), r"node 1 \(check\) is listed twice"),
    (graph(EXP, node("zero_", X, writes=(A,))), "writes to a root that is not among its operands"),
    (graph(node("zero_", ONES, writes=(ONES,))), "writes to a constant"),
    (graph(node("exp", Constant(ROW, torch.ones(3)))), "a constant whose tensor has another layout"),
    (graph(EXP, node("neg", X, formula=Pointwise(abs, (A.whole,), ()))), r"the formula of node 1 \(neg\) uses a root"),
    (graph(node("exp", View(X, ROW, 1))), "reaches outside its root"),
    (graph(node("exp", View(X, ROW, -1))), "reaches outside its root"),
    (graph(node("exp", View(X, ROW._replace(strides=(-1,)), 0))), "reaches outside its root"),
    (graph(node("exp", View(X, ROW._replace(dtype=torch.float64), 0))), "reaches outside its root"),
    (graph(node("exp", X, results=(View(A, ROW._replace(strides=(2,)), 0),))), "reaches outside its root"),
    (graph(node("exp", X, results=(View(A, ROW._replace(shape=(2,)), 1),))), "does not begin where its root does"),
    (graph(result=Container((0,), (LOST,))), "an output.* uses a root that is not available"),
    (graph(gradients=((X, LOST),)), "a gradient.* uses a root that is not available"),
    (graph(effects=(Effect("log", print, (LOST,)),)), "an effect.* uses a root that is not available"),
    (graph(attached=(LOST,)), "an attached tensor uses a root that is not available"),
    (graph(result=replace(Output.whole(X), view=View(X, ROW, 1))), "an output.* reaches outside its root"),
    (graph(result=Output.whole(ONES)), "is a constant"),
    (graph(EXP, result=replace(Output.whole(A), is_input=True)), "wrongly marked as an input"),
    (graph(inputs=(X, X)), "an input is listed twice"),
    (graph(inputs=(Input(ROW, "grad", gradient_of=STRANGER),)), "stranger, which is not an input"),
    (graph(gradients=((STRANGER, None),)), "stranger, which is not an input"),
    (graph(version_bumps=((STRANGER, 1),)), "stranger, which is not an input"),
    (graph(shared_versions=((X, STRANGER, True),)), "stranger, which is not an input"),
    (graph(result=Symbol(0, 1.0)), r"an output.* uses \$0, which the arithmetic lacks"),
    (with_numbers(ITEM, node("mul", Symbol(2, 3.0)), operations=()), r"node 1 \(mul\) uses \$2, which the arithmetic"),
    (with_numbers(node("mul", Symbol(2, 3.0)), ITEM), r"node 0 \(mul\) uses \$2 before the read"),
    (with_numbers(), "a read that no node gives"),
    (with_numbers(node("item", X, gives=3), ITEM, reads=(1, 3)), r"node 0 \(item\) gives \$3, which is not the next"),
    (with_numbers(reads=(3, 1)), "out of order"),
    (with_numbers(reads=(0,)), "fills a place twice"),
    (with_numbers(outcomes=(4,)), r"no value for \$4"),
    (with_numbers(operations=(Operation(2, abs, (3,)),)), r"works out \$2 from a later value"),
    (graph(group(EXP, NEG, makes=None)), "must have one result"),
    (graph(group(EXP)), r"node 0 \(group\) has a result that none of its parts makes"),
    (graph(EXP, group(NEG)), r"part 0 \(neg\) of node 1 \(group\) uses a root that is not available"),
    (graph(group(EXP, NEG), node("sin", A)), r"node 1 \(sin\) uses a root that is not available"),
    (graph(group(EXP, NEG, node("zero_", X, writes=(X,)))), "writes to an operand of its group"),
    (graph(group(EXP, replace(NEG, may_raise=True))), r"part 1 \(neg\) .* may raise"),
    (graph(group(EXP, replace(NEG, draws=True))), r"part 1 \(neg\) .* draws"),
]


@pytest.mark.parametrize(("broken", "complaint"), BROKEN, ids=[complaint for _, complaint in BROKEN])
def test_a_broken_graph_is_rejected(broken, complaint):
    with pytest.raises(InvalidGraphError, match=complaint):
        verify(broken)


def test_sound_graphs_are_accepted():
    verify(graph(EXP, NEG, node("add_", X, ONES, writes=(X,)), result=Output.whole(B)))
    verify(graph(group(EXP, NEG, node("relu_", B, writes=(B,))), result=Output.whole(B)))
    verify(graph(node("exp", View(X, ROW._replace(shape=(0,)), 9)), result=replace(LOST, is_derived=True)))
    verify(with_numbers(node("mul", Symbol(0, 1.0)), ITEM, node("mul", Symbol(2, 3.0))))


def logs(x, n, state):
    state["last"] = x.sum().item() * n, x[1:].exp()[0]
    return x.tolist()


def writes_a_window(x, n, state):
    x[n % 3] += x[(n + 1) % 3].exp()
    return x[n % 3] * 2


@pytest.mark.native
@pytest.mark.parametrize(
    "program",
    [
        logs,
        writes_a_window,
        lambda x, n, state: x * n if x.sum().item() < 1e30 and x.max() > -9 else x,
        lambda x, n, state: (torch.from_numpy(x.exp().numpy() * n) + 1, x.neg().numpy()),
        lambda x, n, state: (torch.tensor([1.0, 2.0]), torch.tensor([n, 1]), torch.empty(0, 3)[:, 1:]),
        lambda x, n, state: (x.exp().t(), x.neg()[1], x[3:].exp(), x.data),
        lambda x, n, state: ((y := (x * SCALE * torch.tensor([1.0, 2.0])).tanh())[1:], y.t(), (y * n).sum()),
    ],
)
def test_unusual_recordings_are_accepted(program):
    """It is `conftest.py` that verifies them."""
    agree(lambda: program, lambda: [(torch.rand(3, 2), n, {"last": None}) for n in range(2, 12)])


def test_a_domain_is_not_narrowed():
    domain = Domain.around(8)
    rows = Input(Layout(torch.float32, (domain.size,), (1,)), "rows", argument=5)
    last_four = View(rows, ROW, domain.size - 4)  # it would lie outside at the sizes 2 and 3
    verify(graph(node("exp", last_four, makes=Root(rows.layout)), inputs=(rows,)))
    with pytest.raises(InvalidGraphError, match="outside its root"):
        verify(graph(node("exp", View(rows, rows.layout, 1)), inputs=(rows,)))
    assert domain.serves.all()


@pytest.mark.native
def test_an_invalid_graph_fails_a_test_even_if_the_error_is_caught(tmp_path):
    (tmp_path / "test_inner.py").write_text("""
import contextlib, dataclasses, smallops, torch
from smallops.graph import passes

def drop_first(graph):
    return dataclasses.replace(graph, nodes=graph.nodes[1:])

def test_pass(monkeypatch):
    monkeypatch.setattr(passes, "PASSES", (drop_first,))
    with contextlib.suppress(Exception):
        smallops.explain(smallops.fuse(lambda x: x.exp().neg()), torch.ones(3))

def test_capture():
    graph = smallops.explain(smallops.fuse(lambda x: x.exp()), torch.ones(3)).plan.recording.graph
    with contextlib.suppress(Exception):
        passes.optimize(drop_first(graph))

def test_innocent():
    pass
""")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--tb=line"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    report = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment).stdout
    assert "2 failed, 1 passed" in report, report
    assert "after drop_first: InvalidGraphError('node 0 (neg) uses a root" in report
    assert "after capture: InvalidGraphError('an output" in report
