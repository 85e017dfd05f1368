"""Rules for `rl.rings`. A buffer may be huge, so they evaluate on its first rows only."""

from collections.abc import Sequence
from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError
from smallops.kernels import storage
from smallops.ops import stream
from smallops.ops.gathering import sample_indices
from smallops.ops.iteration import computed, dense, require
from smallops.ops.routine import Data, evaluate, new_like, write
from smallops.rl.rules import checks

Smaller = dict[Buffer, Buffer]


class Fields:
    """Adds the steps that write and read the rows of a buffer's fields."""

    def __init__(self, plan: PlanBuilder, fields: Sequence[Buffer]) -> None:
        if len({each.shape[:1] for each in fields}) != 1 or not all(each.is_dense and each.rank for each in fields):
            raise UnsupportedError("the fields are not dense, with one number of rows")
        self._plan = plan
        self._fields = fields
        self.capacity = fields[0].shape[0]
        self.width = sum(each.numel for each in fields) // max(self.capacity, 1)

    def evaluate(self, rows: int, smaller: Smaller | None = None, zeros: Sequence[Buffer] = ()) -> list[object]:
        """Evaluate abstractly a call that moves so many rows."""
        smaller = {each: each.narrowed({0: rows}) for each in self._fields} | (smaller or {})
        return evaluate(self._plan, rows * self.width, checks.float_dtype(*self._fields[:1]), smaller, zeros)

    def batch_size(self, values: Sequence[Buffer]) -> int:
        return values[0].shape[0] if values and values[0].rank == self._fields[0].rank else 1

    def filled(self, added: Buffer) -> Buffer:
        checks.state((), torch.int64, added)
        count = computed(self._plan, torch.int64, _least, added, self._plan.operand(self.capacity, torch.int64))
        return checks.positive(self._plan, count)

    def put(self, added: Buffer, values: Sequence[Buffer], mask: Buffer | None) -> Buffer:
        """Append the values, and return the rows that they went to."""
        plan = self._plan
        count = self.batch_size(values)
        checks.state((), torch.int64, added)
        staged = [self._exactly(value, field.dtype) for field, value in zip(self._fields, values, strict=True)]
        rows = plan.scratch(torch.int64, (count,))
        kept = checks.kept(plan, mask, (count,))
        write(plan, added, beside=[*values, *filter(None, [mask])])
        plan.run(storage.assign_rows, rows, added, kept, count, self.capacity)
        for field, value in zip(self._fields, staged, strict=True):
            write(plan, field, beside=values)
            width = value.numel // count
            plan.run(storage.put_kernel(width), field, value, rows, count, width)
        return rows

    def take(self, expected: Sequence[object], rows: Buffer) -> list[Buffer]:
        outs = [new_like(self._plan, each) for each in expected]
        for out, field in zip(outs, self._fields, strict=True):
            width = out.numel // rows.numel
            self._plan.run(storage.take_kernel(width), out, field, rows, rows.numel, width)
        return outs

    def _exactly(self, value: Buffer, dtype: torch.dtype) -> Buffer:
        cast = dense(self._plan, value, dtype)
        if dtype != value.dtype and not dtype.is_floating_point:
            require(self._plan, _equal, cast, value)
        return cast


@compiled
def _least(a: int, b: int) -> int:
    return min(a, b)


@compiled
def _equal(a: Any, b: Any) -> bool:
    return a == b


def append_(
    plan: PlanBuilder, fields: Sequence[Buffer], added: Buffer, values: Sequence[Data], mask: Data | None, batches: bool
) -> None:
    ring = Fields(plan, fields)
    ring.evaluate(ring.batch_size(values))
    ring.put(added, values, mask)


def take_rows(plan: PlanBuilder, fields: Sequence[Buffer], rows: Buffer, numpy: bool) -> Returned:
    ring = Fields(plan, fields)
    expected = ring.evaluate(rows.numel, zeros=[rows])
    indices = dense(plan, rows, torch.int64)
    checks.in_range(plan, indices, plan.operand(ring.capacity, torch.int64))
    return tuple(ring.take(expected, indices))


def draw_rows(
    plan: PlanBuilder,
    fields: Sequence[Buffer],
    added: Buffer,
    size: int,
    numpy: bool,
    generator: GeneratorArgument | None,
) -> Returned:
    ring = Fields(plan, fields)
    expected = ring.evaluate(max(size, 0))
    filled = ring.filled(added)
    draws = stream.Draws(stream.INTEGERS, torch.int64, (size,), generator, filled)
    rows = draws.either_way(plan) if ring.capacity <= stream.MAX_BOUND else draws.by_torch(plan)
    return tuple(ring.take(expected, rows))


def sample_fields(make: TensorMaker, rows: int) -> list[torch.Tensor]:
    return [make(rows, 4), make(rows, dtype=torch.int64), make(rows), make(rows, dtype=torch.bool)]


def sample_size(make: TensorMaker) -> int:
    return max(1, make.size // 7)


def append_samples(make: TensorMaker) -> list[Sample]:
    size = sample_size(make)
    ring = sample_fields(make, size + 2), torch.tensor(3)
    return [
        sample(*ring, sample_fields(make, size), None, True),
        sample(*ring, sample_fields(make, size), make(size) > 0.3, True),
        sample(*ring, [make(4, dtype=torch.float64), 2, 0.5, True], None, False),
    ]


def take_samples(make: TensorMaker) -> list[Sample]:
    return [sample(sample_fields(make, 500), sample_indices(make, 500, sample_size(make)), False)]


def draw_samples(make: TensorMaker) -> list[Sample]:
    return [sample(sample_fields(make, 500), torch.tensor(added), sample_size(make), False, None) for added in (700, 3)]
