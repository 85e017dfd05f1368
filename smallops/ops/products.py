"""Products of vectors and matrices. Their work is the number of multiply-adds."""

from __future__ import annotations

import math
from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Number, NumberArgument, UnsupportedError
from smallops.ops.arithmetic import MUL
from smallops.ops.gemm import Epilogue, batch_of, put_product, transposed
from smallops.ops.iteration import RowLoop, apply, require
from smallops.ops.registry import NUMERIC
from smallops.ops.rows import sample_side
from smallops.ops.stepwise import op, results

_SHARED: dict[str, object] = {
    "accuracy": Accuracy.ROUNDING,
    "dtypes": NUMERIC,
    "uses_threads": True,
    "overwrites": True,
}


def _matmul(plan: PlanBuilder, left: Buffer, right: Buffer, addend: Buffer | None = None) -> Buffer:
    """Plan the call's result as the product of two operands, by the rules of `torch.matmul`."""
    if not (left.rank and right.rank) or len({tensor.dtype for tensor in plan.call.tensors}) > 1:
        raise UnsupportedError("the operands are not vectors or matrices of one dtype")
    left = left.unsqueeze(0) if left.rank == 1 else left
    right = right.unsqueeze(1) if right.rank == 1 else right
    out = results(plan, math.prod((*batch_of(left, right), *left.shape[-2:], right.shape[-1])), left.dtype)
    put_product(plan, out, left, right, Epilogue(addend))
    return out


def _square(make: TensorMaker, *batch: int) -> torch.Tensor:
    return make(*batch, sample_side(make), sample_side(make))


@op(samples=lambda make: [sample(make(), make())], accuracy=Accuracy.ROUNDING, dtypes=NUMERIC)
def dot(plan: PlanBuilder, input: Buffer, tensor: Buffer) -> Buffer:
    """The inner product of two vectors."""
    return _matmul(plan, input, tensor)


@op(samples=lambda make: [sample(each, make(len(each))) for each in (_square(make), _square(make).t())], **_SHARED)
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
    vector = make(sample_side(make))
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
        sample(make(sample_side(make)), _square(make), _square(make), beta=2, alpha=3),
    ]


@op(samples=_addmm_samples, offloads=True, **_SHARED)
def addmm(
    plan: PlanBuilder, input: Buffer, mat1: Buffer, mat2: Buffer, *, beta: Number = 1, alpha: Number = 1
) -> Buffer:
    """`beta * input + alpha * (mat1 @ mat2)`."""
    if not (isinstance(alpha, NumberArgument) or isinstance(beta, NumberArgument)):
        return _matmul(plan, mat1, mat2, input)
    out = _matmul(plan, mat1, mat2)
    scale = plan.operand(alpha, out.dtype)
    if isinstance(alpha, NumberArgument):
        require(plan, _is_nonzero, scale)  # whether a zero alpha hides NaN is up to the BLAS
    apply(plan, out, _combination, out, scale, input, plan.operand(beta, out.dtype))
    return out


def _baddbmm_samples(make: TensorMaker) -> list[Sample]:
    first, second = ([_square(make, 2) for _ in range(3)] for _ in range(2))
    return [sample(*first), sample(second[0][0], *second[1:], beta=2, alpha=3)]


@op(samples=_baddbmm_samples, offloads=True, **_SHARED)
def baddbmm(
    plan: PlanBuilder, input: Buffer, batch1: Buffer, batch2: Buffer, *, beta: Number = 1, alpha: Number = 1
) -> Buffer:
    """`addmm` for two batches of matrices."""
    return addmm(plan, input, batch1, batch2, beta=beta, alpha=alpha)


@op(samples=lambda make: [sample(make(sample_side(make)), make(sample_side(make)))])
def outer(plan: PlanBuilder, input: Buffer, vec2: Buffer) -> Buffer:
    """The outer product of two vectors."""
    out = results(plan, input.numel * vec2.numel)
    RowLoop(plan, out, out.dtype, [(input.unsqueeze(1), out.dtype), (vec2, out.dtype)]).map(MUL.general)
    return out


def _linear_samples(make: TensorMaker) -> list[Sample]:
    side = sample_side(make)
    return [
        sample(make(1, side), _square(make), make(side)),
        sample(make(3, side), make(5, side)),
        sample(make(side), _square(make)),
        sample(_square(make), _square(make), make(side)),
    ]


@op("functional.linear", samples=_linear_samples, offloads=True, **_SHARED)
def linear(plan: PlanBuilder, input: Buffer, weight: Buffer, bias: Buffer | None = None) -> Buffer:
    """`input @ weight.T + bias`."""
    if weight.rank != 2 or (bias and bias.shape != weight.shape[:1]):
        raise UnsupportedError("the weight is not a matrix, or the bias is not a vector that matches it")
    return _matmul(plan, input, transposed(weight), bias)
