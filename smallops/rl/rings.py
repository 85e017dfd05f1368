"""The routines behind the buffers. Row `n % capacity` of each field holds the nth thing added."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from smallops.dispatch.op import Accuracy
from smallops.ops.routine import Array, routine
from smallops.rl import checks
from smallops.rl.rules import rings as rules

# torch can neither index with these dtypes nor promote them, but their bits can be moved as others.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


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
    for index, (field, value) in enumerate(zip(fields, values, strict=True)):
        checks.has_shape((*batch, *field.shape[1:]), "to fit its field", **{f"values[{index}]": value})
        rows = value.reshape(count, *field.shape[1:])
        rows = rows if mask is None else _as_dtype(_signed(rows)[mask.flatten().to(rows.device) != 0], rows.dtype)
        cast = rows.to(field.dtype, copy=True)
        if not (cast.dtype == rows.dtype or cast.is_floating_point() or _are_equal(cast, rows)):
            raise ValueError(f"values[{index}] holds a value that its field's {field.dtype} cannot")
        staged.append(cast.to(field.device))
    indices = (added + torch.arange(len(staged[0]), device=added.device)) % capacity
    for field, rows in zip(fields, staged, strict=True):
        _signed(field)[indices] = _signed(rows)
    added += len(indices)
    return indices


def _are_equal(cast: Tensor, values: Tensor) -> bool:
    if cast.dtype in _SIGNED or values.dtype in _SIGNED:
        return cast.to(values.dtype).equal(values) and cast.double().equal(values.double())
    return bool((cast == values).all())


def _signed(tensor: Tensor) -> Tensor:
    return _as_dtype(tensor, _SIGNED.get(tensor.dtype, tensor.dtype))


def _as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


@routine(rules.append_, rules.append_samples, Accuracy.EXACT, ignores_grad=True)
def append_(
    fields: Sequence[Tensor], added: Tensor, values: Sequence[Array], mask: Array | None, batches: bool
) -> None:
    """The routine behind `ReplayBuffer.add`, and without `batches`, behind `RolloutBuffer.add`."""
    if values and not batches:
        checks.has_shape(fields[0].shape[1:], "to fit its field", **{"values[0]": values[0]})
    put_rows(fields, added, values, mask)


def rows_of(fields: Sequence[Tensor], rows: Tensor, numpy: bool) -> tuple[Array, ...]:
    taken = (_as_dtype(_signed(field).index_select(0, rows).contiguous(), field.dtype) for field in fields)
    return tuple(each.numpy(force=True) if numpy else each for each in taken)


@routine(rules.take_rows, rules.take_samples, Accuracy.EXACT)
def take_rows(fields: Sequence[Tensor], rows: Tensor, numpy: bool) -> tuple[Array, ...]:
    """The routine that reads one batch for `RolloutBuffer.minibatches`."""
    return rows_of(fields, rows, numpy)


@routine(rules.draw_rows, rules.draw_samples, Accuracy.EXACT)
def draw_rows(
    fields: Sequence[Tensor], added: Tensor, size: int, numpy: bool, generator: Generator | None
) -> tuple[Array, ...]:
    """The routine behind `ReplayBuffer.sample`."""
    rows = torch.randint(filled(fields, added), (checks.count(size=size),), generator=generator, device=added.device)
    return rows_of(fields, rows, numpy)
