"""Inverses, factorisations and linear systems. They are worked out in float64.

A matrix that is nearly singular, and a result that is not finite, decline the call. So every error is torch's own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.kernels import solving
from smallops.kernels.arithmetic import is_finite
from smallops.ops.gemm import transposed
from smallops.ops.iteration import copy, dense, fill, require
from smallops.ops.matrices import put_identity
from smallops.ops.registry import FLOATS
from smallops.ops.rows import sample_side
from smallops.ops.stepwise import op, results
from smallops.torch_internals import linalg_solve_ex

_SHARED: dict[str, Any] = {"accuracy": Accuracy.ROUNDING, "dtypes": FLOATS}
_SUCCESS = 0  # the status of a matrix
_PIVOT_MARGIN = 16  # a pivot must be this many times the error that torch's rounding could make in it


@compiled
def _is_zero(x: Any) -> bool:
    return x == 0


def _results(plan: PlanBuilder, matrix: Buffer, other: Buffer | None = None) -> Any:
    given = other or matrix
    if matrix.rank < 2 or matrix.shape[-1] != matrix.shape[-2] or given.dtype != matrix.dtype:
        raise UnsupportedError("the matrix is not square, or the operands differ in dtype")
    if not matrix.dtype.is_floating_point:
        raise UnsupportedError("the matrix is not of floats")
    return results(plan, (matrix.numel + given.numel) * matrix.shape[-1], matrix.dtype, invertible=True)


def _widened(plan: PlanBuilder, source: Buffer, shape: tuple[int, ...] | None = None) -> Buffer:
    copy(plan, wide := plan.scratch(torch.float64, shape or source.shape), source)
    return wide


def _put_finite(plan: PlanBuilder, out: Buffer, values: Buffer) -> None:
    copy(plan, out, values)
    require(plan, is_finite, out)


def _sizes(matrices: Buffer) -> tuple[int, ...]:
    return math.prod(matrices.shape[:-2]), *matrices.shape[-2:]


def _tolerance(matrix: Buffer) -> float:
    return _PIVOT_MARGIN * matrix.shape[-1] * torch.finfo(matrix.dtype).eps


def _factored(plan: PlanBuilder, matrix: Buffer) -> tuple[Buffer, Buffer]:
    lu = _widened(plan, matrix)
    pivots = plan.scratch(torch.int32, matrix.shape[:-1])
    floors = plan.scratch(torch.float64, matrix.shape[-1:])
    plan.check(solving.factor_lu, lu, pivots, floors, *_sizes(lu)[:2], _tolerance(matrix))
    return lu, pivots


def _substitute(plan: PlanBuilder, x: Buffer, matrix: Buffer, upper: bool, turned: bool, unit: bool = False) -> None:
    """Solve in place with the `upper` or the lower triangle of a matrix, or if `turned` with its transpose."""
    wide = dense(plan, matrix.expand((*x.shape[:-2], *matrix.shape[-2:])), torch.float64)
    strides = (matrix.shape[-1], 1)[:: -1 if turned else 1]
    plan.run(solving.substitute, x, (wide, *strides), _sizes(x), int(upper != turned), int(unit))


def _solve_by_lu(plan: PlanBuilder, x: Buffer, lu: Buffer, pivots: Buffer, turned: bool) -> None:
    exchanges = dense(plan, pivots.expand(x.shape[:-1]))
    if not turned:
        plan.check(solving.exchange_rows, x, exchanges, _sizes(x), 0)
    for upper in (turned, not turned):
        _substitute(plan, x, lu, upper, turned, unit=not upper)
    if turned:
        plan.check(solving.exchange_rows, x, exchanges, _sizes(x), 1)


def _put_solution(plan: PlanBuilder, out: Buffer, b: Buffer, left: bool, solve: Callable[[Buffer, bool], None]) -> None:
    """Fill `out` by `solve(x, transpose)`, which works in place. `X A = B` is solved as `A.T X.T = B.T`."""
    out, b = (out, b) if left else (transposed(out), transposed(b))
    solve(x := _widened(plan, b, out.shape), not left)
    _put_finite(plan, out, x)


def _matrix(make: TensorMaker, *batch: int) -> torch.Tensor:
    """Return a sample matrix that is symmetric and far from singular."""
    side = sample_side(make)
    values = make(*batch, side, side)
    return (values + values.mT) / (2 * side) + torch.eye(side, dtype=make.dtype)


def _one_matrix(make: TensorMaker, **options: object) -> list[Sample]:
    return [sample(_matrix(make)), sample(_matrix(make, 2).mT, **options)]


def _systems(make: TensorMaker) -> list[tuple[torch.Tensor, torch.Tensor]]:
    side = len(first := _matrix(make))
    return [(first, make(side, 1)), (_matrix(make, 3).flip(-1).triu(-side // 2) + 2 * first, make(side, side))]


# Inverses


def _inverse(plan: PlanBuilder, out: Buffer, matrix: Buffer) -> None:
    put_identity(plan, x := plan.scratch(torch.float64, out.shape))
    _solve_by_lu(plan, x, *_factored(plan, matrix), turned=False)
    _put_finite(plan, out, x)


@op("linalg.inv", samples=_one_matrix, **_SHARED)
def inv(plan: PlanBuilder, A: Buffer) -> Buffer:
    """The inverse of each matrix."""
    _inverse(plan, out := _results(plan, A), A)
    return out


@op(samples=_one_matrix, **_SHARED)
def inverse(plan: PlanBuilder, input: Buffer) -> Buffer:
    """The inverse of each matrix."""
    return inv(plan, input)


@op("aten.linalg_inv_ex", samples=_one_matrix, returns="Any", **_SHARED)
def inv_ex(plan: PlanBuilder, A: Buffer, *, check_errors: bool = False) -> Returned:
    """`inv`, and a status for each matrix."""
    out, info = outs = _results(plan, A)
    _inverse(plan, out, A)
    fill(plan, info, _SUCCESS)
    return outs


@op(
    "aten._linalg_check_errors",
    samples=lambda make: [sample(torch.zeros(make.size, dtype=torch.int32), "linalg.inv", is_matrix=False)],
    dtypes=(torch.int32,),
    returns="None",
)
def check_errors(
    plan: PlanBuilder,
    info: Buffer,
    api_name: Literal["linalg.inv", "linalg.cholesky", "linalg.solve", "torch.linalg.solve"],
    *,
    is_matrix: bool,
) -> None:
    """Raise an error unless each status is zero."""
    if not info.numel:
        raise UnsupportedError("there are no elements")
    plan.limit_work(info.numel, info.dtype)
    plan.evaluate_call(fill=0)
    require(plan, _is_zero, info)


# Cholesky factors


def _cholesky(plan: PlanBuilder, out: Buffer, matrix: Buffer, upper: bool) -> None:
    factor = _widened(plan, transposed(matrix) if upper else matrix)
    plan.check(solving.factor_cholesky, factor, *_sizes(factor)[:2], _tolerance(matrix))
    _put_finite(plan, transposed(out) if upper else out, factor)


@op("linalg.cholesky", samples=functools.partial(_one_matrix, upper=True), **_SHARED)
def cholesky(plan: PlanBuilder, input: Buffer, *, upper: bool = False) -> Buffer:
    """The triangular factor of each positive-definite matrix."""
    _cholesky(plan, out := _results(plan, input), input, upper)
    return out


@op("aten.linalg_cholesky_ex", samples=functools.partial(_one_matrix, upper=True), returns="Any", **_SHARED)
def cholesky_ex(plan: PlanBuilder, input: Buffer, /, *, upper: bool = False, check_errors: bool = False) -> Returned:
    """`cholesky`, and a status for each matrix."""
    out, info = outs = _results(plan, input)
    _cholesky(plan, out, input, upper)
    fill(plan, info, _SUCCESS)
    return outs


@op(samples=lambda make: [sample(b, a, bool(upper)) for upper, (a, b) in enumerate(_systems(make))], **_SHARED)
def cholesky_solve(plan: PlanBuilder, input: Buffer, input2: Buffer, upper: bool = False) -> Buffer:
    """Solve linear systems, given the Cholesky factors of their matrices."""

    def solve(x: Buffer, _: bool) -> None:
        for turned in (upper, not upper):
            _substitute(plan, x, input2, upper, turned)

    _put_solution(plan, out := _results(plan, input2, input), input, True, solve)
    return out


# Linear systems


def _triangular_samples(make: TensorMaker) -> list[Sample]:
    first, second = _systems(make)
    return [sample(*first, upper=False), sample(*second, upper=True, left=False, unitriangular=True)]


@op("linalg.solve_triangular", samples=_triangular_samples, aten={"linalg_solve_triangular.default": None}, **_SHARED)
def solve_triangular(
    plan: PlanBuilder, input: Buffer, B: Buffer, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Buffer:
    """Solve linear systems whose matrices are triangular."""
    out = _results(plan, input, B)
    _put_solution(plan, out, B, left, lambda x, turned: _substitute(plan, x, input, upper, turned, unitriangular))
    return out


def _solve_samples(make: TensorMaker) -> list[Sample]:
    (a, b), second = _systems(make)
    return [sample(a, b[:, 0]), sample(*second), sample(second[0][1], second[1], left=False)]


def _solve(plan: PlanBuilder, out: Buffer, A: Buffer, B: Buffer, left: bool, turns: bool) -> tuple[Buffer, Buffer]:
    """Fill `out` with the solution. Return the LU factors and pivots of `A`, or of `A.T` if `turns`."""
    if B.rank == 1 or B.shape == A.shape[:-1]:
        out = out.unsqueeze(out.rank)
        B = B.unsqueeze(B.rank)
    factors = _factored(plan, transposed(A) if turns else A)
    _put_solution(plan, out, B, left, lambda x, turned: _solve_by_lu(plan, x, *factors, turned != turns))
    return factors


@op("linalg.solve", samples=_solve_samples, **_SHARED)
def solve(plan: PlanBuilder, A: Buffer, B: Buffer, *, left: bool = True) -> Buffer:
    """Solve square linear systems."""
    _solve(plan, out := _results(plan, A, B), A, B, left, turns=False)
    return out


@op("aten._linalg_solve_ex", samples=_solve_samples, returns="Any", **_SHARED)
def solve_ex(plan: PlanBuilder, A: Buffer, B: Buffer, *, left: bool = True, check_errors: bool = False) -> Returned:
    """`solve`, with the factors for the backward pass and a status for each matrix."""
    out, lu, pivots, info = outs = _results(plan, A, B)
    factors = _solve(plan, out, A, B, left, turns=A.is_dense and _factors_transposes())
    _put_finite(plan, lu, factors[0])
    copy(plan, pivots, factors[1])
    fill(plan, info, _SUCCESS)
    return outs


@functools.cache
def _factors_transposes() -> bool:
    """Return whether torch factors a contiguous matrix's transpose, to save a copy. Its backward pass relies on it."""
    matrix = torch.tensor([[4.0, 1.0], [2.0, 4.0]], dtype=torch.float32, device="cpu")
    return linalg_solve_ex(matrix, matrix)[1].tolist()[0][1] == 2


def _lu_samples(make: TensorMaker) -> list[Sample]:
    first, second = ((*torch.linalg.lu_factor(a), b) for a, b in _systems(make))
    return [sample(*first), sample(*second, adjoint=True), sample(*second, left=False)]


@op("aten.linalg_lu_solve", samples=_lu_samples, **_SHARED)
def lu_solve(
    plan: PlanBuilder, LU: Buffer, pivots: Buffer, B: Buffer, *, left: bool = True, adjoint: bool = False
) -> Buffer:
    """Solve linear systems, given the factors of their matrices."""
    out = _results(plan, LU, B)
    _put_solution(plan, out, B, left, lambda x, turned: _solve_by_lu(plan, x, LU, pivots, turned != adjoint))
    return out
