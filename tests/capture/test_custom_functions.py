"""A fused training step with the program's own `autograd.Function` must do what it does without `fuse`."""

import types

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

import smallops
from tests.fusion.support import agree, randoms, warns_once

SETTINGS = types.SimpleNamespace(slope=25.0)


class Spike(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient / (SETTINGS.slope * x.abs() + 1) ** 2


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.weight * gradient, None


class Round(Function):
    forward = staticmethod(lambda _, x: x.round())
    backward = staticmethod(lambda _, gradient: gradient)


class Same(Round):
    forward = staticmethod(lambda _, x: x)


class Exp(Function):
    @staticmethod
    def forward(x, scale=2):
        return (x * scale).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * ctx.scale, None


class SeveralResults(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_non_differentiable(signs := x.sign())
        return x + y, x - y, signs

    @staticmethod
    @once_differentiable
    def backward(ctx, total, difference, _):
        return total + difference, total - difference if ctx.needs_input_grad[1] else None


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda _, gradient: gradient * 3)


class Noisy(Round):
    backward = staticmethod(lambda _, gradient: gradient + torch.randn_like(gradient))


class Normalized(Round):
    backward = staticmethod(lambda _, gradient: gradient / (1 + gradient.abs().max().item()))


class Recomputed(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, gradient)


def with_a_penalty(x):
    [slope] = torch.autograd.grad(Exp.apply(x / 9).sum(), x, create_graph=True)
    return slope


USES = {
    "a surrogate gradient": lambda x: Spike.apply(x) + Spike.apply(x - 1),
    "gradient reversal": lambda x: Reverse.apply(x, 0.3),
    "straight through": Round.apply,
    "its input as its result": Same.apply,
    "setup_context": lambda x: Exp.apply(x / 9),
    "several results": lambda x: SeveralResults.apply(x, torch.ones(3))[0],
    "in place": lambda x: InPlace.apply(x + 1),
    "a draw": Noisy.apply,
    "a value that backward reads": Normalized.apply,
    "a pass within backward": Recomputed.apply,
    "a second derivative": with_a_penalty,
}


def training(use):
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)

    def step(x, *settings):
        optimizer.zero_grad()
        (loss := (use(layer(x), *settings) * x).mean()).backward()
        optimizer.step()
        return loss.detach()

    return step, lambda: (layer.weight, layer.bias.grad)


@pytest.mark.parametrize("name", USES)
def test_a_training_step_is_replayed(name):
    agree(lambda: training(USES[name]), randoms((2, 3), count=8))


def test_it_is_replayed_where_nothing_needs_grad():
    agree(lambda: lambda x: Reverse.apply(Spike.apply(x), 2) + Same.apply(x), randoms((2, 3)))


def test_a_number_that_backward_uses_may_change_at_each_call():
    agree(lambda: training(Reverse.apply), lambda: [(torch.randn(2, 3), 1 / at) for at in range(1, 30)])


@pytest.mark.parametrize(
    "change",
    [
        (SETTINGS, "slope", 1.0),
        (Spike, "backward", Noisy.backward),
        (Spike, "forward", staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * 2)),
    ],
)
def test_a_change_to_the_function_is_noticed(change):
    def calls():
        for at in range(12):
            patch.undo() if at == 0 else at == 5 and patch.setattr(*change)
            yield torch.randn(2, 3)

    def history(fuse):
        torch.manual_seed(0)
        step, state = training(Spike.apply)
        return list(map(fuse(step), calls())), state()

    with pytest.MonkeyPatch.context() as patch:
        assert_close(history(smallops.fuse), history(lambda step: step))


def test_what_backward_stores_is_stored_by_a_replay():
    def make():
        class Noting(Round):
            backward = staticmethod(lambda _, gradient: norms.append(gradient.norm()) or gradient)

        norms = []
        return training(Noting.apply)[0], lambda: list(norms)

    agree(make, randoms((2, 3), count=8))


class Printing(Round):
    backward = staticmethod(lambda _, gradient: print("back") or gradient)


class Escaping(Round):
    backward = staticmethod(lambda _, gradient: gradient * (gradient.data_ptr() > 0))


@pytest.mark.parametrize(("function", "code"), [(Printing, "compiled-call"), (Escaping, "raw-values")])
def test_an_obstacle_within_backward(function, code, capsys):
    with warns_once(code):
        agree(lambda: training(lambda x: function.apply(function.apply(x))), randoms((2, 3), count=5), 0, strict=False)
    assert capsys.readouterr().out.count("back") == 20 * (function is Printing)
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


class ViewWithGrad(Function):
    forward = staticmethod(torch.enable_grad()(lambda _, x: x.view(-1)))
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize("use", [lambda x: Reverse.apply(x, 1), ViewWithGrad.apply])
def test_a_node_that_outlasts_the_call_is_torchs_own(use):
    fused = smallops.fuse(lambda x: use(x * 2))
    with warns_once("hook"):
        for _ in range(4):
            fused(x := torch.ones(3, requires_grad=True)).sum().backward()
            assert x.grad.tolist() == [-2] * 3


def test_a_stored_tensor_that_forward_returns():
    class Stored(Round):
        forward = staticmethod(lambda _, x: stored)

    stored, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    fused = smallops.fuse(lambda: Stored.apply(weight) is None)
    with warns_once("tensor-metadata"):
        for _ in range(4):
            fused()
            assert stored.requires_grad
            stored.detach_()


def test_an_obstacle_within_backward_leaves_no_mode_behind():
    class Noisy(Round):
        @staticmethod
        def backward(_, gradient):
            print(end="")
            return gradient * sum(abs(each) for each in range(20_000))  # long enough for the observer to stop looking

    def step(x):
        [gradient] = torch.autograd.grad(Noisy.apply((weight * x).sin()).sum(), weight)
        return gradient, torch._C._len_torch_dispatch_stack()

    weight = torch.ones(3, requires_grad=True)
    fused = smallops.fuse(step)
    with warns_once("compiled-call"):
        for x in torch.randn(4, 3):
            assert_close(fused(x), step(x))
            assert (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()) == (0, 0)
