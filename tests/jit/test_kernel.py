import collections
import contextlib
import math
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import smallops
import spans
from smallops.jit import arrays
from smallops.native.abi.jit import JitFunction, JitOverload
from tests.fusion.support import agree, check, randoms, recorded, warns_once
from tests.support import NATIVE

SHIFT = 1
Pair = collections.namedtuple("Pair", "first second")


@smallops.kernel
def running_total(x, out, scale=1.0):
    total = 0.0
    for row in range(x.shape[0]):
        line = out[row]
        for column in range(x.shape[1]):
            total += scale * x[row, column]
            line[column] = total
    return total, out[0], np.arange(2)


@smallops.kernel
def pick(x, index):
    return x[index:] + x[index] + SHIFT


def test_it_works_on_the_tensors_own_memory():
    x, out = torch.arange(6.0).view(3, 2).T, torch.zeros(2, 6)[:, ::2]
    for calls in (1, 2):
        total, first, numbers = running_total(x, out=out, scale=2.0)
        assert (total, out.tolist(), numbers.tolist()) == (30, [[0, 4, 12], [14, 20, 30]], [0, 1])
        assert (x._version, out._version) == (0, calls)
    assert first.equal(out[0])
    assert first.data_ptr() != out.data_ptr()
    assert all(each.untyped_storage().resizable() for each in (x, out, first))


@pytest.mark.parametrize("dtype", arrays.TYPE_CODES)
def test_later_calls_skip_the_checks_in_python_and_do_the_same(dtype, monkeypatch):
    @smallops.kernel
    def transfer(source, target, times=2, label=None):
        target[...] = source.T
        return source[0], times * 2, label

    source, target = torch.arange(12).view(3, 4).to(dtype)[1:, ::2], torch.zeros(2, 2, dtype=dtype)
    transfer(source, target), transfer(source, target, np.int64(1), "a")
    if NATIVE and dtype not in (torch.int8, torch.int16, torch.complex64, torch.complex128):
        monkeypatch.setattr(arrays, "as_array", None)
    references = sys.getrefcount(source), sys.getrefcount(target)
    for version in range(3, 9, 2):
        first, times, _ = transfer(source, target)
        assert (first.tolist(), first.dtype, times) == (source[0].tolist(), dtype, 4)
        assert transfer(source, label="a", target=target, times=np.int64(3))[1:] == (6, "a")
        assert (target.tolist(), source._version, target._version) == (source.T.tolist(), 0, version + 1)
    assert (sys.getrefcount(source), sys.getrefcount(target)) == references
    assert first.data_ptr() != source.data_ptr()
    with pytest.raises(TypeError, match="target"):
        transfer(source)


def test_writes_of_every_kind_are_counted():
    @smallops.kernel
    def fill(x):
        x[:] = 1

    @smallops.kernel
    def indirect(a, b, c, d):
        fill(b)
        c += a
        d.sort()

    tensors = [torch.zeros(2) for _ in range(4)]
    indirect(*tensors)
    assert [each._version for each in tensors[1:]] == [1, 1, 1]
    loss = (torch.ones(2, requires_grad=True) * tensors[0]).sum()
    fill(tensors[0])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@numba.njit
def in_rows(x):
    return np.ascontiguousarray(x)


@numba.njit
def set_each(x):
    for element in np.nditer(x):
        element[()] = 2


@numba.cfunc("void(CPointer(f4))")
def set_first(pointer):
    pointer[0] = 2


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: np.fill_diagonal(x, y.flat[0] + 1),
        lambda x, y: np.nan_to_num(x, False),
        lambda x, y: np.dot(y, np.ascontiguousarray(y), x),
        lambda x, y: in_rows(x).fill(in_rows(y)[0, 0] + 1),
        lambda x, y: np.asfortranarray(x.T).fill(2),
        lambda x, y: set_each(x),
        lambda x, y: set_first(x.ctypes),
    ],
)
def test_writes_that_numba_allows_to_a_read_only_array_are_counted(write):
    x, y = torch.full((2, 2), math.nan), torch.ones(2, 2)
    smallops.kernel(write)(x, y)
    assert (x[0, 0].isnan(), x._version, y._version) == (False, 1, 0)


def test_a_copy_by_rows_may_be_written():
    x = torch.ones(2, 3)
    smallops.kernel(lambda x: np.ascontiguousarray(x.T).fill(2))(x)
    assert (x.sum(), x._version) == (6, 0)


def test_bounds_are_checked():
    with pytest.raises(IndexError):
        pick(torch.ones(3), 3)
    with pytest.raises(IndexError):
        running_total(torch.ones(2, 2), out := torch.zeros(1, 2))
    assert out._version == 1
    assert smallops.kernel(check_bounds=False)(pick.__wrapped__)(torch.ones(2), 1).tolist() == [3]


def test_what_it_refuses():
    x = torch.ones(3, requires_grad=True)
    pick(torch.ones(3), 0), running_total(torch.ones(1, 1), torch.ones(1, 1))  # so that native code sees the rest
    with pytest.raises(RuntimeError, match=r"pick\(\): x requires grad"):
        pick(x, 0)
    with torch.no_grad():
        assert pick(x, 2).tolist() == [3]
    with pytest.raises(TypeError, match="x must be a plain"):
        pick(torch.ones(3).half(), 0)
    with pytest.raises(RuntimeError, match="traced"):
        torch.vmap(lambda row: pick(row, 0))(torch.ones(2, 2))
    with torch.inference_mode():
        frozen = torch.ones(1, 1)
        running_total(torch.ones(1, 1), frozen)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="inference tensor"):
            running_total(torch.ones(1, 1), frozen)
    short = torch.ones(100)
    short.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="x reaches beyond"):
        pick(short, 0)


def test_awkward_tensors_and_a_changed_global(monkeypatch):
    assert pick(tensor([1 + 2j]).conj().imag, 0).tolist() == [-3]
    original = torch.zeros(1, 1)
    running_total(torch.ones(1, 1), torch._lazy_clone(original))
    assert original == 0
    monkeypatch.setitem(globals(), "SHIFT", 10)
    assert pick(tensor([1]), 0).tolist() == [12]
    assert pickle.loads(pickle.dumps(pick)) is pick
    assert torch.compile(lambda x: pick(x + 1, 0) * 2, backend="eager")(tensor([0])).tolist() == [24]


def test_a_tensor_elsewhere_crosses_once_each_way(monkeypatch):
    x, crossings = torch.ones(2, 2), []
    running_total(x.clone(), x.clone())
    monkeypatch.setattr(arrays, "is_plain", lambda _: False)
    monkeypatch.setattr(arrays, "to_host", lambda each: crossings.append(each) or each.clone())
    running_total.__call__(x, x)  # which is Python's way in
    assert (len(crossings), x._version, x.tolist()) == (1, 1, [[1, 2], [3, 4]])


@pytest.mark.parametrize("first_is_copied", [True, False])
def test_writes_through_tensors_that_share_memory_and_must_be_copied(first_is_copied):
    @smallops.kernel
    def write_both(a, b):
        a[0], b[-1] = 1, 2

    @smallops.kernel
    def pass_on(a, b):
        a[1] = 5
        return b[0]

    x = torch.zeros(4)
    write_both(x[:3]._neg_view() if first_is_copied else x[:3], x._neg_view())
    assert x.tolist() == [-1 if first_is_copied else 1, 0, 0, -2]
    assert pass_on(x._neg_view(), x[1:]._neg_view()) == 5 == -x[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    out = torch.zeros(1, 2, device="cuda")
    _, first, _ = running_total(torch.ones(1, 2, device="cuda"), out)
    assert first.is_cuda
    assert out.tolist() == [[1, 2]]


def test_inside_a_fused_function():
    @smallops.kernel
    def clear_negatives(x):
        for at in range(len(x)):
            x[at] = max(x[at], 0)

    @smallops.kernel
    def positives(x):
        return x[x > 0]

    check(
        lambda x: (clear_negatives(y := x * 2), clear_negatives(x), y + 1)[2],
        tensor([1.0, -1]),
    )
    fused = check(lambda x: positives(x - 1) * 2, tensor([3.0, 0]))
    assert fused(tensor([3.0, 4])).tolist() == [4, 6]
    fused = check(lambda x: positives(x.add_(1)), tensor([3.0, -4]))
    assert (fused(x := tensor([3.0, 4])).tolist(), x.tolist()) == ([4, 5], [4, 5])


@pytest.mark.native
def test_a_replay_views_the_tensors_natively(monkeypatch):
    fused, x = smallops.fuse(lambda x: pick(x + 1, 0) * 2, strict=True), torch.ones(1)
    for _ in range(5):
        fused(x)
    monkeypatch.setattr(arrays, "as_array", None)
    assert fused(x + 1).tolist() == [14]


@pytest.mark.parametrize("suppress", [False, True])
@pytest.mark.parametrize("sort", [False, True])
def test_span_selection(suppress, sort):
    torch.manual_seed(0)
    scores, starts, ends, _ = spans.candidates(4, 30)
    args = scores.round(decimals=1), starts, ends, tensor([0, 5, 30, 12]), suppress, sort
    assert spans.select_spans(*args).equal(spans.select_spans_by_item(*args))


def test_all_that_numba_freezes_is_watched():
    settings = types.ModuleType("settings")
    settings.scale, settings.itself = 1, settings
    settings.helper = numba.njit(eval("lambda: offset", helpers := {"offset": 0}))
    variables = {"settings": settings, "shift": 0, "tables": (np.zeros(1),)}
    text = "lambda x: x[0] * settings.itself.scale + sum([shift for _ in range(1)]) + tables[0][0]"
    text += " + settings.helper()"
    function, x = smallops.kernel(eval(text, variables)), torch.ones(1)
    seen = [function(x)]
    for change in (
        lambda: setattr(settings, "scale", 2),
        lambda: variables.update(shift=1),
        lambda: variables["tables"][0].fill(1),
        lambda: helpers.update(offset=1),
    ):
        change()
        seen.append(function(x))
    assert seen == [1, 2, 3, 4, 5]


def test_a_kernel_that_is_an_argument_follows_its_globals(monkeypatch):
    apply, x = smallops.kernel(lambda function, x: function(x, 0)[0]), torch.ones(1)
    assert apply(pick, x) == 3
    monkeypatch.setitem(globals(), "SHIFT", 10)
    assert apply(pick, x) == 12


def test_a_global_array_that_is_replaced_by_a_copy_or_is_of_a_subclass():
    variables = {"weights": (old := np.ones(1)), "records": np.rec.array([(1.0,)], dtype=[("a", "f8")])}
    function = smallops.kernel(eval("lambda x: x[0] * weights[0] * records[0].a", variables))
    assert function(torch.ones(1)) == 1
    variables["weights"], old[:] = old.copy(), 5
    assert function(torch.ones(1).double()) == 1
    variables["records"].a[0] = 4
    assert function(torch.ones(1)) == 4


def test_object_mode_sees_the_programs_globals():
    @smallops.kernel
    def exact_total(x):
        with numba.objmode(total="float64"):
            total = math.fsum(x)
        return total  # noqa: RET504

    assert exact_total(torch.ones(2)) == 2


@pytest.mark.parametrize("find", [lambda x: x.copy() if x[0] else None, lambda x: [x.copy() for _ in range(x[0])]])
def test_a_fused_kernel_that_first_returns_nothing(find):
    find = smallops.kernel(find)
    fused = smallops.fuse(lambda x: x + any(each is not None for each in tree_leaves(find(x))))
    assert [fused(torch.tensor([n])) for n in (0, 0, 0, 1, 0)] == [0, 0, 0, 2, 0]


def test_more_arguments_than_native_code_reads():
    names = ", ".join(f"x{index}" for index in range(200))
    exec(f"def total({names}): return x0[0] + x199[0]", scope := {})
    kernel = smallops.kernel(scope["total"])
    assert [kernel(*torch.arange(200.0)[:, None]) for _ in range(3)] == [199] * 3


def test_a_fused_function_follows_a_change_of_its_defaults():
    def scaled(x, scale=2.0):
        return x * scale

    kernel = smallops.kernel(scaled)
    fused = recorded(lambda x: kernel(x) + 1, torch.ones(2))
    scaled.__defaults__ = (3.0,)
    assert fused(torch.ones(2)).tolist() == kernel(torch.ones(2)).add(1).tolist() == [4, 4]


@contextlib.contextmanager
def without_python():
    """Assert that no Python function is called in the block, apart from those that end it."""
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    yield
    sys.setprofile(None)
    assert called == ["__exit__", "without_python"] or not NATIVE


@smallops.kernel
def statistics(pair, scale=2, *, flag=True):
    x, y = pair
    return (x * scale).T, y.sum(), len(x), flag


def test_a_call_runs_no_python_alone_or_fused():
    x, y = torch.arange(6).view(2, 3), torch.arange(8.0)[::2]
    fused = recorded(lambda x: pick(x + 1, 1) * 2, x)
    for _ in range(2):
        statistics((x, y), flag=False), statistics((x.T, y))
    with without_python():
        results = statistics((x, y), flag=False), statistics((x.T, y)), fused(x)
    assert_close(results, (((x * 2).T, 12.0, 2, False), (x * 2, 12.0, 3, True), x[1:] * 4 + 6))
    assert results[0][0].is_contiguous()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1], lambda x: x.T[1:], lambda x: x[:, ::2, :0]])
def test_a_returned_view_of_an_argument_is_copied(view):
    function = smallops.kernel(view)
    results = [function(torch.arange(24.0).view(2, 3, 4) + shift) for shift in range(3)]
    assert [each.tolist() for each in results] == [
        view(np.arange(24.0).reshape(2, 3, 4) + shift).tolist() for shift in range(3)
    ]


def test_results_that_python_has_to_make():
    named = smallops.kernel(lambda x: Pair(x + 1, x[0]))
    nested = smallops.kernel(lambda x: (x.astype(np.int16), [x, x], "text"))
    kept = smallops.kernel(lambda x: numba.typed.List([x]))
    for _ in range(3):
        assert_close(named(tensor([1.0])), Pair(tensor([2.0]), 1.0))
        assert_close(nested(tensor([1]))[:2], (tensor([1], dtype=torch.int16), [tensor([1])] * 2))
    assert [each[0][0] for each in [kept(tensor([at])) for at in range(4)]] == [0, 1, 2, 3]
    check(lambda x: named(x * 2).first + 1, torch.ones(2), in_torch=["<lambda>"])


def test_a_function_that_is_already_under_njit():
    def blend(out, x, share):
        out[:] = x * share
        return out[0] / share

    for jitted in (numba.njit(error_model="numpy"), numba.njit("f8(f4[:], f4[:], f8)", error_model="numpy")):
        function, out, x = smallops.kernel(jitted(blend)), torch.zeros(2), torch.ones(2)
        assert [function(out, x, share) for share in (2.0, 2, 4)] == [1, 1, 1]
        assert (out.tolist(), out._version, x._version, function.__name__) == ([4, 4], 3, 0, "blend")
        assert math.isnan(function(out, x, 0.0))
    with pytest.raises(TypeError, match=r"blend\(\) has no signature"):
        function(out, x.double(), 1.0)


def test_numbers_pass_in_and_out_of_a_fused_kernel():
    def function(x, scale):
        scaled, total, length, flag = statistics((x, x[0] * scale), scale, flag=scale > 2)
        return scaled * total + length if flag else x, total

    agree(lambda: function, lambda: [(torch.randn(2, 3), at + 0.5) for at in range(14)])
    agree(lambda: lambda x, at: pick(x, at * 0)[0] * at, lambda: [(torch.randn(3), at) for at in range(8)])


def test_an_error_in_a_replay_leaves_what_it_would_as_written():
    @smallops.kernel
    def count(totals, indices):
        for at in indices:
            totals[at] += 1
        return totals * 2

    def make():
        totals, log = torch.zeros(2), []

        def function(indices):
            totals.add_(torch.rand(2))
            try:
                return count(totals, indices)
            except IndexError:
                log.append("caught")

        return function, lambda: (totals, totals._version, len(log))

    fused = agree(make, lambda: [[tensor([0, at])] for at in (1, 0, 1, 1, 5, 0, 1)], strict=False)
    assert not NATIVE or {step.route for step in smallops.explain(fused, tensor([0, 1])).steps} == {"numba"}


@smallops.kernel
def note(log, x):
    log.append(x[0])


@smallops.kernel
def show(log, x):
    print(x[0])


@pytest.mark.parametrize("effect", [note, show])
def test_what_a_replay_could_not_take_back_happens_once(effect, capsys):
    log, positive = numba.typed.List.empty_list(numba.float32), smallops.kernel(lambda x: x[x > 0])
    last = smallops.fuse(lambda x: (x * 2, effect(log, x)), strict=True)
    first = smallops.fuse(lambda x: (effect(log, x), positive(x)))
    with warns_once("irreversible", "may print or change an object"):
        for at in range(8):
            last(torch.ones(1))
            assert len(first(torch.arange(4.0) - at // 2)[1]) == 3 - at // 2
    if NATIVE:
        assert "could not take back" in str(smallops.explain(last, torch.ones(2)))
    assert len(log) + len(capsys.readouterr().out.split()) == 16


@pytest.mark.parametrize("start", [2**63, 2**63 - 6])
def test_a_changing_integer_that_needs_64_bits(start):
    halve = smallops.kernel(lambda x, n: x + n % 5)
    agree(lambda: lambda x, n: halve(x, n) + 1, lambda: [(torch.ones(1), start + at) for at in range(14)])


def test_a_shape_is_a_tuple():
    blank = smallops.kernel(lambda shape: np.zeros(shape))
    assert blank(torch.Size([2, 3])).shape == (2, 3)
    agree(lambda: lambda x: blank(x.shape) + x, randoms((2, 3)))
    with pytest.raises(TypeError, match=r"show\(\): missing a required argument: 'x'"):
        show(None)


def test_first_calls_from_several_threads():
    kernels = [smallops.kernel(lambda x, at=at: x + at) for at in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: each(torch.ones(1)).item(), kernels)) == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:smallops")
def test_a_changing_integer_may_outgrow_int64_in_a_fused_kernel():
    halve = smallops.kernel(lambda x, count: x * (count / 2))
    fused = smallops.fuse(lambda x, count: halve(x, count * 10**18))
    for count in range(2, 11):
        assert fused(torch.ones(1, dtype=torch.float64), count).item() == count * 10**18 / 2
    assert not NATIVE or "is_number" in smallops.explain(fused, torch.ones(1, dtype=torch.float64), 3).listing()


@pytest.mark.native
def test_an_overload_learns_one_form_and_only_one_that_native_code_can_read():
    first = smallops.kernel(lambda x: x[0])
    plain, unusual = (torch.ones(2),), (torch.ones(2).as_subclass(type("Marked", (torch.Tensor,), {})),)
    overload = first.current_version().overload_for(plain)
    assert [overload.learn(each) for each in (unusual, plain, plain)] == [False, True, False]


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [((1, 3), {}, "positional"), ((1,), {"other": 3}, "other"), ((), {"factor": 3}, "offset")],
)
def test_a_wrong_call_after_native_ones(args, kwargs, words):
    scaled = smallops.kernel(lambda x, offset, *, factor=2: x * factor)
    assert [scaled(torch.ones(1), 1).item() for _ in range(3)] == [2] * 3
    with pytest.raises(TypeError, match=words):
        scaled(torch.ones(1), *args, **kwargs)


def test_an_argument_is_missed_even_if_a_tuple_like_the_parameters_names_has_been_given():
    first = smallops.kernel(lambda x, names: x * 2)
    assert [first(torch.ones(1), ("x", "names")).item() for _ in range(3)] == [2] * 3
    with pytest.raises(TypeError, match="names"):
        first(torch.ones(1))


@pytest.mark.native
def test_a_form_is_not_compared_with_a_longer_one(monkeypatch):
    doubled, x = smallops.kernel(lambda x: x * 2), torch.ones(1)
    doubled(x)
    overload = doubled.current_version().overload_for((x,))
    monkeypatch.setattr(JitOverload(id(overload)), "form", id(_longer := overload._form * 2))
    monkeypatch.setattr(type(overload), "call", lambda *_: "in Python")
    assert doubled(x) == "in Python"


def test_more_parameters_than_native_code_has_room_for():
    first = smallops.kernel(eval(f"lambda x, {', '.join(f'p{each}=0' for each in range(5000))}: x"))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="requires grad"):
            first(torch.ones(1, requires_grad=True))


@pytest.mark.native
def test_a_kernel_whose_version_native_code_lacks():
    doubled = smallops.kernel(lambda x: x * 2)
    assert [doubled(torch.ones(1)).item() for _ in range(3)] == [2] * 3
    JitFunction(id(doubled)).version = 0
    assert doubled(torch.ones(1)) == 2
