"""Results that need grad: a replay gives them a node whose backward pass is a plan too."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close

import smallops
from tests.fusion.support import CLOSE, recorded, replayed, warns_once
from tests.support import NATIVE


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.actor, self.critic = nn.Linear(3, 8), nn.Linear(8, 2), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.actor(hidden).softmax(-1), self.critic(hidden).squeeze(-1)


def compare(model, use, *args):
    """Assert that what `use` gives, and the gradients that it leaves, do not depend on whether the model is fused."""
    args = args or [torch.linspace(-1, 1, 12).view(4, 3)]
    outcomes = []
    for fuses in (True, False):
        own, given = copy.deepcopy((model, args))
        form = recorded(own, *given) if fuses else own
        own.load_state_dict(model.state_dict())
        torch.manual_seed(1)
        results = [use(form, own, *given) for _ in range(3)]
        grads = [each.grad for each in (*own.parameters(), *given)]
        outcomes.append((results, grads, own.state_dict(), torch.get_rng_state()))
    assert_close(*outcomes, **CLOSE)


def test_both_directions_are_plans():
    fused, x = recorded(mlp(), torch.ones(4, 3)), torch.ones(4, 3)
    fused(x).sum().backward()
    with replayed(), smallops.profile() as profile:
        fused(x).sum().backward()
    assert not NATIVE or {name for name, _, _ in profile.calls} == {"fuse(Sequential)", "fuse(Sequential).backward"}


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("loss", [torch.sum, lambda y: y.T.square()[0].sum(), lambda y: y.mul_(2).sum()])
def test_gradients_accumulate(needs_grad, loss):
    compare(mlp(), lambda f, _, x: loss(f(x)).backward(), torch.randn(4, 3, requires_grad=needs_grad))


def test_many_calls_before_one_backward_pass():
    def use(f, _, x):
        sum(f(x * step).square().sum() for step in range(5)).backward()

    compare(mlp(), use)


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.RNNCell])
def test_a_cell_that_is_given_its_own_result(cell):
    def use(f, _, x, hidden):
        for _ in range(6):
            hidden = f(x, hidden)
        hidden.sum().backward()
        return hidden

    compare(cell(3, 4), use, torch.randn(2, 3), torch.randn(2, 4, requires_grad=True))


@pytest.mark.parametrize("head", [0, 1])
def test_a_result_that_is_not_used_leaves_its_weights_without_a_gradient(head):
    compare(Heads(), lambda f, _, x: f(x)[head].square().sum().backward())


def test_each_result_is_differentiated_by_itself():
    def use(f, _, x):
        probabilities, value = f(x)
        value.sum().backward(retain_graph=True)
        probabilities[:, 0].sum().backward()

    compare(Heads(), use)


@pytest.mark.parametrize("second", [0, 1])
def test_results_that_share_only_a_cat_can_each_be_differentiated(second):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.output, self.state = nn.Linear(5, 2), nn.Linear(5, 2)

        def forward(self, x, hidden):
            both = torch.cat((x, hidden.view(4, 2)), 1)
            return self.output(both).tanh(), self.state(both).tanh()

    def use(f, _, x, hidden):
        results = f(x, hidden)
        results[1 - second].sum().backward()
        results[second].square().sum().backward()

    args = torch.randn(4, 3), torch.randn(8, requires_grad=True)
    compare(Cell(), use, *args)


def test_a_result_that_another_is_made_of_has_its_whole_gradient():
    class Chained(nn.Linear):
        def forward(self, x):
            return (hidden := super().forward(x)), hidden.sin()

    def use(f, _, x):
        hidden, output = f(x)
        return grad((output * hidden).sum(), hidden)

    compare(Chained(3, 2), use)


def test_going_back_twice():
    def use(f, _, x):
        loss = f(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()

    compare(mlp(), use)


@pytest.mark.parametrize("changed", ["weight", "argument", "result"])
def test_what_was_saved_must_not_change(changed):
    net, x = nn.Sequential(*mlp(), nn.Tanh()), torch.ones(4, 3)
    y = recorded(net, x)(x)
    with torch.no_grad():
        {"weight": net[2].weight, "argument": x, "result": y}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_was_not_saved_may_change():
    def use(f, net, x):
        y = f(x)
        with torch.no_grad():
            net[0].weight.mul_(0.5), net[4].bias.add_(1)
        y.square().sum().backward()

    compare(mlp(), use)


def test_hooks_on_parameters():
    def use(f, net, x):
        seen, weight = [], net[2].weight
        with weight.register_hook(lambda grad: grad * 2), weight.register_post_accumulate_grad_hook(seen.append):
            f(x).sum().backward()
        return len(seen)

    compare(mlp(), use)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_gradient_of_a_gradient(dropout):
    def use(f, _, x):
        [slope] = grad(f(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    compare(nn.Sequential(nn.Dropout(dropout), *mlp()), use, torch.randn(4, 3, requires_grad=True))


def test_a_product_with_the_hessian():
    def use(f, net, x):
        probabilities, value = f(x)
        slopes = grad((probabilities.log() * value[:, None]).sum(), list(net.parameters()), create_graph=True)
        return grad(sum(each.square().sum() for each in slopes), list(net.parameters()))

    compare(Heads(), use)


def test_a_jacobian_in_one_batch():
    compare(
        mlp(),
        lambda f, _, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        torch.randn(3, requires_grad=True),
    )


def test_a_function_that_is_mostly_differentiated_twice_goes_back_to_torch():
    x = torch.ones(4, 3, requires_grad=True)
    fused = recorded(mlp(), x)
    with warns_once("hook", "fuse the whole step"):
        for _ in range(40):
            grad(fused(x).sum(), x, create_graph=True)
    assert smallops.explain(fused, x).route == "torch"


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True)),
        lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Unflatten(1, (2, 2))),
        lambda: nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4), nn.LogSoftmax(1)),
        lambda: nn.TransformerEncoderLayer(3, 1, 8),
        lambda: nn.Sequential(nn.Unflatten(0, (1, 4)), nn.Conv1d(4, 2, 2), nn.MaxPool1d(2)),
    ],
)
def test_layers(make):
    compare(make(), lambda f, _, x: ((y := f(x)).sin().sum().backward(), y)[1])


def test_a_result_that_is_a_view_of_a_weight():
    class Row(nn.Linear):
        def forward(self, x):
            return self.weight[1], self.bias, super().forward(x)

    compare(Row(3, 2), lambda f, _, x: sum(each.sin().sum() for each in f(x)).backward())


def test_a_stored_result_keeps_its_graph():
    class Policy(nn.Linear):
        def forward(self, x):
            choice = torch.distributions.Categorical(logits=super().forward(x))
            self.log_probs.append(choice.log_prob(action := choice.sample()))
            return action.item()

    def use(f, policy, x):
        policy.log_probs.clear()
        actions = [f(x * step) for step in range(4)]
        torch.stack(policy.log_probs).sum().backward()
        return actions

    (policy := Policy(3, 4)).log_probs = []
    compare(policy, use, torch.randn(3))


def test_results_are_freed_without_the_collector():
    fused = recorded(nn.Sequential(*mlp(), nn.Tanh()), x := torch.ones(4, 3))
    gc.disable()
    try:
        given = x.clone()
        references = [weakref.ref(given), weakref.ref(fused(given))]
        del given
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_step_on_a_second_derivative_is_one_plan():
    def use(f, _, x):
        return f(x)

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

        def forward(self, x):
            self.zero_grad()
            [slope] = grad((y := self.net(x)).sum(), x, create_graph=True)
            [curvature] = grad(slope.sum(), x, create_graph=True)
            (loss := (curvature + y).square().mean()).backward(inputs=list(self.parameters()))
            return loss.item()

    compare(Step(), use, torch.randn(5, 1, requires_grad=True))


def test_the_gradient_of_an_argument():
    def program(x):
        x.requires_grad_().square().sum().backward()
        return x.grad * 2

    fused = smallops.fuse(program, strict=True)
    for value in (1.0, 2.0, 3.0):
        fused(torch.tensor([value]))
    with replayed():
        assert fused(x := torch.tensor([4.0])) == 16
    assert (x.grad, x.requires_grad) == (8, True)
    assert fused(x) == 32


class Program(nn.Linear):
    def __init__(self, body):
        super().__init__(3, 3)
        self.body = body

    def forward(self, x):
        return self.body(self, x, super().forward(x))


def test_a_gradient_of_a_gradient_past_a_block_without_grad():
    def body(_, x, y):
        with torch.no_grad():
            scale = y.abs().mean()
        return (y / scale).sin()

    def use(f, net, x):
        [slope] = grad(f(x).sum(), net.weight, create_graph=True)
        slope.square().sum().backward()

    compare(Program(body), use)


def test_a_gradient_of_a_gradient_after_a_write_that_no_version_shows():
    def use(f, net, x):
        y = f(x)
        net[2].weight.data.add_(1)
        [slope] = grad(y.square().sum(), net[0].weight, create_graph=True)
        slope.square().sum().backward()

    compare(mlp(), use)


@pytest.mark.parametrize("body", [lambda net, x, y: (row := net.weight[0], row * y), lambda _, x, y: torch.var_mean(y)])
def test_results_of_one_node_or_of_a_view_of_a_weight(body):
    compare(Program(body), lambda f, _, x: f(x)[1].sin().sum().backward())


def test_a_result_with_gaps_can_be_written_to():
    compare(Program(lambda _, x, y: y[:, ::2]), lambda f, _, x: f(x).mul_(2).sum().backward())


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        (("gradient", "then turns off"), lambda net, x, y: (net.bias.requires_grad_(False), y)),
        (("gradient", "gradient of ProdBackward"), lambda net, x, y: y.prod()),
        (("gradient", "a view that it wrote to"), lambda net, x, y: y[0].tanh_()),
    ],
)
def test_graphs_that_a_replay_could_not_give(reason, body):
    fused = smallops.fuse(net := Program(body))
    with warns_once(*reason):
        for _ in range(3):
            net.requires_grad_()
            fused(torch.ones(2, 3))
