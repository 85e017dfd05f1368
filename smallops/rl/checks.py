"""Checks and conversions of arguments, for the routines' definitions. A keyword names its argument in the error."""

import functools
import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smallops.torch_internals import is_all_true


def fraction(**named: object) -> Any:
    """Return a number from 0 to 1 as a float. A tensor stays one, so that it can have a gradient."""
    name, value = _number(named)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return value if isinstance(value, Tensor) else float(value)


def positive(**named: object) -> float:
    name, value = _number(named)
    if not value > 0:
        raise ValueError(f"{name} must be positive, not {value}")
    return float(value)


def _number(named: dict[str, object]) -> tuple[str, Any]:
    [(name, value)] = named.items()
    # A tuple of types, since torch 2.6 cannot compile a union.
    several = isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) != 1
    if several or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be one number, not {value!r}")
    return name, value


def count(**named: Any) -> int:
    [(name, value)] = named.items()
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)


def holds(condition: Tensor, message: str) -> None:
    """Check values the way that `torch.distributions` does, which `fuse` can record."""
    if not is_all_true(condition):
        raise ValueError(message)


def has_shape(shape: tuple[int, ...], because: str, /, **named: Tensor | None) -> None:
    for name, value in named.items():
        if value is not None and value.shape != shape:
            raise ValueError(f"{name} must have the shape {tuple(shape)} {because}, not {tuple(value.shape)}")


def same_shape(**named: Tensor | None) -> None:
    """Require one shape. Nothing is broadcast, since values of shape [T, 1] beside rewards of [T] are a mistake."""
    name, first = next(iter(named.items()))
    assert first is not None
    has_shape(first.shape, f"of {name}", **named)


def broadcast(**named: Tensor) -> Tensor:
    """Return the first tensor, expanded to the shape of the second."""
    (name, value), (model_name, model) = named.items()
    try:
        return value.expand_as(model)
    except RuntimeError:
        shapes = f"{tuple(model.shape)} of {model_name}, but has the shape {tuple(value.shape)}"
        raise ValueError(f"{name} must broadcast to the shape {shapes}") from None


def float_dtype(*tensors: Tensor | None) -> torch.dtype:
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors if each is not None))
    if dtype.is_complex:
        raise TypeError(f"the values must be real, not {dtype}")
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def flags(given: Tensor | None, default: bool, like: Tensor) -> Tensor:
    return torch.full_like(like, default, dtype=torch.bool) if given is None else given != 0


def step(
    state: Tensor, rewards: Tensor, terminated: Tensor, truncated: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Check one step of each environment. Return which count and which end an episode, on the state's device."""
    has_shape(
        state.shape, "of the environments", rewards=rewards, terminated=terminated, truncated=truncated, mask=mask
    )
    ended = (terminated != 0) | flags(truncated, False, terminated)
    return flags(mask, True, terminated).to(state.device), ended.to(state.device)
