"""Nested tuples, lists and dicts. torch's pytree takes several times as long, and looks into other classes too."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch

T = TypeVar("T")
Args: TypeAlias = Sequence[object]
Kwargs: TypeAlias = Mapping[str, object]

_CONTAINERS = (tuple, list, dict)


def leaves(value: object) -> list[object]:
    if not issubclass(type(value), _CONTAINERS):
        return [value]
    found = []
    for item in items_in(value):
        if issubclass(type(item), _CONTAINERS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def tensors_in(value: object) -> list[torch.Tensor]:
    return [each for each in leaves(value) if isinstance(each, torch.Tensor)]


def mapped(function: Callable[[object], object], value: T) -> T:
    """Apply a function to the leaves. A container in which none changes is not rebuilt."""
    if not issubclass(type(value), _CONTAINERS):
        return cast(T, function(value))
    old = items_in(value)
    new = [mapped(function, item) if issubclass(type(item), _CONTAINERS) else function(item) for item in old]
    return value if all(map(operator.is_, old, new)) else rebuilt(value, new)


def items_in(container: Any) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def rebuilt(container: Any, items: Sequence[object]) -> Any:
    """Return a container of the same class with other items. A dict keeps its keys."""
    if isinstance(container, dict):
        return type(container)(zip(container, items, strict=True))
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return an `itemgetter` that gives a sequence even for one position or none."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    start = positions[0] if positions else 0
    return operator.itemgetter(slice(start, start + len(positions)))
