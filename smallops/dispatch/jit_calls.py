"""A call of a user's `kernel`, as the op of a graph's node."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from smallops.dispatch.trees import items_in, leaves

_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}


class OtherOutcomeError(RuntimeError):
    """A kernel has not done as it did when it was recorded."""


@dataclass(eq=False)
class JitCall:
    """Calls a kernel, and returns a flat tuple. That has a 0-dim tensor for each number, and leaves out each None.

    The last argument is the key to the kernel's draws.

    Attributes:
        run: The function that makes the call, and returns what the program gets.
        entry_point: Numba's code, if a native step may call that.
        generators: The mask of Numba's generators that the code uses.
        savers: For each generator that it moves for good, a function that returns how to put that back.
        is_reversible: Whether it changes nothing but tensors and those generators, so that it can be taken back.
        has_fixed_result: Whether it returns the same kinds and shapes whatever the values.
        seeding: If it may seed a generator, a function that tells which generators follow torch's seed.
        structure: The containers and the classes in what it returned when it was recorded.
    """

    name: str
    run: Callable[..., object]
    entry_point: Callable[..., object] | None
    generators: int
    savers: tuple[Callable[[], Callable[[], object]], ...]
    is_reversible: bool
    has_fixed_result: bool
    seeding: Callable[[], int] | None
    structure: object = None
    _seeded: int = field(default=0, init=False)

    def first(self, *args: object) -> object:
        """Make the call that is recorded, and return what the program gets."""
        result = self.run(*args)
        self.structure = _structure_of(result)
        self._seeded = self.seeding() if self.seeding else 0
        return result

    def __call__(self, *args: object) -> tuple[object, ...]:
        result = self.run(*args)
        if _structure_of(result) != self.structure or (self.seeding and self.seeding() != self._seeded):
            raise OtherOutcomeError(f"{self.name} did otherwise than when smallops.fuse recorded it")
        return flat(result)


def flat(result: object) -> tuple[object, ...]:
    return tuple(_as_tensor(each) if is_number(each) else each for each in leaves(result) if each is not None)


def is_number(value: object) -> bool:
    return type(value) in (float, bool) or (type(value) is int and -(1 << 63) <= value < 1 << 63)


def _as_tensor(number: object) -> torch.Tensor:
    return torch.tensor(number, dtype=_DTYPES[type(number)], device="cpu")


def _structure_of(value: object) -> object:
    if not isinstance(value, tuple | list | dict):
        return type(value) if type(value) is not int or is_number(value) else None
    return type(value), list(value) if isinstance(value, dict) else (), list(map(_structure_of, items_in(value)))
