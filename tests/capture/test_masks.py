"""A fused function may select by a mask. Each count of its set elements is a path."""

import dataclasses

import pytest
import torch
from torch import nn

import smallops
from smallops.capture.masks import is_on_nothing
from tests.fusion.support import agree, captured, form, recordings
from tests.patching.support import impatient, reasons, warm
from tests.support import NATIVE


def masks(counts=(2, 0, 1, 6)):
    """Return calls in which each count comes often enough to be replayed, each time at other places."""
    return lambda: [(torch.randn(6, 3), torch.randperm(6) < count) for count in counts * 4]


def assigned(x, mask):
    x[mask] = torch.rand_like(x[mask]) / 10 - x[mask].tanh()


def reset(x, mask):
    ended = mask.nonzero().squeeze(1)
    if len(ended):
        x[ended] = torch.randn(len(ended), 3)
    return ended


def filled(x, mask):
    x[mask] = 0
    x[~mask] = torch.arange(3.0)


NATIVELY = {
    "rows": lambda x, mask: x[mask] * 2,
    "columns": lambda x, mask: x.T[:, mask],
    "with indices": lambda x, mask: x[mask, torch.tensor([1])],
    "nonzero of floats": lambda x, mask: (x[:, 0] * mask).nonzero(),
    "as a tuple": lambda x, mask: torch.where(mask),
    "reset": reset,
    "filled": filled,
    "assigned": assigned,
}
OTHERS = {
    "two dimensions": lambda x, mask: (x[mask[:, None].expand(6, 3)], (x * mask[:, None]).nonzero()),
    "no dimension": lambda x, mask: mask.any().nonzero(),
    "masked_select": lambda x, mask: x.masked_select(mask[:, None]),
    "two masks": lambda x, mask: (x[mask].sum(0), x[~mask].cumsum(0)),
    "a loop": lambda x, mask: [row.sum() for row in x[mask]],
    "a list": lambda x, mask: mask.nonzero().tolist(),
    "added": lambda x, mask: x.index_put_((mask,), x[mask] * 2, accumulate=True),
}


@pytest.mark.parametrize("name", NATIVELY | OTHERS)
def test_each_count_is_replayed(name):
    function = (NATIVELY | OTHERS)[name]
    fused = agree(lambda: function, masks(), replays=4)
    for x, mask in masks()()[:4]:
        assert form(fused(y := x.clone(), mask), [y, mask]) == form(function(x, mask), [x, mask])
    if NATIVE and name in NATIVELY:
        assert {step.route for step in smallops.explain(fused, *masks()()[0]).steps} == {"numba"}


def test_a_training_step():
    def make():
        layer = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        def step(x, mask):
            optimizer.zero_grad()
            values = x.new_zeros(6)
            values[mask] = layer(x[mask]).amax(1)
            (values.sum() + layer(x)[~mask].square().sum()).backward()
            optimizer.step()

        return step, lambda: layer.weight

    agree(make, masks(), replays=4)


def test_a_result_that_needs_grad():
    def function(x, mask):
        y = x * 2
        y[mask] = y[~mask].sum(0).tanh()
        return y[~mask] + y.sum()

    fused = smallops.fuse(function, strict=True)
    for x, mask in masks()():
        found, expected = (torch.autograd.grad(each(x.requires_grad_(), mask).sum(), x) for each in (fused, function))
        torch.testing.assert_close(found, expected)


def test_values_that_do_not_fit_the_count_are_torchs_error():
    def function(x, mask, other):
        x[other] = x[mask] + 1

    fused, x = smallops.fuse(function), torch.zeros(6, 3)
    for count in (0, 2):
        for _ in range(4):
            fused(x, torch.arange(6) < count, torch.arange(6) < count)
        with pytest.raises(RuntimeError, match="shape mismatch"):
            fused(x, torch.arange(6) < count, torch.arange(6) < 3)
    assert x[:, 0].tolist() == [4, 4, 0, 0, 0, 0]


def test_more_counts_than_recordings():
    calls = lambda: [(torch.randn(300),) for _ in range(60)]  # noqa: E731
    with pytest.warns(match="keeps-changing") if NATIVE else pytest.MonkeyPatch.context():
        agree(lambda: lambda x: x[x > 0] + torch.rand(()), calls, replays=0, strict=False)


@pytest.mark.native
@pytest.mark.filterwarnings("ignore:smallops")
def test_paths_do_not_keep_displacing_each_other():
    fused, rows = smallops.fuse(lambda x: x[x > 0].sum()), torch.randn(500, 50).unbind() * 40
    list(map(fused, rows))
    with recordings() as made, smallops.profile() as profile:
        list(map(fused, rows))
    assert len(made) <= 2
    assert profile.routes["numba"] > len(rows) / 2


@pytest.mark.native
def test_accelerate_does_not_record_a_count():
    class Positive(nn.Linear):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0]).tanh() * 2

    module = Positive(3, 3)
    with impatient(), smallops.profile() as profile, torch.no_grad():
        warm(lambda: module(torch.ones(2, 3)))
    assert not any("one plan" in each for each in reasons(profile, "Positive.forward"))
    assert reasons(profile, "Positive.forward")


@pytest.mark.native
@pytest.mark.parametrize("altered", [lambda _: {"results": ()}, lambda node: {"writes": node.reads}])
def test_an_op_that_writes_or_makes_nothing_is_not_taken_for_an_empty_one(altered):
    [node] = captured(torch.exp, torch.ones(0)).nodes
    assert is_on_nothing(node.op, node, {})
    empty = dataclasses.replace(node, args=(node.results[0],))
    assert not is_on_nothing(node.op, dataclasses.replace(empty, **altered(empty)), {})
