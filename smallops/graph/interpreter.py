"""Makes the real tensors and objects that a graph's operands and results stand for."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from smallops.dispatch.sizes import Size, present, varies
from smallops.dispatch.trees import items_in, leaves, rebuilt
from smallops.graph.ir import (
    Constant,
    Container,
    Form,
    Input,
    Root,
    Symbol,
    Variable,
    View,
)
from smallops.graph.references import resolved
from smallops.native.runtime import guards, replay

# A call's *objects* are a tensor or an array for each root, and the `Numbers`, whose key here is the class `Symbol`.
Indices = dict[Root | type[Symbol], int]


def resolver(value: object, indices: Indices) -> Callable[[Sequence[Any]], Any]:
    """Return a function that makes an operand's real value from a call's objects, which lie at the `indices`."""
    if isinstance(value, View) and varies((value.layout, value.start)) and not value.is_whole:
        at = indices.get(value.root)
        form = (*value.layout[1:], value.start)
        constant: Any = value.root.tensor if isinstance(value.root, Constant) else None
        return lambda objects: strided_view(constant if at is None else _tensor(objects[at]), *present(form))
    if type(value) is Size:
        return lambda _: value.now()
    if isinstance(value, View):
        _, shape, strides = value.layout
        start = value.start
        if isinstance(value.root, Constant):
            constant = value.root.tensor.as_strided(shape, strides, start)
            return lambda _: constant
        at = indices[value.root]
        if isinstance(value.root, Input) and value.root.is_array:
            return lambda objects: torch.from_numpy(objects[at]).as_strided(shape, strides, start)
        if value.is_whole:
            return lambda objects: objects[at]
        return lambda objects: strided_view(objects[at], shape, strides, start)
    if isinstance(value, Form):
        return lambda _: value.layout.new_tensor()
    if isinstance(value, Symbol):
        return lambda objects: objects[indices[Symbol]][1][value.place]
    if needs_resolving(value):
        parts = [resolver(item, indices) for item in items_in(value)]
        return lambda objects: rebuilt(value, [part(objects) for part in parts])
    return lambda _: value


def needs_resolving(operands: object) -> bool:
    return any(isinstance(each, View | Form | Symbol | Size) for each in leaves(operands))


def _tensor(root: Any) -> torch.Tensor:
    return root if isinstance(root, torch.Tensor) else torch.from_numpy(root)


def strided_view(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], start: int) -> torch.Tensor:
    """Return a view that begins `start` elements after its base does."""
    return base.as_strided(shape, strides, base.storage_offset() + start)


def store(view: View, root: torch.Tensor, result: torch.Tensor) -> None:
    """Put what torch gave for one of a node's results in the tensor of its root."""
    root.as_strided(result.shape, present(view.layout.strides)).copy_(result)


def maker(container: Container) -> Callable[..., object]:
    """Return a function that builds a container's real object from its items, followed by its attributes."""
    blank = container.blank
    count = len(container.items)
    names = tuple(container.attributes)
    if not names and type(blank) is dict:
        return lambda *items: dict(zip(blank, items))  # noqa: B905 - `strict` takes half as long again
    if not names and not isinstance(blank, type):
        return lambda *items: rebuilt(blank, items)
    kind = blank if isinstance(blank, type) else type(blank)
    new = types.SimpleNamespace if kind is types.SimpleNamespace else functools.partial(object.__new__, kind)
    slots = {name: slot for name in names if type(slot := getattr(kind, name, None)) is types.MemberDescriptorType}

    def make(*values: object) -> object:
        made = new() if kind is blank else rebuilt(blank, values[:count])  # the class's `__init__` must not run
        attributes = dict(zip(names, values[count:], strict=True))
        for name, slot in slots.items():
            slot.__set__(made, attributes.pop(name))
        if attributes:
            object.__getattribute__(made, "__dict__").update(attributes)
        return made

    return make


def with_variables(variables: Sequence[Variable], arguments: Mapping[int, object]) -> dict[int, object]:
    """Return what is in each slot at the start of a call."""
    given = dict(arguments)
    for variable in variables:
        given[variable.slot] = _fetch(variable, given)
    return given


def _fetch(variable: Variable, given: Mapping[int, Any]) -> object:
    """Return a variable's value, or None if it has none. Like the entry, this runs none of the holder's own code."""
    kind = variable.kind
    holder = resolved(variable.holder)
    key = variable.key
    try:
        if kind in (guards.FIELD, guards.ATTRIBUTE):
            return object.__getattribute__(holder, key)
        if kind == replay.TUPLE_ITEM:
            return tuple.__getitem__(given[holder], key)
        return dict.get(holder, key) if kind == guards.LOOKUP else list.__getitem__(holder, key)
    except (AttributeError, ValueError, IndexError, TypeError):
        return None


def find(root: Input, given: Mapping[int, object]) -> Any:
    """Return an input's tensor or array, given what is in each slot."""
    if root.gradient_of:
        return find(root.gradient_of, given).grad
    return given[root.argument] if root.argument else resolved(root.holder)
