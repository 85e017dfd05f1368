"""`tensor[index]` and `tensor[index] = value`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from smallops.compiler.structs import native_type
from smallops.dispatch import thresholds
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import RunTime
from smallops.dispatch.values import (
    AnyNumbers,
    Buffer,
    Number,
    NumberArgument,
    UnsupportedError,
    broadcast_shape,
    dense_strides,
)
from smallops.kernels import indexing
from smallops.ops.construction import put_numbers
from smallops.ops.gathering import Selection, by_indices, sample_indices, selected_shape
from smallops.ops.iteration import Dimension, broadcasts_to, check_cast, coalesce, copy, copy_along, dense
from smallops.ops.rows import sample_matrix
from smallops.ops.stepwise import op, results

_WHOLE = slice(None)
_INDEX_COST = 4  # looking up an index takes as long as copying this many elements


class Subscript:
    """An index, sorted by what it does to each of the tensor's dimensions."""

    def __init__(self, source: Buffer, index: Any) -> None:
        entries = list(index) if isinstance(index, tuple) else [index]
        if entries.count(...) == 1:
            at = entries.index(...)
            entries[at : at + 1] = [_WHOLE] * (source.rank - len(entries) + 1)
        if len(entries) > source.rank:
            raise UnsupportedError("there are too many indices")
        self.source = source
        self.integers: dict[int, NumberArgument] = {}
        self.slices: dict[int, slice] = {}  # this and `arrays` number the dimensions that the integers leave
        self.arrays: dict[int, Any] = {}
        for dim, entry in enumerate(entries):
            if _is_integer(entry):
                self.integers[dim] = entry
            elif _is_plain_slice(entry):
                if entry != _WHOLE:
                    self.slices[dim - len(self.integers)] = entry
            elif _is_index_tensor(entry) or _is_index_list(entry):
                self.arrays[dim - len(self.integers)] = entry
            else:
                raise UnsupportedError("the index is of a kind that smallops leaves to torch")
        if len(self.slices) + bool(self.arrays) > 1:
            raise UnsupportedError("a slice with bounds comes with another, or with a tensor of indices")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that is selected, taking each slice to be whole."""
        sizes = self.source.without(*self.integers).shape
        return selected_shape(sizes, self.arrays, self.index_shape) if self.arrays else sizes

    @property
    def index_shape(self) -> tuple[int, ...]:
        return broadcast_shape(
            each if isinstance(each, Buffer) else self.source.view((len(each),), (1,)) for each in self.arrays.values()
        )

    @property
    def work(self) -> int:
        return math.prod(self.shape) + _INDEX_COST * len(self.arrays) * math.prod(self.index_shape)

    def view(self, plan: PlanBuilder) -> Buffer:
        """Add the steps that apply the integers, and return what they leave."""
        view = self.source
        for dim, integer in reversed(self.integers.items()):
            index = plan.operand(integer, torch.int64)
            made = plan.make(indexing.select, view, index, (view.shape[dim], view.strides[dim]), checks=True)
            view = view.without(dim).at(made.slot)
        return view

    def selection(self, plan: PlanBuilder) -> Selection:
        indices = {dim: _as_buffer(plan, entry) for dim, entry in self.arrays.items()}
        return by_indices(plan, self.view(plan), indices, negative=True)


def _is_integer(entry: object) -> bool:
    return isinstance(entry, NumberArgument) and entry.kind in (int, np.int64)


def _is_plain_slice(entry: Any) -> bool:
    is_slice = isinstance(entry, slice) and entry.step is None
    return is_slice and all(end is None or _is_integer(end) for end in (entry.start, entry.stop))


def _is_index_list(entry: object) -> bool:
    return isinstance(entry, list | tuple) and bool(entry) and all(map(_is_integer, entry))


def _is_index_tensor(entry: Any) -> bool:
    # torch takes a 0-dim tensor for an integer, and so gives a view. It warns of an array that is read-only.
    is_usual = isinstance(entry, Buffer) and entry.rank > 0 and not entry.read_only
    return is_usual and entry.dtype in (torch.int64, torch.int32)


def _as_buffer(plan: PlanBuilder, entry: Any) -> Buffer:
    if isinstance(entry, Buffer):
        return entry
    staged = plan.scratch(torch.int64, (len(entry),))
    put_numbers(plan, staged, entry)
    return staged


def _is_mask(index: object) -> bool:
    return type(index) is Buffer and index.dtype == torch.bool and index.rank > 0


def _by_mask(plan: PlanBuilder, source: Buffer, mask: Buffer, expected: int = -1) -> tuple[Selection, Buffer]:
    """Return what a mask over the leading dimensions selects, and a buffer with how many rows that is."""
    masked = coalesce(mask.shape, source.strides[: mask.rank]) if mask.shape == source.shape[: mask.rank] else None
    if masked is None or len(masked) > 1 or source.numel == 0:
        raise UnsupportedError("the mask does not cover leading dimensions that are one run of memory")
    plan.limit_work(source.numel + _INDEX_COST * mask.numel, source.dtype)
    offsets = plan.scratch(torch.int64, (mask.numel,))
    found = plan.scratch(torch.int64, ())
    stride = masked[0].strides[0] if masked else 0
    plan.check(indexing.mask_offsets, offsets, found, dense(plan, mask), mask.numel, stride, expected)
    return Selection(source, (), offsets, found, range(mask.rank, source.rank)), found


def _getitem_samples(make: TensorMaker) -> list[Sample]:
    matrix = sample_matrix(make)
    rows, columns = matrix.shape
    chosen = sample_indices(make, rows, rows)
    indices = [
        chosen,
        (chosen, sample_indices(make, columns, rows)),
        (_WHOLE, [1, -1]),
        (-1, chosen % 2),
        make(rows, dtype=torch.bool),
    ]
    return [sample(matrix, index) for index in indices]


def _index(indices: list[object]) -> tuple[object, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


@op(
    reference="operator.getitem",
    samples=_getitem_samples,
    any_size=True,
    aten={"index.Tensor": lambda getitem, input, indices: getitem(input, _index(indices))},
)
def getitem(plan: PlanBuilder, input: Buffer, index: AnyNumbers, /) -> Buffer:
    """`input[index]`, by tensors, arrays or lists of indices, or by a mask. Views are left to torch."""
    if _is_mask(index):
        selection, found = _by_mask(plan, input, index)
        if input.strides != dense_strides(input.shape):
            raise UnsupportedError("the tensor is not contiguous")
        out = plan.result_with_rows(input.dtype, input.shape[index.rank :], found)
    else:
        subscript = Subscript(input, index)
        if not subscript.arrays:
            raise UnsupportedError("the result is a view, which only torch can tie to its base")
        kept = [dim for dim in range(input.rank) if dim not in subscript.integers]
        indexed = [*subscript.integers, *(kept[dim] for dim in subscript.arrays)]
        out = results(plan, subscript.work, fill=0, smaller={input: input.narrowed(dict.fromkeys(indexed, 1))})
        selection = subscript.selection(plan)
    selection.take(plan, out)
    return out


def _setitem_samples(make: TensorMaker) -> list[Sample]:
    matrix = sample_matrix(make)
    rows, columns = matrix.shape
    return [
        sample(make(4, make.size), 2, make()),
        sample(matrix, (-1, 1), True),
        sample(matrix, slice(1, None), make(columns, dtype=torch.uint8)),
        sample(matrix, (..., slice(0, 2)), make(rows, 2)),
        sample(matrix, [1, 0], make(2, columns)),
        sample(matrix, make(rows, dtype=torch.bool), False),
        sample(matrix, make(rows, dtype=torch.bool), make(columns)),
    ]


def _index_put(
    setitem: Callable[..., object], input: object, at: list[object], value: object, adds: bool = False
) -> object:
    return None if adds else setitem(input, at[0] if len(at) == 1 else _index(at), value)


@op(
    reference="operator.setitem",
    samples=_setitem_samples,
    returns="None",
    any_size=True,
    aten={"index_put_.default": _index_put},
)
def setitem(plan: PlanBuilder, input: Buffer, index: AnyNumbers, value: Buffer | Number, /) -> None:
    """`input[index] = value`, by integers, a slice, tensors, arrays or lists of indices, or a mask."""
    # This has torch check the tensor and the kind of number. The shapes are checked below.
    whole = [input, ..., 0 if isinstance(value, Buffer) else value]
    bumps = AbstractEvaluation(plan.call.op.reference, whole, {}, smaller={input: input.corner()}).version_bumps(input)
    source = plan.operand(value, input.dtype)
    if any(tensor.numel == 0 for tensor in plan.call.tensors):
        raise UnsupportedError("there are no elements")

    if _is_mask(index):
        row = input.shape[index.rank :]
        is_one_row = bool(row) and source.shape == row
        rows = source.shape[0] if source.numel > 1 and not is_one_row else -1
        if source.dtype != input.dtype or source.shape not in ((), row, (rows, *row)):
            raise UnsupportedError("the value is not one element, one row or a row for each, of the tensor's dtype")
        selection = _by_mask(plan, input, index, rows)[0]
        source = source.expand((index.numel, *row)) if is_one_row and source.numel > 1 else source
        values = dense(plan, source)
        plan.write(input, bumps)
        return selection.put(plan, values)

    subscript = Subscript(input, index)
    if subscript.slices:
        return _assign_to_slice(plan, subscript, source, bumps)
    plan.limit_work(subscript.work, input.dtype)
    source = _broadcast(source, subscript.shape)
    if subscript.arrays:
        if source.dtype != input.dtype:
            raise UnsupportedError("the value is not of the tensor's dtype")
        indices = [each for each in subscript.arrays.values() if isinstance(each, Buffer)]
        in_order = all(each.rank == 1 for each in indices) or all(map(_is_in_order, [source, *indices]))
        if any(source.strides) and not in_order:
            raise UnsupportedError("the layout of the indices or the values decides which of two repeats counts")
        selection = subscript.selection(plan)
        values = dense(plan, source if any(source.strides) else source.view((), ()))
        plan.write(input, bumps)
        return selection.put(plan, values)
    view = subscript.view(plan)
    check_cast(plan, source, input.dtype)
    plan.write(input, bumps)
    return copy(plan, view, source)


def _is_in_order(buffer: Buffer) -> bool:
    """Return whether memory is visited in row-major order."""
    strides = [stride for size, stride in zip(buffer.shape, buffer.strides, strict=True) if size > 1 and stride]
    return strides == sorted(strides, reverse=True)


def _broadcast(value: Buffer, shape: tuple[int, ...]) -> Buffer:
    while value.rank > len(shape) and value.shape[0] == 1:
        value = value.without(0)
    if not broadcasts_to(value, shape):
        raise UnsupportedError("the value does not broadcast to the elements that are selected")
    return value.expand(shape)


def _assign_to_slice(plan: PlanBuilder, subscript: Subscript, value: Buffer, bumps: int) -> None:
    """Plan `tensor[start:stop] = value`. The bounds are read at run time, so one plan fills a buffer in pieces."""
    [(dim, bounds)] = subscript.slices.items()
    whole = subscript.shape
    from_end = len(whole) - dim
    given = value.shape[-from_end] if value.rank >= from_end else 1
    source = _broadcast(value, (*whole[:dim], given, *whole[dim + 1 :]))
    plan.limit_work(source.numel, subscript.source.dtype)
    check_cast(plan, source, subscript.source.dtype)

    view = subscript.view(plan)
    start, stop = (
        plan.operand(default if end is None else end, torch.int64)
        for end, default in ((bounds.start, 0), (bounds.stop, whole[dim]))
    )
    longest = thresholds.floor(plan.call.op, view.dtype) // source.numel
    allowed = (given, given) if given > 1 else (1, longest)
    length = plan.make(indexing.slice_length, (start, stop), whole[dim], allowed, checks=True)
    target = view.at(plan.make(indexing.slice_start, view, start, (whole[dim], view.strides[dim])).slot)

    before, after = (
        coalesce(whole[part], target.strides[part], source.strides[part]) for part in (slice(dim), slice(dim + 1, None))
    )
    if len(after) > 1:
        raise UnsupportedError("the dimensions after the slice are not one run of memory")
    sliced = Dimension(RunTime(length.slot, native_type(int)), (target.strides[dim], source.strides[dim]))
    plan.write(subscript.source, bumps)
    copy_along(plan, target, source, [Dimension(1, (0, 0)), *before, sliced, *after])
