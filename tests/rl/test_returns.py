import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import smallops
from smallops import rl
from tests.support import check, routed

R, V, NEXT, AT_1, NEVER = tensor([[1.0, 1, 1], [1, 2, 3], [2, 10, 4], [0, 1, 0], [0, 0, 0]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64])
def test_truncation_bootstraps_and_termination_does_not(dtype):
    at_1, never = AT_1.to(dtype), NEVER.to(dtype)
    advantages, returns = check(rl.gae, R, V, NEXT, never, at_1, gamma=0.9, lam=0.8)
    torch.testing.assert_close(advantages, tensor([7.56, 8, 1.6]))
    assert returns.equal(advantages + V)
    advantages, _ = check(rl.gae, R, V, tensor([2, math.nan, 4]), at_1, gamma=0.9, lam=0.8)
    torch.testing.assert_close(advantages, tensor([1.08, -1, 1.6]))


def test_vtrace_does_not_reach_into_the_next_episode():
    values, zeros = tensor([1.0, 1, 100, 100]), torch.zeros(4)
    advantages, _ = check(rl.vtrace, zeros, values, values, zeros, zeros, tensor([0, 1, 0, 0]), gamma=1)
    assert advantages.tolist() == [0, 0, 0, 0]


def test_the_mask_drops_gymnasiums_reset_rows():
    gymnasium = pytest.importorskip("gymnasium")
    envs = gymnasium.make_vec("CartPole-v1", 1, "sync", max_episode_steps=2)
    envs.reset(seed=0)
    rewards, terminated, truncated = map(np.stack, zip(*(envs.step([0])[1:4] for _ in range(5)), strict=True))
    assert rewards.ravel().tolist() == [1, 1, 0, 1, 1]
    mask = np.concatenate([[[True]], ~(terminated | truncated)[:-1]])
    values = np.where(mask, 0, math.nan)
    with routed("numba"):
        for _ in range(2):
            advantages, returns = rl.gae(rewards, values, values, terminated, truncated, gamma=1, lam=1, mask=mask)
            assert advantages.ravel().tolist() == returns.ravel().tolist() == [2, 1, 0, 2, 1]


def references(rewards, values, next_values, log_ratios, terminated, truncated, mask, gamma, lam, n):
    """Every estimate for one environment, as a sum forwards from each step."""
    rows = []
    next_values = np.where(terminated, 0, next_values)
    errors, ratios = rewards + gamma * next_values - values, np.exp(log_ratios)
    for start in range(len(rewards)):
        end = start
        while not (terminated[end] or truncated[end]) and end + 1 < len(rewards) and mask[end + 1]:
            end += 1

        def n_step(count, start=start, end=end):
            last = min(start + count - 1, end)
            discounted = sum(gamma ** (at - start) * rewards[at] for at in range(start, last + 1))
            return discounted + gamma ** (last + 1 - start) * next_values[last]

        def correction(first, end=end):
            traces = np.cumprod([1, *(gamma * lam * np.minimum(ratios[first:end], 1))])
            return sum(
                trace * min(ratios[at], 2) * errors[at]
                for at, trace in zip(range(first, end + 1), traces, strict=False)
            )

        length = end - start + 1
        mixture = sum((1 - lam) * lam ** (k - 1) * n_step(k) for k in range(1, length)) + lam ** (length - 1) * n_step(
            length
        )
        advantage = sum((gamma * lam) ** (at - start) * errors[at] for at in range(start, end + 1))
        weighted = min(ratios[start], 2) * (errors[start] + gamma * lam * correction(start + 1))
        row = advantage, n_step(1), n_step(n), n_step(length), mixture, weighted, values[start] + correction(start)
        rows.append(row if mask[start] else (0,) * len(row))
    return np.array(rows).T


@given(st.data())
def test_every_estimate_matches_its_definition(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    time_dim, n = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.integers(1, 12))
    gamma, lam = (data.draw(st.sampled_from([0, 0.5, 0.99, 1])) for _ in range(2))
    random = np.random.default_rng(data.draw(st.integers(0, 1000)))
    arrays = [*random.normal(size=(4, *shape)), *(random.random((2, *shape)) < 0.2), random.random(shape) < 0.85]
    arrays[2][arrays[4]] = math.nan
    columns = [np.moveaxis(each, time_dim, -1).reshape(-1, shape[time_dim]) for each in arrays]
    expected = np.stack([references(*column, gamma, lam, n) for column in zip(*columns, strict=True)], 1)

    r, v, after, ratios, *flags, mask = (
        torch.from_numpy(each.T.copy()).permute(*range(len(shape))[::-1]) for each in arrays
    )
    options = {"gamma": gamma, "time_dim": time_dim, "mask": mask}
    results = [
        check(rl.gae, r, v, after, *flags, lam=lam, **options)[0],
        check(rl.td_targets, r, after, flags[0], gamma=gamma, mask=mask),
        check(rl.n_step_returns, r, after, *flags, n=n, **options),
        check(rl.discounted_returns, r, after, *flags, **options),
        check(rl.lambda_returns, r, after, *flags, lam=lam, **options),
        *check(rl.vtrace, r, v, after, ratios, *flags, lam=lam, max_rho=2, **options),
    ]
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.movedim(time_dim, -1).reshape(reference.shape), reference, atol=1e-12)


def test_returns_without_next_values():
    assert check(rl.discounted_returns, tensor([1, 2, 4]), None, AT_1, gamma=0.5).tolist() == [2, 2, 4]


def test_results_are_arrays_unless_a_tensor_is_given():
    arrays = [each.clone().numpy() for each in (R, V, NEXT, AT_1)]
    arrays[0].flags.writeable = False
    expected, _ = rl.gae(R, V, NEXT, AT_1, gamma=0.9, lam=0.8)
    with routed("numba"):
        for _ in range(2):
            result, _ = rl.gae(*arrays, gamma=0.9, lam=0.8)
            assert (type(result), result.dtype, result.tolist()) == (np.ndarray, np.float32, expected.tolist())
            assert rl.gae(R, *arrays[1:], gamma=0.9, lam=0.8)[0].equal(expected)
            assert rl.td_targets(1.0, 2.0, np.False_, gamma=0.5) == 2
    backwards = [each[::-1].copy()[::-1] for each in arrays]
    assert rl.gae(*backwards, gamma=0.9, lam=0.8)[0].tolist() == expected.tolist()


def test_gradients_are_right_and_ignore_what_is_dropped():
    inputs = [torch.rand(4, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(n)) for n in range(4)]
    terminated, mask = tensor([[0, 1], [0, 0], [1, 0], [0, 0]]), tensor([[1, 1], [1, 0], [1, 1], [1, 1]])
    inputs[2][terminated == 1] = inputs[3][mask == 0] = math.nan
    inputs = [each.requires_grad_() for each in inputs]
    options = {"gamma": 0.9, "lam": 0.8, "mask": mask}
    with routed("torch"):
        rl.gae(*inputs[:3], terminated, **options)
    assert torch.autograd.gradcheck(lambda *each: rl.gae(*each[:3], terminated, **options), inputs)
    assert torch.autograd.gradcheck(lambda *each: rl.vtrace(*each, terminated, max_rho=2.0, **options), inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 1.01}, "gamma must be from 0 to 1"),
        ({"gamma": math.nan}, "gamma must be from 0 to 1"),
        ({"lam": -0.1}, "lam must be from 0 to 1"),
        ({"values": V[:, None]}, r"values must have the shape \(3,\) of rewards, not \(3, 1\)"),
        ({"next_values": torch.ones(4)}, "next_values must have the shape"),
        ({"mask": torch.ones(1)}, "mask must have the shape"),
        ({"time_dim": 1}, "time_dim is 1"),
        ({"terminated": None}, "terminated must be a tensor"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"rewards": R, "values": V, "next_values": NEXT, "terminated": AT_1, "gamma": 0.9, "lam": 0.8}
    rl.gae(**good)  # so that a plan is cached
    with pytest.raises((ValueError, TypeError), match=message):
        rl.gae(**good | change)


def test_an_empty_rollout_gives_empty_results():
    empty = torch.zeros(0, 3)
    assert [each.shape for each in rl.gae(empty, empty, empty, empty, gamma=1, lam=1)] == [(0, 3)] * 2


def test_a_long_rollout_stays_native():
    ones = torch.ones(50_000, 2)
    with routed("numba"):
        assert rl.discounted_returns(ones, None, ones * 0, gamma=1)[0].tolist() == [50_000] * 2


def test_compiled_code_can_call_it():
    compiled = torch.compile(
        lambda r: smallops.rl.gae(r, V, NEXT, AT_1, gamma=0.9, lam=0.8)[0], backend="eager", fullgraph=True
    )
    torch.testing.assert_close(compiled(R), tensor([1.08, -1, 1.6]))


def test_a_ratio_that_overflows_has_no_gradient():
    log_ratios, ones = torch.tensor([-1.0, 100.0], requires_grad=True), torch.ones(2)
    rl.vtrace(ones, ones, ones, log_ratios, torch.zeros(2), gamma=0.9)[1].sum().backward()
    assert log_ratios.grad.tolist() == [pytest.approx(math.exp(-1) * 0.9 * 1.9), 0]
