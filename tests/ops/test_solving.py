"""Linear algebra on matrices that need pivoting, or that have no answer."""

import pytest
import torch
from torch import linalg
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import smallops
from tests.fusion import support as fusion
from tests.support import check, routed

GENERATOR = torch.Generator().manual_seed(0)
A, B = torch.randn(3, 5, 5, generator=GENERATOR), torch.randn(3, 5, 2, generator=GENERATOR)
POSITIVE = A @ A.mT + torch.eye(5)
WITHOUT_AN_ANSWER = {
    "zeros": torch.zeros(3, 3),
    "a repeated row": torch.tensor([[1.0, 2, 1], [2, 5, 2], [1, 2, 1]]),
    "singular only in float32": torch.tensor([[3.0, 1], [1, 1 / 3]]),
    "the last of a batch": torch.stack([torch.eye(2), torch.ones(2, 2)]),
    "NaN": torch.tensor([[1.0, 0], [torch.nan, 1]]),
    "infinite": torch.tensor([[torch.inf, 0], [0, 1]]),
}


@pytest.mark.parametrize("name", WITHOUT_AN_ANSWER)
def test_torch_decides_about_a_matrix_that_is_nearly_singular(name):
    matrix = WITHOUT_AN_ANSWER[name]
    check(smallops.linalg.inv, matrix, route="torch")
    check(smallops.linalg.cholesky, matrix, route="torch")
    check(smallops.linalg.solve, matrix, torch.ones(matrix.shape[-1]), route="torch")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("matrix", [torch.eye(3), torch.eye(3).flip(0), A[0, :3, :3]])
def test_an_element_that_is_not_finite_is_found_wherever_it_is(matrix, value):
    for place in torch.eye(9, dtype=torch.bool).view(9, 3, 3):
        check(smallops.linalg.solve, matrix.masked_fill(place, value), torch.ones(3), route="torch")


def test_a_zero_on_a_triangles_diagonal_is_torchs():
    check(smallops.linalg.solve_triangular, torch.ones(2, 2).triu(1), torch.ones(2, 1), upper=True, route="torch")
    check(smallops.cholesky_solve, torch.ones(2, 1), torch.zeros(2, 2), route="torch")


def test_the_other_triangle_is_never_read():
    spoiled = POSITIVE + torch.full((5, 5), torch.nan).triu(1)
    check(smallops.linalg.cholesky, spoiled)
    check(smallops.linalg.solve_triangular, spoiled, B, upper=False)


def test_the_error_is_at_most_torchs():
    scaled = A * torch.logspace(-6, 6, 5)[:, None]
    with routed("numba"):
        ours = smallops.linalg.inv(scaled), smallops.linalg.solve(A, B)
    exact = linalg.inv(scaled.double()), linalg.solve(A.double(), B.double())
    assert_close(ours, exact, rtol=2e-7 if fusion.NATIVE else 1e-2, atol=0, check_dtype=False)


PROGRAMS = {
    "inv": lambda a, b: linalg.inv(a) @ b,
    "solve": linalg.solve,
    "solve, transposed": lambda a, b: linalg.solve(a.mT, b),
    "solve for a vector": lambda a, b: linalg.solve(a, b[..., 0]),
    "solve on the right": lambda a, b: linalg.solve(a, b.mT, left=False),
    "cholesky": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(a @ a.mT + torch.eye(5))),
    "triangle": lambda a, b: linalg.solve_triangular(a.triu(), b, upper=True),
    "density": lambda a, b: MultivariateNormal(b[..., 0], a @ a.mT + torch.diag(b[0, :, 0].exp())).log_prob(b[..., 1]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_fused_in_both_directions(name):
    def program(a, b):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = PROGRAMS[name](a, b)
        return result.detach(), torch.autograd.grad(result.square().sum(), (a, b))

    fusion.check(program, A.double(), B.double())


def test_torch_can_differentiate_the_factors_of_a_recorded_solve():
    fused, a = smallops.fuse(linalg.solve), A.double().requires_grad_()
    expected = torch.autograd.grad(linalg.solve(a, B.double()).sum(), a)
    for _ in range(4):
        assert_close(torch.autograd.grad(fused(a, B.double()).sum(), a), expected)


def test_a_replay_raises_torchs_error():
    fused = fusion.recorded(lambda a: linalg.inv(a + 0), torch.eye(3))
    with pytest.raises(linalg.LinAlgError, match="singular"):
        fused(torch.ones(3, 3))
    with fusion.replayed():
        assert_close(fused(torch.eye(3) * 2), torch.eye(3) / 2)
