"""Puts the originals back where a recorded call has stored symbolic numbers, since `is` can tell them apart."""

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch

from smallops.dispatch.trees import rebuilt
from smallops.native.runtime import guards as kinds
from smallops.observer import objects
from smallops.observer.locations import Location
from smallops.observer.tape import Tape


class Replacer:
    """Replaces the symbolic numbers in the containers and objects that a call has made."""

    def __init__(self, tape: Tape, is_old: Callable[[object], bool]) -> None:
        self._tape = tape
        self._is_old = is_old
        self._seen: dict[int, tuple[object, object]] = {}  # by id: an object and its replacement

    def replaced(self, value: Any) -> Any:
        """Return a value without symbolic numbers. A tuple is rebuilt, and any other container is changed in place."""
        kind = type(value)
        if kind in objects.PLAIN_ATOMS:
            return self._tape.plain(value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if issubclass(kind, torch.Tensor) or self._is_old(value):
            return value
        self._seen[id(value)] = value, value
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            if any(map(operator.is_not, items := list(map(self.replaced, value)), value)):
                self._seen[id(value)] = value, rebuilt(value, items)
        elif kind in (list, dict, collections.OrderedDict):
            for key in range(len(value)) if kind is list else filter(objects.is_plain_key, list(value)):
                self.replace_in(Location(kinds.ITEM if kind is list else kinds.LOOKUP, value, key))
        elif objects.has_only_attributes(kind):
            self.replaced(objects.instance_dict(value))
        return self._seen[id(value)][1]

    def replace_in(self, location: Location) -> None:
        if (new := self.replaced(old := location.get())) is not old:
            location.swap(old, new)
