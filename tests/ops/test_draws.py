"""The draws are torch's own, bit for bit, whoever else uses the generator."""

import contextlib
import ctypes
import itertools
import math
import platform
import random
import sys
import threading

import pytest
import torch

import smallops
from smallops.native.abi import generators
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import twister
from smallops.ops import stream
from tests.fusion import support as fusion
from tests.support import NATIVE_DRAWS, NATIVE_NORMALS, check, routed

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
    lambda f, n, source: f.randn(37 * n, generator=source),
    lambda f, n, source: f.randn(16 * n, dtype=torch.float64, generator=source),
    lambda f, n, source: f.multinomial(HALVES, 1, generator=source),
    lambda f, n, source: in_place(f, "exponential_")(torch.empty(n), n / 7, generator=source),
    lambda f, n, source: in_place(f, "bernoulli_")(torch.empty(n, dtype=torch.float64), n / 20, generator=source),
    lambda f, n, source: in_place(f, "normal_")(torch.empty(2, n), generator=source),
]


def in_place(library, name):
    return getattr(torch.Tensor if library is torch else library, name)


@pytest.mark.parametrize("is_default", [False, True])
def test_a_long_stream_shared_with_torch(is_default):
    def history(library):
        choose, source = random.Random(0), (torch.default_generator if is_default else torch.Generator()).manual_seed(1)
        calls = ((choose.choice(DRAWS), choose.choice([library, torch]), choose.randint(1, 20)) for _ in range(3000))
        return [
            draw(f, n, None if is_default else source).tolist() for draw, f, n in calls
        ], source.get_state().tolist()

    expected = history(torch)
    with routed("numba") if NATIVE_NORMALS else contextlib.nullcontext():
        assert history(smallops) == expected


@pytest.mark.native
@pytest.mark.parametrize("name", [name for name, value in vars(stream).items() if isinstance(value, stream.Kind)])
def test_every_kind_is_native_here(name):
    is_by_another_library = sys.platform != "linux" and "NORMALS" in name
    if is_by_another_library or (name in ("SINGLE_NORMALS", "EXPONENTIALS", "COINS") and not NATIVE_DRAWS):
        pytest.skip("this build of torch draws them in another way")
    dtype = torch.int64 if name in ("INTEGERS", "PERMUTATION") else torch.float32 if "SINGLE" in name else torch.float64
    assert stream.is_native(getattr(stream, name), dtype)


def test_millions_of_normals():
    count = 3_000_005
    with smallops.thresholds.override("randn", numba=count), routed("numba"):
        ours = smallops.randn(count, generator=torch.Generator())
    assert ours.view(torch.int32).equal(torch.randn(count, generator=torch.Generator()).view(torch.int32))


@pytest.mark.parametrize("word", [0, 0xFFFFFFFF])
def test_the_extremes_of_the_generator(word):
    untempered = next(each for each in (0, 0x12DD9BB3) if twister._tempered(each) == word)
    state = torch.Generator().get_state()
    fields = state.numpy()
    fields[8:12].view("i4")[0] = 600  # the count of words that are left
    fields[24 : 24 + 8 * generators.STATE_WORDS].view("u8")[:] = untempered
    for draw in DRAWS:
        ours, theirs = (draw(each, 2, torch.Generator().set_state(state)) for each in (smallops, torch))
        assert ours.numpy().tobytes() == theirs.numpy().tobytes()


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
    for function, number in itertools.product((smallops.exponential_, smallops.bernoulli_), (-0.5, math.nan)):
        assert isinstance(check(function, HALVES, number), RuntimeError)
    assert isinstance(check(smallops.exponential_, HALVES, 0), RuntimeError)
    assert isinstance(check(smallops.bernoulli_, HALVES, 1.5), RuntimeError)


@pytest.mark.native
def test_the_mutex_is_the_one_that_torch_takes():
    kind = generators._MUTEXES[sys.platform, platform.machine()]
    source, library, drawn = torch.Generator(), ctypes.CDLL(kind.library), []
    smallops.rand(3, generator=source)
    mutex = ctypes.c_void_p(generators.GeneratorImpl(source._cdata).mutex.address)
    source.manual_seed(0)
    assert library[kind.try_to_lock](mutex) == 0
    with routed("torch"):
        thread = threading.Thread(target=lambda: drawn.append(smallops.rand(3, generator=source)))
        thread.start()
        thread.join(0.3)
        assert not drawn
        library[kind.unlock](mutex)
        thread.join()
    assert drawn[0].equal(torch.rand(3, generator=source.manual_seed(0)))


@pytest.mark.native
@pytest.mark.parametrize("fault", ["not found", "other values", "another state"])
def test_a_generator_that_does_not_verify_is_left_to_torch(fault, monkeypatch):
    def not_found():
        raise ProbeError

    def with_another_state(out, generator):
        """Draw the right values, and then one more in the last trial, where no later value shows it."""
        out.copy_(torch.rand(len(out) + next(extra), generator=generator)[: len(out)])

    def other_values(out, generator):
        out.uniform_(1, 2, generator=generator)

    extra = itertools.cycle([0, 0, 0, 1])
    if fault == "not found":
        monkeypatch.setattr(generators, "probe", not_found)
        monkeypatch.setattr(stream, "_methods", stream._methods.__wrapped__)
    else:
        by_torch = with_another_state if fault == "another state" else other_values
        monkeypatch.setattr(stream, "SINGLES", stream.SINGLES._replace(by_torch=by_torch))
    with smallops.thresholds.override("rand", numba=1000):
        check(smallops.rand, 5, route="torch")


@pytest.mark.native
def test_a_generator_of_another_class_is_left_to_torch(monkeypatch):
    assert stream.is_native(stream.SINGLES, torch.float32)
    monkeypatch.setattr(stream, "_methods", lambda: 1)  # so a CPU's has other virtual functions, as a GPU's would
    with smallops.thresholds.override("rand", numba=1000):
        check(smallops.rand, 5, generator=torch.Generator(), route="torch")


@pytest.mark.native
def test_kinds_that_do_not_verify_are_drawn_by_torch(monkeypatch):
    monkeypatch.setattr(stream, "_passes_trials", lambda *_: False)
    with smallops.thresholds.override(numba=1000):
        check(smallops.normal_, HALVES, route="torch")
        check(smallops.randn, 40)
        check(smallops.functional.dropout, HALVES)
        check(smallops.multinomial, HALVES, 1, generator=torch.Generator())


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
        return noise, chosen, torch.randn(40), torch.empty(3).exponential_(2), torch.nn.functional.dropout(x)

    fusion.check(program, torch.rand(3), in_torch=() if NATIVE_NORMALS else None)
    fusion.agree(lambda: source.manual_seed(0) and (lambda x: x + torch.rand(3, generator=source)), fusion.randoms(3))
