"""The passes that make one node of several. A replay must still give the bits of the recorded call."""

import dataclasses

import pytest
import torch

import smallops
from smallops.graph import chains, products
from tests.fusion.support import captured, check
from tests.graph.test_passes import after

pytestmark = pytest.mark.native

GENERATOR = torch.Generator().manual_seed(0)
X, W, Y = (torch.randn(shape, generator=GENERATOR) / 4 for shape in ((24, 70), (70, 70), (24, 70)))
X[3, 5] = torch.nan
gate = torch.ops.aten.threshold_backward


@pytest.fixture(autouse=True)
def _everything_is_worth_a_kernel(monkeypatch):
    monkeypatch.setattr(chains, "MIN_SAVING", 1)


def assert_leaves(each_pass, program, left):
    assert after(each_pass, program, X, W, Y) == left
    check(program, X, W, Y, in_torch=None)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda x, w, y: torch.addmm(y[0], x, w.T).relu(), "addmm+relu"),
        (lambda x, w, y: (y + x @ w).relu_() * 2, "mm+add+relu_ mul"),
        (lambda x, w, y: gate(x @ w + y[:, :1], y, 0), "mm+add+threshold_backward"),
        (lambda x, w, y: (x.view(2, 12, 70) @ w + y.view(2, 12, 70)).relu(), "mm+add+relu"),
        (lambda x, w, y: x @ w + y @ w, "mm mm+add"),
        (lambda x, w, y: (x @ w).relu() + y, "mm+relu add"),
        (lambda x, w, y: torch.addmm(y, x, w) + y, "addmm add"),
        (lambda x, w, y: gate(x @ w, y, 0.5), "mm threshold_backward"),
        (lambda x, w, y: gate(y, x @ w, 0), "mm threshold_backward"),
        (lambda x, w, y: torch.add(y, x @ w, alpha=2), "mm add"),
        (lambda x, w, y: x @ w + y.double(), "mm _to_copy add"),
        (lambda x, w, y: x @ w + y.expand(2, -1, -1), "mm add"),
        (lambda x, w, y: x.view(2, 12, 70) @ w + y[:12], "mm add"),
        (lambda x, w, y: (x @ w).T.relu(), "mm relu"),
        (lambda x, w, y: (x @ w)[1:].relu(), "mm relu"),
        (lambda x, w, y: ((z := x @ w).relu(), z), "mm relu"),
        (lambda x, w, y: (z := x @ w).relu() * z, "mm relu mul"),
        (lambda x, w, y: ((z := x @ w).exp(), z.relu_()), "mm exp relu_"),
        (lambda x, w, y: (z := x @ w) + z, "mm add"),
        (lambda x, w, y: x @ w + y.mul_(2), "mm mul_ add"),
        (lambda x, w, y: (x[:1] @ w).relu(), "mm relu"),
        (lambda x, w, y: torch.ops.aten.tanh_backward(x @ w, y), "mm+tanh_backward"),
        (lambda x, w, y: torch.ops.aten.tanh_backward(x @ w + y, y[0]), "mm+add+tanh_backward"),
        (lambda x, w, y: torch.ops.aten.tanh_backward(y, x @ w), "mm tanh_backward"),
    ],
)
def test_epilogues(program, left):
    assert_leaves(products.fuse_epilogues, program, left)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda x, w, y: x @ w @ w @ w, "pack mm mm mm"),
        (lambda x, w, y: torch.addmm(y, x @ w.T, w.T) @ w.T, "pack mm addmm mm"),
        (lambda x, w, y: x @ w @ w.T @ w, "mm mm mm"),
        (lambda x, w, y: x @ w @ w @ w.mul_(2) @ w @ w, "mm mm mul_ pack mm mm mm"),
    ],
)
def test_shared_panels(program, left):
    assert_leaves(products.share_panels, program, left)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda x, w, y: (x * 2 + y[0]).tanh() * 0.1, "mul+add+tanh+mul"),
        (lambda x, w, y: (z := x + y).sigmoid() * z, "add+sigmoid+mul"),
        (lambda x, w, y: torch.where(x > y, x**2, 1 - y.double()), "_to_copy gt+pow+rsub+where"),
        (lambda x, w, y: (x > 0) * y + (x < y), "gt+mul+lt+add"),
        (lambda x, w, y: ((z := x + y).exp() * 2, z), "add exp+mul"),
        (lambda x, w, y: (z := x + y).exp() * z.sum(), "add sum exp+mul"),
        (lambda x, w, y: (x + y)[1:].exp(), "add exp"),
        (lambda x, w, y: (w + 1).T * w, "add mul"),
        (lambda x, w, y: x[0].exp() + y, "exp add"),
        (lambda x, w, y: x.exp() + x.mul_(2), "exp mul_ add"),
        (lambda x, w, y: (x + y).sin().exp(), "add sin exp"),
        (lambda x, w, y: (x[:, :8] + 1).exp(), "add exp"),
    ],
)
def test_chains(program, left):
    assert_leaves(chains.fuse_chains, program, left)


@pytest.mark.parametrize(
    "altered",
    [lambda node: {"writes": node.reads}, lambda _: {"may_raise": True}, lambda node: {"results": node.results * 2}],
    ids=["writes", "may raise", "has two results"],
)
def test_a_node_that_does_more_than_its_formula_joins_no_chain(altered):
    graph = captured(lambda x: (x + 1).exp(), Y)
    assert len(chains.fuse_chains(graph).nodes) == 1
    first, last = graph.nodes
    graph = dataclasses.replace(graph, nodes=(first, dataclasses.replace(last, **altered(last))))
    assert chains.fuse_chains(graph).nodes == graph.nodes


def test_a_chain_follows_a_changing_number():
    fused = smallops.fuse(lambda x, scale: (x * scale + scale).relu(), strict=True)
    for scale in range(8):
        torch.testing.assert_close(fused(Y, scale / 3), (Y * (scale / 3) + scale / 3).relu(), rtol=0, atol=0)
    assert [step.op for step in smallops.explain(fused, Y, 0.5).steps] == ["mul+add+relu"]


def test_a_chain_must_save_enough_to_be_compiled(monkeypatch):
    monkeypatch.undo()

    def simulate(x, w, y, steps):
        for _ in range(steps):
            x = (x * y + y).sin()
        return x

    assert "+" not in after(chains.fuse_chains, lambda *args: simulate(*args, 2), X, W, Y)
    assert after(chains.fuse_chains, lambda *args: simulate(*args, 20), X, W, Y) == " ".join(["mul+add sin"] * 20)


def test_an_elementwise_op_stores_over_an_operand_that_is_spent(monkeypatch):
    monkeypatch.undo()
    fused = check(lambda x: ((x + 1).exp() * 2).sum(), Y)
    assert smallops.explain(fused, Y).plan.layout.scratch_size < 2 * Y.nbytes
