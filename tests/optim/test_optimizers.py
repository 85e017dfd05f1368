# ruff: noqa: B023 - each closure is used within its own turn of the loop
import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops import optim
from tests.support import MODE, routed

CASES = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1, "betas": (0.3, 0.9), "eps": 1e-3}),
    ("Adam", {"fused": True}),
    ("Adam", {"foreach": True, "weight_decay": 0.1}),
    ("Adam", {"lr": torch.tensor(0.01)}),
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "weight_decay": 0}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {"momentum": 0.5, "alpha": 0.9}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
]
every_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
every_kind = pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop"])


def parameters():
    torch.manual_seed(0)
    channels_last = torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    tensors = [torch.randn(7, 5), torch.randn(()), channels_last, torch.randn(40, dtype=torch.float64)]
    return [nn.Parameter(each) for each in tensors]


def both(name, params=parameters, **options):
    def make(library):
        first, *rest = params()
        return getattr(library, name)(
            [{"params": [first], "lr": 0.02}, {"params": rest}], **{"lr": 0.01, **copy.deepcopy(options)}
        )

    return make(optim), make(torch.optim)


def held(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step(optimizer, seed, missing=None):
    torch.manual_seed(seed)
    for index, param in enumerate(held(optimizer)):
        param.grad = None if index == missing else torch.randn_like(param)
    return optimizer.step()


def assert_same(ours, theirs):
    close = {"rtol": 2e-6, "atol": 2e-6}
    assert_close(held(ours), held(theirs), **close)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], **close)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert [each._version for each in held(ours)] == [each._version for each in held(theirs)]


@every_case
def test_steps_match_torch_with_a_schedule_and_missing_gradients(name, options):
    pair = both(name, **options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in pair]
    for count in range(8):
        with routed("numba") if count > 1 else torch.enable_grad():
            for optimizer, schedule in zip(pair, schedules, strict=True):
                step(optimizer, count, missing={0: 1, 4: 0, 5: 3}.get(count))
                schedule.step()
        assert_same(*pair)
    assert isinstance(pair[0], type(pair[1]))


@every_case
def test_state_dicts_load_either_way_round(name, options):
    trained, fresh = both(name, **options), both(name, **options)
    for source, target in zip(trained, reversed(fresh), strict=True):
        for seed in range(3):
            step(source, seed)
        target.load_state_dict(copy.deepcopy(source.state_dict()))
        step(target, 9)
    assert_same(*fresh)


@every_kind
@pytest.mark.parametrize(
    "params",
    [
        lambda: [nn.Parameter(torch.full((3,), float(index))) for index in range(100)],
        lambda: [nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in (torch.float32, torch.cfloat, torch.bfloat16)],
        lambda: [nn.Parameter(each) for each in (torch.ones(0), torch.ones(4, 4)[:, ::2], torch.ones(1))],
        lambda: [nn.Parameter(each) for each in torch.ones(4).expand(3, 4)],
    ],
    ids=["many", "other dtypes", "empty and strided", "shared memory"],
)
def test_unusual_parameters(name, params):
    pair = both(name, params)
    for seed in range(3):
        for optimizer in pair:
            step(optimizer, seed)
    assert_same(*pair)


@every_kind
def test_closures_hooks_and_subclasses(name):
    class Logging(getattr(optim, name)):
        def step(self, closure=None):
            events.append("step")
            return super().step(closure)

    def closure():
        optimizer.zero_grad()
        loss = sum(param.square().sum() for param in held(optimizer))
        loss.backward()
        return loss

    for kind, inner in ((getattr(optim, name), []), (Logging, ["step"])):
        optimizer, events = kind(parameters(), lr=0.01), []
        optimizer.register_step_pre_hook(lambda _, args, kwargs: events.append(kwargs["closure"]))
        optimizer.register_step_post_hook(lambda *_: events.append("after"))
        with torch.no_grad():
            losses = [optimizer.step(closure=closure) for _ in range(3)]
        assert losses[0] > losses[1] > losses[2]
        assert events == [closure, *inner, "after"] * 3


def test_the_profiler_sees_the_step():
    ours, _ = both("Adam")
    with torch.profiler.profile() as profile:
        step(ours, 0)
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.events()]


@every_kind
def test_copies_go_on_alike(name):
    ours, _ = both(name)
    step(ours, 0)
    copies = [pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)]
    with routed("numba"):
        for each in (ours, *copies):
            step(each, 1)
    assert_close([held(each) for each in copies], [held(ours)] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_sparse_gradients(name):
    ours, theirs = both(name)
    for optimizer in (ours, theirs):
        step(optimizer, 0)
        held(optimizer)[0].grad = torch.ones(7, 5).to_sparse()
        if name == "SGD":
            optimizer.step()
        else:
            with pytest.raises(RuntimeError, match="sparse"):
                optimizer.step()
    assert_same(ours, theirs)


def test_a_step_between_forward_and_backward_is_noticed():
    ours, _ = both("Adam")
    step(ours, 0)
    loss = held(ours)[0].square().sum()
    with routed("numba"):
        step(ours, 1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_differentiable_step_is_torchs():
    start = torch.ones(2, requires_grad=True)
    param = start.clone()
    param.grad = 3 * start
    optim.SGD([param], lr=0.1, differentiable=True).step()
    assert_close(torch.autograd.grad(param.sum(), start)[0], torch.full((2,), 0.7))


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_skips_a_bad_step(fused):
    pair = both("Adam", lambda: [nn.Parameter(torch.ones(2)) for _ in range(2)], fused=fused)
    for optimizer in pair:
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, 2, torch.inf, 3):
            optimizer.zero_grad()
            scaler.scale(sum(held(optimizer)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same(*pair)


def test_a_compiled_step():
    ours, theirs = both("Adam")
    ours.step = torch.compile(ours.step, backend="eager")
    for seed in range(3):
        step(ours, seed), step(theirs, seed)
    assert_close(held(ours), held(theirs), rtol=2e-6, atol=2e-6)


def test_zero_grad():
    ours, _ = both("SGD")
    step(ours, 0, missing=1)
    first = held(ours)[0].grad
    for needs_grad in (False, True):
        first.fill_(1).requires_grad_(needs_grad)
        ours.zero_grad(set_to_none=False)
        assert held(ours)[0].grad is first
        assert not first.any()
        assert not first.requires_grad
    ours.zero_grad()
    assert all(param.grad is None for param in held(ours))


def test_explaining_a_step_changes_nothing():
    ours, _ = both("Adam")
    held(ours)[0].grad = torch.ones(7, 5)
    assert "no state yet" in smallops.explain(ours.step).reason
    assert not ours.state
    step(ours, 0)
    before = copy.deepcopy(held(ours))
    assert smallops.explain(ours.step).route == ("torch" if MODE == "off" else "numba")
    assert_close(held(ours), before, rtol=0, atol=0)


def after_a_change(library, name, change, count=1):
    params = [nn.Parameter(torch.ones(2)) for _ in range(count)]
    optimizer, error = getattr(library, name)(params, lr=0.1, weight_decay=0.5), None
    for param in params:
        param.grad = torch.tensor([1.0, -2.0])
    for _ in range(3):
        optimizer.step()
    change(optimizer.param_groups[0])
    try:
        optimizer.step()
    except Exception as raised:
        error = type(raised)
    return error, params


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("AdamW", {"decoupled_weight_decay": False}),
        ("Adam", {"betas": (1.0, 0.9)}),
        ("Adam", {"betas": (0.9, 1.5)}),
        *((name, {"lr": 1e40}) for name in ("Adam", "SGD", "RMSprop")),
    ],
)
def test_settings_that_only_a_group_can_be_given(name, setting):
    ours, theirs = (
        after_a_change(library, name, lambda group: group.update(setting)) for library in (optim, torch.optim)
    )
    assert ours[0] is theirs[0]
    assert_close(ours[1], theirs[1], equal_nan=True)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_a_late_sparse_gradient_leaves_the_group_as_it_was(name):
    def make_sparse(group):
        group["params"][-1].grad = torch.ones(2).to_sparse()

    ours, theirs = (after_a_change(library, name, make_sparse, count=40) for library in (optim, torch.optim))
    assert ours[0] is theirs[0] is RuntimeError
    assert_close(ours[1], theirs[1])


@pytest.mark.parametrize("wrap", [lambda step: step, smallops.fuse])
def test_a_step_that_changes_the_gradients_in_torch(wrap):
    optimizers = both("SGD", momentum=0.9, nesterov=True, foreach=True)
    for optimizer, run in zip(optimizers, (wrap(lambda: optimizers[0].step()), optimizers[1].step), strict=True):
        for param in held(optimizer):
            param.grad = torch.ones_like(param)
        with warnings.catch_warnings(action="ignore"):
            for _ in range(6):
                run()
    assert_close(*([param.grad for param in held(each)] for each in optimizers))
    assert_same(*optimizers)
