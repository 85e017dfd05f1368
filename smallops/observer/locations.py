"""A location in Python's state, which holds one value: a dict's entry, a list's item, a cell or an object's slot."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

from smallops.native.runtime import guards as kinds
from smallops.observer import objects
from smallops.observer.guards import ABSENT, Guard, field_offset

Method = tuple[Callable[..., object], tuple[object, ...]]  # a function to call with the holder, and further arguments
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
            function, operands = self.deleter()
            function(self.holder, *operands)
        else:
            function, operands = self.setter()
            function(self.holder, *operands, value)

    def swap(self, old: object, new: object) -> None:
        """Assign `new` if `old` is still there. No Python runs between the test and the write, so that is atomic."""
        function, operands = self.setter()
        is_unchanged = map(operator.is_, map(operator.call, [self._getter()]), [old])
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # it has been deleted
            any(map(functools.partial(function, self.holder, *operands), itertools.compress([new], is_unchanged)))

    def setter(self) -> Method:
        """Return the compiled method that assigns here. Any override in Python ran, observed, during the capture."""
        if self.kind in (kinds.LOOKUP, kinds.ITEM):
            return _compiled_base(self.holder).__setitem__, (self.key,)
        return cast(Any, objects.class_attribute(type(self.holder), self.key)).__set__, ()

    def deleter(self) -> Method:
        if self.kind == kinds.LOOKUP:
            return _compiled_base(self.holder).pop, (self.key, None)
        return _delete_slot, (self.key,)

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


def _delete_slot(holder: object, name: str) -> None:
    if objects.stored_attribute(holder, name) is not ABSENT:
        cast(Any, objects.class_attribute(type(holder), name)).__delete__(holder)


def _compiled_base(container: object) -> Any:
    return next(base for base in (collections.OrderedDict, dict, list) if issubclass(type(container), base))
