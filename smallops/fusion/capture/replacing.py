"""Puts a plain number wherever a recorded call has stored a symbolic one."""

import collections
import contextlib
import gc
import types
from typing import Any

import torch

from smallops.dispatch.trees import rebuilt


def replace_everywhere(old: object, new: object) -> None:
    """No comprehension here may mention `old`. That would put it in a cell, which would be replaced too."""
    for holder in gc.get_referrers(old):
        kind = type(holder)
        if kind is types.CellType:
            holder.cell_contents = new
        elif kind in (tuple, frozenset) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            replace_everywhere(holder, rebuilt(holder, _swapped(holder, old, new)))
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
