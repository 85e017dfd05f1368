import math

import numpy as np
import pytest
import torch
from torch import tensor
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from smallops import rl
from tests.support import check, routed

INF = math.inf


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def seeded(function, *args, **kwargs):
    """Return many calls' results, and the random state after them."""
    torch.manual_seed(1)
    return [function(*args, **kwargs) for _ in range(30)], torch.get_rng_state()


@pytest.mark.parametrize("shape", [(3,), (1, 4), (7, 2), (2, 3, 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_are_those_of_torch_distributions(shape, dtype):
    values, std = random(*shape, dtype=dtype), random(shape[-1], dtype=dtype, seed=1).sigmoid() / 2
    values /= 2
    squashed = TransformedDistribution(Normal(values, std), TanhTransform(cache_size=1))
    for ours, args, theirs in [
        (rl.sample_categorical, (values,), Categorical(logits=values)),
        (rl.sample_normal, (values, std), Normal(values, std)),
        (rl.sample_tanh_normal, (values, std), squashed),
    ]:
        expected = seeded(lambda theirs=theirs: (action := theirs.sample(), theirs.log_prob(action)))
        with routed("numba"):
            assert_close(seeded(ours, *args), expected, atol=2e-5, rtol=1e-5)
            assert_close(
                seeded(ours, *(each.numpy() for each in args))[0][-1],
                tuple(each.numpy()[()] for each in expected[0][-1]),
                atol=2e-5,
                rtol=1e-5,
            )


def test_a_generator_is_used_instead_of_the_global_one():
    before = torch.get_rng_state()
    for function, args in [(rl.sample_categorical, ()), (rl.sample_normal, (0.5,)), (rl.epsilon_greedy, (0.9,))]:
        with routed("numba"):
            results = [function(random(50, 3), *args, generator=torch.Generator().manual_seed(n)) for n in (1, 1, 2)]
        assert_close(results[0], results[1])
        assert str(results[0]) != str(results[2])
    assert torch.get_rng_state().equal(before)


def test_log_probabilities_and_entropies_and_their_gradients():
    x, actions, std = (
        random(6, 4).requires_grad_(),
        tensor([0, 3, 1, 1, 2, 0]),
        random(4, seed=1).exp().requires_grad_(),
    )
    points = random(6, 4, seed=2)
    squashed = TransformedDistribution(Normal(x, std), TanhTransform())
    for ours, theirs in [
        (lambda: rl.categorical_log_prob(x, actions), Categorical(logits=x).log_prob(actions)),
        (lambda: rl.categorical_log_prob(x, actions.float()), Categorical(logits=x).log_prob(actions)),
        (lambda: rl.categorical_entropy(x), Categorical(logits=x).entropy()),
        (lambda: rl.normal_log_prob(x, std, points, event_dims=1), Normal(x, std).log_prob(points).sum(-1)),
        (lambda: rl.normal_entropy(x, std), Normal(x, std).entropy()),
        (lambda: rl.tanh_normal_log_prob(x, std, points.tanh()), squashed.log_prob(points.tanh())),
    ]:
        with torch.no_grad(), routed("numba"):
            assert_close([ours(), ours()], [theirs] * 2, atol=1e-5, rtol=1e-4)
        gradients = (torch.autograd.grad(each.sum(), (x, std), allow_unused=True) for each in (ours(), theirs))
        assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("rsample", [False, True])
def test_gradients_through_a_draw(rsample):
    mean, std = random(5).requires_grad_(), tensor(0.7, requires_grad=True)
    torch.manual_seed(0)
    ours = rl.sample_normal(mean, std, rsample=rsample)
    torch.manual_seed(0)
    action = Normal(mean, std).rsample() if rsample else Normal(mean, std).sample()
    theirs = action, Normal(mean, std).log_prob(action)
    assert_close(*(torch.autograd.grad((a.square() + b).sum(), (mean, std)) for a, b in (ours, theirs)))


def test_impossible_actions():
    logits, mask = tensor([[0, 0, -INF, math.nan]] * 200), tensor([1, 1, 1, 0])
    assert_close(check(rl.categorical_entropy, logits, mask=mask), torch.full((200,), math.log(2)))
    assert check(rl.sample_categorical, logits, mask=mask)[0].unique().tolist() == [0, 1]
    assert check(rl.categorical_log_prob, logits[0], 3, mask=mask) == -INF
    (8 * rl.categorical_entropy(logits.requires_grad_(), mask=mask)).sum().backward()
    assert logits.grad.isfinite().all()


def test_the_slope_of_tanh_stays_finite():
    action, log_prob = check(rl.sample_tanh_normal, tensor(10.0), 2.0**-40)
    assert action == 1
    assert_close(log_prob, Normal(10.0, 2.0**-40).log_prob(tensor(10.0)) + 18.613705)
    assert check(rl.tanh_normal_log_prob, tensor([3.0, 3.0]), 1.0, tensor([1.0, -1.0])).isfinite().all()


@pytest.mark.parametrize(("mean", "std"), [(0, 0.01), (0.5, 1), (-3, 2), (0, 8), (1.3, 8)])
def test_the_entropy_of_squashed_actions(mean, std):
    z = np.linspace(-9, 9, 400_001)
    slope = -2 * (np.logaddexp(mean + std * z, -mean - std * z) - math.log(2))
    expected = math.log(std * math.sqrt(math.tau * math.e)) + np.average(slope, weights=np.exp(-z * z / 2))
    assert abs(check(rl.tanh_normal_entropy, tensor(float(mean)), std) - expected) < 1e-4


@pytest.mark.parametrize(("epsilon", "shares"), [(0, [0, 1, 0, 0]), (0.3, [0.1, 0.8, 0.1, 0]), (1, [1 / 3] * 3 + [0])])
def test_epsilon_greedy(epsilon, shares):
    actions = check(rl.epsilon_greedy, tensor([1.0, 5, 5, 9]).expand(4000, 4), epsilon, mask=tensor([1, 1, 1, 0]))
    assert_close(actions.bincount(minlength=4) / 4000, tensor(shares).float(), atol=0.025, rtol=0)
    assert 3 not in actions


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "message"),
    [
        (rl.categorical_entropy, ([-INF, -INF],), {}, "must allow an action"),
        (rl.sample_categorical, ([0, math.nan],), {}, "NaN"),
        (rl.sample_categorical, ([0, INF],), {}, "inf"),
        (rl.sample_categorical, ([0.0, 1],), {"mask": torch.zeros(2)}, "must allow an action"),
        (rl.sample_categorical, ([0.0, 1],), {"mask": torch.ones(3)}, "mask must broadcast"),
        (rl.sample_categorical, (1.0,), {}, "at least one action"),
        (rl.categorical_log_prob, ([0.0, 1], 2), {}, "from 0 to 1"),
        (rl.categorical_log_prob, ([0.0, 1], -1), {}, "from 0 to 1"),
        (rl.categorical_log_prob, ([0.0, 1], 0.5), {}, "whole numbers"),
        (rl.categorical_log_prob, ([[0.0, 1]], [[0]]), {}, "actions must have the shape"),
        (rl.epsilon_greedy, ([0.0, 1],), {"epsilon": 1.5}, "epsilon"),
        (rl.epsilon_greedy, ([0.0, math.nan],), {"epsilon": 0.5}, "NaN"),
        (rl.sample_normal, ([0.0], [0.0]), {}, "std must be positive"),
        (rl.sample_tanh_normal, ([math.nan], [1.0]), {}, "NaN"),
        (rl.sample_normal, ([0.0], [1.0]), {"event_dims": 2}, "event_dims"),
        (rl.normal_log_prob, ([[0.0], [1]], 1.0, [0.0, 1]), {}, "actions must have the shape"),
        (rl.tanh_normal_log_prob, (0.0, 1.0, 1.5), {}, "from -1 to 1"),
    ],
)
def test_bad_input_is_an_error_that_draws_nothing(function, args, kwargs, message):
    error = check(function, *map(tensor, args), **kwargs)
    assert isinstance(error, ValueError)
    assert message in str(error)
    assert torch.get_rng_state().equal(torch.Generator().manual_seed(0).get_state())
