"""Fused training steps leave all that eager ones would."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import smallops
from smallops import rl
from smallops.ops import stream
from tests.fusion.support import recordings, replayed, warns_once
from tests.support import NATIVE, NATIVE_DRAWS


def setup(make_optimizer=torch.optim.Adam, layers=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), *copy.deepcopy(layers or [nn.Tanh()]), nn.Linear(8, 3))
    return types.SimpleNamespace(net=net, optimizer=make_optimizer(net.parameters()))


def batch(seed):
    torch.manual_seed(seed)
    return torch.randn(6, 4), torch.randn(6, 3)


def state(model):
    params = list(model.net.parameters())
    tensors = [*params, *model.net.buffers(), *(t for each in model.optimizer.state.values() for t in each.values())]
    grads = [each.grad for each in params]
    return {
        "values": [*tensors, *grads, torch.get_rng_state()],
        "versions": [each._version for each in tensors],
        "strides": [each is not None and each.stride() for each in grads],
    }


def compare(make_step, make_model=setup, calls=7, between=None, strict=True, most_recordings=4, in_torch=()):
    ours, theirs = make_model(), make_model()
    fused, plain = smallops.fuse(make_step(ours), strict=strict), make_step(theirs)
    with recordings() as made:
        for call in range(calls):
            outcomes = []
            for model, step in ((ours, fused), (theirs, plain)):
                outcomes.append((step(*batch(call)), state(model)))
                if between:
                    outcomes[-1] = copy.deepcopy(outcomes[-1])
                    between(model, call)
            assert_close(*outcomes, rtol=1e-4, atol=2e-5)
    assert len(made) <= most_recordings
    if strict and NATIVE:
        steps = smallops.explain(fused, *batch(0)).steps
        assert {step.op for step in steps if step.route == "torch"} == set(in_torch)
        assert steps
    return fused, ours


def trainer(loss=functional.mse_loss, clip=None, set_to_none=True):
    def make(model):
        def step(x, y):
            model.optimizer.zero_grad(set_to_none)
            value = loss(model.net(x), y)
            value.backward()
            norm = clip(model.net.parameters(), 0.1) if clip else None
            model.optimizer.step()
            return value.detach(), norm

        return step

    return make


@pytest.mark.parametrize("library", [torch.optim, smallops.optim])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("AdamW", {"amsgrad": True}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"centered": True}),
    ],
)
def test_optimizers_with_a_schedule(library, name, options):
    def make_model():
        model = setup(lambda params: getattr(library, name)(params, lr=0.01, **options))
        model.schedule = torch.optim.lr_scheduler.ExponentialLR(model.optimizer, 0.7)
        return model

    compare(trainer(), make_model, between=lambda model, _: model.schedule.step())


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "clip",
    [
        nn.utils.clip_grad_norm_,
        nn.utils.clip_grad_value_,
        smallops.optim.clip_grad_norm_,
        smallops.optim.clip_grad_value_,
    ],
)
def test_clipping(clip, set_to_none):
    compare(trainer(clip=clip, set_to_none=set_to_none))


@pytest.mark.parametrize(
    "layer",
    [nn.ReLU(), nn.Sigmoid(), nn.LeakyReLU(), nn.SiLU(), nn.Softplus(), nn.LayerNorm(8), nn.Softmax(1)],
    ids=str,
)
def test_backward_kernels_of_layers(layer):
    compare(trainer(), lambda: setup(lambda params: torch.optim.SGD(params, 0.5), [layer]))


@pytest.mark.parametrize(
    "loss",
    [
        functional.smooth_l1_loss,
        functional.huber_loss,
        lambda x, y: (x[:, 0] * x[1:3].sum() - y[:, 1]).abs().clamp(max=1).sum(),
        lambda x, y: -torch.distributions.Categorical(logits=x).log_prob(y.argmax(1)).mean(),
        lambda x, y: (rl.categorical_log_prob(x, y.argmax(1)) + rl.categorical_entropy(x)).mean(),
        lambda x, y: rl.sample_tanh_normal(x, x.exp(), rsample=True, event_dims=1)[1].mean(),
        lambda x, y: torch.minimum(x, y).max(1).values.sum(),
    ],
)
def test_backward_kernels_of_losses(loss):
    ours, theirs = (setup(lambda params: torch.optim.SGD(params, 0.1)) for _ in range(2))
    fused, plain = smallops.fuse(trainer(loss)(ours), strict=True), trainer(loss)(theirs)
    for call in range(4):
        assert_close((fused(*batch(call)), state(ours)), (plain(*batch(call)), state(theirs)), rtol=1e-4, atol=2e-5)
    with replayed():
        fused(*batch(0))


def test_buffers_and_random_draws():
    layers = [nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.2)]
    has_native_coins = NATIVE_DRAWS or stream.is_native(stream.COINS, torch.float32)  # as it has without MKL
    in_torch = {"native_batch_norm", "native_batch_norm_backward", *["bernoulli_"] * (not has_native_coins)}
    compare(trainer(), lambda: setup(lambda params: torch.optim.SGD(params, 0.1), layers), in_torch=in_torch)


def test_accumulating_gradients():
    def make(model):
        return lambda x, y: functional.mse_loss(model.net(x), y).backward()

    def between(model, call):
        if call % 3 == 2:
            model.optimizer.step()
            model.optimizer.zero_grad()

    compare(make, calls=10, between=between)


def test_updating_by_hand():
    def make(model):
        def step(x, y):
            grads = torch.autograd.grad(functional.mse_loss(model.net(x), y), list(model.net.parameters()))
            for param, grad in zip(model.net.parameters(), grads, strict=True):
                param.data -= 0.1 * grad

        return step

    compare(make)


def test_mixing_with_eager_steps_and_checkpoints():
    def between(model, call):
        if call == 3:
            trainer()(model)(*batch(99))
        if call == 5:
            model.optimizer.load_state_dict(copy.deepcopy(model.optimizer.state_dict()))
        if call == 7:
            model.optimizer.param_groups[0].update(weight_decay=0.5, betas=(0.5, 0.6))
        if call == 9:
            model.net[0].requires_grad_(False)

    compare(trainer(), calls=13, between=between, most_recordings=10)


def test_several_optimizers():
    def make_model():
        model = setup()
        model.critic = nn.Linear(3, 1)
        model.target, model.other = copy.deepcopy(model.critic), smallops.optim.Adam(model.critic.parameters())
        return model

    def make(model):
        def step(x, y):
            model.other.zero_grad()
            with torch.no_grad():
                goal = model.target(y) + 1
            functional.mse_loss(model.critic(y), goal).backward()
            model.other.step()
            model.critic.requires_grad_(False)
            model.optimizer.zero_grad()
            model.critic(model.net(x)).mean().backward()
            model.optimizer.step()
            model.critic.requires_grad_(True)
            rl.polyak_update_(model.target, model.critic, 0.1)
            return model.target.weight.detach().clone(), model.critic.weight.grad.clone()

        return step

    compare(make, make_model)


def test_a_step_with_a_closure():
    def make(model):
        def step(x, y):
            def closure():
                model.optimizer.zero_grad()
                (loss := functional.mse_loss(model.net(x), y)).backward()
                return loss

            return model.optimizer.step(closure).detach()

        return step

    compare(make)


def with_hook(x, y):
    x.register_hook(lambda grad: grad * 2)
    return functional.mse_loss(x, y)


def twice(x, y):
    [grad] = torch.autograd.grad(functional.mse_loss(x, y), x, create_graph=True)
    return grad.square().sum()


def test_a_penalty_on_a_gradient():
    compare(trainer(twice))


@pytest.mark.parametrize(
    ("make", "make_model", "reason"),
    [
        (trainer(with_hook), setup, ("hook", "register_hook")),
    ],
)
def test_what_runs_as_written(make, make_model, reason):
    with warns_once(*reason):
        compare(make, make_model, strict=False, most_recordings=4)


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook", "step"])
def test_a_hook_that_comes_later_is_noticed(kind, capsys):
    fused, model = compare(trainer(), strict=False)
    register = model.optimizer.register_step_post_hook if kind == "step" else getattr(model.net[0].bias, kind)
    with register(lambda *_: print(end="x")), warns_once("hook", "hook"):
        for call in range(3):
            fused(*batch(call))
    assert capsys.readouterr().out == "xxx"


def test_a_graph_from_before_the_call():
    leaf = torch.ones(3, requires_grad=True)
    fused = smallops.fuse(lambda x: x.sum().backward())
    with warns_once("outer-graph", "before the call"):
        for _ in range(3):
            fused(leaf * 2)
    assert leaf.grad.tolist() == [6, 6, 6]


def test_explaining_takes_no_step():
    model = setup(lambda params: torch.optim.SGD(params, 0.1))
    args, before = batch(0), copy.deepcopy(state(model))
    assert smallops.explain(smallops.fuse(trainer()(model)), *args).route == ("numba" if NATIVE else "torch")
    assert_close(state(model), before, rtol=0, atol=0)


def gradient_at(bound):
    tie = torch.ones((), requires_grad=True)
    return torch.autograd.grad(tie.clamp(min=bound), tie)[0].item()


# How a changing number meets a tensor that needs a gradient, and whether one recording serves all its values.
ANNEALED = {
    "mul": (lambda w, c: c * w + w.mul(c) + smallops.mul(w, c) + (w + 0).mul_(c), True),
    "div": (lambda w, c: w / c + c / w + w.div(other=c), True),
    "clamp": (
        lambda w, c: w.clamp(1 - c, 1 + c) + w.clamp(min=c) + w.clamp(c, 1.5) + w.clamp_max(c),
        gradient_at(1.0) == gradient_at(torch.ones(())),
    ),
    "lerp": (lambda w, c: torch.lerp(w.square(), w, c), False),
    "sums": (lambda w, c: (w + c) * (c - w) * w.where(w > c, c) * w.masked_fill(w < c, c), True),
    "0-dim": (lambda w, c: w.sum() * c, True),
    "integer": (lambda w, c: w * round(c * 8), True),
    "pow": (lambda w, c: w**c + c**w, False),
    "alpha": (lambda w, c: torch.add(w, w.square(), alpha=c), False),
    "value": (lambda w, c: torch.addcmul(w, w, w, value=c), False),
    "slope": (lambda w, c: functional.leaky_relu(-w, c), False),
    "rounded": (lambda w, c: w.div(c, rounding_mode="floor") * w, False),
    "beyond float32": (lambda w, c: w / (1e39 * (c + 1)), False),
}


@pytest.mark.parametrize("name", ANNEALED)
def test_a_changing_number_reaches_the_backward_pass(name):
    formula, is_followed = ANNEALED[name]
    weight = torch.tensor([0.25, 0.5, 1.0, 1.25, 1.5, 2.0], requires_grad=True)

    def step(c):
        loss = formula(weight, c).sum()
        return loss.detach(), *torch.autograd.grad(loss, weight)

    fused = smallops.fuse(step, strict=True)
    with recordings() as made:
        for c in (0.1, 0.2, 0.25, 0.5, 1.0, 2.0):
            assert_close(fused(c), step(c))
    assert len(made) == NATIVE * (3 if is_followed else 6)


def test_a_scheduler_that_steps_inside():
    def make_model():
        model = setup()
        model.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(model.optimizer, 5)
        return model

    def make_step(model):
        step = trainer()(model)
        return lambda x, y: (step(x, y), model.schedule.step())

    _, model = compare(make_step, make_model, most_recordings=5)
    assert model.schedule.last_epoch == 7


def test_an_op_that_writes_what_autograd_has_saved():
    compare(trainer(), lambda: setup(layers=[nn.RReLU()]), in_torch=["rrelu_with_noise", "rrelu_with_noise_backward"])


def test_optimizers_that_first_step_on_different_paths():
    weights, scope = [torch.ones(1, requires_grad=True) for _ in range(3)], types.SimpleNamespace(step=0, alpha=1.0)
    optimizers = [torch.optim.Adam([each]) for each in weights]

    @smallops.fuse
    def update():
        for weight, optimizer in list(zip(weights, optimizers, strict=True))[: 1 if scope.step % 2 else 3]:
            optimizer.zero_grad()
            (weight * scope.alpha).square().sum().backward()
            optimizer.step()
            scope.alpha = weight.item()

    for scope.step in range(1, 12):
        update()
    with replayed():
        for scope.step in range(12, 14):
            update()
