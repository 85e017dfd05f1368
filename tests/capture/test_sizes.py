"""Sizes that change: one plan serves them all, and whatever else depends on the size is followed or ties it."""

import array
import ctypes
import gc
import math
import random
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import smallops
from smallops.autograd import capturing
from smallops.fusion import budget
from smallops.fusion.recording import PlanInputs
from smallops.native import startup
from smallops.native.abi.plan import PackedPlan
from smallops.native.runtime.resizing import resize
from tests.fusion.support import agree, recordings, replayed, warns_once

SIZES = [5, 6, 9, 12, 10, 20, 13, 7, 3, 2, 4, 33, 16, 8, 64, 11]


def batches(*rest, sizes=SIZES):
    return lambda: [[torch.randn(size, *rest)] for size in sizes]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))


def acting():
    net = mlp()

    @torch.no_grad()
    def act(x):
        choice, normal = Categorical(logits=net(x)), Normal(net(x), 1)
        return choice.log_prob(choice.sample()), normal.log_prob(normal.sample()).sum(-1), x.mean().item()

    return act


def with_grad():
    net, results = mlp(), []
    return lambda x: results.append(net(x).square().mean(0)), lambda: torch.autograd.grad(
        results.pop().sum(), list(net.parameters())
    )


def learning():
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        loss = functional.mse_loss(net(x), x[:, :2]) + net(x).mean() + net(x)[torch.arange(len(x)), 0].sum() / x.size(0)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, net.state_dict


def attention():
    layer = nn.Linear(4, 12)

    @torch.no_grad()
    def attend(x):
        length, width = x.shape
        q, k, v = layer(x).view(length, 3, 2, width // 2).permute(1, 2, 0, 3)
        scores = (q @ k.transpose(1, 2) / math.sqrt(width)).masked_fill(torch.ones(length, length).triu(1).bool(), -1e9)
        return (scores.softmax(-1) @ v).transpose(0, 1).reshape(length, width)

    return attend


def convolution():
    net = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2, padding=1), nn.Flatten(), nn.Linear(18, 1))
    return torch.no_grad()(net)


def over_sequences():
    net = mlp()
    return torch.no_grad()(lambda x: net(torch.stack([x, x, x], 1)))


@pytest.mark.parametrize("make", [acting, learning, over_sequences])
def test_most_sizes_need_no_recording(make):
    with recordings() as made:
        agree(make, batches(4, sizes=[9, 12, 10, 20, 13, 14, *range(11, 256, 7)]), replays=30)
    assert len(made) <= 6


@pytest.mark.parametrize("make", [acting, learning, with_grad, attention, convolution])
def test_sizes_that_equal_others_and_those_of_other_ranges(make):
    agree(make, batches(4, sizes=[*SIZES, 1, 256, 257, 300, 400, 500, 12]), replays=0)


def test_each_size_has_results_of_its_own():
    fused = smallops.fuse(lambda x: (x * 2).T)
    results = [fused(torch.ones(size, 3)) for size in (4, 5, 6, 7, 8)]
    with replayed():
        results += [fused(torch.ones(size, 3)) for size in (9, 200, 9, 2)]
    for result, size in zip(results, (4, 5, 6, 7, 8, 9, 200, 9, 2), strict=True):
        assert torch.equal(result, torch.full((3, size), 2.0))


def test_a_size_that_comes_again_while_another_is_followed():
    sizes = [5, 6, 7, 8, 8, 8, 8, 9, 10, 11, 8, 12, 7, 7, 7, 9, 8]
    agree(lambda: lambda x: x / len(x), batches(3, sizes=sizes), replays=7)


def test_threads_with_a_size_each():
    fused = smallops.fuse(lambda x: torch.erfinv(x / len(x)) + 1)  # torch's op lets another thread run

    def work(size):
        x = torch.ones(size, 64)
        return all(torch.allclose(fused(x), torch.erfinv(x / size) + 1) for _ in range(300))

    assert all(map(work, (4, 5, 6, 7, 8)))
    with replayed():
        fused(torch.ones(77, 64))
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, (9, 100, 250)))


@pytest.mark.native
def test_a_plan_that_another_thread_is_making_is_not_made_twice(monkeypatch):
    def plan(self, *args, original=PlanInputs.plan):
        if self.domain:
            claimed.append(self.domain.claim.acquire(blocking=False))
        return original(self, *args)

    claimed, fused = [], smallops.fuse(lambda x: x * 2)
    monkeypatch.setattr(PlanInputs, "plan", plan)
    with warnings.catch_warnings(action="ignore"):
        assert all(fused(torch.ones(size)).tolist() == [2] * size for size in range(10, 30))
    assert claimed
    assert not any(each.domain and each.route == "numba" for each in fused.__smallops__.store.plans)


@pytest.mark.native
def test_a_plan_serves_no_size_beyond_its_table():
    plan = array.array("q", PackedPlan.pack(least_size=5, size_count=2, serves=[1, 1], blanks=[1]))
    serves = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(startup.load(resize))
    assert [bool(serves(plan.buffer_info()[0], size, 0)) for size in (4, 5, 6, 7)] == [False, True, True, False]


def test_a_function_that_is_asked_for_does_not_wait_for_another_size(monkeypatch):
    monkeypatch.setattr(budget, "_MAX_WAITS", 1000)
    agree(lambda: lambda x: x * 2, lambda: [[torch.ones([2] * rank)] for rank in range(6) for _ in range(4)])


def test_a_length_that_is_redefined(monkeypatch):
    fused = smallops.fuse(lambda x: x * len(x))
    for size in range(10, 20):
        fused(torch.ones(size))
    with replayed():
        fused(torch.ones(20))
    monkeypatch.setattr(torch.Tensor, "__len__", lambda _: 2)
    assert fused(torch.ones(21))[0] == 2


def padded(x):
    return torch.cat([x, x.new_ones(32 - len(x) % 32, 3, 4)])


def averages_over_two_dimensions(x):
    WEIGHT.grad = None
    (padded(x) * WEIGHT).mean((0, 1)).sum().backward()
    return WEIGHT.grad


WEIGHT, WIDTH = torch.ones(4, requires_grad=True), np.int64(32)


@pytest.mark.parametrize(
    "program",
    [
        averages_over_two_dimensions,
        lambda x: functional.cross_entropy(scores := padded(x)[:, 0], scores.softmax(1)),
        lambda x: (x + torch.ones(max(len(x), 32)).sum(), torch.ones(WIDTH) + 1),
    ],
)
def test_an_extent_that_is_the_same_in_both_runs(program):
    agree(lambda: program, batches(3, 4, sizes=[*range(17, 26), 40, 100, 27]), replays=1)


def test_views_that_overlap_at_one_size_only():
    agree(lambda: lambda x: x[-1, ::2].sub_(x[2, 0]) * 1, batches(4, sizes=[5, 6, 9, 12, 10, 11, 3]), replays=0)


def test_a_share_of_the_size():
    sizes = [10, 60, 20, 30, 40, 50, 25, 39, 100, 59]
    agree(lambda: lambda x: x.topk(int(0.1 * len(x))).values.sum(), batches(sizes=sizes), replays=0)
    agree(lambda: lambda x: x * int(0.1 * len(x)), batches(sizes=sizes), replays=5)


def test_a_cache_that_grows():
    def make():
        layer, agent = nn.Linear(4, 8), types.SimpleNamespace(cache=torch.zeros(2, 4), position=0)

        @torch.no_grad()
        def step(x):
            query, key = layer(x).chunk(2)
            agent.cache, agent.position = torch.cat([agent.cache, key[None]]), agent.position + 1
            return (agent.cache @ query).softmax(0) @ agent.cache * agent.position

        return step, lambda: agent.cache

    agree(make, batches(sizes=[4] * 30), replays=22)
    agree(make, batches(sizes=[4] * 300), replays=30, strict=False)


def test_a_cache_of_several_heads_that_grows_from_nothing():
    def make():
        layer, agent = nn.Linear(16, 32), types.SimpleNamespace(keys=torch.zeros(2, 4, 0, 4))

        @torch.no_grad()
        def step(x):
            query, key = (each.view(2, 1, 4, 4).transpose(1, 2) for each in layer(x).chunk(2, -1))
            agent.keys = torch.cat([agent.keys, key], 2)
            return (query @ agent.keys.transpose(-1, -2)).softmax(-1) @ agent.keys

        return step

    agree(make, batches(16, sizes=[2] * 40), replays=25, strict=False)


def test_a_gradient_of_a_gradient_at_another_size():
    def make():
        net, results = mlp(), []

        def slopes():
            weight = net[0].weight
            [slope] = torch.autograd.grad(results.pop().sin().sum(), weight, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), weight)

        return lambda x: results.append(net(x).view(len(x) * 2) / len(x)), slopes

    agree(make, batches(4, sizes=SIZES[:7]), replays=0)


# The first four sizes give no sign of what a later one does.
@pytest.mark.parametrize(
    "program",
    [
        *(lambda x: x + 1 if len(x) == 7 else x - 1, lambda x: x * (len(x) % 2), lambda x: x * (x.shape[0] > 30)),
        *(
            lambda x: x[:24] * 2,
            lambda x: x[-24:] * 2,
            lambda x: x[::2] * 2,
            lambda x: x[3:] * 2,
            lambda x: x.chunk(2)[0] * 2,
        ),
        *(lambda x: x * max(len(x), 24), lambda x: x * min(x.size(0), 24), lambda x: x * max(map(len, [x, "a" * 24]))),
        *(
            lambda x: x * max(size for size in (len(x), 24)),
            lambda x: x * (len(x) // 32),
            lambda x: x / math.sqrt(len(x)),
        ),
        *(lambda x: x * (7 in x.shape), lambda x: x * (x.shape == (7, 4)), lambda x: x * {7: 2}.get(len(x), 1)),
        *(lambda x: x * len(str(len(x) + 70)), lambda x: x * bool(len(x) - 7), lambda x: x * sorted([len(x), 24])[1]),
        *(lambda x: x * (1 / len(x)), lambda x: x * any(reversed([len(x) - 7])), lambda x: x[: len(x) // 2] * 2),
        *(lambda x: x * len(range(len(x))[:24]), lambda x: x * len({len(x), 7}), lambda x: x * len({len(x): 0, 7: 0})),
        *(lambda x: x.diag() * 2, lambda x: x[2:][2:].squeeze(0) * 2, lambda x: x * (x[:24].numel() - x.numel())),
        lambda x: functional.interpolate(x.T.repeat(1, 8)[None], scale_factor=1 / 32 + 0.001) * 2,
        lambda x: functional.avg_pool1d(x.T[None], 2) * 2,
    ],
)
def test_what_else_depends_on_the_size(program):
    agree(lambda: program, batches(4, sizes=[10, 11, 4, 12, 8, 20, 7, 5, 6, 33, 64, 9]), replays=0)


def catches(x):
    try:
        return x.T[:, 24] * 2
    except IndexError:
        return x[0] * 3


def writes_if_it_can(x):
    x.T.contiguous()[:, :7].reshape(-1).mul_(2)
    (wide := torch.ones(2, 7))[:, : len(x)].reshape(-1).mul_(2)
    return wide


@pytest.mark.parametrize(
    "program",
    [lambda x: x.T[:, :24] * 2, lambda x: x[:24, [0]] * 2, lambda x: x[True, :24] * 2, catches, writes_if_it_can],
)
def test_what_torch_decides_without_an_op(program):
    agree(lambda: program, batches(4, sizes=[2, 3, 4, 5, 6, 7, 33]), replays=0)


def test_chunks_whose_sizes_happen_to_lie_on_a_line():
    agree(lambda: lambda x: x.chunk(3)[-1] * 2, batches(sizes=[4, 5, 3, 6, 9, 8, 10, 32]), replays=0)


def test_a_size_that_is_an_error():
    fused = smallops.fuse(lambda x: x[3] + x.view(-1, 2).sum() + x.topk(4).values, strict=True)
    for size in (8, 10, 20, 12, 6, 14):
        fused(torch.ones(size))
    for size, error in ((7, RuntimeError), (2, IndexError)):
        with pytest.raises(error):
            fused(torch.ones(size))


def test_without_strict_random_sizes_soon_have_a_plan():
    fused, sizes = smallops.fuse(torch.no_grad()(mlp())), random.Random(0).choices(range(2, 101), k=200)
    for size in sizes[:10]:
        fused(torch.ones(size, 4))
    with replayed():
        for size in sizes[10:]:
            fused(torch.ones(size, 4))


def test_a_loop_over_the_size_is_not_recorded_for_each():
    cell = nn.GRUCell(4, 4)

    @smallops.fuse
    @torch.no_grad()
    def encode(sequence):
        hidden = None
        for step in sequence:
            hidden = cell(step, hidden)
        return hidden

    with warns_once("keeps-changing", "keep changing in shape"), recordings() as made:
        for length in random.Random(0).choices(range(2, 53), k=300):
            encode(torch.ones(length, 4))
    assert len(made) <= 3


def gradients_at(function, module, args):
    module.zero_grad()
    results = tree_leaves(function(*args))
    sum(each.sin().sum() for each in results).backward()
    return results, [each.grad for each in module.parameters()]


WITH_GRAD = {
    "rows": (mlp, lambda size: [torch.randn(size, 4)]),
    "a stride": (lambda: nn.GRUCell(4, 8), lambda size: [torch.randn(3, size, 4)[:, 1]]),
    "an LSTM's rows": (lambda: nn.LSTM(4, 8), lambda size: [torch.randn(2, size, 4)]),
    "a view as the result": (lambda: nn.Sequential(mlp(), nn.Flatten(0)), lambda size: [torch.randn(size, 4)]),
}


@pytest.mark.parametrize("name", WITH_GRAD)
def test_results_that_need_grad_share_their_plans(name, monkeypatch):
    (make, arguments), captures, record = WITH_GRAD[name], [], capturing.record
    fused = smallops.fuse(module := make())
    for size in range(33, 90):
        gradients_at(fused, module, arguments(size))
    monkeypatch.setattr(capturing, "record", lambda *args, **kwargs: captures.append(1) or record(*args, **kwargs))
    for size in (2, 4, 8, 9, 200, 9):
        args = arguments(size)
        with replayed():
            found = gradients_at(fused, module, args)
        torch.testing.assert_close(found, gradients_at(module, module, args), rtol=1e-4, atol=1e-4)
    assert not captures


def test_calls_of_several_sizes_meet_in_one_pass_that_makes_a_graph():
    fused = smallops.fuse(module := mlp())
    for size in range(10, 20):
        fused(torch.ones(size, 4))
    batches = [torch.randn(size, 4) for size in (3, 50, 8)]
    with replayed():
        results = list(map(fused, batches))

    def second(results):
        [first] = torch.autograd.grad(torch.cat(results).sin().sum(), module[0].weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), module[0].bias)

    torch.testing.assert_close(second(results), second(list(map(module, batches))), rtol=1e-4, atol=1e-4)


def test_a_node_outlives_its_function():
    fused = smallops.fuse(module := mlp())
    for size in range(10, 20):
        fused(torch.ones(size, 4))
    with replayed():
        result = fused(x := torch.randn(7, 4))
    del fused
    gc.collect()
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), module[0].bias) for each in (result, module(x))))


def test_a_function_whose_backward_pass_has_no_plan_for_all_sizes_goes_back_to_one_each():
    weight = torch.ones(4, requires_grad=True)
    fused = smallops.fuse(lambda x: (x * weight).cumsum(0).flip(0).tanh())
    with warnings.catch_warnings(action="ignore"):
        for size in range(10, 40):
            results = (each(torch.full((size, 4), 0.01)).sum() for each in (fused, fused.__wrapped__))
            torch.testing.assert_close(*(torch.autograd.grad(each, weight) for each in results))
    assert not any(each.domain for each in fused.__smallops__.store.plans)


def test_a_means_count_is_not_taken_for_another_size_that_has_equalled_it():
    weight = torch.ones(4, requires_grad=True)

    def loss(x):
        return (x * weight).view(-1, 2, 2).mean((0, 1)).sum() + (torch.ones(len(x) // 2 * 4) * weight[0]).sum()

    fused = smallops.fuse(loss)
    with warnings.catch_warnings(action="ignore"):
        for size in [10, 14, 18, 22, 26, 6, 30, 20, 24, 28] * 3 + [3, 7]:
            gradients = (torch.autograd.grad(each(torch.ones(size, 4)), weight) for each in (fused, loss))
            torch.testing.assert_close(*gradients)
