"""Lets the methods of torch's distributions be recorded, although each call has a new object.

A recording holds only for the objects that it was given, but a dict may be a new one each time. So a method is recorded
as a function that takes the object's `__dict__`, and returns the attributes that the method assigned.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributions import Distribution

from smallops.dispatch.checking import NOT_RUN, not_run
from smallops.dispatch.stock import is_stock
from smallops.native import startup
from smallops.native.abi.function import Function

_METHODS = ("__init__", "sample", "rsample", "log_prob", "entropy")


def is_recordable(value: object, name: str) -> bool:
    """Return whether a method is a stock one of torch's distributions, which never depend on their identity."""
    kind = type(value)
    is_torchs = issubclass(kind, Distribution) and kind.__module__.startswith("torch.distributions.")
    return is_torchs and name in _METHODS and is_stock(getattr(kind, name))


@functools.cache  # this keeps the function alive, which an `UnaskedFunction` does not
def of_attributes(kind: type, method: Callable[..., object]) -> Callable[..., tuple[object, dict[str, object]]]:
    """Return a method as a function of its object's attributes."""

    def _observed_method(attributes: dict[str, object], /, *args: object, **kwargs: object) -> Any:
        twin: object = object.__new__(kind)
        own = twin.__dict__
        own.update(attributes)
        result = method(twin, *args, **kwargs)
        return result, {name: own[name] for name in own if name not in attributes or attributes[name] is not own[name]}

    return _observed_method


def as_method(function: Callable[..., Any]) -> Callable[..., object]:
    """Turn a fused `of_attributes` back into a method. That returns `NOT_RUN` if it neither replays nor records."""

    def method(self: object, /, *args: object, **kwargs: object) -> object:
        attributes = self.__dict__
        if (outcome := function(attributes, *args, **kwargs)) is NOT_RUN:
            return NOT_RUN
        result, assigned = outcome
        attributes.update(assigned)
        return result

    Function(id(function)).reference = id(not_run)
    startup.lend_levels(method)
    return method
