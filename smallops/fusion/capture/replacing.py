"""Puts a plain number wherever a recorded call has stored a symbolic one."""

import collections
import contextlib
import functools
import gc
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from smallops.dispatch.trees import rebuilt
from smallops.fusion.capture.python import objects


class Replacer:
    """Goes through the containers and objects that a call has made. That is far quicker than `replace_everywhere`."""

    def __init__(self, is_old: Callable[[object], bool], replace_leaf: Callable[[Any], object]) -> None:
        self._is_old, self._replace_leaf = is_old, replace_leaf
        self._seen: dict[int, tuple[object, object]] = {}  # by id: itself, and what takes its place

    def replaced(self, value: Any) -> Any:
        """A tuple is made again if need be. Anything else that holds others stays the same object."""
        kind = type(value)
        if issubclass(kind, torch.SymInt | torch.SymFloat):
            return self._replace_leaf(value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if kind in objects.PLAIN_ATOMS or issubclass(kind, torch.Tensor) or self._is_old(value):
            return value
        self._seen[id(value)] = value, value
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            if any(map(operator.is_not, items := list(map(self.replaced, value)), value)):
                self._seen[id(value)] = value, rebuilt(value, items)
        elif kind in (list, dict, collections.OrderedDict):
            for key, item in list(enumerate(value) if kind is list else value.items()):
                value[key] = self.replaced(item)
        elif objects.has_only_attributes(kind):
            self.replaced(objects.instance_dict(value))
        return self._seen[id(value)][1]


def replace_everywhere(old: object, new: object) -> None:
    """No comprehension here may mention `old`. That would put it in a cell, which would be replaced too."""
    for holder in gc.get_referrers(old):
        kind = type(holder)
        if kind is types.CellType:
            holder.cell_contents = new
        elif kind in (tuple, frozenset) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            replace_everywhere(holder, rebuilt(holder, _swapped(holder, old, new)))
        elif kind is slice:
            replace_everywhere(holder, slice(*_swapped((holder.start, holder.stop, holder.step), old, new)))
        elif kind is functools.partial and holder.args is old:
            holder.__setstate__((holder.func, new, holder.keywords, holder.__dict__))
        elif kind is types.FunctionType and holder.__defaults__ is old:
            holder.__defaults__ = new
        elif issubclass(kind, set):
            items = _swapped(holder, old, new)
            holder.clear()
            holder.update(items)
        elif issubclass(kind, list | collections.deque):
            _replace_items(holder, list(enumerate(holder)), old, new)
        elif issubclass(kind, dict) and (owner := _class_of_namespace(holder)):
            for name, value in list(holder.items()):
                if value is old:
                    type.__setattr__(owner, name, new)  # or CPython's cache of lookups would point to freed memory
        elif issubclass(kind, dict):
            replace_in_dict(holder, old, new)
        elif not issubclass(kind, torch.SymInt | torch.SymFloat | type):
            replace_in_dict(getattr(holder, "__dict__", {}), old, new)
            for slot in (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values()):
                with contextlib.suppress(AttributeError):  # it is empty
                    if type(slot) is types.MemberDescriptorType and slot.__get__(holder) is old:
                        slot.__set__(holder, new)


def _class_of_namespace(mapping: dict[object, object]) -> type | None:
    holders = gc.get_referrers(mapping) if dict.__contains__(mapping, "__doc__") else []  # as each class's does
    return next((each for each in holders if issubclass(type(each), type)), None)


def _replace_items(holder: Any, items: list[tuple[object, object]], old: object, new: object) -> None:
    for key, item in items:
        if item is old:
            holder[key] = new


def replace_in_dict(holder: dict[object, object], old: object, new: object) -> None:
    _replace_items(holder, list(holder.items()), old, new)
    keys = list(holder)
    if id(old) in map(id, keys):
        for key, swapped in zip(keys, _swapped(keys, old, new), strict=True):  # all of them, to keep their order
            holder[swapped] = holder.pop(key)


def _swapped(items: Any, old: object, new: object) -> list[object]:
    return [new if each is old else each for each in items]
