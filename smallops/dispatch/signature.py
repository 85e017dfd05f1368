"""Reads back the signature that the entry wrote.

A plan is made from the signature alone, so it cannot depend on anything that a later call might not share.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from smallops.dispatch.op import Op
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.values import Buffer, GeneratorArgument, NumberArgument, dense_strides, ndarray
from smallops.native.abi import tags
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.abi.tags import Tag

NUMBER_TYPES: dict[int, type] = {
    tags.BOOL: bool,
    tags.INT: int,
    tags.FLOAT: float,
    tags.NUMPY_INT64: np.int64,
    tags.NUMPY_FLOAT32: np.float32,
    tags.NUMPY_FLOAT64: np.float64,
}
_SEQUENCES: dict[int, Callable[[list[object]], object]] = {
    tags.TUPLE: tuple,
    tags.LIST: list,
    tags.SLICE: lambda items: slice(*items),
}


@dataclass(frozen=True)
class Call:
    """A call of an op, with a `Buffer` for each tensor and a `NumberArgument` for each number.

    In a shape-polymorphic call each tensor that has dimensions is given the size 2 in all of them.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, object]
    tensors: tuple[Buffer, ...]
    argument_end: int  # the first slot after the arguments
    length: int  # the true number of elements in a shape-polymorphic call, else zero

    @property
    def inputs_by_keyword(self) -> dict[str, object]:
        """The keywords, less a tensor given as `out=`. Some of torch's overloads refuse even `out=None`."""
        return {name: value for name, value in self.kwargs.items() if name != "out" or value is None}

    @property
    def written(self) -> object:
        """The argument that gets the result, if any: `out=`, or the first argument of an in-place form."""
        return self.args[0] if self.op.functional else self.kwargs.get("out")


def read_tags(words: Iterator[int]) -> list[tuple[Tag, list[int], int]]:
    """Return for each argument slot its tag, its payload, and for a container the index of its first item."""
    total = Tag.unpack(_take(words, tags.HEADER_LENGTH)[-1]).size
    entries: list[tuple[Tag, list[int], int]] = []
    while len(entries) < total:
        tag = Tag.unpack(next(words))
        entries.append((tag, _take(words, tag.payload), total))
        total += tag.size if tag.kind in tags.CONTAINERS else 0
    return entries


def layout_indices(signature: list[int]) -> dict[int, range]:
    """Return by slot the indices of each tensor's alternating sizes and strides, in a signature for one shape."""
    entries = read_tags(iter(signature))
    indices = {}
    start = tags.HEADER_LENGTH + sum(1 + tag.payload for tag, _, _ in entries)
    for slot, (tag, _, _) in enumerate(entries, FIRST_ARGUMENT):
        if tag.kind == tags.TENSOR:
            indices[slot] = range(start, start := start + 2 * tag.size)
    return indices


def decode(op: Op, signature: list[int], length: int) -> Call:
    words = iter(signature)
    count = Tag.unpack(signature[tags.HEADER_LENGTH - 1]).size
    entries = read_tags(words)
    values = [
        _value(op, tag, _layout(tag, words, polymorphic=length > 0) if tag.kind == tags.TENSOR else payload, slot)
        for slot, (tag, payload, _) in enumerate(entries, FIRST_ARGUMENT)
    ]
    for index, (tag, _, first) in reversed(list(enumerate(entries))):
        if tag.kind in _SEQUENCES:
            values[index] = _SEQUENCES[tag.kind](values[first : first + tag.size])

    keywords = [tag.keyword for tag, _, _ in entries[:count]]
    return Call(
        op=op,
        args=tuple(values[: keywords.count(0)]),
        kwargs={str(op.vocabulary[word - 1]): value for word, value in zip(keywords, values, strict=False) if word},
        tensors=tuple(value for value in values if isinstance(value, Buffer)),
        argument_end=FIRST_ARGUMENT + len(entries),
        length=length,
    )


class BySlot(dict[int, Any]):
    """A call's arguments by slot. Unlike a plain dict, it can have a weak reference."""


def by_slot(args: Args, kwargs: Kwargs) -> BySlot:
    """Return the object that the entry puts in each slot, for a call of an op."""
    objects = [*args, *kwargs.values()]
    for item in objects:  # it grows meanwhile
        if isinstance(item, tuple | list | slice):
            objects += (item.start, item.stop, item.step) if isinstance(item, slice) else item
    return BySlot(enumerate(objects, FIRST_ARGUMENT))


def _take(words: Iterator[int], count: int) -> list[int]:
    return [next(words) for _ in range(count)]


def _layout(tag: Tag, words: Iterator[int], polymorphic: bool) -> list[int]:
    if polymorphic:
        return [word for stride in dense_strides((2,) * tag.size) for word in (2, stride)]
    return _take(words, 2 * tag.size)


def _value(op: Op, tag: Tag, payload: list[int], slot: int) -> object:
    if tag.kind in (tags.TENSOR, tags.ARRAY):
        [dtype] = (dtype for dtype, code in DTYPE_CODES.items() if code == tag.detail)
        state = (bool(tag.flags & flag) for flag in (tags.INFERENCE, tags.GRAD, tags.READ_ONLY))
        make, unit = (Buffer, 1) if tag.kind == tags.TENSOR else (ndarray, dtype.itemsize)
        return make(dtype, tuple(payload[::2]), tuple(stride // unit for stride in payload[1::2]), slot, 0, *state)
    if tag.kind in NUMBER_TYPES:
        number = NumberArgument(NUMBER_TYPES[tag.kind], tag.detail, slot)
        if not payload:
            return number
        return number.kind(struct.unpack("d" if number.is_float else "q", struct.pack("q", *payload))[0])
    if tag.kind == tags.GENERATOR:
        return GeneratorArgument(slot)
    return op.vocabulary[tag.detail] if tag.kind == tags.WORD else None
