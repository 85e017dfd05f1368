"""What a recording relies on, laid out for `native.runtime.guards`, which alone says whether it holds."""

import array
import ctypes
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from smallops.fusion.capture.python.libraries import is_library_namespace
from smallops.native import startup
from smallops.native.abi.cpython import PyList
from smallops.native.abi.plan import DONE
from smallops.native.abi.search import ProbeError, offset_of, word_at
from smallops.native.compiler.structs import WORD
from smallops.native.runtime import guards as native

ABSENT: Any = object()

_Watched = tuple[int, int, bool]
_NEVER = -1
_NOTHING = native.CHANGES.address, _NEVER, False  # for the guards that are looked at each time
_next_entry = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyDict_Next", ctypes.pythonapi)
)


class Guard(NamedTuple):
    """A `PackedGuard`. Its `source` is the expression by which the code came to the value."""

    kind: int
    holder: object = None
    key: Any = None
    position: int = 0
    expected: Any = ABSENT
    source: str = ""
    changes_with: type | None = None  # a class without a change to which it cannot break

    def words(self) -> tuple[int, ...]:
        """They are valid while this guard lives."""
        if self.kind == native.SAME_ARGUMENTS:
            return self.kind, 0, self.key, self.position, self.expected
        expected = 0 if self.expected is ABSENT and self.kind != native.CALL else id(self.expected)
        return self.kind, id(self.holder), id(self.key), self.position, expected

    def holds(self) -> bool:
        """Check a guard that is not about the arguments."""
        return Guards([self]).all_hold()


class Guards:
    """Guards in native form."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        self.has_calls = any(guard.kind == native.CALL for guard in self._guards)
        groups: dict[_Watched, list[Guard]] = {}
        for guard in self._guards:
            groups.setdefault(_word_to_watch(guard), []).append(guard)
        groups[_NOTHING] = groups.pop(_NOTHING, [])  # last, since reading a slot relies on the class's guards
        self._grouped = list(groups.values())
        self._words = array.array("q", [word for group in groups.values() for each in group for word in each.words()])
        self._groups, address = array.array("q"), self._words.buffer_info()[0]
        for watched, group in groups.items():
            self._groups.extend((*watched, address, len(group)))
            address += len(group) * native.PackedGuard.nbytes
        self.location = self._groups.buffer_info()[0], len(groups)  # for `native.runtime.guards.check`

    def __iter__(self) -> Iterator[Guard]:
        return iter(self._guards)

    def all_hold(self) -> bool:
        """None may be about the arguments."""
        return _checker()(*self.location) == DONE

    def broken(self) -> list[Guard]:
        if self.all_hold():
            return []
        suspects = [group for place, group in enumerate(self._grouped) if not self._group_holds(place)]
        return [guard for group in suspects for guard in group if not guard.holds()]

    def _group_holds(self, place: int) -> bool:
        return _checker()(self.location[0] + place * native.Group.nbytes, 1) == DONE


def entries(mapping: dict[object, object]) -> Iterator[tuple[int, object, object]]:
    """Yield each key and value with the position from which CPython's iteration finds it at once."""
    position = ctypes.c_ssize_t(0)
    for key, value in list(dict.items(mapping)):
        yield position.value, key, value
        _next_entry(mapping, ctypes.addressof(position), None, None)


@functools.cache
def field_offset(name: str) -> int:
    """Return where a function keeps an attribute, a cell its contents, or any object its type."""

    def function(_: object = None, *, __: object = None) -> None: ...

    holder: object = types.CellType(object()) if name == "cell_contents" else function
    return offset_of(name, id(getattr(holder, name)), id(holder), type(holder).__basicsize__)


@functools.cache
def _checker() -> Any:
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(startup.load(native.check_without_arguments))


def _word_to_watch(guard: Guard) -> _Watched:
    """Return the first three fields of its `native.runtime.guards.Group`."""
    if guard.changes_with:
        return id(guard.changes_with) + _class_version_offset(), _NEVER, True
    if guard.kind == native.FIELD:
        return id(guard.holder) + guard.position, 0 if guard.expected is ABSENT else id(guard.expected), False
    if guard.kind == native.LENGTH:
        return id(guard.holder) + PyList.fields["length"].offset, guard.position, False
    if guard.kind not in (native.LOOKUP, native.ENTRY, native.KEY):
        return _NOTHING
    if sys.version_info < (3, 12):
        return id(guard.holder) + _dict_version_offset(), _NEVER, True
    # Dicts now have watchers instead. One count serves the namespaces of all libraries, which seldom change.
    if is_library_namespace(guard.holder) and (watcher := _watcher()) is not None:
        ctypes.pythonapi.PyDict_Watch(watcher, ctypes.py_object(guard.holder))
        return native.CHANGES.address, _NEVER, True
    return _NOTHING


@functools.cache
def _watcher() -> int | None:
    native.CHANGES.count += 1
    try:
        return ctypes.pythonapi.PyDict_AddWatcher(ctypes.c_void_p(startup.load(native.count_change)))
    except RuntimeError:  # others have taken all of them
        return None


@functools.cache
def _class_version_offset() -> int:
    """A class gets a new version when an attribute is looked up, and loses it when it or a base changes."""
    kind: Any = type("Probed", (), {"attribute": 0})
    seen = []
    for _ in range(2):
        kind.attribute += 1
        seen.append(_words_of(kind, type.__basicsize__))
        _ = kind.attribute
        seen.append(_words_of(kind, type.__basicsize__))
    versions = zip(*seen, strict=True)
    return _only("a class's version", [not (lost or again) and 0 < old < new for lost, old, again, new in versions])


@functools.cache
def _dict_version_offset() -> int:
    mapping: dict[str, object] = {"key": 0}
    before = _words_of(mapping, dict.__basicsize__)
    mapping["key"] = None
    after = _words_of(mapping, dict.__basicsize__)
    return _only("a dict's version", [new > old for old, new in zip(before, after, strict=True)])


def _words_of(item: object, size: int) -> list[int]:
    return [0, *(word_at(id(item) + offset) for offset in range(WORD, size, WORD))]  # less the reference count


def _only(subject: str, matches: list[bool]) -> int:
    if sum(matches) != 1:
        raise ProbeError(f"{subject} was not found")
    return matches.index(True) * WORD
