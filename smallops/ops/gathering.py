"""Gathering by tensors of indices."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, UnsupportedError, broadcast_shape
from smallops.kernels import indexing
from smallops.ops.elementwise import Scalar
from smallops.ops.iteration import Dimension, apply, coalesce, dense, dense_target, grid, require
from smallops.ops.registry import FLOATS
from smallops.ops.rows import sample_matrix
from smallops.ops.stepwise import op, results


class Selection:
    """The elements that an index selects: one strided run for each point of the outer dimensions and each offset."""

    def __init__(self, source: Buffer, outer: Sequence[int], offsets: Buffer, count: Any, inner: Sequence[int]) -> None:
        self._source = source
        runs = self._dimensions(inner) or [Dimension(1, (1, 1))]
        if len(runs) > 1:
            raise UnsupportedError("the dimensions that are not indexed are not one run of memory")
        self._arguments = grid(self._dimensions(outer)), offsets, count, (runs[0].size, runs[0].strides[0])

    def take(self, plan: PlanBuilder, out: Buffer) -> None:
        with dense_target(plan, out) as target:
            plan.run(indexing.take, target, self._source, *self._arguments)

    def put(self, plan: PlanBuilder, values: Buffer, combine: Scalar | None = None) -> None:
        """Store dense values, or one value everywhere. `combine` is given the old element and the new."""
        kernel = indexing.put_kernel(combine or _replacement)
        plan.run(kernel, self._source, values, values.numel > 1, *self._arguments)

    def _dimensions(self, dims: Sequence[int]) -> list[Dimension]:
        part = self._source.permute(dims)
        return coalesce(part.shape, part.strides, part.strides)


@compiled
def _replacement(_: Any, new: Any) -> Any:
    return new


def _other_dims(rank: int, indexed: Collection[int]) -> tuple[range, list[int]]:
    """Return the dimensions that go before the indices' own, and after. Indices that are not adjacent go first."""
    first = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0
    return range(first), [dim for dim in range(first, rank) if dim not in indexed]


def selected_shape(shape: Sequence[int], indexed: Collection[int], index_shape: Sequence[int]) -> tuple[int, ...]:
    outer, inner = _other_dims(len(shape), indexed)
    return *(shape[dim] for dim in outer), *index_shape, *(shape[dim] for dim in inner)


def by_indices(plan: PlanBuilder, source: Buffer, indices: Mapping[int, Buffer], negative: bool = False) -> Selection:
    """Select by a tensor of indices for each of some dimensions. `negative` allows counting from the end."""
    shape = broadcast_shape(indices.values())
    offsets = plan.scratch(torch.int64, shape)
    for done, (dim, index) in enumerate(indices.items()):
        _add_offsets(plan, offsets, done > 0, index.expand(shape), source, dim, negative)
    outer, inner = _other_dims(source.rank, indices)
    return Selection(source, outer, offsets, [offsets.numel], inner)


def by_element(plan: PlanBuilder, source: Buffer, dim: int, index: Buffer) -> Selection:
    """Select as `gather` does: each index replaces one coordinate of its own position."""
    source, index = (each if each.rank else each.unsqueeze(0) for each in (source, index))
    dim %= source.rank
    offsets = plan.scratch(torch.int64, index.shape)
    strides = [0 if each == dim else stride for each, stride in enumerate(source.strides)]
    *rows, columns = coalesce(index.shape, strides, strides) or [Dimension(1, (0, 0))]
    if source.rank > 1:
        plan.run(indexing.grid_offsets, offsets, grid(rows), (columns.size, columns.strides[0]))
    _add_offsets(plan, offsets, source.rank > 1, index, source, dim, negative=False)
    return Selection(source, (), offsets, [offsets.numel], ())


def _add_offsets(
    plan: PlanBuilder, offsets: Buffer, add: bool, index: Buffer, source: Buffer, dim: int, negative: bool
) -> None:
    size = source.shape[dim]
    zero, least, bound, stride = (
        plan.operand(each, torch.int64) for each in (0, -size * negative, size, source.strides[dim])
    )
    require(plan, indexing.in_range, index, least, bound)
    apply(plan, offsets, indexing.offset_from, offsets if add else zero, index, bound, stride)


def sample_indices(make: TensorMaker, limit: int, *shape: int) -> torch.Tensor:
    return (make(*shape, dtype=torch.float64) * limit).long()


def gather_samples(make: TensorMaker) -> list[Sample]:
    matrix = sample_matrix(make)
    rows, columns = matrix.shape
    return [
        sample(matrix, 1, sample_indices(make, columns, rows, columns)),
        sample(matrix, 0, sample_indices(make, rows, 3, 1)),
    ]


@op(samples=gather_samples, any_size=True)
def gather(plan: PlanBuilder, input: Buffer, dim: int, index: Buffer, *, sparse_grad: bool = False) -> Buffer:
    """For each index, the element at its position but for the coordinate along `dim`."""
    smaller = input.narrowed(dict.fromkeys(range(input.rank), 1) | dict(enumerate(index.shape)))
    out = results(plan, index.numel, fill=0, smaller={input: smaller})
    by_element(plan, input, dim, index).take(plan, out)
    return out


def _look_up(plan: PlanBuilder, table: Buffer, dim: int, index: Buffer, rows_needed: int = 1) -> Buffer:
    smaller = table.narrowed({dim % max(table.rank, 1): rows_needed})
    out = results(plan, index.numel * smaller.numel // rows_needed, fill=0, smaller={table: smaller})
    table = table if table.rank else table.unsqueeze(0)
    by_indices(plan, table, {dim % table.rank: index}).take(plan, out)
    return out


def index_select_samples(make: TensorMaker) -> list[Sample]:
    matrix = sample_matrix(make)
    return [sample(matrix, dim, sample_indices(make, size, size)) for dim, size in enumerate(matrix.shape)]


@op(samples=index_select_samples, any_size=True)
def index_select(plan: PlanBuilder, input: Buffer, dim: int, index: Buffer) -> Buffer:
    """The slices with the given indices along a dimension."""
    return _look_up(plan, input, dim, index)


def _embedding_samples(make: TensorMaker) -> list[Sample]:
    return [
        sample(sample_indices(make, 50, max(1, make.size // 16)), make(50, 16)),
        sample(sample_indices(make, 5, 2, 2), make(5, 3), 4),
    ]


@op(
    "functional.embedding",
    samples=_embedding_samples,
    dtypes=FLOATS,
    any_size=True,
    aten={"embedding.default": lambda embedding, table, indices, *_: embedding(indices, table)},
)
def embedding(
    plan: PlanBuilder,
    input: Buffer,
    weight: Buffer,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Buffer:
    """The rows of a table. `max_norm` is left to torch."""
    return _look_up(plan, weight, 0, input, rows_needed=abs(padding_idx or 0) + 1)


@op("functional.one_hot", samples=lambda make: [sample(make(max(1, make.size // 8)), 8)], dtypes=(torch.int64,))
def one_hot(plan: PlanBuilder, input: Buffer, /, num_classes: int = -1) -> Buffer:
    """A row for each index, with a one there and zeros elsewhere. It needs `num_classes` to be fast."""
    if num_classes < 1:
        raise UnsupportedError("the result's shape depends on the values")
    out = results(plan, input.numel * num_classes, fill=0)
    with dense_target(plan, out) as target:
        plan.check(indexing.one_hot, target, dense(plan, input), input.numel, num_classes)
    return out
