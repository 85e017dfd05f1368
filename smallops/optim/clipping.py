"""Gradient clipping. The routines' definitions call torch's own functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import GeneratorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from smallops.dispatch.op import Accuracy
from smallops.ops.routine import calls, routine
from smallops.optim import rules

_torch_clip_norm_ = torch.nn.utils.clip_grad_norm_
_torch_clip_value_ = torch.nn.utils.clip_grad_value_


def _holders(grads: Sequence[Tensor]) -> Any:
    return [SimpleNamespace(grad=grad) for grad in grads]


@routine(rules.clip_norm_, rules.norm_samples, ignores_grad=True, portable=False)
def clip_norm_(
    grads: Sequence[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool, foreach: bool | None
) -> Tensor:
    """The routine behind `clip_grad_norm_`, which takes the gradients."""
    return _torch_clip_norm_(_holders(grads), max_norm, norm_type, error_if_nonfinite, foreach)


@routine(
    rules.clip_values_,
    rules.value_samples,
    Accuracy.EXACT,
    ignores_grad=True,
    uses_threads=True,
    overwrites=True,
    portable=False,
)
def clip_values_(grads: Sequence[Tensor], clip_value: float, foreach: bool | None) -> None:
    """The routine behind `clip_grad_value_`, which takes the gradients."""
    _torch_clip_value_(_holders(grads), clip_value, foreach)


def gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if type(parameters) is not list and isinstance(parameters, Tensor) else parameters
    return [grad for parameter in listed if (grad := parameter.grad) is not None]


@calls(clip_norm_, gradients)
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down to a total norm of at most `max_norm`, and return the norm that they had.

    The arguments, the result and the errors are those of `torch.nn.utils.clip_grad_norm_`.
    """
    # torch warns of a generator that it finds empty, so it gets one only if that was so from the start.
    listed = list(parameters) if type(parameters) is GeneratorType else parameters
    if grads := gradients(listed):
        return clip_norm_(grads, max_norm, norm_type, error_if_nonfinite, foreach)
    given = listed if isinstance(listed, Tensor) or listed else parameters
    return _torch_clip_norm_(given, max_norm, norm_type, error_if_nonfinite, foreach)


@calls(clip_values_, gradients)
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Limit each element of the gradients to `clip_value` either way.

    The arguments and the errors are those of `torch.nn.utils.clip_grad_value_`.
    """
    clip_values_(gradients(parameters), clip_value, foreach)
