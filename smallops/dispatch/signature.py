"""Reads back the signature that the entry wrote. A plan is made from it alone, never from the
arguments themselves, so it cannot depend on anything that a later call might not share."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from smallops.dispatch.op import Op
from smallops.dispatch.values import Buffer, NumberArgument, dense_strides
from smallops.native import signature as tags
from smallops.native.plan import FIRST_ARGUMENT
from smallops.native.probe import DTYPE_CODES

_NUMBER_KINDS: dict[int, type] = {tags.BOOL: bool, tags.INT: int, tags.FLOAT: float}
_SEQUENCE_KINDS: dict[int, type] = {tags.TUPLE: tuple, tags.LIST: list}


@dataclass(frozen=True)
class Call:
    """A call of an op, with a `Buffer` for each tensor and a `NumberArgument` for each number.

    In a sizeless call each tensor that has dimensions is given the size 2 in all of them.
    """

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: tuple[Buffer, ...]
    argument_end: int  # the first slot after the arguments
    length: int  # the true number of elements in a sizeless call, else zero


def decode(op: Op, signature: list[int], length: int) -> Call:
    words = iter(signature[tags.HEADER_LENGTH :])
    *_, thread_flags, count, _ = tags.split_tag(signature[tags.HEADER_LENGTH - 1])
    dtypes = {code: dtype for dtype, code in DTYPE_CODES.items()}

    entries: list[tuple[int, ...]] = []  # each tag's fields, then its value or its first item
    total = count
    while len(entries) < total:
        kind, _, flags, size, _ = fields = tags.split_tag(next(words))
        entries.append((*fields, next(words) if flags & tags.BY_VALUE else total))
        total += size if kind in _SEQUENCE_KINDS else 0

    values: list[Any] = []
    for slot, (kind, detail, flags, size, _, value) in enumerate(entries, FIRST_ARGUMENT):
        if kind == tags.TENSOR:
            shape, strides = _read_layout(words, size, sizeless=bool(thread_flags & tags.SIZELESS))
            values.append(
                Buffer(dtypes[detail], shape, strides, slot, 0, bool(flags & tags.INFERENCE), bool(flags & tags.GRAD))
            )
        elif flags & tags.BY_VALUE:
            values.append(
                struct.unpack("d", struct.pack("q", value))[0] if kind == tags.FLOAT else _NUMBER_KINDS[kind](value)
            )
        elif kind in _NUMBER_KINDS:
            values.append(NumberArgument(_NUMBER_KINDS[kind], detail, slot))
        else:
            values.append(op.vocabulary[detail] if kind == tags.WORD else None)
    for index, (kind, _, _, size, _, first) in reversed(list(enumerate(entries))):
        if kind in _SEQUENCE_KINDS:
            values[index] = _SEQUENCE_KINDS[kind](values[first : first + size])

    keywords = [entry[4] for entry in entries[:count]]
    return Call(
        op=op,
        args=tuple(values[: keywords.count(0)]),
        kwargs={str(op.vocabulary[place - 1]): value for place, value in zip(keywords, values, strict=False) if place},
        tensors=tuple(value for value in values if isinstance(value, Buffer)),
        argument_end=FIRST_ARGUMENT + total,
        length=length,
    )


def _read_layout(words: Iterator[int], rank: int, sizeless: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if sizeless:
        return (2,) * rank, dense_strides((2,) * rank)
    pairs = [next(words) for _ in range(2 * rank)]
    return tuple(pairs[::2]), tuple(pairs[1::2])
