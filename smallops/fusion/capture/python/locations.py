"""A place in Python's state that holds one value: a dict's entry, a list's item, a cell or an object's slot."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from smallops.fusion.capture.python import objects
from smallops.fusion.capture.python.guards import ABSENT, Guard, field_offset
from smallops.native.runtime import guards as kinds

Where = tuple[int, int, Hashable]  # the id of a holder, a kind of guard and a key


class Location(NamedTuple):
    kind: int  # of the guard that reads it
    holder: Any
    key: Any

    @property
    def where(self) -> Where:
        return id(self.holder), self.kind, self.key

    def get(self) -> Any:
        kind, holder, key = self
        if kind == kinds.LOOKUP:
            return dict.get(holder, key, ABSENT)
        if kind == kinds.ITEM:
            return list.__getitem__(holder, key) if key < list.__len__(holder) else ABSENT
        return objects.stored_attribute(holder, key)

    def set(self, value: object) -> None:
        if value is ABSENT:
            self.deleter()()
        else:
            self.setter()(value)

    def swap(self, old: object, new: object) -> None:
        """Assign a value unless another thread has changed the old one. No Python runs between the test and that."""
        is_unchanged = map(operator.is_, map(operator.call, [self._getter()]), [old])
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # it has been deleted
            any(map(self.setter(), itertools.compress([new], is_unchanged)))

    def setter(self) -> Callable[[object], object]:
        """It runs none of the holder's Python, as the part of the recorded call that got this far did not."""
        kind, holder, key = self
        if kind in (kinds.LOOKUP, kinds.ITEM):
            return functools.partial(_compiled_base(holder).__setitem__, holder, key)
        return functools.partial(self._member().__set__, holder)

    def deleter(self) -> Callable[[], object]:
        if self.kind == kinds.LOOKUP:
            return functools.partial(_compiled_base(self.holder).pop, self.holder, self.key, None)
        return lambda: self.get() is ABSENT or self._member().__delete__(self.holder)

    def guard(self, value: object, source: str) -> Guard:
        kind, holder, key = self
        if kind == kinds.FIELD:
            return Guard(kind, holder, None, field_offset(key), value, source)
        return Guard(kind, holder, None, key, value, source) if kind == kinds.ITEM else Guard(*self, 0, value, source)

    def _getter(self) -> Callable[[], object]:
        kind, holder, key = self
        if kind == kinds.LOOKUP:
            return functools.partial(dict.get, holder, key, ABSENT)
        return functools.partial(list.__getitem__ if kind == kinds.ITEM else object.__getattribute__, holder, key)

    def _member(self) -> Any:
        return objects.class_attribute(type(self.holder), self.key)


def _compiled_base(container: object) -> Any:
    return next(base for base in (collections.OrderedDict, dict, list) if issubclass(type(container), base))
