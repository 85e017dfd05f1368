"""Saving and loading the state of running statistics and buffers."""

import math
import pickle
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smallops import migrations
from smallops.rl import checks


class Stateful:
    """An object whose state is a few tensors, which its routines change in place."""

    _never_negative: tuple[str, ...] = ()  # the entries that are counts, variances or priorities

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state. It does not hold the arguments that the object was made with."""
        tensors = {name: tensor.clone() for name, tensor in self._state(None).items()}
        return {"version": migrations.STATE_DICT_VERSION, **tensors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on a saved state. If it does not fit, raise `ValueError` and change nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be what state_dict() returns, not {type(state).__name__}")
        saved = migrations.upgrade_state_dict(state)
        for name, value in saved.items():
            if not isinstance(value, Tensor) or value.is_meta:
                raise ValueError(f"state[{name!r}] must be a tensor that holds values")
        targets = self._state(saved)
        if saved.keys() != targets.keys():
            raise ValueError(f"state must have the entries {sorted(targets)}, not {sorted(saved)}")
        for name, target in targets.items():
            checks.has_shape(target.shape, f"of this {type(self).__name__}", **{f"state[{name!r}]": saved[name]})
            if saved[name].dtype != target.dtype:
                raise ValueError(f"state[{name!r}] must have the dtype {target.dtype}, not {saved[name].dtype}")
            if name in self._never_negative and not ((saved[name] >= 0) & saved[name].isfinite()).all():
                raise ValueError(f"state[{name!r}] must be finite and not negative")
            if name == "mean" and not saved[name].isfinite().all():
                raise ValueError("state['mean'] must be finite")
        with torch.no_grad():
            for name, target in targets.items():
                target.copy_(saved[name])

    def __init_subclass__(cls) -> None:
        # `multiprocessing` would move the tensors to shared memory, so that sender and receiver had one state.
        ForkingPickler.register(cls, lambda item: (pickle.loads, (pickle.dumps(item),)))

    def __getstate__(self) -> dict[str, Any]:
        return migrations.versioned(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: _changeable(value) for name, value in migrations.upgrade_pickled_state(state).items()})

    def _state(self, saved: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        """Return the live tensors by name: all that is in use, or the parts that `saved` would fill."""
        raise NotImplementedError


def _changeable(value: object) -> object:
    """Replace inference tensors, as unpickling in inference mode makes, with ones that can be changed anywhere."""
    if type(value) is tuple:
        return tuple(map(_changeable, value))
    with torch.inference_mode(False):
        return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros that take up memory only as they are written, as NumPy's do and torch's do not."""
    if device.type != "cpu":
        return zeros(shape, dtype, device)
    memory = torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).untyped_storage()
    return zeros((0,), dtype, device).set_(memory).resize_(shape)


def padded(rows: Tensor, count: int, start: int = 0) -> Tensor:
    """Return `count` rows: the given ones from `start` on, and zeros elsewhere."""
    if len(rows) == count:
        return rows
    whole = lazy_zeros((count, *rows.shape[1:]), rows.dtype, rows.device)
    whole[start : start + len(rows)] = rows
    return whole


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    with torch.inference_mode(False):  # or it could be changed only in inference mode
        return torch.zeros(shape, dtype=dtype, device=device)


def environments(envs: int | None) -> tuple[int, ...]:
    """Return the shape of a value for each environment."""
    return () if envs is None else (checks.count(envs=envs),)
