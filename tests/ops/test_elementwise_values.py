"""Values that a naive kernel gets wrong."""

import math

import pytest
import torch
from torch import tensor

import smallops
from tests.support import assert_values, check, routed

NAN, INF = math.nan, math.inf


def uint8(*values):
    return tensor(values, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("mul", (tensor([9.0]), 0.1), tensor([0.90000004])),
        ("eq", (tensor([0.1]), 0.1), tensor([True])),
        ("mul", (tensor([3]), 0.5), tensor([1.5])),
        ("mul", (0.5, tensor([3])), tensor([1.5])),
        ("div", (tensor([3]), tensor([2])), tensor([1.5])),
        ("mul", (tensor([9.0]), tensor(0.1, dtype=torch.float64)), tensor([0.90000004])),
        ("add", (uint8(200), uint8(100)), uint8(44)),
        ("div", (tensor([1.0]), 0.0), tensor([INF])),
        ("floor_divide", (tensor([1.0]), 0.1), tensor([9.0])),
        ("floor_divide", (tensor([-7]), 2), tensor([-4])),
        ("remainder", (tensor([-7]), 2), tensor([1])),
        ("remainder", (tensor([1e30]), 7.0), tensor([math.fmod(tensor(1e30).item(), 7)])),
        ("sign", (tensor([NAN]),), tensor([0.0])),
        ("maximum", (tensor([1.0, NAN]), tensor([NAN, 1.0])), tensor([NAN, NAN])),
        ("clamp", (tensor([2.0]), 3, 1), tensor([1.0])),
        ("round", (tensor([1e30, 0.5, 1.5, -2.5]),), tensor([1e30, 0.0, 2.0, -2.0])),
        ("pow", (tensor([-INF]), 0.5), tensor([NAN])),
        ("pow", (tensor([-INF]), tensor([0.5])), tensor([INF])),
        ("pow", (tensor([2, -1, 1]), tensor([-1, -3, -2])), tensor([0, -1, 1])),
        ("gt", (tensor([2**53 + 1]), 2**53), tensor([True])),
        ("bitwise_left_shift", (uint8(1, 1), uint8(7, 8)), uint8(128, 0)),
    ],
)
def test_fast_values(name, args, expected):
    assert_values(check(getattr(smallops, name), *args), expected)


@pytest.mark.parametrize(("name", "number", "expected"), [("add", 300, uint8(45)), ("lt", 256, tensor([False]))])
def test_torch_decides_about_a_number_out_of_range(name, number, expected):
    check(getattr(smallops, name), uint8(1), 3)
    assert_values(check(getattr(smallops, name), uint8(1), number, route="torch"), expected)


@pytest.mark.parametrize(
    ("name", "args", "error"),
    [
        ("sub", (tensor([True]), tensor([True])), RuntimeError),
        ("mul_", (tensor([1]), 0.5), RuntimeError),
        ("mul", (tensor([1.0]), 2**64), (OverflowError, RuntimeError)),
        ("mul", (torch.ones(2), torch.ones(3)), RuntimeError),
        ("mul_", (torch.ones(1), torch.ones(3)), RuntimeError),
        ("mul", (torch.ones(2), "2"), TypeError),
        ("mul", (torch.ones(2), None), TypeError),
        ("mul", (torch.ones(2), [1.0]), TypeError),
        ("mul", (torch.ones(2),), TypeError),
        ("mul", (), TypeError),
        ("clamp", (torch.ones(2),), RuntimeError),
    ],
)
def test_errors(name, args, error):
    assert isinstance(check(getattr(smallops, name), *args), error)


@pytest.mark.parametrize(
    ("name", "first", "good", "bad"),
    [
        ("floor_divide", tensor([4, 6]), 2, 0),
        ("floor_divide", tensor([4, 6]), tensor([1, 2]), tensor([1, 0])),
        ("remainder", tensor([4, 6]), 2, 0),
        ("pow", tensor([4, 6]), 300, -1),
        ("clamp_max", tensor([4.0]), 1.0, 1e300),
    ],
)
def test_a_cached_plan_raises_the_errors_that_depend_on_values(name, first, good, bad):
    function = getattr(smallops, name)
    check(function, first, good)
    assert isinstance(check(function, first, bad), RuntimeError)
    check(function, first, good)


def test_a_bound_outside_the_dtype_is_left_to_torch():
    check(smallops.clamp_max, uint8(4, 6), 5)
    check(smallops.clamp_max, uint8(4, 6), 300, route="torch")  # whether it is an error depends on the release


def test_an_error_met_first_does_not_decide_the_route():
    x = torch.ones(1, 1, 1, 3, 1, dtype=torch.int32)
    assert isinstance(check(smallops.floor_divide, x, 0), RuntimeError)
    check(smallops.floor_divide, x, 2)


def test_a_declined_call_is_not_applied_twice():
    assert isinstance(check(smallops.floor_divide_, tensor([8, 8]), tensor([2, 0])), RuntimeError)


@pytest.mark.native
@pytest.mark.parametrize("mode", ["trunc", "floor"])
def test_the_least_integer_divided_by_minus_one_wraps(mode):
    least = tensor([-(2**63)])
    with routed("numba"):
        assert smallops.div(least, -1, rounding_mode=mode).equal(least)
        assert smallops.remainder(least, -1).item() == 0


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="torch fuses only with SIMD")
def test_alpha_is_one_fused_multiply_add():
    x, y = torch.randn(2, 1024, generator=torch.Generator().manual_seed(0))
    assert check(smallops.add, x, y, alpha=0.3).equal(torch.add(x, y, alpha=0.3))


@pytest.mark.parametrize(
    "name",
    ["neg", "abs", "floor", "ceil", "trunc", "round", "sqrt", "sin", "tanh", "expm1", "log1p", "atanh", "erf", "sign"],
)
def test_the_sign_of_zero(name):
    x = tensor([0.0, -0.0, 0.25, -0.25])
    ours, theirs = check(getattr(smallops, name), x), getattr(torch, name)(x)
    assert ours[~ours.isnan()].signbit().equal(theirs[~theirs.isnan()].signbit())


@pytest.mark.parametrize("name", ["remainder", "floor_divide", "mul", "add", "sub", "div", "atan2", "pow"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_pair_of_special_values(name, dtype):
    special = tensor([0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -0.5, 1e9, INF, -INF, NAN], dtype=dtype)
    a, b = torch.cartesian_prod(special, special).t().contiguous()
    for x, y in zip(a.chunk(2), b.chunk(2), strict=True):
        ours, theirs = check(getattr(smallops, name), x, y), getattr(torch, name)(x, y)
        assert ours[ours == 0].signbit().equal(theirs[ours == 0].signbit())


def test_the_default_dtype_is_followed():
    check(smallops.mul, tensor([3]), 0.5)
    try:
        torch.set_default_dtype(torch.float64)
        assert check(smallops.mul, tensor([3]), 0.5).dtype == torch.float64
        torch.set_default_dtype(torch.float16)
        assert check(smallops.mul, tensor([3]), 0.5, route="torch").dtype == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.native
@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "sin", "log"])
def test_an_element_has_the_same_bits_at_every_position_and_in_every_layout(name):
    function, x = getattr(smallops, name), torch.linspace(0.1, 9, 99)
    with routed("numba"):
        whole = function(x)
        assert torch.stack([function(element) for element in x]).equal(whole)
        assert function(x[::2]).equal(whole[::2])
        assert function(x.view(9, 11)[:, 1:].t()).equal(whole.view(9, 11)[:, 1:].t())
