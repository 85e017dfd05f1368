"""Each way to multiply, at the edges of its blocks, against float64."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops import thresholds
from smallops.dispatch.values import Buffer
from smallops.kernels.tiles import DEPTH
from smallops.ops import gemm
from tests.support import routed, run_python
from tools.generate import ROOT

pytestmark = pytest.mark.native

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "with gaps": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "part of rows": lambda x: torch.cat([x, x * torch.nan], -1)[..., : x.shape[-1]],
}
SIZES = [(1, 1, 1), (2, 5, 3), (7, 16, 17), (8, 33, 32), (13, 3, 65), (33, DEPTH + 1, 31), (9, 2 * DEPTH, 8)]


@pytest.fixture(autouse=True)
def _large_thresholds():
    with thresholds.override(numba=1 << 24):
        yield


def integers(*shape, dtype=torch.float32):
    """Their products and sums are exact."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kernel", ["dots", "rows", "tiles"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_method_in_every_layout(dtype, kernel, is_transposed, monkeypatch):
    monkeypatch.setattr(gemm, "method_for", lambda *_: gemm.ProductMethod(0, kernel, is_transposed))
    for (rows, terms, columns), first, second in itertools.product(SIZES, LAYOUTS.values(), LAYOUTS.values()):
        left, right = first(integers(2, rows, terms, dtype=dtype)), second(integers(2, terms, columns, dtype=dtype))
        addend = second(integers(rows, columns, dtype=dtype))
        with routed("numba"):
            actual = smallops.bmm(left, right), smallops.addmm(addend, left[0], right[1])
            with_bias = smallops.functional.linear(left, right[0].T, addend[0])
        assert_close(actual, (left @ right, addend + left[0] @ right[1]), rtol=0, atol=0)
        assert_close(with_bias, left @ right[0] + addend[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("left", "right", "kernel"),
    [
        ((64, 64), (64, 64), "tiles"),
        ((1, 64), (64, 64), "rows"),
        ((64, 64), (64, 1), "dots"),
    ],
)
def test_the_choice_of_method(left, right, kernel):
    left, right = (Buffer(torch.float32, shape, (shape[1], 1), 0) for shape in (left, right))
    assert gemm.method_for(left, right).kernel == kernel


def test_what_is_not_finite_stays_in_its_row_and_column():
    left, right = integers(21, 40), integers(40, 37)
    left[20, 3], right[39, 36] = torch.nan, torch.inf
    with routed("numba"):
        assert_close(smallops.mm(left, right), left @ right, rtol=0, atol=0, equal_nan=True)


def test_a_long_sum_errs_no_more_than_torchs():
    generator = torch.Generator().manual_seed(0)
    left, right = torch.rand(16, 8192, generator=generator), torch.rand(8192, 32, generator=generator)
    with routed("numba"):
        ours = smallops.mm(left, right)
    errors = [(each - left.double() @ right.double()).abs().max() for each in (ours, left @ right)]
    assert errors[0] < 3 * errors[1]


@pytest.mark.parametrize("shape", [(32, 32), (33, 70), (100, 47)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_transposing_copy(shape, dtype):
    source, memory = integers(*shape, dtype=dtype).T, torch.zeros(shape[1], shape[0] + 3, dtype=dtype)
    with routed("numba"):
        smallops.copy_(memory[:, :-3], source)
    assert memory.equal(torch.nn.functional.pad(source, (0, 3)))


def test_vectors_of_two_elements_as_on_arm():
    program = """
        import torch, smallops
        from tests.support import routed
        for dtype in (torch.float64, torch.int64):
            left, right = torch.arange(90).view(3, 30).to(dtype), torch.arange(210).view(7, 30).to(dtype).T
            with routed("numba"):
                ours = smallops.mm(left, right), smallops.mm(left[:1], right)
            torch.testing.assert_close(ours, (left @ right, left[:1] @ right), rtol=0, atol=0)
    """
    run_python(program, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", PYTHONPATH=str(ROOT))
