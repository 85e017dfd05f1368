"""The usual calls of `Categorical` and `Normal`. Anything invalid is left to torch's own code, and so to its errors."""

from typing import Any

import torch
from torch import Size
from torch.distributions import Categorical, Normal

from smallops.dispatch.modes import is_transformed
from smallops.dispatch.values import TENSOR_TYPES
from smallops.patching.patches import Patches

_NO_SHAPE = Size()


def _validates(self: Any, validate_args: bool | None) -> bool:
    return self._validate_args if validate_args is None else validate_args


def _is_usual(tensor: Any) -> bool:
    return type(tensor) in TENSOR_TYPES and tensor.is_cpu and not is_transformed()


def _finish(self: Any, batch_shape: Size, validate_args: bool | None) -> None:
    self._batch_shape, self._event_shape = batch_shape, _NO_SHAPE
    if validate_args is not None:
        self._validate_args = validate_args


def _categorical(self: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> Any:
    if probs is not None or not _is_usual(logits) or not logits.dim():
        return NotImplemented
    logits = logits - logits.logsumexp(-1, True)
    if _validates(self, validate_args) and logits.isnan().any():
        return NotImplemented
    self.logits = self._param = logits
    shape = logits.shape
    self._num_events = shape[-1]
    return _finish(self, shape[:-1], validate_args)


def _choose(self: Any, sample_shape: Any = _NO_SHAPE) -> Any:
    if type(sample_shape) is not Size or sample_shape or not _is_usual(self._param) or self._param.dim() > 2:
        return NotImplemented
    if "probs" not in self.__dict__:
        logits = self.logits
        with torch.set_grad_enabled(logits.requires_grad):  # as torch's lazy attribute does
            self.probs = logits.softmax(-1)
    return self.probs.multinomial(1, True).view(self._batch_shape)


def _log_mass(self: Any, value: Any) -> Any:
    if not (_is_usual(value) and value.dtype is torch.int64 and value.shape == self._batch_shape):
        return NotImplemented
    if self._validate_args and ((value < 0) | (value >= self._num_events)).any():
        return NotImplemented
    return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)


def _normal(self: Any, loc: Any, scale: Any, validate_args: bool | None = None) -> Any:
    if not (_is_usual(loc) and _is_usual(scale)):
        return NotImplemented
    if _validates(self, validate_args) and (loc.isnan().any() or not (scale > 0).all()):
        return NotImplemented
    self.loc, self.scale = torch.broadcast_tensors(loc, scale)
    return _finish(self, self.loc.shape, validate_args)


def _check_real(self: Any, value: Any) -> Any:
    is_valid = _is_usual(value) and value.shape == self._batch_shape and not value.isnan().any()
    return None if is_valid else NotImplemented


def install(patches: Patches) -> None:
    patches.method(Categorical, "__init__", _categorical)
    patches.method(Categorical, "sample", _choose)
    patches.method(Categorical, "log_prob", _log_mass)
    patches.method(Normal, "__init__", _normal)
    patches.method(Normal, "_validate_sample", _check_real)
