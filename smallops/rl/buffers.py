"""Buffers of transitions with named fields."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from smallops.ops.functions import FUNCTIONS
from smallops.ops.routine import Array, as_tensor
from smallops.rl import checks, rings
from smallops.rl.rings import append_
from smallops.rl.state import Stateful, environments, lazy_zeros, padded, zeros

_item = FUNCTIONS["item"]


class Ring(Stateful):
    """A tensor for each field, whose row `n % capacity` holds the nth thing added."""

    _never_negative: tuple[str, ...] = ("added",)

    def __init__(
        self, rows: tuple[int, ...], fields: Mapping[str, object], numpy: bool, device: torch.device | str | None
    ) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise TypeError("fields must map at least one name to a shape and a dtype")
        self._capacity = rows[0]
        self._names = tuple(fields)
        self._numpy = bool(numpy)
        self._added = zeros((), torch.int64, device)
        forms = [_form(*field) for field in fields.items()]
        self._fields = tuple(lazy_zeros((*rows, *shape), dtype, self._added.device) for shape, dtype in forms)

    @property
    def capacity(self) -> int:
        """How many rows each field has room for."""
        return self._capacity

    def __len__(self) -> int:
        return min(_item(self._added), self._capacity)

    def __getitem__(self, name: str) -> Array:
        """Return a view of a field's filled rows."""
        if name not in self._names:
            raise KeyError(f"there is no field {name!r}, only {', '.join(self._names)}")
        rows = self._fields[self._names.index(name)][: len(self)]
        return rows.numpy(force=True) if self._numpy else rows

    def __contains__(self, name: object) -> bool:
        return name in self._names

    __iter__ = None  # its length counts rows, but its keys are names

    def keys(self) -> tuple[str, ...]:
        """Return the names of the fields, in order."""
        return self._names

    def clear(self) -> None:
        """Forget all that was added."""
        self._added.zero_()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the rows that are not filled."""
        count = len(self)
        fields = tuple(each if count == self._capacity else each[:count].clone() for each in self._fields)
        return super().__getstate__() | {"_fields": fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._fields = tuple(padded(each, self._capacity) for each in self._fields)

    def _ordered(self, values: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        if not values and tuple(named) == self._names:
            return tuple(named.values())
        rest = self._names[len(values) :]
        if named.keys() != set(rest):
            given = ", ".join([*self._names[: len(values)], *named])
            raise TypeError(f"add() takes each of the fields {', '.join(self._names)} once, not {given}")
        return *values, *(named[name] for name in rest)

    def _name_field(self, error: Exception) -> None:
        """Put the field's name in an error from a routine, which knows a field only by its index."""
        if error.args and isinstance(error.args[0], str):
            error.args = (re.sub(r"values\[(\d+)\]", lambda found: self._names[int(found[1])], error.args[0]),)

    def _filled(self, saved: Mapping[str, Tensor] | None) -> int:
        added = (saved or {}).get("added", self._added)
        return min(max(int(added), 0), self.capacity) if added.numel() == 1 and added.dtype == torch.int64 else 0

    def _state(self, saved: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        fields = zip(self._names, self._fields, strict=True)
        return {"added": self._added, **{f"fields.{name}": rows[: self._filled(saved)] for name, rows in fields}}


class ReplayBuffer(Ring):
    """The latest transitions, to be sampled uniformly.

    >>> buffer = ReplayBuffer(100_000, {"obs": env.observation_space, "reward": torch.float32})
    >>> buffer.add(obs=obs, reward=reward)
    >>> buffer.sample(256)["obs"]

    Args:
        capacity: How many transitions it holds, from all environments together.
        fields: For each name, the form of one transition's value: `(shape, dtype)`, a dtype alone for a
            number, or anything that has a `shape` and a `dtype`, such as a gymnasium space or an array.
        numpy: Whether to give out NumPy arrays rather than tensors.
    """

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, object],
        *,
        numpy: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__((checks.count(capacity=capacity),), fields, numpy, device)

    def add(self, /, *values: Array, mask: Array | None = None, **named: Array) -> None:
        """Copy in one transition, or a batch with one from each environment.

        Give the fields by name or, which is quicker, in order. `mask` is zero for the transitions to leave
        out. A value that an integer or boolean field could not hold exactly is an error.
        """
        try:
            append_(self._fields, self._added, self._ordered(values, named) if named else values, mask, True)
        except (TypeError, ValueError) as error:
            self._name_field(error)
            raise

    def sample(self, size: int, *, generator: Generator | None = None) -> dict[str, Array]:
        """Return the fields of `size` transitions, drawn with replacement."""
        return dict(zip(self._names, rings.draw_rows(self._fields, self._added, size, self._numpy, generator)))  # noqa: B905


class RolloutBuffer(Ring):
    """The steps of one on-policy rollout, in order. `buffer[name]` has the shape [steps so far, envs, ...].

    Args:
        steps: How many steps of time it holds.
        envs: The number of environments, or None for one, whose values then have no such dimension.
        fields: As in `ReplayBuffer`, for one step of one environment.
        numpy: Whether to give out NumPy arrays rather than tensors.
    """

    def __init__(
        self,
        steps: int,
        envs: int | None,
        fields: Mapping[str, object],
        *,
        numpy: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        self._envs = environments(envs)
        super().__init__((checks.count(steps=steps), *self._envs), fields, numpy, device)

    def add(self, /, *values: Array, **named: Array) -> None:
        """Copy in one step of each environment, with the fields by name or in order."""
        if len(self) == self._capacity:
            raise ValueError(f"the buffer is full with {self.capacity} steps: clear() it first")
        try:
            append_(self._fields, self._added, self._ordered(values, named) if named else values, None, False)
        except (TypeError, ValueError) as error:
            self._name_field(error)
            raise

    def minibatches(
        self,
        size: int,
        /,
        *,
        mask: Array | None = None,
        drop_last: bool = False,
        generator: Generator | None = None,
        **extra: Array,
    ) -> Iterator[dict[str, Array]]:
        """Yield every transition once, shuffled, in batches of `size`.

        The last may be smaller, unless `drop_last` leaves such a one out, which spares `fuse` a recording.
        `extra` adds or replaces fields, such as advantages, and `mask` is zero for transitions to leave
        out. Both start with the dimensions [steps so far, envs]. Each batch is read when it is asked for.
        """
        size = checks.count(size=size)
        rows = (len(self), *self._envs)
        device = self._added.device
        if not len(self):
            raise ValueError("the buffer is empty")
        columns = {name: field[: len(self)] for name, field in zip(self._names, self._fields, strict=True)}
        for name, value in extra.items():
            column = columns[name] = as_tensor(name, value, device)
            checks.has_shape((*rows, *column.shape[len(rows) :]), "of the rollout", **{name: column})
        order = torch.arange(math.prod(rows), device=device)
        if mask is not None:
            checks.has_shape(rows, "of the rollout", mask=(mask := as_tensor("mask", mask, device)))
            order = order[mask.flatten() != 0]
        order = order[torch.randperm(len(order), generator=generator, device=device)]
        flat = [column.flatten(0, len(rows) - 1) for column in columns.values()]
        order = order[: len(order) - len(order) % size] if drop_last else order
        parts = order.split(size) if len(order) else ()
        return (dict(zip(columns, rings.take_rows(flat, part, self._numpy), strict=True)) for part in parts)


def _form(name: str, field: object) -> tuple[tuple[int, ...], torch.dtype]:
    if not isinstance(name, str) or name == "mask":
        raise ValueError(f"a field's name must be a string other than 'mask', not {name!r}")
    if isinstance(field, tuple) and len(field) == 2:
        shape, dtype = field
    elif isinstance(field, torch.dtype | np.dtype | type):
        shape, dtype = (), field
    else:
        shape, dtype = getattr(field, "shape", None), getattr(field, "dtype", None)
    try:
        if shape is None or dtype is None:
            raise TypeError
        dtype = dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype
        return np.broadcast_shapes(shape), dtype
    except (TypeError, ValueError):
        raise TypeError(f"fields[{name!r}] must be (shape, dtype), a dtype, or have both, not {field!r}") from None
