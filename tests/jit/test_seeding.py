import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from scipy import stats

import smallops
from tests.fusion.support import agree, check, recorded


@smallops.kernel
def draw(count=1):
    return np.random.rand(count), np.random.randn(), random.random()


@smallops.kernel
def seed(number):
    np.random.seed(number)


@smallops.kernel
def uniform():
    return np.random.rand()


def after_seed(number):
    torch.manual_seed(number)
    return [(array.item(), *rest) for array, *rest in (draw() for _ in range(4))]


@pytest.fixture(autouse=True)
def _following_torch():
    yield
    torch.manual_seed(0)


def test_draws_follow_torchs_seed():
    first = after_seed(0)
    assert first == after_seed(0) == [(array.item(), *rest) for array, *rest in _by_python(0)]
    assert len({each for row in first + after_seed(1) for each in row}) == 24


def _by_python(number):
    torch.manual_seed(number)
    return [draw.__call__() for _ in range(4)]


@numba.njit
def after_a_descent(depth):
    return after_a_descent(depth - 1) if depth > 0 else np.random.rand()


@pytest.mark.parametrize("function", [lambda: np.random.poisson(5000.0), lambda: after_a_descent(2)])
def test_draws_by_other_ways_follow_the_seed_too(function):
    function = smallops.kernel(function)
    first, second = ((torch.manual_seed(0), [function() for _ in range(4)])[1] for _ in range(2))
    assert first == second
    assert len(set(first)) > 1


def test_torchs_seed_outdates_one_that_other_compiled_code_has_set():
    expected = after_seed(1)
    numba.njit(lambda: np.random.seed(5))()
    assert after_seed(1) == expected


def test_torchs_state_can_be_saved_and_restored():
    uniform()
    with torch.random.fork_rng():
        first = uniform()
    assert uniform() == first


def test_only_a_kernel_that_draws_moves_torchs_generator():
    state, double = torch.get_rng_state(), smallops.kernel(lambda x: x * 2)
    for _ in range(3):
        double(torch.ones(1))
    assert torch.get_rng_state().equal(state)


def test_the_draws_are_uniform_within_and_across_calls():
    torch.manual_seed(0)
    rows = torch.stack([draw(700)[0] for _ in range(700)])  # more than one state's worth in each
    for values in (rows.flatten(), rows[:, 0], rows[0], (rows[1:, 0] + rows[:-1, 1]) % 1):
        assert stats.kstest(values.numpy(), "uniform").pvalue > 1e-3
    assert len(rows.unique()) == rows.numel()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_follow_their_seeds(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    expected = [after_seed(1), after_seed(2)]
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map(after_seed, [1, 2]) == expected


def test_another_thread_follows_the_seed_too():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(after_seed, 3).result() == after_seed(3)


def test_a_seed_within_a_kernel_holds_until_torchs_next():
    expected = np.random.RandomState(0).rand(3).tolist()
    torch.manual_seed(5)
    keyed = uniform()
    for seeding in (seed, seed, numba.njit(seed.__wrapped__)):
        state = torch.get_rng_state()
        seeding(0)
        assert [uniform() for _ in range(3)] == expected
        assert torch.get_rng_state().equal(state)
        torch.manual_seed(5)
        assert uniform() == keyed


def test_other_compiled_code_keeps_its_own_stream():
    own = numba.njit(lambda: np.random.rand())
    numba.njit(seed.__wrapped__)(0)
    assert [(own(), uniform())[0] for _ in range(3)] == np.random.RandomState(0).rand(3).tolist()


def test_a_generator_may_be_given():
    draw_from, generator = smallops.kernel(lambda generator: generator.random()), np.random.default_rng(0)
    assert [draw_from(generator) for _ in range(3)] == np.random.default_rng(0).random(3).tolist()


def test_a_fused_kernel_draws_the_same_as_one_that_is_not():
    check(lambda x: x * torch.rand(2) + draw(2)[0] + draw(2)[0] * torch.rand(2), torch.ones(2))


@pytest.mark.parametrize("is_seeded_within", [False, True])
def test_draws_are_taken_back_with_a_replay_and_by_explain(is_seeded_within):
    def function(x):
        value = uniform()
        return x + value if x > 0 else x - value

    def make():
        if is_seeded_within:
            seed(0)
            smallops.explain(smallops.fuse(function), torch.ones(1))
            assert uniform() == np.random.RandomState(0).rand()
        return function

    agree(make, lambda: [[torch.tensor([each])] for each in (1.0, 1, 1, 1, -1, -1, -1, 1, -1, 1)], strict=False)


def test_a_fused_function_notices_a_seed():
    fused = recorded(lambda x: x * uniform(), one := torch.ones(1, dtype=torch.float64))
    seed(0)
    assert [fused(one).item() for _ in range(5)] == np.random.RandomState(0).rand(5).tolist()

    seed_if = smallops.kernel(lambda flag: np.random.seed(7) if flag[0] else None)
    torch.manual_seed(0)
    fused = recorded(lambda flag: (seed_if(flag), one * uniform())[1], torch.tensor([False]))
    assert fused(torch.tensor([True])) == np.random.RandomState(7).rand()
