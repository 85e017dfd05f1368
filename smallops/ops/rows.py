"""Sees a tensor as a dense matrix whose rows run along the dimensions that an op works on."""

import math
from collections.abc import Callable, Sequence

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.sizes import typical
from smallops.dispatch.splits import Moving, Units
from smallops.dispatch.values import Buffer
from smallops.kernels.rows import column_totals, reduce_kernel
from smallops.ops.iteration import as_units, dense

_GATHERING_COST = 8  # gathering strided elements takes this many times as long as reading dense ones
_FEWEST_COLUMNS = 8
_COLUMNS_IN_A_CHUNK = 128  # a multiple of what the vectorised loop takes at once


class Rows:
    """A tensor seen as `count` rows of `length` elements, which run along `dim`: all dimensions, if None or ()."""

    def __init__(self, source: Buffer, dim: int | Sequence[int] | None) -> None:
        # torch has not checked `dim` yet, so this must not fail for any value.
        named = {each % max(source.rank, 1) for each in ([dim] if isinstance(dim, int) else dim or range(source.rank))}
        self.order = sorted(range(source.rank), key=named.__contains__)
        self.source = source.permute(self.order)
        self.length = math.prod(size for each, size in enumerate(source.shape) if each in named)
        self.count = source.numel // max(self.length, 1)
        self.work = source.numel * (1 if self.source.is_dense else _GATHERING_COST)
        self._named = named
        self._original = source

    def as_columns(self) -> Buffer | None:
        """Return the tensor as dense matrices whose columns are these rows, or None if it is not that, or is narrow."""
        source = self._original
        first = min(self._named, default=0)
        last = max(self._named, default=0)
        columns = math.prod(source.shape[last + 1 :])
        if not source.is_dense or len(self._named) != last - first + 1 or typical(columns) < _FEWEST_COLUMNS:
            return None
        return source.reshape(math.prod(source.shape[:first]), self.length, columns)

    def matrix(self, plan: PlanBuilder, dtype: torch.dtype | None = None) -> Buffer:
        return dense(plan, self.source, dtype).reshape(self.count, self.length)

    def moved(self, result: Buffer) -> Buffer:
        """Permute a result as the source was permuted, unless it has another rank."""
        return result.permute(self.order) if result.rank == self.source.rank else result


def reduce_rows(plan: PlanBuilder, out: Buffer, reduce: Callable[..., object], matrix: Buffer) -> None:
    """Add a step that puts into `out`, which is dense, what `reduce` gives for each row."""
    plan.run(reduce_kernel(reduce), Moving(out, 1), *by_rows(matrix))


def by_rows(matrix: Buffer) -> tuple[Moving, Units, int]:
    """Return a dense matrix and its two sizes as operands, marked so that its rows can run in chunks."""
    count, length = matrix.shape
    return Moving(matrix, length), as_units(count, length), length


def total_columns(plan: PlanBuilder, matrices: Buffer) -> Buffer:
    """Return in float64 the sum of each column of some dense matrices."""
    totals = plan.scratch(torch.float64, (*matrices.shape[:-2], matrices.shape[-1]))
    *batch, rows, columns = matrices.shape
    count = math.prod(batch)
    units = Units(columns, _COLUMNS_IN_A_CHUNK, count * rows)
    plan.run(column_totals, Moving(totals, 1), Moving(matrices, 1), count, rows, units, columns)
    return totals


def sample_matrix(make: TensorMaker, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a matrix of about the maker's size, for an op's samples."""
    columns = max(2, min(16, make.size // 2))
    return make(max(2, make.size // columns), columns, dtype=dtype)


def sample_side(make: TensorMaker) -> int:
    """Return the side of a square matrix of about the maker's size."""
    return max(2, math.isqrt(make.size))


def over_one_dim(make: TensorMaker) -> list[Sample]:
    return [sample(make()), sample(sample_matrix(make), 1), sample(sample_matrix(make), dim=0, keepdim=True)]


def over_dims(make: TensorMaker) -> list[Sample]:
    return [*over_one_dim(make), sample(sample_matrix(make), (0, -1))]
