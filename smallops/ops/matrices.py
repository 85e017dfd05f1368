"""Diagonals and triangles."""

from __future__ import annotations

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import sample
from smallops.dispatch.values import Buffer, Device, UnsupportedError
from smallops.kernels import construction
from smallops.ops.iteration import copy, dense, dense_target, fill
from smallops.ops.rows import sample_matrix, sample_side
from smallops.ops.stepwise import op, results


def _diagonal(source: Buffer, offset: int = 0, down: int = -2, across: int = -1) -> Buffer:
    """Return the view that `torch.diagonal` would."""
    down %= source.rank
    across %= source.rank
    row = max(-offset, 0)
    column = max(offset, 0)
    rest = source.without(down, across)
    length = min(source.shape[down] - row, source.shape[across] - column)
    if length <= 0:
        raise UnsupportedError("there are no elements")
    strides = source.strides[down], source.strides[across]
    return rest.view((*rest.shape, length), (*rest.strides, sum(strides)), row * strides[0] + column * strides[1])


def _put_diagonal(plan: PlanBuilder, out: Buffer, values: Buffer, *which: int) -> None:
    fill(plan, out, 0)
    copy(plan, _diagonal(out, *which), values)


def put_identity(plan: PlanBuilder, out: Buffer) -> None:
    _put_diagonal(plan, out, plan.operand(1, out.dtype))


@op(samples=lambda make: [sample(sample_side(make), dtype=make.dtype), sample(2, 3, device="cpu")])
def eye(
    plan: PlanBuilder,
    n: int,
    m: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Buffer:
    """A matrix with ones on its diagonal and zeros elsewhere."""
    put_identity(plan, out := results(plan, n * (n if m is None else m)))
    return out


@op(samples=lambda make: [sample(make(sample_side(make))), sample(make(2, 3), -1, 0, 2)], out=False)
def diag_embed(plan: PlanBuilder, input: Buffer, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Buffer:
    """Matrices with the input's last dimension on a diagonal, and zeros elsewhere."""
    length = input.shape[-1] if input.rank else 1
    out = results(plan, input.numel // max(length, 1) * (length + abs(offset)) ** 2)
    _put_diagonal(plan, out, input, offset, dim1, dim2)
    return out


@op(samples=lambda make: [sample(make(sample_side(make))), sample(sample_matrix(make), 1)])
def diag(plan: PlanBuilder, input: Buffer, diagonal: int = 0) -> Buffer:
    """A matrix with a vector on a diagonal, or a copy of a matrix's diagonal."""
    if input.rank == 1:
        return diag_embed(plan, input, diagonal)
    copy(plan, out := results(plan, input.numel), _diagonal(input, diagonal))
    return out


def _define_triangle(name: str, summary: str, upper: bool) -> None:
    @op(name, summary=summary, samples=lambda make: [sample(sample_matrix(make)), sample(make(2, 3, 4), -1)])
    def triangle(plan: PlanBuilder, input: Buffer, diagonal: int = 0) -> Buffer:
        out = results(plan, input.numel)
        rows, columns = input.shape[-2:]
        sizes = (input.numel // (rows * columns), rows, columns)
        edge = min(max(diagonal, -rows), columns)
        with dense_target(plan, out) as target:
            band = (edge, columns) if upper else (-rows, edge)
            plan.run(construction.band, target, dense(plan, input), sizes, *band)
        return out


_define_triangle("tril", "The elements on and below a diagonal, and zeros above it.", upper=False)
_define_triangle("triu", "The elements on and above a diagonal, and zeros below it.", upper=True)
