"""`fuse`, and the wrapper that it returns for a module."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, overload

import torch

from smallops.fusion.fused import Fused
from smallops.system import trust

trust.declare(__file__, trust.Trust.OBSERVED)  # it passes on the program's own calls

F = TypeVar("F", bound=Callable[..., Any])


@overload
def fuse(function: F, /, *, strict: bool = False) -> F: ...
@overload
def fuse(*, strict: bool = False) -> Callable[[F], F]: ...
def fuse(function: object = None, /, *, strict: bool = False) -> Any:
    """Record a function or a module of small torch ops, and from then on run it as one native call.

    >>> policy = fuse(torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)))
    >>> with torch.no_grad():
    ...     logits = policy(torch.ones(1, 4))

    Weights are read at each call, and it records again when anything that it relies on has changed. Its results
    may need grad, and it may be a whole training step. What it cannot record runs as written, with one warning, or with
    `strict` raises `RuntimeError`.
    """
    if function is None:
        return functools.partial(fuse, strict=strict)
    if not callable(function):
        raise TypeError(f"fuse(): function must be callable, not {type(function).__name__}")
    return (FusedModule if isinstance(function, torch.nn.Module) else Fused)(function, strict)


class FusedModule(Fused, torch.nn.Module):
    """A fused module, which can be another module's child. All but the call itself goes to the wrapped module."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_reference":
            raise AttributeError(name)
        return getattr(self._reference, name)

    def __delattr__(self, name: str) -> None:
        delattr(self._reference, name)


def _forwarded(name: str) -> Callable[..., object]:
    def method(self: FusedModule, /, *args: object, **kwargs: object) -> Any:
        result = getattr(self._reference, name)(*args, **kwargs)
        return self if result is self._reference else result

    return method


for _name, _member in vars(torch.nn.Module).items():
    if not _name.startswith("__"):
        _proxy = _forwarded(_name) if callable(_member) else property(attrgetter(f"_reference.{_name}"))
        setattr(FusedModule, _name, _proxy)
