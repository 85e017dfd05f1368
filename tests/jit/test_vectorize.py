import gc
import itertools
import math
import pickle
import weakref

import numba
import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import smallops
from tests.fusion.support import agree, check, randoms, recorded
from tests.support import FAST, NATIVE

SLOPE = 0.5
TABLE = np.array([10.0, 20.0])


@smallops.vectorize
def huber(error, delta=1.0):
    if abs(error) <= delta:
        return 0.5 * error * error
    return delta * (abs(error) - 0.5 * delta)


@smallops.vectorize
def greater(a, b):
    return a if a > b else b


@smallops.vectorize
def leaky(x):
    return x if x > 0 else SLOPE * x


@smallops.vectorize
def root(x):
    if x < 0:
        raise ValueError("it is negative")
    return math.sqrt(x)


def huber_in_torch(error, delta=1.0):
    return torch.where(error.abs() <= delta, 0.5 * error * error, delta * (error.abs() - 0.5 * delta))


def route(function, *args, **kwargs):
    return smallops.explain(function, *args, **kwargs).route


@pytest.mark.parametrize(
    "operands",
    [
        lambda: (torch.randn(5),),
        lambda: (torch.randn(3, 20), 0.3),
        lambda: (torch.randn(3, 20).T, torch.rand(3)),
        lambda: (torch.randn(2, 1, 9), torch.rand(4, 1)),
        lambda: (torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), tensor(2.0).double()),
        lambda: (torch.randn(40)[::3].double(), 1),
        lambda: (tensor(3.0), np.float32(0.5)),
        lambda: (torch.randn(300_000),),
    ],
)
def test_it_broadcasts_and_lays_out_as_torch_does(operands):
    torch.manual_seed(0)
    for given in (operands() for _ in range(4)):
        expected = huber_in_torch(*given)
        assert_close(result := huber(*given), expected)
        assert result.stride() == torch.add(given[0], given[-1]).stride()
        assert route(huber, *given) == FAST


def test_it_promotes_as_torch_does():
    dtypes = torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64
    values = [*(torch.arange(3).to(each) for each in dtypes), *(tensor(1, dtype=each) for each in dtypes), True, 2, 1.5]
    for a, b in itertools.product(values[:10], values):
        expected = torch.maximum(*(torch.as_tensor(each).to(torch.result_type(a, b)) for each in (a, b)))
        assert_close(greater(a, b), expected)


def test_the_result_has_the_kind_that_the_function_returns():
    x = torch.arange(3, dtype=torch.int32)
    assert_close(smallops.vectorize(lambda x: x / 2)(x), x / 2)
    assert_close(smallops.vectorize(lambda x: x > 1)(x.float()), x > 1)
    assert_close(smallops.vectorize(lambda x: int(x))(x.double()), x.long())
    assert_close(smallops.vectorize(lambda x: 1 / x)(torch.zeros(1)), tensor([math.inf]))


@pytest.mark.parametrize(
    "operands",
    [(torch.ones(0, 3), 1), (tensor([3], dtype=torch.int8), 1), (2.0, 3), (torch.ones([1] * 7), tensor([2.0]))],
)
def test_calls_without_a_plan(operands):
    assert route(greater, *operands) == "torch"
    assert_close(greater(*operands), torch.add(*operands) * 0 + torch.maximum(*map(torch.as_tensor, operands)))


def test_out():
    x, out = tensor([0.5, -3.0]), torch.zeros(4)[::2]
    for version in (1, 2, 3):
        assert huber(x, out=out) is out
        assert (out.tolist(), out._version) == ([0.125, 2.5], version)
    assert route(huber, x, out=out) == FAST
    assert huber(x, out=torch.empty(0, dtype=torch.float64)).tolist() == [0.125, 2.5]
    assert leaky((y := torch.arange(-3.0, 1))[:3], out=y[1:]).tolist() == [-1.5, -1, -0.5]
    assert huber(delta=2, error=x, out=x).tolist() == [0.125, 4]
    with pytest.raises(RuntimeError, match="can't be cast"):
        huber(x, out=torch.zeros(2).long())


@pytest.mark.parametrize("size", [2, 400_000])
def test_an_error_reaches_the_caller_and_nothing_is_written(size):
    x = torch.full([size], 4.0)
    for _ in range(4):
        assert root(x, out=torch.empty(size)).eq(2).all()
    x[-1] = -1
    with pytest.raises(ValueError, match="negative"):
        root(x, out=x)
    assert (x[0], x._version) == (4, 1)
    with pytest.raises(IndexError):
        smallops.vectorize(lambda at: TABLE[at])(tensor([0, 2]))


def test_what_it_refuses():
    x = torch.ones(2, requires_grad=True)
    huber(x.detach())
    with pytest.raises(RuntimeError, match=r"huber\(\): delta requires grad"):
        huber(x.detach(), x)
    with torch.no_grad():
        assert huber(x).tolist() == [0.5, 0.5]
    for args, message in [
        ((x.detach().half(),), "error must be a plain"),
        ((np.ones(2),), "error must be a tensor or a number"),
        ((), "missing a required argument"),
    ]:
        with pytest.raises(TypeError, match=message):
            huber(*args)
    with pytest.raises(RuntimeError, match="must match the size"):
        huber(torch.ones(2), torch.ones(3))
    with pytest.raises(TypeError, match="must return one number"):
        smallops.vectorize(lambda x: (x, x))(x.detach())
    for function in (["float32(float32)"], lambda out: out, lambda *x: 0):
        with pytest.raises(TypeError, match=r"vectorize\(\)"):
            smallops.vectorize(function)


def test_it_follows_its_globals_alone_and_fused(monkeypatch):
    x = tensor([-4.0])
    fused = recorded(lambda x: leaky(x) + 1, x)
    assert [leaky(x).item() for _ in range(3)] == [-2] * 3
    monkeypatch.setitem(globals(), "SLOPE", 0.25)
    assert [(fused(x).item(), leaky(x).item()) for _ in range(4)] == [(0, -1)] * 4
    assert route(leaky, x) == FAST


def test_in_a_fused_function():
    check(lambda x, y: huber(x * 2, y).sum() + huber(x, out=y), torch.randn(9), torch.rand(9))
    agree(lambda: lambda x, delta: huber(x, delta) + 1, lambda: [(torch.randn(3), at / 7) for at in range(8)])
    agree(lambda: lambda x: huber(x) + 1, lambda: [[torch.randn(size)] for size in range(2, 30)], strict=False)
    fused = recorded(lambda x: root(x.sub_(1)), tensor([9.0]))
    with pytest.raises(ValueError, match="negative"):
        fused(x := tensor([0.0]))
    assert x == -1


def test_one_that_draws_follows_the_seed():
    noisy = smallops.vectorize(lambda x: x + np.random.rand())
    agree(lambda: lambda x: noisy(x) * 2, randoms(3))
    assert len(set(noisy(torch.zeros(9)).tolist())) == 9


def test_among_other_compiled_functions():
    assert smallops.vectorize(numba.njit(lambda x: x + 1))(tensor([1])).tolist() == [2]
    assert smallops.kernel(lambda x: huber(x[0], 1.0))(tensor([3.0])) == 2.5
    assert pickle.loads(pickle.dumps(huber)) is huber
    assert torch.compile(lambda x: huber(x + 1) * 2, backend="eager")(tensor([2.0])).tolist() == [5]


@pytest.mark.native
def test_a_large_input_is_split_among_threads():
    plan = smallops.explain(smallops.fuse(huber), torch.ones(1 << 20)).plan
    assert any(step.split and not step.needs_gil for step in plan.recording.lowered.program.steps)


def test_it_dies_when_it_is_dropped():
    function = smallops.vectorize(lambda x: x + 2)
    assert [function(tensor([1])).item() for _ in range(2)] == [3, 3]
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_a_result_keeps_the_precision_of_complex_and_real_operands():
    size, turn = smallops.vectorize(lambda z: abs(z)), smallops.vectorize(lambda x: np.exp(1j * x))
    large, angle = tensor([1e100], dtype=torch.complex128), tensor([0.1], dtype=torch.float64)
    assert_close((size(large), turn(angle)), (large.abs(), torch.exp(1j * angle)))
    infinite = tensor([complex(math.inf, 1)])
    assert smallops.vectorize(lambda z: z)(infinite, out=torch.zeros_like(infinite)).equal(infinite)


def test_a_declared_signature_decides_the_dtypes():
    square = smallops.vectorize(numba.njit("f8(f8)")(lambda x: x * x))
    for _ in range(3):
        assert_close(square(tensor([100], dtype=torch.uint8)), tensor([1e4], dtype=torch.float64))


@pytest.mark.native
@pytest.mark.parametrize("operands", [(2.0, 3), (torch.ones(2), None)])
def test_it_is_planned_only_for_tensors_and_numbers(operands):
    assert "not tensors and numbers" in smallops.explain(greater, *operands).reason


def test_one_that_needs_python_has_no_plan():
    @smallops.vectorize
    def gamma(x):
        with numba.objmode(y="float64"):
            y = math.gamma(x)
        return y  # noqa: RET504 - a block in object mode cannot return

    assert route(gamma, x := tensor([3.0, 4.0], dtype=torch.float64)) == "torch"
    assert gamma(x).tolist() == [2, 6]


def test_with_numba_switched_off(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    doubled = smallops.vectorize(lambda x: x * 2)
    assert doubled(x := torch.ones(2)).tolist() == [2, 2]
    assert not NATIVE or "Numba is switched off" in smallops.explain(doubled, x).reason


def test_a_cached_plan_notices_a_changed_global(monkeypatch):
    sloped, x = smallops.vectorize(lambda x: x * SLOPE), torch.ones(3)
    assert [sloped(x)[0].item() for _ in range(4)] == [0.5] * 4
    monkeypatch.setitem(globals(), "SLOPE", 3.0)
    assert sloped(x).tolist() == [3] * 3
