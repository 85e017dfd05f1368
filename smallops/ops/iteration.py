"""Turns buffers of one shape into loops, and adds the steps that run over them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from smallops.compiler.primitives import compiled
from smallops.compiler.target import vectors
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.program import LENGTH
from smallops.dispatch.sizes import greatest, typical
from smallops.dispatch.splits import Moving, Units
from smallops.dispatch.values import Buffer, Number, broadcast_shape
from smallops.kernels import loops, tiles

_SHORTEST_ROW = 8  # shorter rows do not vectorise, so it pays to gather them first
_SHORTEST_TRANSPOSED = 32
_GRAIN = 1024  # elements; a multiple of what any vectorised loop takes at once


class Dimension(NamedTuple):
    size: Any  # an integer, or `LENGTH`
    strides: tuple[int, ...]  # one for each buffer


def coalesce(shape: Sequence[int], *strides: Sequence[int]) -> list[Dimension]:
    """Return the fewest dimensions that visit the same elements in the same order."""
    merged: list[Dimension] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1].strides == tuple(size * step for step in steps):
            size *= merged.pop().size
        merged.append(Dimension(size, tuple(steps)))
    return merged


def broadcasts_to(buffer: Buffer, shape: Sequence[int]) -> bool:
    sizes = zip(buffer.shape[::-1], shape[::-1], strict=False)
    return buffer.rank <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)


def as_units(count: Any, length: int = 1) -> Units:
    """Return the operand that lets a step run in chunks, for `count` independent runs of `length` elements."""
    return Units(count, max(_GRAIN // max(typical(length), 1), 1), length)


def grid(dimensions: Sequence[Dimension]) -> list[int]:
    """Return dimensions over two buffers in the form that `loops.offsets` reads."""
    described = [word for size, strides in reversed(dimensions) for word in (size, *strides)]
    return [math.prod(size for size, _ in dimensions), len(dimensions), *described]


def copy(plan: PlanBuilder, target: Buffer, source: Buffer) -> None:
    """Add a step that broadcasts and casts `source` into `target`."""
    *planes, rows, columns = _loops(plan, _in_memory_order(target, source))
    if not planes and _is_worth_transposing(target, source, rows, columns):
        kernel = tiles.transpose_kernel(vectors().size // target.dtype.itemsize)
        plan.run(kernel, (target, rows.strides[0]), (source, columns.strides[1]), columns.size, rows.size, columns.size)
        return
    if rows.size > 1 and typical(columns.size) < min(typical(rows.size), _SHORTEST_ROW):
        rows, columns = columns, rows
    if planes:
        copy_along(plan, target, source, [*planes, rows, columns])
        return
    buffers, row_count, length = _in_chunks([target, source], rows, columns)
    plan.run(loops.copy, *buffers, grid([]), (row_count, *rows.strides), (length, *columns.strides))


def fill(plan: PlanBuilder, target: Buffer, value: Number) -> None:
    """Add a step that sets every element of `target` to a number."""
    copy(plan, target, plan.operand(value, target.dtype))


def _is_worth_transposing(target: Buffer, source: Buffer, rows: Dimension, columns: Dimension) -> bool:
    is_transpose = rows.size > 1 and (rows.strides[1], columns.strides[0]) == (1, 1) and columns.strides[1] > 1
    is_large = is_transpose and min(typical((rows.size, columns.size))) >= _SHORTEST_TRANSPOSED
    return is_large and target.dtype == source.dtype and target.dtype.is_floating_point


def copy_along(plan: PlanBuilder, target: Buffer, source: Buffer, dimensions: Sequence[Dimension]) -> None:
    """Add a copy over the given dimensions. The sizes of the last two may be known only at run time."""
    *planes, rows, columns = dimensions
    plan.run(loops.copy, target, source, grid(planes), (rows.size, *rows.strides), (columns.size, *columns.strides))


def check_cast(plan: PlanBuilder, source: Buffer, dtype: torch.dtype) -> None:
    """Leave to torch the floats that an integer dtype cannot hold: what they become depends on the CPU."""
    if source.dtype.is_floating_point and not dtype.is_floating_point and dtype != torch.bool:
        limits = float(torch.iinfo(dtype).min - 1), float(torch.iinfo(dtype).max + 1)
        require(plan, _inside, source, *(plan.operand(limit, torch.float64) for limit in limits))


@compiled
def _inside(x: Any, low: float, high: float) -> bool:
    return (x > low) & (x < high)


def apply(plan: PlanBuilder, target: Buffer, formula: Callable[..., object], *inputs: Buffer) -> None:
    """Add the steps that fill `target` with a formula's values. Each input keeps its dtype."""
    RowLoop(plan, target, target.dtype, [(buffer, buffer.dtype) for buffer in inputs]).map(formula)


def computed(plan: PlanBuilder, dtype: torch.dtype, formula: Callable[..., object], *inputs: Buffer) -> Buffer:
    """Return a formula's values in scratch memory."""
    out = plan.scratch(dtype, broadcast_shape(inputs))
    apply(plan, out, formula, *inputs)
    return out


def require(plan: PlanBuilder, condition: Callable[..., object], *inputs: Buffer) -> None:
    """Add a step that declines the call unless a condition holds for all elements. The first input has the shape."""
    RowLoop(plan, inputs[0], inputs[0].dtype, [(buffer, buffer.dtype) for buffer in inputs]).check(condition)


def dense(plan: PlanBuilder, source: Buffer, dtype: torch.dtype | None = None) -> Buffer:
    """Return the source if it is dense and of the dtype, or else a copy in scratch memory that is."""
    if source.is_dense and dtype in (None, source.dtype):
        return source
    staged = plan.scratch(dtype or source.dtype, source.shape)
    check_cast(plan, source, staged.dtype)
    copy(plan, staged, source)
    return staged


@contextlib.contextmanager
def dense_target(plan: PlanBuilder, target: Buffer) -> Iterator[Buffer]:
    """Yield a dense buffer for the block's steps to fill: `target` itself, or scratch that is then copied to it."""
    staged = target if target.is_dense else plan.scratch(target.dtype, target.shape)
    yield staged
    if staged is not target:
        copy(plan, target, staged)


def _converted(plan: PlanBuilder, source: Buffer, dtype: torch.dtype) -> Buffer:
    """Return a dense copy in scratch memory. A source that is one element broadcast stays so."""
    shape = source.shape if any(source.strides) or source.numel == 0 else ()
    staged = plan.scratch(dtype, shape)
    copy(plan, staged, source if shape else source.view((), ()))
    return staged.expand(source.shape)


class RowLoop:
    """An elementwise loop whose kernel needs contiguous rows, each of one dtype.

    Other operands go through scratch memory, so that one kernel serves every layout
    and every mix of dtypes, and always gives the same bits.
    """

    def __init__(
        self, plan: PlanBuilder, target: Buffer, dtype: torch.dtype, inputs: Sequence[tuple[Buffer, torch.dtype]]
    ) -> None:
        self._plan = plan
        self._target, *sources = _in_memory_order(target, *(buffer for buffer, _ in inputs))
        *planes, rows, columns = _loops(plan, [self._target, *sources])
        by_rows = not planes and (rows.size == 1 or typical(columns.size) >= _SHORTEST_ROW)

        def usable(buffer: Buffer, wanted: torch.dtype, step: int) -> bool:
            if by_rows:
                return buffer.dtype == wanted and step in (0, 1)
            alone = coalesce(buffer.shape, buffer.strides)
            return buffer.dtype == wanted and len(alone) == 1 and alone[0].strides[0] in (0, 1)

        direct = usable(self._target, dtype, columns.strides[0])
        self._out = self._target if direct else plan.scratch(dtype, self._target.shape)
        self._inputs = tuple(
            source if usable(source, wanted, step) else _converted(plan, source, wanted)
            for source, (_, wanted), step in zip(sources, inputs, columns.strides[1:], strict=True)
        )
        self._rows, self._columns = _loops(plan, [self._out, *self._inputs])
        pairs = zip((self._target, *sources), (self._out, *self._inputs), strict=True)
        self.gathers = sum(used is not given and any(given.strides) and not given.is_dense for given, used in pairs)

    def check(self, condition: Callable[..., object]) -> None:
        """Decline the call unless the condition holds for all the elements."""
        kernel = loops.check_kernel(condition, self._columns.strides[1:])
        self._plan.check(kernel, self._inputs, list(self._rows.strides[1:]), self._rows.size, self._columns.size)

    def map(self, formula: Callable[..., object], shortcut: tuple[object, object] | None = None) -> None:
        """Fill the target with the formula's values. A shortcut is a condition, and a quicker formula for it."""
        steps = self._columns.strides[1:]
        kernel = loops.guarded_map_kernel(formula, steps, *shortcut) if shortcut else loops.map_kernel(formula, steps)
        self._fill(self._plan.run, kernel)

    def map_by_rows(self, address_for: Callable[[tuple[int, ...]], int]) -> None:
        """Fill the target by Numba's code for a row, given the inputs' steps. That can decline the call half way."""
        self._fill(self._plan.check, loops.map_by_rows, address_for(self._columns.strides[1:]))

    def _fill(self, add_step: Callable[..., None], *kernel: object) -> None:
        out_stride, *strides = self._rows.strides
        (out, *inputs), rows, columns = _in_chunks([self._out, *self._inputs], self._rows, self._columns)
        add_step(*kernel, out, out_stride, tuple(inputs), strides, rows, columns)
        if self._out is not self._target:
            copy(self._plan, self._target, self._out)


def _in_chunks(buffers: Sequence[Buffer], rows: Dimension, columns: Dimension) -> tuple[list[Any], Any, Any]:
    """Return a loop's buffers and its two sizes as operands, marked so that the outer loop can run in chunks."""
    if greatest(rows.size) == 1:
        return list(map(Moving, buffers, columns.strides)), rows.size, as_units(columns.size)
    return list(map(Moving, buffers, rows.strides)), as_units(rows.size, columns.size), columns.size


def _in_memory_order(target: Buffer, *sources: Buffer) -> list[Buffer]:
    """Broadcast to the target's shape, and permute all so that the target is written in order."""
    return [buffer.expand(target.shape).permute(target.memory_order) for buffer in (target, *sources)]


def _loops(plan: PlanBuilder, buffers: Sequence[Buffer]) -> list[Dimension]:
    """Return at least two dimensions over buffers of one shape, the outermost first."""
    dimensions = coalesce(buffers[0].shape, *(buffer.strides for buffer in buffers))
    if plan.polymorphic and dimensions:
        [(_, strides)] = dimensions
        dimensions = [Dimension(LENGTH, strides)]
    single = Dimension(1, (1,) * len(buffers))
    return [single] * (2 - len(dimensions)) + dimensions
