"""Each pass alone: what it drops, what it must keep, and that torch gets the same from the graph afterwards."""

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from smallops.graph import passes
from tests.fusion.support import captured, check, observe, recorded, replayed
from tests.graph.reference import run_graph

pytestmark = pytest.mark.native

X, Y, ROWS = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([0.5, 4.0, -1.0]), torch.tensor([2, 0])


def after(each_pass, program, *args):
    """Return the ops that a pass leaves."""
    graph = each_pass(captured(program, *(each.clone() for each in args)))
    by_graph = observe(lambda *given: run_graph(graph, *given), args, {}, 0)
    assert_close(by_graph, observe(program, args, {}, 0), equal_nan=True)
    return " ".join(node.name for node in graph.nodes).replace("_is_all_true", "all")  # as older releases have it


def written_between(x, y):
    return x.exp() + (y.add_(1) * 0).add_(x.exp())


def written_intermediate(x, y):
    first = (total := x + y).exp()
    return first + total.mul_(2).exp()


def batch_norm_statistics(x, y):
    mean, var = torch.zeros(3), torch.ones(3)
    before = mean + 1
    torch.batch_norm_update_stats(torch.stack([x, y]), mean, var, 0.5)  # its schema has no write
    return before * (mean + 1)


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda x, y: (x + y).exp() * (x + y).exp(), "add exp mul"),
        (lambda x, y: x[1:].exp() * x[1:].exp() * x[:2].exp(), "exp mul exp mul"),
        (
            lambda x, y: Normal(x, y.exp()).mean + Normal(x, y.exp()).mean,
            "exp eq all assert gt all assert add",
        ),
        (lambda x, y: 1 / (x * 0.0) + 1 / (x * -0.0), "mul reciprocal mul mul reciprocal mul add"),
        (lambda x, y: (x.long() * 1) + (x.long() * 1.0), "_to_copy mul mul add"),
        (lambda x, y: (x.exp(), x.exp()), "exp exp"),
        (lambda x, y: (x.exp(), x.exp() + 1), "exp add"),
        (lambda x, y: x.exp().add_(1) + x.exp(), "exp add_ exp add"),
        (lambda x, y: x.exp() + x.exp().add_(1), "exp exp add_ add"),
        (lambda x, y: x.abs().multinomial(1) + x.abs().multinomial(1), "abs multinomial multinomial add"),
        (lambda x, y: x.cosh() + x.cosh(), "cosh cosh add"),
        (written_between, "exp add_ mul exp add_ add"),
        (written_intermediate, "add exp mul_ exp add"),
        (batch_norm_statistics, "zeros ones add stack batch_norm_update_stats add mul"),
    ],
)
def test_common_subexpressions(program, left):
    assert after(passes.eliminate_common_subexpressions, program, X, Y) == left


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda x, y: x * torch.tensor([1.0, 2.0, 3.0]).exp()[1], "mul"),
        (lambda x, y: x * (torch.ones_like(y + 1) / 3), "add mul"),
        (lambda x, y: x + y.new_zeros(3).exp().cosh(), "cosh add"),
        (lambda x, y: Normal(x, 1.0).mean + 1, "eq all assert add"),
        (lambda x, y: torch.ones(3).exp(), "exp"),
        (lambda x, y: x * torch.ones(3).add_(y), "ones add_ mul"),
        (lambda x, y: x * torch.ones(2000).sum(), "ones sum mul"),
        (lambda x, y: x * torch.ones(3).multinomial(1), "multinomial mul"),
        (lambda x, y: x * torch.empty(3).fill_(2), "empty fill_ mul"),
        (batch_norm_statistics, "zeros ones add stack batch_norm_update_stats add mul"),
    ],
)
def test_constants(program, left):
    assert after(passes.fold_constants, program, X, Y) == left


def test_a_changing_number_is_no_constant():
    graph = captured(lambda x, n: x * torch.full((), n).exp(), X, 2.0, earlier=(X, 1.0))
    assert [node.name for node in passes.fold_constants(graph).nodes] == ["full", "exp", "mul"]


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (lambda x, rows: ((x.exp() + 1).mul_(2), x.neg())[1], "neg"),
        (lambda x, rows: torch.ones_like(x.exp()), "ones_like"),
        (lambda x, rows: (out := x.exp(), out[1:].mul_(2))[0], "exp mul_"),
        (lambda x, rows: (x.add_(x.exp()), None)[1], "exp add_"),
        (lambda x, rows: (x.exp()[rows].neg(), None)[1], "exp index"),
        (lambda x, rows: (rows // (rows + 1), None)[1], "add floor_divide"),
        (lambda x, rows: (x.abs().multinomial(1), None)[1], "abs multinomial"),
        (lambda x, rows: (x.cosh(), None)[1], "cosh"),
    ],
)
def test_dead_code(program, left):
    assert after(passes.eliminate_dead_code, program, X, ROWS) == left


@pytest.mark.parametrize(
    ("program", "are_whole"),
    [
        (lambda x: (x[:, None] * x).t().detach(), True),
        (lambda x: (x[:, None] * x).t(), False),
        (lambda x: (x[:, None] * x)[1].detach(), False),
        (lambda x: ((y := x[:, None] * x).t().detach(), y), False),
        (lambda x: x.cosh()[None].detach(), False),
        (lambda x: x[None].detach(), False),
    ],
)
def test_layouts_of_outputs(program, are_whole):
    outputs = passes.lay_out_as_returned(captured(program, X)).outputs
    assert all(each.view.is_whole for some in outputs.values() for each in some) == are_whole
    after(passes.lay_out_as_returned, program, X)
    check(program, X, in_torch=None)


def test_a_replay_does_not_reuse_a_value_that_another_argument_has_overwritten():
    fused = recorded(written_between, X.clone(), Y.clone())
    ours, theirs = X.clone(), X.clone()
    with replayed():
        assert_close(fused(ours, ours[:]), written_between(theirs, theirs[:]))


def test_a_replay_still_raises_the_error_of_an_unused_op():
    fused = recorded(lambda x, rows: (x[rows], x + 1)[1], X, ROWS)
    with pytest.raises(IndexError):
        fused(X, ROWS + 1)


def test_a_constant_is_the_same_at_every_replay():
    check(batch_norm_statistics, X, Y, in_torch=["batch_norm_update_stats"])
    check(lambda x, rows: torch.arange(3.0).cosh()[rows].add_(x[0]), X, ROWS, in_torch=["cosh"])


def test_the_fallback_can_give_torch_a_constant():
    fused = recorded(lambda rows: torch.arange(3.0).exp()[rows.add_(0)], ROWS.clone())
    with pytest.raises(IndexError, match="size 3"):
        fused(ROWS + 1)
