"""The usual calls of `Categorical` and `Normal`. Anything invalid is left to torch's own code, and so to its errors."""

import itertools
import math
from collections.abc import Iterable

import torch
from torch import Size, Tensor
from torch.distributions import Categorical, Distribution, Normal

from smallops.dispatch.modes import is_transformed
from smallops.dispatch.trees import Args
from smallops.dispatch.values import TENSOR_TYPES
from smallops.patching.patches import Patches
from smallops.patching.verification import Shortcut, verified

_NO_SHAPE = Size()


def _validates(self: Distribution, validate_args: bool | None) -> bool:
    return self._validate_args if validate_args is None else validate_args


def _is_usual(tensor: Tensor) -> bool:
    return type(tensor) in TENSOR_TYPES and tensor.is_cpu and not is_transformed()


def _finish(self: Distribution, batch_shape: Size, validate_args: bool | None) -> None:
    self._batch_shape, self._event_shape = batch_shape, _NO_SHAPE
    if validate_args is not None:
        self._validate_args = validate_args


def _categorical(
    self: Categorical, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
) -> object:
    if probs is not None or logits is None or not _is_usual(logits) or not logits.dim():
        return NotImplemented
    logits = logits - logits.logsumexp(-1, True)
    if _validates(self, validate_args) and logits.isnan().any():
        return NotImplemented
    self.logits = self._param = logits
    shape = logits.shape
    self._num_events = shape[-1]
    _finish(self, shape[:-1], validate_args)
    return None


def _choose(self: Categorical, sample_shape: Size = _NO_SHAPE) -> object:
    if type(sample_shape) is not Size or sample_shape or not _is_usual(self._param) or self._param.dim() > 2:
        return NotImplemented
    if "probs" not in self.__dict__:
        logits = self.logits
        with torch.set_grad_enabled(logits.requires_grad):  # as torch's lazy attribute does
            self.probs = logits.softmax(-1)
    return self.probs.multinomial(1, True).view(self._batch_shape)


def _log_mass(self: Categorical, value: Tensor) -> object:
    if not (_is_usual(value) and value.dtype is torch.int64 and value.shape == self._batch_shape):
        return NotImplemented
    if self._validate_args and ((value < 0) | (value >= self._num_events)).any():
        return NotImplemented
    return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)


def _normal(self: Normal, loc: Tensor, scale: Tensor, validate_args: bool | None = None) -> object:
    if not (_is_usual(loc) and _is_usual(scale)):
        return NotImplemented
    if _validates(self, validate_args) and (loc.isnan().any() or not (scale > 0).all()):
        return NotImplemented
    self.loc, self.scale = torch.broadcast_tensors(loc, scale)
    _finish(self, self.loc.shape, validate_args)
    return None


def _check_real(self: Normal, value: Tensor) -> object:
    is_valid = _is_usual(value) and value.shape == self._batch_shape and not value.isnan().any()
    return None if is_valid else NotImplemented


def _values() -> list[Tensor]:
    """Return some that are valid for every parameter, and some that are not."""
    usual = torch.tensor([[0.5, 2.0, 1.0], [3.0, 0.25, 1.5]])
    odd = [torch.tensor([1.0, each, 2.0]) for each in (0.0, -1.0, math.inf, -math.inf, math.nan)]
    return [usual, usual[0].clone().requires_grad_(), *odd]


def _new(kind: type, parameters: Iterable[Args]) -> list[Args]:
    return [(object.__new__(kind), *each, validates) for each in parameters for validates in (None, False)]


def _logits() -> list[Args]:
    return _new(Categorical, ((None, each) for each in _values()))


def _moments() -> list[Args]:
    return _new(Normal, (pair for each in _values() for pair in itertools.permutations([each, torch.ones(3)])))


def _choices() -> list[Categorical]:
    return [Categorical(logits=each, validate_args=True) for each in _values()[:2]] + [Categorical(_values()[0])]


def _draws() -> list[Args]:
    many = Categorical(logits=_values()[0].repeat(30, 1))  # or another way of drawing could agree by chance
    return list(zip([many, *_choices()]))


def _masses() -> list[Args]:
    return [(each, torch.full(each.batch_shape, value)) for each in _choices() for value in (-1, 0, 2, 3)]


def _samples() -> list[Args]:
    return [(Normal(torch.zeros(3), torch.ones(3)), value) for value in _values()]


SHORTCUTS = (
    Shortcut(Categorical, "__init__", _categorical, _logits, ("probs", "logits", "_param")),
    Shortcut(Categorical, "sample", _choose, _draws, ("probs", "_num_events")),
    Shortcut(Categorical, "log_prob", _log_mass, _masses, ("logits", "_validate_args")),
    Shortcut(Normal, "__init__", _normal, _moments, ("loc",)),
    Shortcut(Normal, "_validate_sample", _check_real, _samples, ("support", "_batch_shape", "_event_shape")),
)


def install(patches: Patches) -> None:
    for each in verified(SHORTCUTS):
        patches.method(each.kind, each.name, each.quick)
