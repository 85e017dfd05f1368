"""Calls that a cached plan would get wrong go to torch. Each test first caches a plan for a like call."""

import enum
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import smallops
from smallops.native.abi.state import STATE
from tests.fusion.support import recorded, recordings
from tests.support import check, jit, routed, run_python


@pytest.fixture(autouse=True)
def _cached_plans():
    with routed("numba"):
        for x in (torch.ones(()), torch.ones(3), torch.ones(3, 3)):
            smallops.mul(x, x), smallops.mul(x, 2), smallops.mul_(x, 2), smallops.mul(x, 2, out=x.clone())


@pytest.mark.parametrize(
    "change", [lambda x: smallops.mul_(x, 2), lambda x: smallops.mul(x, 2, out=x), lambda x: smallops.neg_(x[1:])]
)
def test_backward_notices_a_change_in_place(change):
    w, x = torch.ones(3, requires_grad=True), torch.ones(3)
    y = (w * x).sum()
    with routed("numba"):
        change(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_grad_goes_to_torch():
    w = torch.ones(3, requires_grad=True)
    with routed("torch"):
        smallops.mul(smallops.mul(w, 2), 3).sum().backward()
    assert w.grad.tolist() == [6, 6, 6]
    assert isinstance(check(smallops.mul_, w, 2), RuntimeError)
    assert isinstance(check(smallops.mul, torch.ones(3), 2, out=w), RuntimeError)


def test_a_view_whose_base_came_to_require_grad_goes_to_torch():
    base = torch.ones(4)
    view = base[1:]
    base.requires_grad_()
    with routed("torch"):
        assert smallops.mul(view, 2).requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_and_their_views_are_fast_without_grad(mode):
    weight = torch.nn.Parameter(torch.ones(3))
    with mode():
        assert type(check(smallops.mul, weight, 2)) is torch.Tensor
        check(smallops.mul_, weight, 2)
        with routed("numba"):
            assert not smallops.mul(weight[1:], 2).requires_grad


def test_a_view_is_fast_with_grad_on():
    with routed("numba"):
        assert smallops.mul(torch.arange(4.0)[1:], 2).tolist() == [2, 4, 6]


def test_forward_ad():
    base = torch.zeros(4)
    earlier_view = base[1:]
    with forward_ad.dual_level(), routed("torch"):
        dual = forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0))
        assert forward_ad.unpack_dual(smallops.mul(dual, 3)).tangent == 3
        base += dual
        assert forward_ad.unpack_dual(smallops.mul(earlier_view, 3)).tangent.tolist() == [3, 3, 3]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize, torch.func.jacfwd, torch.func.jacrev])
def test_function_transforms(transform):
    x = torch.arange(3.0)
    with routed("torch"):
        assert transform(lambda x: smallops.mul(x, x))(x).equal(transform(lambda x: x * x)(x))


class Subclass(torch.Tensor):
    pass


def nested():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, device="meta"),
        lambda: torch.ones(3).to_sparse(),
        lambda: torch._efficientzerotensor(3),
        lambda: torch.ones(3).as_subclass(Subclass),
        lambda: torch.tensor([1 + 2j]).conj().imag,
        lambda: torch.tensor([1 + 2j]).conj(),
        lambda: torch.ones(3, dtype=torch.float16),
        lambda: torch.ones(3, dtype=torch.int8),
        lambda: torch.ones(2, 1, 2, 1, 2, 2),
        lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(3)),
        lambda: torch.frombuffer(bytearray(13), dtype=torch.float32, offset=1),
        nested,
        pytest.param(
            lambda: torch.ones(3, device="cuda"),
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ),
    ],
)
def test_unusual_tensors_go_to_torch(make):
    with routed("torch"):
        result = smallops.mul(make(), 2)
    expected = torch.mul(make(), 2)
    assert (type(result), repr(result)) == (type(expected), repr(expected))


def test_a_number_saved_for_backward_still_promotes_as_a_number():
    product = torch.ones(1, requires_grad=True) * 2.0
    integers = torch.ones(3, dtype=torch.int64)
    check(smallops.mul, integers, torch.tensor(2.0, dtype=torch.float64))
    assert smallops.mul(integers, product.grad_fn._saved_other).dtype == torch.float32


class Level(enum.IntEnum):
    TWO = 2


@pytest.mark.parametrize(
    ("number", "route"),
    [
        (np.float64(0.1), "numba"),
        (np.float32(0.1), "numba"),
        (np.int64(-2), "numba"),
        (np.int32(2), "torch"),
        (Level.TWO, "torch"),
        (1j, "torch"),
    ],
)
def test_other_kinds_of_number(number, route):
    check(smallops.mul, torch.arange(3), number, route=route)


def test_keywords_and_options_built_at_run_time():
    check(smallops.div, torch.tensor([7.0]), 2, **{"".join(["rounding", "_mode"]): "".join(["flo", "or"])})
    for kwargs in ({"rounding_mode": "up"}, {"rounding_mode": "other"}, {"unknown": 1}, {"floor": 1}, {"input": 1}):
        assert isinstance(check(smallops.div, torch.tensor([7.0]), 2, **kwargs), RuntimeError | TypeError)


def test_too_many_arguments():
    looped = []
    looped.append(looped)
    for args in ([1] * 1000, [torch.ones(1), [1] * 1000], [torch.ones(1), looped]):
        with routed("torch"), pytest.raises(TypeError):
            smallops.mul(*args)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [lambda *args: jit().trace(*args), lambda f, args: make_fx(f)(*args), lambda f, _: torch.fx.symbolic_trace(f)],
)
def test_tracers_see_the_op(trace):
    traced = trace(lambda a, b: smallops.mul(a, b), (torch.tensor([2.0]), torch.tensor([3.0])))
    assert traced(torch.tensor([5.0]), torch.tensor([5.0])) == 25


def test_modes_see_the_call_as_it_was_made():
    seen = []
    x = torch.ones(3)

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, args, kwargs))
            return func(*args, **kwargs or {})

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    with Functions():
        smallops.mul(x, other=2)
    with Dispatches():
        smallops.mul(x, 2)
    assert seen == [(torch.mul, (x,), {"other": 2}), torch.ops.aten.mul.Tensor]


def test_autocast_goes_to_torch():
    with torch.autocast("cpu"):
        check(smallops.mul, torch.ones(3), 2, route="torch")


def test_the_profiler_sees_single_ops():
    check(smallops.mul, x := torch.ones(3), 2)
    with torch.profiler.profile() as profile, routed("torch"):
        smallops.mul(x, 2)
    assert "aten::mul" in [each.name for each in profile.events()]


def test_overlap():
    x, square = torch.arange(4.0), torch.ones(3, 3)
    with routed("torch"):
        for overlapping in (
            lambda: smallops.mul(x[:-1], 2, out=x[1:]),
            lambda: smallops.mul_(torch.ones(1).expand(3), 2),
            lambda: smallops.mul_(x, x[1]),
            lambda: smallops.mul_(x, x[0]),
            lambda: smallops.mul_(square, square.t()),
        ):
            with pytest.raises(RuntimeError):
                overlapping()
    assert x.tolist() == [0, 1, 2, 3]
    with routed("numba"):
        smallops.mul_(x, x)
        smallops.mul(x[:2], 2, out=x[2:])
    assert x.tolist() == [0, 1, 0, 2]


def test_inference_tensors():
    with torch.inference_mode():
        x = torch.ones(3)
        assert check(smallops.mul, x, 2).is_inference()
        check(smallops.mul_, x, 2)
    assert not check(smallops.mul, x, 2).is_inference()
    assert isinstance(check(smallops.mul_, x, 2), RuntimeError)
    assert isinstance(check(smallops.mul, torch.ones(3), 2, out=x), RuntimeError)


def test_memory_that_moves_is_followed():
    x = torch.ones(3)
    with routed("numba"):
        smallops.mul_(x, 2)
        smallops.mul_(x.share_memory_(), 2)
        assert x.tolist() == [4, 4, 4]
        x.data = torch.full((3,), 5.0)
        assert smallops.mul_(x, 2).tolist() == [10, 10, 10]


def test_copy_on_write():
    x = torch.ones(3)
    lazy = torch._lazy_clone(x)
    smallops.mul_(lazy, 2)
    assert (x.tolist(), lazy.tolist()) == ([1, 1, 1], [2, 2, 2])


@pytest.mark.parametrize("size", [0, 4, 399])
def test_a_shrunken_storage_is_not_touched(size):
    x = torch.ones(100)
    x.untyped_storage().resize_(size)
    assert smallops.explain(smallops.mul, x, 2).route == "torch"


def test_inputs_stay_resizable():
    x = torch.ones(3)
    with routed("numba"):
        smallops.mul(x, x)
    assert x.untyped_storage().resizable()


def test_endless_recursion_through_torch_is_an_error_not_a_crash():
    class Looping:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return smallops.mul(*args)

    with pytest.raises(RecursionError):
        smallops.mul(Looping(), 2)


@pytest.mark.native
def test_finalizers_cannot_change_an_argument_under_a_running_plan():
    run_python("""
        import gc, torch, smallops
        x, kept = torch.ones(3000), []
        def meddle(phase, info):
            x.data = torch.ones(3000 if len(x) == 7 else 7) if phase == "start" else x.data
        smallops.mul(x, 2), smallops.mul(x[:7], 2)
        gc.callbacks.append(meddle)
        gc.set_threshold(1)
        for _ in range(2000):
            kept.append(smallops.mul(x, 2))
        gc.callbacks.remove(meddle)
        assert all(result.eq(2).all() for result in kept)
    """)


@pytest.mark.native
def test_a_default_tensor_type_on_another_device_goes_to_torch():
    cpu_key = STATE.cpu_key
    check(smallops.zeros, 3)
    STATE.cpu_key = torch._C.DispatchKey.CUDA.value  # as if the default, which stays the CPU, had moved
    try:
        check(smallops.zeros, 3, route="torch")
        check(smallops.zeros_like, torch.ones(3))
        assert smallops.explain(smallops.fuse(lambda x: x + torch.ones(3)), torch.ones(3)).route == "torch"
    finally:
        STATE.cpu_key = cpu_key


@pytest.mark.native
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_running_out_of_memory_is_an_error_not_a_crash():
    run_python("""
        import resource, pytest, torch, smallops
        smallops.thresholds.set(numba=1 << 26)
        x = torch.ones(1 << 26)
        smallops.neg(x)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 26), resource.RLIM_INFINITY))
        with pytest.raises(RuntimeError, match="not enough memory for the result"):
            smallops.neg(x)
    """)


@pytest.mark.native
def test_a_plan_is_not_compared_with_a_longer_signature():
    fused = recorded(lambda x: x * 2, x := torch.ones(3))
    smallops.explain(fused, x).plan.layout.signature_length -= 1
    with recordings() as made:
        assert fused(x).tolist() == [2, 2, 2]
    assert made
