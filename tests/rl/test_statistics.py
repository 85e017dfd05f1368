import copy
import math
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import smallops
from smallops import rl
from tests.support import NATIVE, check, routed


def test_variance_far_from_zero():
    statistics = rl.RunningMeanStd()
    with routed("numba"):
        for value in (10000, 10001, 10002):
            statistics.update(tensor(float(value)))
    assert (statistics.mean, statistics.count) == (10001, 3)
    assert statistics.var == pytest.approx(2 / 3, rel=1e-12)


def test_the_count_goes_past_float32():
    statistics = rl.RunningMeanStd()
    statistics.count += 2**24
    statistics.update(1.0)
    assert int(statistics.count) == 2**24 + 1


def test_batches_masks_and_merging_agree_with_numpy():
    random = np.random.default_rng(0)
    samples, kept = random.normal(5, 3, (6, 4, 5, 2, 3)).astype(np.float32), random.random((6, 4, 5)) < 0.7
    kept[0], samples[~kept] = False, math.nan
    samples[0] = math.nan
    first, second = rl.RunningMeanStd((2, 3)), rl.RunningMeanStd((2, 3))
    with routed("numba"):
        for index, (batch, mask) in enumerate(zip(samples, kept, strict=True)):
            (first if index < 2 else second).update(batch, mask=mask)
    first.merge(second)
    first.merge(rl.RunningMeanStd((2, 3)))
    used = samples[kept].astype(np.float64)
    np.testing.assert_allclose((first.mean, first.var), (used.mean(0), used.var(0)), rtol=1e-12)
    with routed("numba"):
        array, clipped = first.normalize(samples[kept]), first.normalize(tensor(samples[kept]), clip=1)
    np.testing.assert_allclose(array, (used - used.mean(0)) / used.std(0), atol=1e-6)
    assert array.dtype == np.float32
    assert clipped.equal(tensor(array).clamp(-1, 1))


def test_reward_scaling_and_episodes_agree_with_a_plain_loop():
    random, scaler, tracker = np.random.default_rng(0), rl.RewardScaler(3, gamma=0.9), rl.EpisodeTracker(3, window=7)
    discounted, seen, running, finished = np.zeros(3), [], [[], [], []], []
    for _ in range(40):
        rewards, (terminated, truncated, dropped) = random.normal(size=3), random.random((3, 3)) < 0.15
        with routed("numba"):
            scaled = scaler.scale(rewards, terminated, truncated, mask=~dropped)
            ended = tracker.update(rewards, terminated, truncated, mask=~dropped)
        before = len(finished)
        for env in np.flatnonzero(~dropped):
            discounted[env] = 0.9 * discounted[env] + rewards[env]
            seen.append(discounted[env])
            running[env].append(rewards[env])
            if terminated[env] or truncated[env]:
                finished.append(running[env])
                discounted[env], running[env] = 0, []
        np.testing.assert_allclose(scaled, np.clip(rewards / np.sqrt(np.var(seen) + 1e-8), -10, 10) * ~dropped)
        assert (ended, tracker.episodes) == (len(finished) - before, len(finished))
        assert tracker.lengths.tolist() == [len(episode) for episode in finished[-7:]]
        np.testing.assert_allclose(tracker.returns, [sum(episode) for episode in finished[-7:]])


def test_rewards_are_scaled_for_evaluation_without_being_counted():
    scaler = rl.RewardScaler(2, gamma=0.9, clip=3)
    scaled, before = scaler.scale(np.array([1.0, 5.0]), np.zeros(2, bool)), scaler.state_dict()
    with routed("numba"):
        assert scaler.normalize(np.array([1.0, 5.0])).tolist() == scaled.tolist()
        assert scaler.normalize(tensor([[-100.0]])).tolist() == [[-3]]
        assert scaler.normalize(1.0) == scaled[0]
    assert_close(scaler.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "longlong", "bool"])
def test_an_array_that_was_pickled_is_as_good_as_any(dtype):
    array = pickle.loads(pickle.dumps(np.array([1, 0, 1], dtype)))
    buffer, statistics = rl.ReplayBuffer(4, {"x": array.dtype}), rl.RunningMeanStd()
    with routed("numba"):
        buffer.add(array), statistics.update(array)
    assert (buffer["x"].tolist(), statistics.mean) == ([1, 0, 1], 2 / 3)


@pytest.mark.native
def test_an_array_in_the_other_byte_order_is_not_read_as_it_lies():
    assert smallops.explain(smallops.tensor, np.ones(3, ">f4")).route == "torch"


def test_one_environment_gives_plain_numbers():
    tracker = rl.EpisodeTracker()
    with routed("numba"):
        assert [tracker.update(1.5, False, step == 2) for step in range(4)] == [0, 0, 1, 0]
    assert tracker.returns.tolist() == [4.5]


def test_normalising_advantages():
    values = tensor([[1.0, 2], [4, 9]])
    assert_close(check(rl.normalize_advantages, values), (values - values.mean()) / values.std())
    assert check(rl.normalize_advantages, tensor([3.0])) == 0
    masked = check(rl.normalize_advantages, tensor([1, math.nan, 3]), mask=tensor([1, 0, 1]))
    assert_close(masked, tensor([-1, 0, 1]) * 0.5**0.5)
    assert torch.autograd.gradcheck(rl.normalize_advantages, values.double().requires_grad_())


def after(holder, call):
    call(holder)
    return holder


FAR = after(rl.RunningMeanStd(), lambda it: it.update(1e200))


@pytest.mark.parametrize(
    ("holder", "call", "message"),
    [
        (copy.deepcopy(FAR), lambda it: it.update(-1e200), "finite"),
        (after(rl.RunningMeanStd(), lambda it: it.update(-1e200)), lambda it: it.merge(FAR), "other must"),
        (after(rl.RewardScaler(gamma=0), lambda it: it.scale(1e200, False)), lambda it: it.scale(-1e200, 0), "finite"),
        (rl.RunningMeanStd(2), lambda it: it.update(torch.ones(2, 3)), "must end in"),
        (rl.RunningMeanStd(2), lambda it: it.update(tensor([1, math.nan])), "finite"),
        (rl.RunningMeanStd(2), lambda it: it.update(torch.ones(3, 2), mask=torch.ones(2)), "mask"),
        (rl.RunningMeanStd(2), lambda it: it.merge(rl.RunningMeanStd()), "other"),
        (rl.RewardScaler(gamma=1), lambda it: it.scale(math.inf, False), "finite"),
        (rl.RewardScaler(2, gamma=1), lambda it: it.scale(np.ones(2), True), "terminated"),
        (rl.EpisodeTracker(2), lambda it: it.update(np.ones((2, 1)), np.ones(2)), "rewards"),
    ],
)
def test_bad_input_leaves_the_state_as_it_was(holder, call, message):
    before = holder.state_dict()
    with pytest.raises(ValueError, match=message):
        call(holder)
    assert_close(holder.state_dict(), before, rtol=0, atol=0)


def networks():
    torch.manual_seed(0)
    target, source = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)) for _ in range(2))
    for network in (target, source):
        network[2].weight = network[0].weight
    source(torch.randn(5, 3))
    return target, source


def test_polyak_covers_buffers_and_moves_tied_weights_once():
    target, source = networks()
    for _ in range(2):
        before = copy.deepcopy(target.state_dict())
        with routed("numba"):
            rl.polyak_update_(target, source, 0.25)
        for name, new in source.state_dict().items():
            assert_close(
                target.state_dict()[name], 0.75 * before[name] + 0.25 * new if new.is_floating_point() else new
            )
    assert target[1].num_batches_tracked == 1
    assert target[0].weight.grad_fn is None


@pytest.mark.parametrize("old", [1e8, math.inf, math.nan])
def test_polyak_with_tau_one_copies(old):
    target = tensor([old])
    rl.polyak_update_(iter([target]), [tensor([1.0])], 1.0)
    assert target == 1


@pytest.mark.parametrize(("source", "tau"), [([2, 4], 0.5), ([2], 0.5), ([2, 3], 1.5)])
def test_polyak_checks_everything_first(source, tau):
    target = [torch.zeros(2), torch.zeros(3)]
    with pytest.raises(ValueError, match=r"target|tau"):
        rl.polyak_update_(target, [torch.ones(size) for size in source], tau)
    assert not target[0].any()


def test_explain_sees_through_polyak():
    assert smallops.explain(rl.polyak_update_, *networks(), tau=0.1).route == ("numba" if NATIVE else "torch")


@pytest.mark.parametrize("send", [copy.deepcopy, lambda each: pickle.loads(ForkingPickler.dumps(each))])
def test_copies_are_independent_and_can_be_changed(send):
    statistics, scaler, tracker = rl.RunningMeanStd(), rl.RewardScaler(gamma=0.5), rl.EpisodeTracker()
    statistics.update(2.0), scaler.scale(1.0, False), tracker.update(1.0, False)
    with torch.inference_mode():
        copies = list(map(send, (statistics, scaler, tracker)))
    copies[0].update(4.0), copies[1].scale(1.0, False), copies[2].update(2.0, True)
    assert (statistics.mean, scaler.statistics.count, tracker.episodes) == (2, 1, 0)
    assert (copies[0].mean, copies[1].statistics.mean, copies[2].returns.tolist()) == (3, 1.25, [3])


@pytest.mark.parametrize(("limit", "route"), [(100, "numba"), (0, "torch")])
def test_masked_rewards_are_zero(limit, route):
    scaler = rl.RewardScaler(3, gamma=0.9)
    with smallops.thresholds.override(numba=limit), routed(route):
        for _ in range(2):
            assert scaler.scale(tensor([1, 5, math.nan]), torch.zeros(3), mask=tensor([1, 0, 0]))[1:].tolist() == [0, 0]


def test_polyak_keeps_the_infinities_of_a_mask():
    mask, weights = tensor([0, -math.inf]), [nn.Parameter(torch.full((2,), each)) for each in (0.0, 4.0)]
    check(
        smallops.ops.functions.FUNCTIONS["rl.blend_"], [mask, weights[0]], [mask.clone(), weights[1]], 0.25, route=None
    )
    for _ in range(2):
        rl.polyak_update_([mask, weights[0]], [mask.clone(), weights[1]], 0.5)
    assert (mask.tolist(), weights[0].tolist()) == ([0, -math.inf], [3, 3])


def test_polyak_refuses_what_it_would_pair_wrongly_or_skip():
    first, second = (nn.ModuleDict({name: nn.Linear(1, 1) for name in names}) for names in ("xy", "yx"))
    with pytest.raises(ValueError, match="different orders"):
        rl.polyak_update_(first, second, 0.5)
    with pytest.raises(ValueError, match="iterator that is empty"):
        rl.polyak_update_(iter([]), iter([]), 0.5)
    with pytest.raises(TypeError, match="must hold tensors"):
        rl.polyak_update_(first.state_dict(), first.state_dict(), 0.5)


def test_mistakes_are_named():
    statistics, scaler = rl.RunningMeanStd(), rl.RewardScaler(gamma=0.9)
    scaler.clip = -1
    for error, name, call in [
        (TypeError, "gamma", lambda: rl.RewardScaler(gamma=None)),
        (TypeError, "gamma", lambda: rl.td_targets(1.0, 1.0, False, gamma=torch.ones(2))),
        (TypeError, "clip", lambda: statistics.normalize(1.0, clip=None)),
        (TypeError, "other", lambda: statistics.merge(scaler)),
        (TypeError, "state", lambda: statistics.load_state_dict(None)),
        (
            ValueError,
            "mean",
            lambda: statistics.load_state_dict(statistics.state_dict() | {"mean": statistics.mean / 0}),
        ),
        (ValueError, "clip", lambda: scaler.scale(1.0, False)),
    ]:
        with pytest.raises(error, match=name):
            call()
    assert (statistics.mean, scaler.statistics.count) == (0, 0)


@pytest.mark.parametrize(("limit", "route"), [(100, "numba"), (0, "torch")])
def test_a_single_result_is_a_numpy_scalar(limit, route):
    with smallops.thresholds.override(numba=limit), routed(route):
        for _ in range(2):
            assert {1: "best"}[rl.epsilon_greedy(np.array([0.0, 1.0]), 0.0)] == "best"
            assert list(map(type, rl.sample_categorical(np.zeros(2, np.float32)))) == [np.int64, np.float32]


def test_a_copy_keeps_aliases():
    statistics = rl.RunningMeanStd()
    copied, mean = copy.deepcopy((statistics, statistics.mean))
    copied.update(6.0)
    assert (mean, statistics.mean) == (6, 0)


def test_polyak_minds_only_the_order_of_parts_that_hold_tensors():
    parts = [{"layer": nn.Linear(1, 1), "act": nn.ReLU()}, {"act": nn.ReLU(), "layer": nn.Linear(1, 1)}]
    rl.polyak_update_(*map(nn.ModuleDict, parts), 1)
    assert parts[0]["layer"].weight == parts[1]["layer"].weight
