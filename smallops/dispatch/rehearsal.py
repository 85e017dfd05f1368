"""Asks torch what a call returns, or whether it is an error, by making it on stand-ins.

That keeps torch's rules for promotion, broadcasting and strides from being written a second time.
The stand-ins hold ones, so errors that depend on values are left to the plan's own checks.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from smallops.dispatch.values import Buffer, NumberArgument, UnsupportedError


def rehearse(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return what `function` returns for stand-ins, or raise `UnsupportedError` if it raises."""
    try:
        return function(*map(stand_in, args), **{name: stand_in(value) for name, value in kwargs.items()})
    except Exception as error:
        raise UnsupportedError(f"torch raises {type(error).__name__} for such arguments") from error


def count_version_bumps(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], written: Buffer
) -> int:
    """Rehearse a call that changes the argument `written`, and return how far its version moves."""
    target = rehearse(lambda tensor: tensor, [written], {})

    def swap(value: Any) -> Any:
        return target if value is written else value

    before = 0 if written.inference else target._version
    rehearse(function, [swap(value) for value in args], {name: swap(value) for name, value in kwargs.items()})
    return 0 if written.inference else target._version - before


def stand_in(value: Any) -> Any:
    if isinstance(value, NumberArgument):
        return value.kind(1)
    if type(value) in (tuple, list):
        return type(value)(map(stand_in, value))
    if not isinstance(value, Buffer):
        return value
    same_mode = value.inference == torch.is_inference_mode_enabled()
    with contextlib.nullcontext() if same_mode else torch.inference_mode(value.inference):
        tensor = torch.empty_strided(value.shape, value.strides, dtype=value.dtype).fill_(1)
        return tensor.requires_grad_() if value.requires_grad else tensor
