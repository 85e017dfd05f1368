"""Lets the methods of torch's distributions be recorded, although each call has a new object.

A recording is tied to the objects that it is given, but not to a dict's. So the method is recorded as a function of
the object's attributes, which returns those that it has assigned.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributions import Distribution

from smallops.dispatch.checking import NOT_RUN, not_run
from smallops.dispatch.stock import is_stock
from smallops.native import startup
from smallops.native.abi.function import Function

METHODS = ("__init__", "sample", "rsample", "log_prob", "entropy")


def is_recordable(value: object, name: str) -> bool:
    """torch's own are known to have nothing but attributes, and never to care which object they are."""
    kind = type(value)
    is_torchs = issubclass(kind, Distribution) and kind.__module__.startswith("torch.distributions.")
    return is_torchs and name in METHODS and is_stock(getattr(kind, name))


@functools.cache  # which keeps it alive. There are few of torch's own.
def of_attributes(kind: type, method: Callable[..., object]) -> Callable[..., tuple[object, dict[str, object]]]:
    def _observed_method(attributes: dict[str, object], /, *args: object, **kwargs: object) -> Any:
        twin: object = object.__new__(kind)
        own = twin.__dict__
        own.update(attributes)
        result = method(twin, *args, **kwargs)
        return result, {name: own[name] for name in own if name not in attributes or attributes[name] is not own[name]}

    return _observed_method


def as_method(function: Callable[..., Any]) -> Callable[..., object]:
    """Undo `of_attributes`. A call that is neither replayed nor recorded gives `NOT_RUN`, and is left to the caller."""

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
