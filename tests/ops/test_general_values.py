"""Values, errors and routes of the ops that are not elementwise."""

import math

import numpy as np
import pytest
import torch
from torch import tensor

import smallops
from smallops import functional
from smallops.dispatch import cache, planner
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from tests.support import assert_values, check, routed

NAN, INF = math.nan, math.inf


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("argmax", (tensor([2, 3, NAN, NAN]),), tensor(2)),
        ("argmin", (tensor([2, -NAN, 1, NAN]),), tensor(1)),
        ("argmax", (tensor([-0.0, 0.0]),), tensor(0)),
        ("amin", (tensor([1, NAN, -INF]),), tensor(NAN)),
        ("median", (tensor([1, 2, 3, 4]),), tensor(2)),
        ("median", (tensor([-(2**63), 2**63 - 1, 0]),), tensor(0)),
        ("median", (tensor([1, NAN, 3]),), tensor(NAN)),
        ("sum", (tensor([200, 100], dtype=torch.uint8),), tensor(300)),
        ("var", (tensor([10000.0, 10001.0, 10002.0]),), tensor(1.0)),
        ("logsumexp", (tensor([-INF, -INF]), 0), tensor(-INF)),
        ("logsumexp", (tensor([INF, 1.0]), 0), tensor(INF)),
        ("softmax", (tensor([1000.0, -INF, 1000.0]), 0), tensor([0.5, 0.0, 0.5])),
        ("softmax", (tensor([-INF, -INF]), 0), tensor([NAN, NAN])),
        ("norm", (tensor([1e30, 1.0]),), tensor(INF)),
        ("to", (tensor([-1.9, 2.9]), torch.int64), tensor([-1, 2])),
        ("tensor", (np.float64(0.1),), tensor(0.1, dtype=torch.float64)),
        ("tensor", ([[1, 2.5], [True, np.float32(4)]],), tensor([[1, 2.5], [1, 4]])),
        ("tensor", (np.arange(6).reshape(2, 3).T[1:],), tensor([[1, 4], [2, 5]])),
        ("zeros", (torch.Size([2]),), tensor([0.0, 0.0])),
    ],
)
def test_fast_values(name, args, expected):
    assert_values(check(FUNCTIONS[name], *args), expected)


def test_a_long_sum_does_not_drift():
    assert 100 <= check(FUNCTIONS["sum"], torch.full((1000,), 0.1)) <= 100.00001


def test_empty_reductions():
    empty = torch.ones(0)
    assert check(smallops.sum, empty, route="torch") == 0
    assert check(smallops.mean, empty, route="torch").isnan()
    assert isinstance(check(smallops.max, empty), RuntimeError)


def test_a_zero_beta_hides_nan():
    assert check(smallops.addmm, tensor([NAN]), torch.ones(1, 2), torch.ones(2, 1), beta=0) == 2


def test_products_follow_autocast():
    x = torch.ones(2, 2)
    check(smallops.matmul, x, x)
    with torch.autocast("cpu"):
        assert check(smallops.matmul, x, x, route="torch").dtype == torch.bfloat16


def test_a_layers_parameters_are_fast_without_grad():
    layer = torch.nn.Linear(64, 64)
    with torch.no_grad():
        check(functional.linear, normal(1, 64), layer.weight, layer.bias)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("sum", (normal(30_000) + 1,)),
        ("mean", (normal(100, 20) + 1, 0)),
        ("var", (normal(5000) + 100,)),
        ("cumsum", (normal(4000), 0)),
        ("norm", (normal(4000),)),
        ("dot", (normal(2000), normal(2000, seed=1))),
        ("mm", (normal(20, 100), normal(100, 20, seed=1))),
        ("functional.linear", (normal(1, 256), normal(256, 256, seed=1), normal(256))),
        ("softmax", (normal(4, 500) * 5, 1)),
        ("log_softmax", (normal(4, 500) * 5, 1)),
        ("logsumexp", (normal(40, 50) * 5, 1)),
        ("functional.layer_norm", (normal(4, 256) + 30, (256,))),
        ("functional.gelu", (normal(1000) * 3,)),
        ("functional.silu", (normal(1000) * 9,)),
        ("functional.softplus", (normal(1000) * 9,)),
        ("functional.mse_loss", (normal(4000), normal(4000, seed=1))),
    ],
)
def test_the_error_against_float64_is_comparable_to_torchs(name, args):
    reference = OPS[name].reference
    true = reference(*(arg.double() if torch.is_tensor(arg) else arg for arg in args))
    with routed("numba"):
        ours = FUNCTIONS[name](*args)
    one_ulp = true.abs().max() * 2**-23
    assert (ours - true).abs().max() <= 2 * (reference(*args) - true).abs().max() + one_ulp


TABLE = torch.arange(12.0).view(4, 3)


@pytest.mark.parametrize("bad", [4, -5, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "call",
    [
        lambda index: (smallops.getitem, TABLE, tensor([0, index])),
        lambda index: (smallops.getitem, TABLE, [0, index]),
        lambda index: (smallops.getitem, TABLE, (index, tensor([0]))),
        lambda index: (smallops.setitem, TABLE, index, 1.0),
        lambda index: (smallops.setitem, TABLE, tensor([0, index]), 1.0),
        lambda index: (smallops.gather, TABLE, 0, tensor([[0], [index]])),
        lambda index: (smallops.scatter_, TABLE, 0, tensor([[0], [index]]), 1.0),
        lambda index: (smallops.scatter_add_, TABLE, 0, tensor([[0], [index]]), TABLE.clone()),
        lambda index: (smallops.index_select, TABLE, 0, tensor([0, index])),
        lambda index: (functional.embedding, tensor([0, index]), TABLE),
        lambda index: (functional.one_hot, tensor([0, index]), 4),
    ],
)
def test_a_cached_plan_raises_torchs_error_for_an_index_out_of_range(call, bad):
    check(*call(3))
    assert isinstance(check(*call(bad)), IndexError | RuntimeError)


@pytest.mark.native
def test_filling_a_large_buffer_takes_few_plans(monkeypatch):
    buffer, expected, planned, decode = torch.zeros(1_000_000, 4), torch.zeros(1_000_000, 4), [], planner.decode
    cache.invalidate()
    monkeypatch.setattr(planner, "decode", lambda *args: planned.append(1) or decode(*args))
    with routed("numba"):
        for step in range(0, 1_000_000, 997):
            rows, picks = torch.full((2, 4), step), tensor([step, -1])
            smallops.setitem(buffer, step, rows[0].double())
            smallops.setitem(buffer, slice(step + 1, step + 3), rows)
            expected[step : step + 3] = step
            assert smallops.getitem(buffer, picks).equal(expected[picks])
    assert buffer.equal(expected)
    assert 0 < len(planned) <= 4


def test_a_mask_selects_however_many_it_has():
    for count in range(5):
        assert len(check(smallops.getitem, TABLE, torch.arange(4) < count)) == count


@pytest.mark.parametrize("index", [1, slice(1, 3), (..., 0), None, tensor(1)])
def test_views_are_torchs(index):
    with routed("torch"):
        assert smallops.getitem(TABLE, index)._base is TABLE._base


def test_calls_that_need_no_copy_make_none():
    array = np.zeros(3, np.float32)
    with routed("numba"):
        assert smallops.to(TABLE, torch.float32) is smallops.as_tensor(TABLE, device="cpu") is TABLE
        copied = smallops.tensor(array)
    shared = smallops.as_tensor(array)
    array += 1
    assert (shared.tolist(), copied.tolist()) == ([1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize(
    "data",
    [
        np.zeros(3, np.float16),
        np.zeros(3, ">f4"),
        np.zeros(3)[::-1],
        np.broadcast_to(1.0, 3),
        np.zeros(3, "i1,f4")["f1"],
        [[1], [2, 3]],
        [],
        [np.zeros(2), np.zeros(3)],
        [np.zeros(2), np.zeros(2, np.float32)],
        "text",
    ],
)
def test_unusual_data_goes_to_torch(data):
    check(smallops.tensor, data, route="torch")


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_a_tensor_of_a_list_of_arrays(dtype):
    arrays = [np.random.rand(2, 6)[:, ::2] for _ in range(4)]
    check(smallops.tensor, arrays, dtype=dtype)
    check(smallops.as_tensor, (arrays[:2], arrays[2:]), dtype=dtype)
    check(smallops.tensor, arrays, dtype=torch.int64, route="torch")


def test_requires_grad_goes_to_torch():
    assert check(smallops.zeros, 3, requires_grad=True, route="torch").requires_grad


def test_empty_is_filled_as_deterministic_mode_wants():
    check(smallops.empty, 3, dtype=torch.int32)
    torch.use_deterministic_algorithms(True)
    try:
        for dtype in (torch.float32, torch.int32, torch.bool):
            assert_values(check(smallops.empty, 3, dtype=dtype, route="torch"), torch.empty(3, dtype=dtype))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("value", [NAN, INF, 3e9, -3e9])
def test_torch_decides_what_a_float_out_of_range_becomes(value):
    check(smallops.to, tensor([1.5, 2.5]), torch.int32)
    check(smallops.to, tensor([1.5, value]), torch.int32, route="torch")


@pytest.mark.parametrize("name", ["sort", "argsort"])
def test_ties_are_ordered_as_torch_orders_them(name):
    for length, route in ((100, "numba"), (1000, "numpy")):
        tied = (normal(length) * 3).round()
        check(FUNCTIONS[name], tied, route="torch")
        check(FUNCTIONS[name], tied, stable=True, descending=True, route=route)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize(
    ("name", "shape", "kwargs"),
    [
        ("argmax", [60_000], {}),
        ("min", [3, 20_000], {"dim": 1}),
        ("sort", [2, 3000], {"stable": True}),
        ("argsort", [3000, 2], {"dim": 0, "stable": True}),
    ],
)
def test_the_numpy_route(name, shape, kwargs, dtype):
    x = (normal(*shape) * 100).to(dtype)
    check(FUNCTIONS[name], x, **kwargs, route="numpy")
    if dtype.is_floating_point:
        x.view(-1)[[7, 99, 100, 101]] = tensor([NAN, -NAN, -INF, -0.0])
        check(FUNCTIONS[name], x, **kwargs, route="numpy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("draws", "replacement"), [(1, False), (1, True), (40, True)])
def test_multinomial_draws_what_torch_draws(draws, replacement, dtype):
    weights = normal(20, 33).clamp_min(0).to(dtype)
    outcomes = []
    for multinomial in (smallops.multinomial, torch.multinomial):
        generator = torch.Generator().manual_seed(1)
        torch.manual_seed(2)
        drawn = [multinomial(weights, draws, replacement, generator=each) for each in (generator, None) * 20]
        outcomes.append(torch.stack(drawn))
    assert outcomes[0].equal(outcomes[1])
    check(smallops.multinomial, weights, draws, replacement, generator=torch.Generator())


@pytest.mark.parametrize("bad", [[0.0, 0.0], [1.0, -1.0], [1.0, NAN], [1.0, INF]])
def test_multinomial_refuses_bad_weights(bad):
    check(smallops.multinomial, tensor([1.0, 2.0]), 1)
    assert isinstance(check(smallops.multinomial, tensor(bad), 1), RuntimeError)


def test_explaining_a_draw_leaves_the_generator_alone():
    before = torch.get_rng_state()
    smallops.explain(smallops.multinomial, torch.ones(1, 7), 1)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    "call",
    [
        lambda: smallops.var(torch.ones(1)),
        lambda: functional.mse_loss(torch.ones(2, 1), torch.ones(2)),
        lambda: functional.softmax(torch.ones(2)),
    ],
)
def test_torchs_warnings_are_given_every_time(call):
    for _ in range(2):
        with pytest.warns(UserWarning, match="degrees of freedom|target size|Implicit dimension"):
            call()


@pytest.mark.parametrize("number", [np.float32(2), np.float64(2), np.int64(2)])
def test_numpy_scalars_are_taken_only_where_torch_takes_them(number):
    check(smallops.setitem, TABLE, np.int64(1), number)
    check(smallops.fill_, TABLE, number)
    check(smallops.full, (2,), number)
    check(smallops.roll, TABLE, number)


@pytest.mark.parametrize("value", [0.1, 1e10 / 3, 1e15 / 7, 1.1e300])
def test_equal_elements_have_no_spread(value):
    rows = torch.full((2, 7), value, dtype=torch.float64)
    assert not check(smallops.var, rows, 1).any()
    assert not check(smallops.std, rows.T, 0).any()
    with routed("numba"):
        assert not functional.layer_norm(rows, (7,)).any()


@pytest.mark.parametrize("factors", [[1e10, 1e-10] * 40, [1e200, 1e-200] * 2, [1e-200, 1e200] * 2 + [1]])
def test_a_product_whose_factors_cancel(factors):
    with routed("numba"):
        assert smallops.prod(tensor(factors, dtype=torch.float64)).item() == pytest.approx(1)


@pytest.mark.parametrize(("name", "args"), [("zeros", (2,)), ("ones", (2,)), ("full", ((2,), 1.0)), ("arange", (2.0,))])
def test_out_can_be_made_to_require_grad(name, args):
    assert check(FUNCTIONS[name], *args, out=torch.empty(2), requires_grad=True, route="torch").requires_grad


def test_a_tiny_float_is_true():
    assert check(smallops.masked_fill, tensor([False]), tensor([True]), 1e-50, route="torch")


@pytest.mark.parametrize("alpha", [math.inf, -1.0])
def test_elu_of_zero_follows_the_installed_release(alpha):
    zero = torch.zeros(1)
    assert str(check(functional.elu, zero, alpha)) == str(torch.nn.functional.elu(zero, alpha))


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_rolling_another_layout(shift):
    check(smallops.roll, normal(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), shift, 1, route="torch")


@pytest.mark.parametrize("transposed", [(), (0,), (1,), (0, 1)])
def test_the_repeated_index_that_counts_is_torchs(transposed):
    given = [tensor([[1, 0], [0, 1]]), tensor([[1.0, 2], [3, 4]])]
    index, values = (each.T if at in transposed else each for at, each in enumerate(given))
    check(smallops.setitem, torch.zeros(2), index, values, route="torch" if transposed else "numba")
