"""The record of one guard, and helpers that find the offsets and positions which guards look at."""

import array
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from smallops.compiler.structs import WORD
from smallops.native.abi import python_api, raw
from smallops.native.abi.search import offset_of, word_at
from smallops.native.runtime import guards as kinds

ABSENT: Any = object()


class Guard(NamedTuple):
    """One condition under which a recording holds. `native.runtime.guards` says what the fields mean for each kind.

    Its `source` is the expression by which the code came to the value.
    """

    kind: int
    holder: Any = None
    key: Any = None
    position: int = 0
    expected: Any = ABSENT
    source: str = ""
    changes_with: type | None = None  # if given, the guard can break only when this class changes


def entries(mapping: dict[object, object]) -> Iterator[tuple[int, object, object]]:
    """Yield each key and value with the position from which CPython's iteration finds it at once."""
    position = raw.Word(0)
    for key, value in list(dict.items(mapping)):
        yield position.value, key, value
        python_api.next_dict_entry(mapping, raw.address_of(position), None, None)


def of_array(item: Any, source: str, with_elements: bool) -> Guard:
    """Return a guard of all that NumPy knows of an array, except for its address."""
    view = np.ndarray.view(item, np.ndarray)
    dtype = vars(np.ndarray)["dtype"].__get__(item)
    flags = vars(np.ndarray)["flags"].__get__(item).num
    words = flags, view.ndim, view.itemsize, view.size * with_elements, *view.shape, *view.strides
    image = array.array("q", words).tobytes() + (view.tobytes() if with_elements else b"")
    return Guard(kinds.ARRAY, item, dtype, 0, image, source)


def offsets_of(part: object, wrapper: object) -> list[int]:
    """Return where a compiled object has pointers to another."""
    offsets = range(object.__basicsize__, type(wrapper).__basicsize__, WORD)
    return [each for each in offsets if word_at(id(wrapper) + each) == id(part)]


def missing_accessors(member: property) -> list[int]:
    """Return where a property has no getter, setter or deleter."""
    complete = property(len, len, len, "")  # type: ignore[arg-type]
    return [each for each in offsets_of(len, complete) if not word_at(id(member) + each)]


@functools.cache
def referent_offset() -> int:
    """Return where a weak reference keeps its object, or None once that is dead."""
    reference = weakref.ref(Guard)
    return offset_of("a referent", id(Guard), id(reference), type(reference).__basicsize__)


@functools.cache
def field_offset(name: str) -> int:
    """Return where a function keeps an attribute, a cell its contents, or any object its type."""

    def function(_: object = None, *, __: object = None) -> None: ...

    holder: object = types.CellType(object()) if name == "cell_contents" else function
    return offset_of(name, id(getattr(holder, name)), id(holder), type(holder).__basicsize__)
