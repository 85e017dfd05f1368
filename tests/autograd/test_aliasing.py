"""Gradients share memory just where they do in torch."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops.autograd import aliasing
from tests.fusion.support import placement
from tests.patching.support import impatient, reasons

pytestmark = pytest.mark.native


class TwoViews(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a + b

    @staticmethod
    def backward(ctx, gradient):
        doubled = gradient * 2
        return doubled.detach(), doubled.detach()


# Each has two parts. The second is the one that is fused, if any is.
SHARING = {
    "two views": (lambda a, b: (a, b), lambda a, b: (a.view(6) + b.view(6)).sin()),
    "two transposes of transposes": (lambda a, b: (a, b), lambda a, b: (a.t().t() + b.t().t()).sin()),
    "views of the arguments": (lambda a, b: (a.view(6), b.view(6)), lambda a, b: (a + b).sin()),
    "other shapes": (lambda a, b: (a[None], b), lambda a, b: (a + b.view(1, 2, 3)).sin()),
    "sums in a row": (lambda a, b: ((a + 1).view(6) + 1, (b + 1).view(6) + 1), lambda a, b: (a + b + 1).sin()),
    "the program's gradient": (lambda a, b: (a, b), lambda a, b: a.view(6) + b.view(6).sin()),
    "joined rows": (lambda a, b: (a, b), lambda a, b: torch.cat([a, b]).sin()),
    "a part of a storage": (lambda a, b: (a, b), lambda a, b: torch.cat([a, b * 2]).sin()),
    "a function": (lambda a, b: (a, b), lambda a, b: TwoViews.apply(a, b).sin()),
}
APART = {
    "a sum": (lambda a, b: (a, b), lambda a, b: (a + b).sin()),
    "one view": (lambda a, b: (a, b), lambda a, b: (a.view(6) + b.view(6).sin()).sin()),
    "a gradient and its view": (lambda a, b: (a, b), lambda a, b: (a + b.view(2, 3)).sin()),
    "a view and its gradient": (lambda a, b: (a, b), lambda a, b: (a.t().t() + b).clone().sin()),
    "a token and positions": (lambda a, b: (a, b), lambda a, b: (torch.cat([a]) + b).view(6).sin()),
    "two sums": (lambda a, b: (a, b), lambda a, b: a.sum() + b.sum()),
    "joined columns": (lambda a, b: (a, b), lambda a, b: torch.cat([a, b], 1).sin()),
    "views that are used again": (lambda a, b: (a.view(6), b.view(6)), lambda a, b: (a + b).sin() * a * b),
}


def gradients_after_writes(before, part, decorate=lambda function: function, steps=40):
    """Return the gradients of each step after a write to the first, which shows in any that shares its memory."""
    a, b = (torch.linspace(0, end, 6).view(2, 3).clone().requires_grad_() for end in (1, 2))
    function = decorate(part)
    found = []
    for _ in range(steps):
        a.grad = b.grad = None
        result = function(*before(a, b))
        result.backward(gradient := torch.ones_like(result))
        a.grad.mul_(3)
        found.append((a.grad, b.grad, gradient, placement(a.grad), placement(b.grad)))
    return found


@pytest.mark.parametrize("name", SHARING | APART)
@pytest.mark.filterwarnings("ignore:.*keep needing torch's own nodes")  # as a `Function` does in torch's engine
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_a_write_to_one_gradient_shows_where_it_does_in_torch(name, is_fused, is_accelerated):
    parts = (SHARING | APART)[name]
    expected = gradients_after_writes(*parts)
    with impatient() if is_accelerated else contextlib.nullcontext(), smallops.profile() as p:
        assert_close(gradients_after_writes(*parts, *[smallops.fuse] * is_fused), expected)
    if is_accelerated and name in APART:
        assert "it runs by plans" in reasons(p, "backward")
    elif is_accelerated:
        assert "a `.grad` may share memory with another tensor" in reasons(p, "backward")


@pytest.mark.parametrize("name", SHARING | APART)
def test_a_fused_function_leaves_its_gradients_as_torch_does(name):
    before, part = (SHARING | APART)[name]

    def learn(a, b, gradient):
        a.grad = b.grad = None
        part(*before(a, b)).backward(gradient)

    def run(function):
        a, b = (torch.linspace(0, end, 6).view(2, 3).clone().requires_grad_() for end in (1, 2))
        for _ in range(10):
            function(a, b, gradient := torch.ones_like(part(*before(a, b))))
            a.grad.mul_(3)
            yield a.grad, b.grad, gradient, placement(a.grad), placement(b.grad)

    assert_close(list(run(smallops.fuse(learn, strict=True))), list(run(learn)))


@pytest.mark.parametrize("name", [each for each in SHARING | APART if each != "a function"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_returned_gradients_have_torchs_bases_and_storages(name, is_fused):
    before, part = (SHARING | APART)[name]

    def run(function):
        a, b = (torch.linspace(0, end, 6).view(2, 3).clone().requires_grad_() for end in (1, 2))
        for _ in range(20):
            result = function(*before(a, b))
            tensors = (*torch.autograd.grad(result, (a, b), gradient := torch.ones_like(result)), gradient)
            storages = [each.untyped_storage()._cdata for each in tensors]
            yield tensors, list(map(placement, tensors)), list(map(storages.index, storages))

    expected = list(run(part))
    with impatient(), smallops.profile() as p:
        assert_close(list(run(smallops.fuse(part) if is_fused else part)), expected)
    assert "it runs by plans" in reasons(p, "backward")


def test_a_pass_without_views_is_not_searched_for_shared_memory(monkeypatch):
    monkeypatch.delattr(aliasing, "would_share")
    x = torch.ones(3, requires_grad=True)
    with impatient(), smallops.profile() as p:
        for _ in range(4):
            x.sin().exp().backward(torch.ones(3))
    assert "it runs by plans" in reasons(p, "backward")


def test_scalars_may_share_the_one_element_of_an_expanded_gradient():
    def run():
        a, b = (torch.tensor(1.0, requires_grad=True) for _ in range(2))
        for _ in range(40):
            a.grad = b.grad = None
            (torch.stack([torch.stack([a, b]).sum()]) * 2).sum().backward()
            a.grad.mul_(3)
        return b.grad

    expected = run()
    with impatient():
        assert run() == expected == 6
