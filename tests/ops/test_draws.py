"""The draws are torch's own, bit for bit, whoever else uses the generator."""

import ctypes
import itertools
import random
import threading

import pytest
import torch

import smallops
from smallops.native.abi import generators
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import draws
from smallops.ops import stream
from tests.fusion import support as fusion
from tests.support import check, routed

HALVES = torch.full((7,), 0.5)
DRAWS = [
    lambda f, n, source: f.rand(n, generator=source),
    lambda f, n, source: f.rand(n, dtype=torch.float64, generator=source),
    lambda f, n, source: f.randn(n, generator=source),
    lambda f, n, source: f.randn(n, dtype=torch.float64, generator=source),
    lambda f, n, source: f.randint(-5, 1000, (n,), generator=source),
    lambda f, n, source: f.randperm(n, generator=source),
    lambda f, n, source: f.bernoulli(HALVES, generator=source),
    lambda f, n, source: f.normal(HALVES, HALVES, generator=source),
]


@pytest.mark.parametrize("is_default", [False, True])
def test_a_long_stream_shared_with_torch(is_default):
    def history(library):
        choose, source = random.Random(0), (torch.default_generator if is_default else torch.Generator()).manual_seed(1)
        calls = ((choose.choice(DRAWS), choose.choice([library, torch]), choose.randint(1, 20)) for _ in range(3000))
        return [
            draw(f, n, None if is_default else source).tolist() for draw, f, n in calls
        ], source.get_state().tolist()

    expected = history(torch)
    with routed("numba"):
        assert history(smallops) == expected


@pytest.mark.native
def test_every_kind_is_native_here():
    assert all(map(stream.is_native, range(draws.PERMUTATION + 1)))


def test_planning_and_explaining_draw_nothing():
    state = torch.get_rng_state()
    for function in (smallops.rand_like, smallops.randn_like, smallops.functional.dropout, smallops.bernoulli):
        smallops.explain(function, torch.full((3, 11), 0.5))
    smallops.explain(smallops.randperm, 13)
    assert torch.get_rng_state().equal(state)


def test_bad_values_get_torchs_error():
    assert isinstance(check(smallops.bernoulli, torch.tensor([0.5, 1.5])), RuntimeError)
    assert isinstance(check(smallops.normal, HALVES, -HALVES), RuntimeError)
    assert isinstance(check(smallops.randint, 3, 3, (2,)), RuntimeError)


@pytest.mark.native
def test_the_mutex_is_the_one_that_torch_takes():
    source, libc, drawn = torch.Generator(), ctypes.CDLL(None), []
    smallops.rand(3, generator=source)
    mutex = ctypes.c_void_p(generators.GeneratorImpl(source._cdata).mutex.address)
    source.manual_seed(0)
    assert libc.pthread_mutex_trylock(mutex) == 0
    with routed("torch"):
        thread = threading.Thread(target=lambda: drawn.append(smallops.rand(3, generator=source)))
        thread.start()
        thread.join(0.3)
        assert not drawn
        libc.pthread_mutex_unlock(mutex)
        thread.join()
    assert drawn[0].equal(torch.rand(3, generator=source.manual_seed(0)))


@pytest.mark.native
@pytest.mark.parametrize("fault", ["not found", "other values", "another state"])
def test_a_generator_that_does_not_verify_is_left_to_torch(fault, monkeypatch):
    def not_found():
        raise ProbeError

    def with_another_state(source):
        """Draw the right values, and then one more in the last trial, where no later value shows it."""
        return torch.rand(9 + next(extra), generator=source)[:9]

    if fault == "not found":
        monkeypatch.setattr(generators, "probe", not_found)
    elif fault == "another state":
        extra = itertools.cycle([0, 0, 0, 1])
        monkeypatch.setitem(stream._TRIALS, draws.SINGLES, with_another_state)
    else:
        monkeypatch.setitem(stream._TRIALS, draws.SINGLES, lambda source: 1 - torch.rand(9, generator=source))
    for name in ("_methods", "is_native"):
        monkeypatch.setattr(stream, name, getattr(stream, name).__wrapped__)
    with smallops.thresholds.override("rand", numba=1000):
        check(smallops.rand, 5, route="torch")


@pytest.mark.native
def test_a_generator_of_another_class_is_left_to_torch(monkeypatch):
    assert stream.is_native(draws.SINGLES)
    monkeypatch.setattr(stream, "_methods", lambda: 1)  # so a CPU's has other virtual functions, as a GPU's would
    with smallops.thresholds.override("rand", numba=1000):
        check(smallops.rand, 5, route="torch")


@pytest.mark.native
def test_normals_that_do_not_verify_are_left_to_torch_in_place(monkeypatch):
    monkeypatch.setattr("smallops.ops.draws.is_native", lambda kind: kind != draws.NORMALS)
    with smallops.thresholds.override("normal_", numba=1000):
        assert "a way of its own" in smallops.explain(smallops.normal_, HALVES).reason
        check(smallops.normal_, HALVES, route="torch")


@pytest.mark.parametrize("training", [False, True])
def test_dropout_of_a_tensor_that_requires_grad_is_torchs_without_grad_too(training):
    with torch.no_grad():
        check(smallops.functional.dropout, HALVES.clone().requires_grad_(), 0.5, training, route="torch")


@pytest.mark.native
def test_a_permutation_of_more_than_a_float32_can_count_is_torchs():
    count = 2**24 + 1
    with smallops.thresholds.override("randperm", numba=count):
        assert "too many" in smallops.explain(smallops.randperm, count, dtype=torch.int32).reason
        ours = smallops.randperm(count, dtype=torch.int32, generator=torch.Generator())
    assert ours.equal(torch.randperm(count, dtype=torch.int32, generator=torch.Generator()))


def test_fused():
    source = torch.Generator()

    def program(x):
        noise = torch.rand_like(x) + torch.randn(3) + torch.empty(3).uniform_() + torch.empty(3).normal_()
        chosen = torch.bernoulli(x) + torch.randint(9, (3,)) + torch.randperm(3) + torch.normal(x, x)
        return noise, chosen, torch.randn(40)

    fusion.check(program, torch.rand(3))
    fusion.agree(lambda: source.manual_seed(0) and (lambda x: x + torch.rand(3, generator=source)), fusion.randoms(3))
