"""A result dies when it would in torch. It is handed out again only if nothing has changed it."""

import gc
import itertools
import platform
import sys
import threading
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils import dlpack

import smallops
from smallops.native import startup
from smallops.native.abi import finalizers
from smallops.native.runtime import pool
from tests.support import routed, run_python

pytestmark = pytest.mark.native

_sizes = itertools.count(2)


@pytest.fixture
def ones():
    """A tensor of a shape that no other test has, so that the pool has no spares for it."""
    tensor = torch.ones(1, next(_sizes), 1, 3)
    assert smallops.explain(smallops.mul, tensor, 1.0).route == "numba"
    return tensor


def assert_like_new(result, ones, value):
    assert type(result) is torch.Tensor
    assert result.equal(ones * value)
    assert (result.stride(), result.storage_offset(), result._version) == (ones.stride(), 0, 0)
    assert not any([result.requires_grad, result.is_shared(), vars(result), weakref.getweakrefs(result)])
    assert result.grad is None
    assert result._use_count() == 1
    assert not torch._C._is_cow_tensor(result)


def later_results(ones):
    """Return more results than there are spares, having checked that each is as good as new."""
    results = [smallops.mul(ones, 9.0) for _ in range(5)]
    for result in results:
        assert_like_new(result, ones, 9.0)
    return results


def test_a_dropped_result_is_reused(ones):
    first = id(smallops.mul(ones, 1.0))
    _would_take_its_place = [torch.ones(1) for _ in range(9)]
    assert id(later_results(ones)[0]) == first


def test_a_result_changed_in_place_is_reused_at_version_zero(ones):
    first = id(smallops.mul(ones, 1.0).add_(1))
    _would_take_its_place = [torch.ones(1) for _ in range(9)]
    assert id(later_results(ones)[0]) == first


def saved_for_backward(result):
    weight = torch.ones_like(result, requires_grad=True)
    loss = (weight * result).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def as_gradient(result):
    leaf = torch.zeros_like(result, requires_grad=True)
    leaf.grad = result
    return lambda: leaf.grad


def swapped(result):
    other = torch.zeros_like(result)
    torch.utils.swap_tensors(result, other)
    return other


def exported(result):
    capsule = dlpack.to_dlpack(result)
    return lambda: dlpack.from_dlpack(capsule)


def through_storage(result):
    storage = result.untyped_storage()
    return lambda: torch.empty(0).set_(storage)


HOLDERS = {
    "itself": lambda result: result,
    "view": lambda result: result[0],
    "detach": lambda result: result.detach(),
    "data": lambda result: result.data,
    "numpy": lambda result: result.numpy(),
    "dlpack": exported,
    "storage": through_storage,
    "saved for backward": saved_for_backward,
    "gradient": as_gradient,
    "lazy clone": torch._lazy_clone,
    "parameter": torch.nn.Parameter,
    "set_": lambda result: torch.empty(0).set_(result),
    "swap_tensors": swapped,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_result_that_can_be_reached_keeps_its_values(hold, ones):
    held = hold(smallops.mul(ones, 2.0))
    later_results(ones)
    assert torch.as_tensor(held() if callable(held) else held).eq(2).all()


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "share_memory_": lambda result: result.share_memory_(),
    "requires_grad_": lambda result: result.requires_grad_(),
    "grad": lambda result: setattr(result, "grad", torch.ones_like(result)),
    "resize_": lambda result: result.resize_(1000),
    "resize_ and back": lambda result: result.resize_(1000).resize_(1, 0, 1, 3),
    "set_": lambda result: result.set_(torch.ones_like(result)),
    "data": lambda result: setattr(result, "data", torch.ones(2)),
    "transpose_": lambda result: result.transpose_(1, 3),
    "storage resize_": lambda result: result.untyped_storage().resize_(0),
    "numpy": lambda result: result.numpy(),
    "dict": lambda result: setattr(result, "__dict__", {"note": 1}),
    "attribute": lambda result: setattr(result, "note", 1),
    "class": lambda result: setattr(result, "__class__", Subclass),
    "graph": lambda result: result.add_(torch.ones(1, requires_grad=True)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_does_not_show_in_later_results(change, ones):
    change(smallops.mul(ones, 2.0))
    assert all(result.untyped_storage().resizable() for result in later_results(ones))


def test_an_attribute_is_noticed_wherever_python_keeps_it(ones):
    smallops.mul(ones, 1.0).note = 1  # unlike `vars`, this makes no dict from Python 3.14 on
    assert not hasattr(smallops.mul(ones, 1.0), "note")


def test_a_result_whose_new_class_has_inherited_the_finalizer_is_not_reused(ones):
    kind = type("Heir", (torch.Tensor,), {})
    finalizers.install(kind, startup.load(pool.on_death))  # as a compiled subclass would have it
    result = smallops.mul(ones, 2.0)
    result.__class__ = kind
    del result.__dict__  # which some releases of Python have just made
    del result
    later_results(ones)


def test_a_result_is_not_reused_with_another_impl_than_its_records(ones):
    result = smallops.mul(ones, 2.0)
    [record] = (each for index in range(pool.POOL.opened) if (each := pool.POOL.records[index]).tensor == id(result))
    record.impl_address = ones._cdata  # as if the result had been given an equal copy of its own
    del result
    assert not record.tensor


def test_weak_references_die_with_the_result(ones):
    cache = weakref.WeakValueDictionary()
    heard = []
    for step in range(5):
        cache["latest"] = smallops.mul(ones, step)
        weakref.finalize(smallops.mul(ones, step), heard.append, step)
        storage = StorageWeakRef(smallops.mul(ones, step).untyped_storage())
        assert (len(cache), heard[-1], storage.expired()) == (0, step, True)


def test_the_collector_does_not_list_a_spare(ones):
    address = id(smallops.mul(ones, 2.0))
    assert address not in map(id, gc.get_objects())
    result = smallops.mul(ones, 2.0)
    assert (id(result), gc.is_tracked(result), gc.is_finalized(result)) == (address, True, False)


def test_a_result_that_a_finalizer_saves_from_a_dead_cycle_keeps_its_values(ones):
    saved = []

    class Holder:
        def __del__(self):
            saved.append(self.result)

    holder = Holder()
    holder.result = smallops.mul(ones, 2.0)
    holder.cycle = holder
    del holder
    gc.collect()
    later_results(ones)
    assert saved[0].eq(2).all()
    assert gc.is_tracked(saved[0])


def test_a_gradient_from_a_hook_is_taken_over_as_in_torch(ones):
    leaf = ones.clone().requires_grad_()
    addresses = []
    leaf.register_hook(lambda grad: [result := smallops.mul(ones, 2.0), addresses.append(result.data_ptr())][0])
    leaf.sum().backward()
    assert [leaf.grad.data_ptr()] == addresses


@pytest.mark.parametrize("index", [0, 1])
def test_a_program_may_give_tensors_a_finalizer_of_its_own(index):
    lines = ["[smallops.neg(x) for _ in range(5)]"]
    lines.insert(index, "torch.Tensor.__del__ = lambda _: deaths.append(1)")
    run_python(f"""
        import torch, smallops
        x, deaths = torch.ones(3), []
        {"; ".join(lines)}
        deaths.clear()
        assert all(smallops.neg(x).tolist() == [-1] * 3 for _ in range(20))
        assert len(deaths) >= 20
    """)


def test_a_shared_version_counter_is_not_reused(ones):
    alias = smallops.mul(ones, 2.0).detach()
    alias.data = torch.ones(1)
    results = later_results(ones)
    alias.add_(1)
    assert [result._version for result in results] == [0] * len(results)


def test_inference_results_are_kept_apart(ones):
    for inference in (False, True, False, True):
        with torch.inference_mode(inference):
            assert smallops.mul(ones, 2.0).is_inference() == inference


def test_layouts_with_the_same_sizes_are_kept_apart():
    square = torch.rand(4, 4)
    with routed("numba"):
        for source in (square, square.t()) * 2:
            assert smallops.mul(source, 2.0).stride() == source.stride()


def test_a_results_graph_dies_with_it(ones):
    result = smallops.mul(ones, 2.0)
    weight = torch.ones(1, requires_grad=True)
    result += weight
    reference = weakref.ref(weight)
    del result, weight
    assert reference() is None


def test_layouts_that_share_a_bucket_are_kept_apart():
    run_python("""
        import torch, smallops
        from smallops.native.runtime.pool import POOL, BUCKET_BITS
        with torch.inference_mode():
            unversioned = torch.ones(2, 3)
        kept, others = [], (torch.ones(2, 3).double(), torch.ones(1, 3), unversioned)
        for other in (*others, torch.ones(3, 2).T, torch.ones(2, 3, 1)):
            with torch.inference_mode(other.is_inference()):
                dropped = id(smallops.neg(other))
            [spare] = (each for at in range(POOL.opened) if (each := POOL.records[at]).tensor == dropped)
            for index in range(1 << BUCKET_BITS):  # as if every layout had the same hash
                POOL.buckets[index].top = spare
            kept.append(smallops.neg(torch.ones(2, 3)))
            assert id(kept[-1]) != dropped, other
            for index in range(1 << BUCKET_BITS):
                POOL.buckets[index].top = 0
    """)


def test_a_rollout_is_served_from_the_last_one(ones):
    def rollout():
        results = [smallops.mul(ones, float(step)) for step in range(300)]
        assert [result.max().item() for result in results] == list(range(300))
        return {id(result) for result in results}

    first = rollout()
    _would_take_their_places = [torch.ones(1) for _ in range(900)]
    assert len(rollout() & first) > 280  # a full pool evicts a few


def test_reuse_resumes_after_a_long_run_of_kept_results(ones):
    kept = [smallops.mul(ones, 2.0) for _ in range(3 * pool.CAPACITY)]
    del kept
    for _ in range(pool.SAMPLING):
        smallops.mul(ones, 2.0)
    assert has_a_record(smallops.mul(ones, 2.0))


def test_the_pool_is_bounded():
    source = torch.ones(30_000)
    kept = []
    for length in [*[1] * 2 * pool.CAPACITY, *range(1, 30_000, 7)]:
        kept.append(smallops.mul(source[:length], 2.0))
        assert pool.POOL.count < pool.CAPACITY
        assert pool.POOL.size <= pool.MAX_BYTES


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc what is allocated")
def test_what_is_kept_for_reuse_stays_within_the_documented_bound():
    program = """
        import ctypes, random, torch, smallops
        class Info(ctypes.Structure):
            _fields_ = [("fields", ctypes.c_size_t * 10)]
        (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Info
        def allocated():
            fields = mallinfo().fields
            return fields[4] + fields[7]  # mapped, and in the heap
        smallops.thresholds.set(numba=1 << 30)
        source, matrix = torch.ones(130_000), torch.ones(4000, 4000)
        def work(count):
            for most in (5, 500, 130_000, 5):
                lengths = (random.randint(1, most) for _ in range(count * 50 // max(most // 500, 1)))
                kept = [smallops.mul(source[:length], 2.0) for length in lengths]
                del kept
                for side in (4000, 1400):
                    smallops.sum(matrix[:side, :side])  # it is gathered in scratch memory
                yield allocated()
        list(work(1))
        before = allocated() - (8 << 20)  # as if that had kept no scratch
        print(max(work(1000)) - before)
    """
    assert 16 << 20 < int(run_python(program, PYTHONMALLOC="malloc").stdout) < 32 << 20


def test_a_long_rollout_is_served_from_the_last_one():
    program = """
        import torch, smallops
        x = torch.ones(5)
        first = {id(each) for each in [smallops.mul(x, 2.0) for _ in range(20_000)]}
        would_take_their_places = [torch.ones(1) for _ in range(20_000)]
        results = [smallops.mul(x, float(step)) for step in range(20_000)]
        assert set(map(id, results)) == first and [each.sum().item() for each in results] == [*range(0, 100_000, 5)]
    """
    run_python(program)


@pytest.mark.parametrize(
    ("before", "after", "is_reused"),
    [
        ((1000,), (970,), True),
        ((970,), (1000,), False),
        ((10, 100), (97, 10), True),
        ((2, 5, 100), (1, 990, 1), True),
        ((2, 5, 10, 10), (2, 1, 1, 490), False),
    ],
)
@pytest.mark.parametrize("order", [lambda x: x, lambda x: x.transpose(0, -1)])
def test_a_spare_of_nearly_the_length_is_given_the_shape(before, after, is_reused, order):
    first, second = order(torch.rand(before)), torch.rand(after)
    _emptying = [smallops.neg(second) for _ in range(100)]
    for _ in range(2 * pool.SAMPLING):
        address = id(smallops.neg(first))
    result = smallops.neg(second)
    assert (id(result) == address) == (is_reused and first.is_contiguous())
    expected = -second
    assert_close(result, expected, check_stride=True)
    assert result.is_contiguous()
    assert (result.numel(), result.untyped_storage().nbytes()) == (expected.numel(), expected.nbytes)
    assert result.resize_(2000)[: expected.numel()].equal(expected.flatten())


@pytest.mark.parametrize(("may_reshape", "order"), [(True, torch.t), (False, torch.clone)])
def test_a_spare_keeps_its_shape_for_a_transposed_result_or_an_unknown_layout_of_counts(
    may_reshape, order, monkeypatch
):
    monkeypatch.setattr(pool.POOL, "may_reshape", may_reshape and pool.POOL.may_reshape)
    first, second = torch.rand(10, 100), order(torch.rand(97, 10))
    _emptying = [smallops.neg(second) for _ in range(100)]
    for _ in range(2 * pool.SAMPLING):
        address = id(smallops.neg(first))
    result = smallops.neg(second)
    assert id(result) != address
    assert result.is_contiguous() == second.is_contiguous()


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="needs torch on glibc's malloc")
def test_no_new_storage_passes_for_that_of_a_reshaped_result():
    program = """
        import ctypes, torch, smallops
        from torch.multiprocessing.reductions import StorageWeakRef
        longer, shorter = torch.ones(1140), torch.ones(1030)
        for _ in range(200):
            smallops.mul(longer, 2)
            result = smallops.mul(shorter, 2)
            result.data = result.data.asinh()
            result.data = result.data.asinh()  # this has no room to spare, but tends to get the old addresses
            del result
            later = smallops.mul(longer, 2)
            assert ctypes.CDLL(None).malloc_usable_size(ctypes.c_void_p(later.data_ptr())) >= later.nbytes
            del later
        smallops.mul(longer, 2)
        storage = StorageWeakRef(smallops.mul(shorter, 2).untyped_storage())
        assert storage.expired()
    """
    run_python(program)


def has_a_record(result):
    return any(pool.POOL.records[index].tensor == id(result) for index in range(pool.POOL.opened))


def test_a_full_pool_admits_the_layouts_that_recur():
    program = """
        import torch, smallops
        from smallops.native.runtime.pool import POOL, RECENT
        def result(length):
            return smallops.mul(source[:length].view(1, 1, 1, -1), 2.0)  # with four dimensions, each has its bucket
        def has_a_record(result):
            return any(POOL.records[index].tensor == id(result) for index in range(POOL.opened))
        source = torch.ones(30_000)
        for length in [*range(20_000, 20_400), *range(3000, 3000 + RECENT)]:
            result(length)
        novel = [result(length) for length in range(25_000, 25_020)]
        assert sum(map(has_a_record, novel)) < 10
        assert has_a_record(result(25_019))
    """
    run_python(program)


def test_finalizers_may_call_ops_while_results_die(ones):
    seen = []
    for _ in range(50):
        weakref.finalize(smallops.mul(ones, 2.0), lambda: seen.append(smallops.mul(ones, 3.0)))
    assert len({id(result) for result in seen}) == 50
    assert all(result.eq(3).all() for result in seen)


def test_threads_never_share_a_result(ones):
    wrong = []

    def work(value):
        with torch.inference_mode(value % 2 == 0):
            for _ in range(2000):
                result = smallops.mul(ones, value)
                if not result.eq(value).all() or result.is_inference() != (value % 2 == 0):
                    wrong.append(value)

    threads = [threading.Thread(target=work, args=(value,)) for value in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_reuse_can_be_turned_off():
    program = """
        import gc, torch, smallops
        from smallops.native.runtime.pool import POOL
        callbacks = list(gc.callbacks)
        assert smallops.explain(smallops.mul, torch.ones(3), 2).route == "numba"
        smallops.mul(torch.ones(3), 2)
        assert not POOL.count
        assert gc.callbacks == callbacks
    """
    run_python(program, SMALLOPS_REUSE="0")
