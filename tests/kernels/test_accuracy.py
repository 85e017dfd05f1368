"""The transcendentals are within 4 ulp of the true value."""

import math

import mpmath
import pytest
import torch

import smallops
from tests.support import routed
from tools.accuracy import UNARY, every_float32, ulp_error, worst_error

pytestmark = pytest.mark.native


def random_floats(count, seed):
    bits = torch.randint(-(2**31), 2**31, (count,), generator=torch.Generator().manual_seed(seed))
    return bits.int().view(torch.float32)


@pytest.mark.parametrize("name", UNARY)
def test_float32_over_the_whole_range(name):
    edges = torch.tensor([0, 1, -1, math.inf, -math.inf, 88.72283, 88.72284, -103.97, 1e-45, 3.4028235e38])
    near_multiples_of_half_pi = torch.arange(1, 5000) * (math.pi / 2)
    hardest_to_reduce = torch.tensor([7.729179e28, 252.89821, 2.1999385e10])
    blocks = [*every_float32(4099), edges, near_multiples_of_half_pi, hardest_to_reduce, torch.linspace(-9, 9, 99999)]
    with routed("numba"):
        assert max(worst_error(name, block) for block in blocks) <= 4


@pytest.mark.parametrize("name", ["atan2", "pow"])
def test_float32_pairs(name):
    moderate = torch.randn(2, 200_000, generator=torch.Generator().manual_seed(0))
    near_one = 1 + moderate[0] * 1e-3
    pairs = [
        (random_floats(200_000, 1), random_floats(200_000, 2)),
        (random_floats(200_000, 3), moderate[1]),
        (moderate[0] * 9, (moderate[1] * 9).round()),
        (moderate[0], moderate[1]),
        (near_one, moderate[1] * 5e4),
    ]
    with routed("numba"):
        assert max(worst_error(name, *pair) for pair in pairs) <= 4


@pytest.mark.parametrize("exponent", [2, 3, 5, -1, 0.5, -0.5, 1.1, -2.7, 0])
def test_a_number_exponent_is_not_rounded_to_float32(exponent):
    x = random_floats(20_000, 0)
    with routed("numba"):
        assert ulp_error(smallops.pow(x, exponent), x.double() ** exponent) <= 4


@pytest.mark.parametrize("name", UNARY)
def test_float64(name):
    formulas = {"rsqrt": lambda x: 1 / mpmath.sqrt(x), "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x))}
    exact = formulas.get(name) or getattr(mpmath, name)
    x = torch.logspace(-9, -0.01 if name == "atanh" else 2.5, 60, dtype=torch.float64)
    if name not in ("sqrt", "rsqrt", "log", "log1p"):
        x = torch.cat([x, -x])
    with routed("numba"), mpmath.workprec(200):
        for value, actual in zip(x.tolist(), getattr(smallops, name)(x).tolist(), strict=True):
            assert abs(actual - exact(mpmath.mpf(value))) <= 4 * math.ulp(actual)
