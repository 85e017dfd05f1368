"""Views that `accelerate` makes out of dead ones cannot be told from torch's."""

import contextlib
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import smallops
from smallops.dispatch.values import counter_of
from smallops.native.abi.counted import Counted
from smallops.native.runtime import pool
from smallops.native.runtime.views import VIEWS
from smallops.system.interruptions import collector_paused
from tests.fusion.support import placement
from tests.support import run_python

pytestmark = [pytest.mark.native, pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer torch")]

MODES = (torch.enable_grad, torch.no_grad, torch.inference_mode)


@contextlib.contextmanager
def natively(count=1):
    """Assert that so many views in the block are made natively, given that there are spares."""
    with smallops.accelerate():
        stock = torch.zeros(1)
        for _ in range(2 * pool.SAMPLING):
            [(stock[0], stock.detach()) for _ in range(2)]
        before = VIEWS.made
        yield
        assert count is None or VIEWS.made - before == count


def form(make, source):
    """Return all that a program can learn of a view, or else the error."""
    try:
        view = make(source)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return type(error), str(error)
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return {
        "layout": (type(view), view.dtype, view.shape, view.stride(), view.storage_offset(), view.numel()),
        "flags": [view.is_contiguous(memory_format=each) for each in formats],
        "suggested": torch.empty_like(view, device="meta").stride(),
        "memory": view.untyped_storage()._cdata == source.untyped_storage()._cdata,
        "ties": (view is source, id(view._base), counter_of(view) == counter_of(source)),
        "creation": view._is_view() and torch._C._autograd._get_creation_meta(view),
        "autograd": (view.requires_grad, view.is_leaf, view.is_inference(), type(view.grad_fn)),
    }


CALLS = {
    "an integer": lambda x: x[1],
    "NumPy's integer": lambda x: x[np.int64(-1)],
    "a column": lambda x: x[:, 1],
    "a slice": lambda x: x[..., 1:9:2],
    "a new axis": lambda x: x[None],
    "view": lambda x: x.view(-1),
    "view by a size": lambda x: x.view(torch.Size([6, 4])),
    "reshape": lambda x: x.reshape([4, -1]),
    "flatten": lambda x: x.flatten(start_dim=1),
    "unsqueeze": lambda x: x.unsqueeze(dim=-1),
    "squeeze": lambda x: x.squeeze(),
    "transpose": lambda x: x.transpose(0, 2),
    "permute": lambda x: x.permute(2, 0, 1),
    "expand": lambda x: x.expand(2, -1, 3, 4),
    "detach": lambda x: x.detach(),
    "a function": lambda x: torch.unsqueeze(x, 1),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_view_is_native_and_like_torchs(call, mode):
    with mode():
        x = torch.rand(2, 3, 4)
        expected = form(call, x)
        with natively(), mode():
            found = form(call, x)
    assert found == expected


def random_source(rng):
    with rng.choice(MODES)():
        dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.int64, torch.bool, torch.half])
        source = torch.zeros([rng.choice([1, 1, 2, 3, 4]) for _ in range(rng.randrange(6))], dtype=dtype)
        if dtype.is_floating_point and rng.random() < 0.2:
            source = rng.choice([torch.nn.Parameter, torch.Tensor.requires_grad_])(source)
    for _ in range(rng.randrange(3)):
        with rng.choice(MODES)(), contextlib.suppress(Exception):
            source = rng.choice([random_call(rng, source), lambda x: x.unbind()[0], lambda x: x.data])(source)
    return source


def random_call(rng, source):
    def dim():
        return rng.randint(-source.dim() - 1, source.dim())

    def entry():
        bounds = [rng.choice([None, None, rng.randint(-5, 5)]) for _ in range(2)]
        return rng.choice([rng.randint(-3, 2), None, ..., slice(*bounds, rng.choice([None, None, 1, 2, 7, 0]))])

    factors = [each for size in source.shape for each in ((2, 2) if size == 4 else (size,))] + [1] * rng.randrange(2)
    factors = rng.sample(factors, len(factors)) if rng.random() < 0.5 else factors
    if len(factors) > 1 and rng.random() < 0.6:
        at = rng.randrange(len(factors) - 1)
        factors[at : at + 2] = [rng.choice([-1, factors[at] * factors[at + 1]])]
    sizes = [rng.choice([size, size, -1, 3]) for size in (*[1] * rng.randrange(3), *source.shape)]
    order = [each - rng.choice([0, source.dim()]) for each in rng.sample(range(source.dim()), source.dim())]
    name, args = rng.choice(
        [
            ("index", entry()),
            *[("index", tuple(entry() for _ in range(rng.randrange(5))))] * 3,
            *((name, rng.choice([factors, [factors]])) for name in ("view", "reshape")),
            *((name, [dim() for _ in range(rng.randrange(3))]) for name in ("flatten", "squeeze")),
            *((name, []) for name in ("t", "detach")),
            ("unsqueeze", [dim()]),
            ("transpose", [dim(), dim()]),
            ("permute", order),
            ("expand", sizes),
        ]
    )
    if name == "index":
        return lambda x: x[args]
    return eval(f"lambda x: x.{name}({', '.join(map(str, args))})")  # `getattr` would give torch's own method


@pytest.mark.parametrize("seed", range(4))
def test_random_views(seed):
    rng, cases = random.Random(seed), []
    for _ in range(1500):
        source, mode = random_source(rng), rng.choice(MODES)
        call = random_call(rng, source)
        with mode():
            cases.append((call, source, mode, form(call, source)))
    with natively(None):
        before = VIEWS.made
        for call, source, mode, expected in cases:
            with mode():
                assert form(call, source) == expected
    assert VIEWS.made - before > 300


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[True],
        lambda x: x[1 << 70],
        lambda x: x[1.0],
        lambda x: x[2:1],
        lambda x: x[1 << 40 :],
        lambda x: x[: 1 << 40],
        lambda x: x[(None,) * 500 + (9,)],
        lambda x: x[:: 1 << 40],
        lambda x: x[..., ...],
        lambda x: x[None, None, None],
        lambda x: x.view(torch.int32),
        lambda x: x.view(-1, -1),
        lambda x: x.view(2, 24),
        lambda x: x.view([1] * 500),
        lambda x: x.view(24.0),
        lambda x: x.mT.view(-1),
        lambda x: x.expand(2.0, 3, 4),
        lambda x: x.unsqueeze(4),
        lambda x: x.permute(0, 1, 3),
        lambda x: x.view(1 << 29, 1 << 29, 1 << 29),
        lambda x: x.expand(1 << 29, 1 << 29, 2, 3, 4),
        lambda x: x.unsqueeze(True),
        lambda x: x.unsqueeze(axis=0),
        lambda x: x.flatten(end_dim=1),
        lambda x: x.flatten(2),
        lambda x: x.permute(0, 0, 1),
        lambda x: x.detach(1),
        lambda x: torch.t(x),
        lambda x: torch.detach(input=x),
        lambda x: torch.squeeze(3),
    ],
)
def test_an_unusual_call_is_torchs(call):
    x = torch.rand(2, 3, 4)
    expected = form(call, x)
    with natively(0):
        assert form(call, x) == expected


@pytest.mark.parametrize("source", [torch.ones(3, 0), torch.ones(1).as_strided((1, 1), (1 << 40, 1))])
def test_a_source_with_no_elements_or_a_vast_stride_is_torchs(source):
    expected = form(lambda x: x[None], source)
    with natively(0):
        assert form(lambda x: x[None], source) == expected


def test_unusual_sources_and_modes_are_torchs():
    real, x = torch.view_as_real(torch.ones(2, dtype=torch.complex64)), torch.ones(2)
    weight = torch.ones(2, requires_grad=True)
    with natively(0):
        assert real[0]._base.is_complex()
        assert weight[0].grad_fn
        with torch.autograd._force_original_view_tracking(True):
            assert x[0]._view_func(x * 2) == 2
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(forward_ad.make_dual(x, x * 3)[0]).tangent == 3
        with torch.profiler.profile() as profile:
            x.unsqueeze(0)
    assert "aten::unsqueeze" in {each.name for each in profile.events()}


def test_autograd_follows_a_write_through_a_view():
    weight, base = torch.ones(2, requires_grad=True), torch.zeros(3, 2)
    with natively(3):
        row, other = base[1:][0], base[1]
    row.copy_(weight * 2)
    assert_close(torch.autograd.grad(base.sum() + other.sum(), weight)[0], torch.full([2], 4.0))


def test_autograd_notices_a_write_through_a_view_or_an_alias():
    for write in (lambda x: x[0].add_(1), lambda x: x.detach().add_(1)):
        loss = (torch.ones(2, requires_grad=True) * (x := torch.ones(2))).sum()
        with natively():
            write(x)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_a_view_made_without_grad_may_not_be_written_to_with_it():
    weight = torch.ones(2, requires_grad=True).clone()
    with natively(), torch.no_grad():
        view = weight[0]
    with pytest.raises(RuntimeError, match="created in no_grad mode"):
        view.mul_(2)


@pytest.mark.parametrize("call", [lambda x: x[0], lambda x: x.detach()])
@pytest.mark.parametrize("size", [2, 1 << 20])
@pytest.mark.parametrize("is_storage_named", [False, True])
def test_memory_lives_exactly_as_long_as_its_last_view(call, size, is_storage_named):
    array = np.ones(size)
    memory, base = weakref.ref(array), torch.from_numpy(array)
    if is_storage_named:
        base.untyped_storage()
    with natively(2), collector_paused():
        first, second = call(base), call(base)
        del array, base, first
        assert (memory() is not None, second.max()) == (True, 1)
        del second
        assert memory() is None


@pytest.mark.parametrize(("size", "is_spare"), [(2, True), (pool.MAX_RESULT_BYTES, False)])
def test_the_last_view_of_much_memory_is_left_to_torch_which_frees_it_without_the_gil(size, is_spare):
    with natively():
        address = id(torch.ones(size).detach())
        assert any(pool.POOL.records[index].tensor == address for index in range(pool.POOL.opened)) == is_spare


def test_a_version_counter_that_is_weakly_held_loses_its_last_owner():
    with natively():
        alias = torch.ones(2).detach()
        counter = Counted(counter_of(alias))
        counter.references += 1 << 32  # a weak reference, which keeps its memory
        del alias
        assert counter.references & 0xFFFFFFFF == 0


def test_a_count_that_only_torch_may_lower_is_not_lowered_for_a_moment():
    """A thread without the GIL could see that. Here the count is in memory that a write would crash on."""
    run_python("""
        import ctypes, mmap, struct, tempfile, numpy
        from smallops.native import startup
        from smallops.native.runtime import views
        import smallops
        smallops.accelerate()
        release = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(startup.load(views._release))
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(struct.pack("qii", 0, 2, 1))
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert not release(numpy.frombuffer(memory, numpy.uint8).ctypes.data, 2)
    """)


def test_a_base_keeps_its_attributes_and_its_counts():
    base = torch.ones(2)
    base.label, counts = "kept", (base._use_count(), torch._C._storage_Use_Count(base.untyped_storage()._cdata))
    with natively(3):
        base[0], base.detach()
        assert (base._use_count(), torch._C._storage_Use_Count(base.untyped_storage()._cdata)) == counts
        view, reference = base[0], weakref.ref(base)
        del base
        gc.collect()
        assert view._base.label == "kept"
        del view
    assert reference() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda view: view.requires_grad_(),
        lambda view: view.requires_grad_().register_hook(print),
        lambda view: setattr(view, "grad", torch.ones(2)),
        lambda view: setattr(view, "label", 1),
        lambda view: setattr(view, "data", torch.ones(5)),
        lambda view: view.add_(torch.ones(2, requires_grad=True)),
        lambda view: view._base.add_(torch.ones(2, requires_grad=True)) is view.grad_fn,
        lambda view: view.unsqueeze_(0),
        lambda view: view.set_(),
        lambda view: torch._C._set_neg(view, True),
        lambda view: torch.utils.swap_tensors(view, torch.ones(2)),
    ],
)
def test_a_view_that_was_changed_passes_nothing_on(change):
    x = torch.ones(3, 2)
    expected = form(lambda x: x[1], x)
    with natively(None):
        for _ in range(3):
            change(torch.ones(3, 2)[0])
            assert (form(lambda x: x[1], x), x[1].grad, vars(x[1]), x[1].is_neg()) == (expected, None, {}, False)


def test_a_view_that_torch_still_holds_is_not_reused():
    weight, x = torch.ones(2, requires_grad=True), torch.arange(4.0).view(2, 2)
    with natively(None):
        loss = (weight * x[1]).sum()
        x[0], x[0]
    assert torch.autograd.grad(loss, weight)[0].tolist() == [2, 3]


def test_a_finalizer_that_runs_as_a_view_dies_may_make_more():
    run_python("""
        import torch, smallops
        from smallops.native.runtime import pool
        smallops.accelerate()
        x, sums = torch.arange(3.0), []

        class Busy:
            def __del__(self):
                sums.append(sum(each.item() for each in [x[1] for _ in range(2 * pool.CAPACITY)]))

        for _ in range(5):
            base = torch.ones(2)
            base.busy = Busy()
            view = base[0]
            del base, view
        assert sums == [2 * pool.CAPACITY] * 5
    """)


def test_threads_share_a_base():
    x, wrong = torch.arange(4.0), []

    def work(index):
        wrong.extend(each for each in (x.detach()[index].cosh().acosh().round() for _ in range(3000)) if each != index)

    with natively(None), ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))  # which raises a thread's error
    assert (wrong, x._use_count()) == ([], 1)


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("view", [lambda y: y[1], lambda y: y.t()[1:], lambda y: y.unbind()[1], lambda y: y[2, 1]])
def test_a_replay_makes_its_views_natively(view, outer, inner):
    function = inner()(lambda x: view(x + 1))
    fused = smallops.fuse(function, strict=True)
    x = torch.rand(3, 4)

    def described(result):
        creation = result._is_view() and torch._C._autograd._get_creation_meta(result)
        return result.tolist(), result.stride(), placement(result), result.is_inference(), creation

    with outer():
        for _ in range(2 * pool.SAMPLING):
            fused(x)
        before = VIEWS.made
        assert described(fused(x)) == described(function(x))
    assert VIEWS.made - before == (outer is torch.inference_mode or inner is not torch.inference_mode)
