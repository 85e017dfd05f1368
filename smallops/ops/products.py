"""Products of vectors and matrices. Their work is the number of multiply-adds."""

from __future__ import annotations

import math
from typing import Any

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.program import Operands
from smallops.dispatch.values import Buffer, Number, NumberArgument, UnsupportedError, broadcast_shape
from smallops.kernels import products
from smallops.native.compiler.primitives import compiled
from smallops.ops.arithmetic import ADD, MUL
from smallops.ops.general import op, results
from smallops.ops.iteration import RowLoop, apply, coalesce, dense, dense_target, grid, require
from smallops.ops.registry import NUMERIC

_SHARED: dict[str, object] = {"accuracy": Accuracy.ROUNDING, "dtypes": NUMERIC}
# Finishing a dot product costs as much as a short one. For enough rows, it pays to transpose and go by rows.
_SHORT_DOT, _WIDE = 128, 8


def _matmul(plan: PlanBuilder, left: Buffer, right: Buffer) -> Buffer:
    """Plan the call's result as the product of two operands, by the rules of `torch.matmul`."""
    if not (left.rank and right.rank) or len({tensor.dtype for tensor in plan.call.tensors}) > 1:
        raise UnsupportedError("the operands are not vectors or matrices of one dtype")
    left = left.unsqueeze(0) if left.rank == 1 else left
    right = right.unsqueeze(1) if right.rank == 1 else right
    out = results(plan, math.prod((*_batch(left, right), *left.shape[-2:], right.shape[-1])), left.dtype)
    put_product(plan, out, left, right)
    return out


def put_product(plan: PlanBuilder, out: Buffer, left: Buffer, right: Buffer) -> None:
    """Add the steps that fill `out` with the product of two matrices, or of two batches of them."""
    batch, terms, columns = _batch(left, right), left.shape[-1], right.shape[-1]
    if right.rank == 2 and left.is_dense:  # one tall product rather than many
        batch, left = (), left.reshape(left.numel // terms, terms)
    if columns == 1:  # the transposed product has the same elements, and blocks run along its columns
        left, right = _transposed(right), _transposed(left)
    rows, columns = left.shape[-2], right.shape[-1]
    short = terms <= min(_SHORT_DOT, 2 * rows) and columns >= _WIDE
    if columns == 1 or (right.strides[-2] == 1 and terms > 1 and not short):
        kernel = products.by_dots if rows > 2 else products.by_dots_row_by_row
        left, right = _with_dense_rows(plan, left), _transposed(_with_dense_rows(plan, _transposed(right)))
    else:
        kernel = products.by_rows if rows > 2 and terms > 2 else products.by_rows_row_by_row
        right = _with_dense_rows(plan, right)
    outer = coalesce(batch, *(each.expand((*batch, *each.shape[-2:])).strides[:-2] for each in (left, right)))
    with dense_target(plan, out) as target:
        matrices: list[Operands] = [(each, *each.strides[-2:]) for each in (left, right)]
        plan.run(products.batched(kernel), target, *matrices, grid(outer), (rows, columns, terms))


def _batch(*matrices: Buffer) -> tuple[int, ...]:
    return broadcast_shape(each.without(each.rank - 2, each.rank - 1) for each in matrices)


def _transposed(matrix: Buffer) -> Buffer:
    return matrix.permute([*range(matrix.rank - 2), matrix.rank - 1, matrix.rank - 2])


def _with_dense_rows(plan: PlanBuilder, matrix: Buffer) -> Buffer:
    return matrix if matrix.strides[-1] == 1 else dense(plan, matrix)


def _side(make: TensorMaker) -> int:
    """Return the side of a square matrix of the maker's size."""
    return max(2, math.isqrt(make.size))


def _square(make: TensorMaker, *batch: int) -> torch.Tensor:
    return make(*batch, _side(make), _side(make))


@op(samples=lambda make: [sample(make(), make())], **_SHARED)
def dot(plan: PlanBuilder, input: Buffer, tensor: Buffer) -> Buffer:
    """The inner product of two vectors."""
    return _matmul(plan, input, tensor)


@op(
    samples=lambda make: [sample(matrix, make(_side(make))) for matrix in (_square(make), _square(make).t())], **_SHARED
)
def mv(plan: PlanBuilder, input: Buffer, vec: Buffer) -> Buffer:
    """The product of a matrix and a vector."""
    return _matmul(plan, input, vec)


@op(
    samples=lambda make: [sample(_square(make), right) for right in (_square(make), _square(make).t())],
    offloads=True,
    **_SHARED,
)
def mm(plan: PlanBuilder, input: Buffer, mat2: Buffer) -> Buffer:
    """The product of two matrices."""
    return _matmul(plan, input, mat2)


@op(samples=lambda make: [sample(_square(make, 2), _square(make, 2))], offloads=True, **_SHARED)
def bmm(plan: PlanBuilder, input: Buffer, mat2: Buffer) -> Buffer:
    """The products of two batches of matrices."""
    return _matmul(plan, input, mat2)


def _matmul_samples(make: TensorMaker) -> list[Sample]:
    vector = make(_side(make))
    pairs = [
        (_square(make), _square(make)),
        (vector, _square(make)),
        (_square(make, 2), vector),
        (_square(make, 2, 1), _square(make, 2)),
    ]
    return [sample(*pair) for pair in pairs]


@op(samples=_matmul_samples, methods=("__matmul__",), offloads=True, **_SHARED)
def matmul(plan: PlanBuilder, input: Buffer, other: Buffer) -> Buffer:
    """The matrix product, broadcast over leading dimensions."""
    return _matmul(plan, input, other)


@compiled
def _is_nonzero(x: Any) -> bool:
    return x != 0


@compiled
def _combination(product: Any, alpha: Any, input: Any, beta: Any) -> Any:
    return alpha * product if beta == 0 else alpha * product + beta * input  # a zero beta hides NaN


def _addmm_samples(make: TensorMaker) -> list[Sample]:
    return [
        sample(_square(make), _square(make), _square(make)),
        sample(make(_side(make)), _square(make), _square(make), beta=2, alpha=3),
    ]


@op(samples=_addmm_samples, offloads=True, **_SHARED)
def addmm(
    plan: PlanBuilder, input: Buffer, mat1: Buffer, mat2: Buffer, *, beta: Number = 1, alpha: Number = 1
) -> Buffer:
    """`beta * input + alpha * (mat1 @ mat2)`."""
    out = _matmul(plan, mat1, mat2)
    scale = plan.operand(alpha, out.dtype)
    if isinstance(alpha, NumberArgument):
        require(plan, _is_nonzero, scale)  # whether a zero alpha hides NaN is up to the BLAS
    apply(plan, out, _combination, out, scale, input, plan.operand(beta, out.dtype))
    return out


@op(samples=lambda make: [sample(make(_side(make)), make(_side(make)))])
def outer(plan: PlanBuilder, input: Buffer, vec2: Buffer) -> Buffer:
    """The outer product of two vectors."""
    out = results(plan, input.numel * vec2.numel)
    RowLoop(plan, out, out.dtype, [(input.unsqueeze(1), out.dtype), (vec2, out.dtype)]).map(MUL.general)
    return out


def _linear_samples(make: TensorMaker) -> list[Sample]:
    side = _side(make)
    return [
        sample(make(1, side), _square(make), make(side)),
        sample(make(3, side), make(5, side)),
        sample(make(side), _square(make)),
    ]


@op("functional.linear", samples=_linear_samples, out=False, offloads=True, **_SHARED)
def linear(plan: PlanBuilder, input: Buffer, weight: Buffer, bias: Buffer | None = None) -> Buffer:
    """`input @ weight.T + bias`."""
    if weight.rank != 2 or (bias and bias.shape != weight.shape[:1]):
        raise UnsupportedError("the weight is not a matrix, or the bias is not a vector that matches it")
    out = _matmul(plan, input, _transposed(weight))
    if bias:
        apply(plan, out, ADD.general, out, bias)
    return out
