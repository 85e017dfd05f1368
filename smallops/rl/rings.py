"""The routines behind the buffers. Row `n % capacity` of each field holds the nth thing added."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from smallops.dispatch.op import Accuracy
from smallops.ops.routine import Array, routine
from smallops.rl import checks
from smallops.rl.plans import rings as plans


def filled(fields: Sequence[Tensor], added: Tensor) -> int:
    count = min(int(added), len(fields[0]))
    if count < 1:
        raise ValueError("the buffer is empty")
    return count


def put_rows(fields: Sequence[Tensor], added: Tensor, values: Sequence[Tensor], mask: Tensor | None) -> Tensor:
    """Check all the values, then append them. Return the rows that they went to."""
    if len(values) != len(fields):
        raise TypeError(f"add() takes {len(fields)} fields, not {len(values)}")
    capacity = len(fields[0])
    batch = values[0].shape[:1] if values[0].dim() == fields[0].dim() else ()
    count = batch[0] if batch else 1
    if count > capacity:
        raise ValueError(f"a batch of {count} does not fit in a buffer of {capacity}")
    checks.has_shape(batch, "of the batch", mask=mask)
    staged = []
    for place, (field, value) in enumerate(zip(fields, values, strict=True)):
        checks.has_shape((*batch, *field.shape[1:]), "to fit its field", **{f"values[{place}]": value})
        cast = value.to(field.dtype, copy=True)
        if not (cast.dtype == value.dtype or cast.is_floating_point() or (cast == value).all()):
            raise ValueError(f"values[{place}] holds a value that its field's {field.dtype} cannot")
        rows = cast.to(field.device).reshape(count, *field.shape[1:])
        staged.append(rows if mask is None else rows[mask.flatten().to(field.device) != 0])
    places = (added + torch.arange(len(staged[0]), device=added.device)) % capacity
    for field, rows in zip(fields, staged, strict=True):
        field[places] = rows
    added += len(places)
    return places


@routine(plans.append_, plans.append_samples, Accuracy.EXACT, ignores_grad=True)
def append_(
    fields: Sequence[Tensor], added: Tensor, values: Sequence[Array], mask: Array | None, batches: bool
) -> None:
    """`ReplayBuffer.add`, and without `batches`, `RolloutBuffer.add`."""
    if values and not batches:
        checks.has_shape(fields[0].shape[1:], "to fit its field", **{"values[0]": values[0]})
    put_rows(fields, added, values, mask)


def rows_of(fields: Sequence[Tensor], rows: Tensor, numpy: bool) -> tuple[Array, ...]:
    taken = (field.index_select(0, rows).contiguous() for field in fields)
    return tuple(each.numpy(force=True) if numpy else each for each in taken)


@routine(plans.take_rows, plans.take_samples, Accuracy.EXACT)
def take_rows(fields: Sequence[Tensor], rows: Tensor, numpy: bool) -> tuple[Array, ...]:
    """One of `RolloutBuffer.minibatches`."""
    return rows_of(fields, rows, numpy)


@routine(plans.draw_rows, plans.draw_samples, Accuracy.EXACT)
def draw_rows(
    fields: Sequence[Tensor], added: Tensor, size: int, numpy: bool, generator: Generator | None
) -> tuple[Array, ...]:
    """`ReplayBuffer.sample`."""
    rows = torch.randint(filled(fields, added), (checks.count(size=size),), generator=generator, device=added.device)
    return rows_of(fields, rows, numpy)
