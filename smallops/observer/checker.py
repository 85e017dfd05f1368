"""Packs guards for `native.runtime.guards`, which alone decides whether they hold."""

import array
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from smallops.compiler.structs import WORD
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch.signature import BySlot
from smallops.graph.references import Reference
from smallops.native import startup
from smallops.native.abi import raw
from smallops.native.abi.cpython import PyList, PyTuple
from smallops.native.abi.plan import DONE
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import guards as native
from smallops.observer import objects, versions
from smallops.observer.guards import ABSENT, Guard, field_offset, of_array, referent_offset
from smallops.observer.holdings import Holdings
from smallops.observer.table import Table, can_be_followed, can_be_watched
from smallops.torch_internals import DisableTorchFunction

_NEVER = -1
_MAX_FAMILIES = 60  # besides the first, which is that of the words that no argument leads to
_CHANGES = raw.Word(native.CHANGES.address)  # points to the count, as a table's word points to an object
_BY_POSITION = (native.ENTRY, native.KEY)
_OF_A_DICT = (native.LOOKUP, native.CONTAINS, *_BY_POSITION)


class _Word(NamedTuple):
    """The first fields of a `native.Group`."""

    cell: int
    offset: int
    seen: int
    is_version: bool


_ALWAYS = _Word(raw.address_of(_CHANGES), 0, _NEVER, False)


class Checker:
    """Guards in native form, in three phases: those of Python's state, those of the arguments, and those that call.

    Without `holdings`, it keeps every object alive.

    Attributes:
        phases: For each phase, the operands of `native.check`.
    """

    def __init__(self, guards: Iterable[Guard], holdings: Holdings | None = None, has_effects: bool = False) -> None:
        """Pack some guards. Iterating over the checker yields nothing unless the call `has_effects`."""
        listed = list(guards)
        found = _found_by(listed)
        reached = {*map(id, found), *map(id, map(type, found))} if holdings else set[int]()
        fixed = _with_items([*_relied_on_by(listed), *(holdings.fixed.values() if holdings else ())])
        self._fixed = {id(each): each for each in fixed}
        capacity = _capacity(listed, holdings) + 2 * len(found) + len(self._fixed)
        self._table = table = Table(capacity, reached, holdings.owners if holdings else {})
        self._arrays: list[array.array[int]] = []
        self._sources: dict[int, str] = {}  # by the address of a packed guard, or of a word that one fills or expects
        self._subjects = 0  # the word of a weak reference to the latest call's arguments, if any guard needs those
        self._follows = holdings is not None

        is_alive = Guard(native.LENGTH, table.dead)
        table.keep(table.dead)
        of_state = [is_alive, *(each for each in listed if each.kind < native.CALL)]
        calls = [each for guard in listed if guard.kind == native.CALL for each in (is_alive, guard)]
        with DisableTorchFunction():
            self.phases = (
                self._pack(_grouped(of_state)),
                self._pack([[each for each in listed if each.kind > native.CALL]]),
                self._pack([calls]),
            )
        self._referring: list[Guard] = []
        if holdings:
            # No followed object may turn into one of these.
            for item in (*holdings.compared.values(), *filter(_is_known_by_identity, self._fixed.values())):
                table.cell_of(item)
            updated = filter(_may_be_updated, listed) if has_effects else ()
            self._referring = [_referring(each, holdings.refer) for each in updated]
        refresh = functools.partial(_refresh, (table, self._arrays), self.phases[0])
        table.close(holdings.references.values() if holdings else (), refresh)
        if holdings:
            holdings.check(table.held())
        self._fixed.clear()

    def __iter__(self) -> Iterator[Guard]:
        """Yield the guards of what a replay may change, with references in place of their objects."""
        return iter(self._referring)

    def aim_at(self, arguments: BySlot) -> None:
        """Have `first_broken` and the references use a call's own arguments, for as long as the caller keeps those."""
        if self._subjects:
            self._table.replace(self._subjects, weakref.ref(arguments))

    def finds_the_same(self) -> bool:
        """Return whether the guards hold, and for the very objects that they last held for."""
        before = self._table.addresses()
        return self.first_broken() is None and self._table.addresses() == before

    def first_broken(self) -> str | None:
        """Return the source of a guard that does not hold, or None. The guards of the arguments are not checked."""
        if self._table.dead:
            return self._sources.get(self._table.dead_cell(), "an object")
        if _check()(*self.phases[0]) == DONE and _check()(*self.phases[2]) == DONE:
            return None
        return self._sources.get(native.Table(self._table.address).broken) or "which objects are one"

    def _pack(self, groups: list[list[Guard]]) -> tuple[int, int, int]:
        words = list[int]()
        sources = list[str]()
        starts = list[tuple[_Word, int]]()
        families = list[int]()
        for group in filter(None, groups):
            word = self._word_to_watch(group[0]) if group[-1].kind < native.CALL else _ALWAYS
            if not (word is _ALWAYS and starts and starts[-1][0] is _ALWAYS):
                starts.append((word, len(sources)))
                families.append(0)
            for guard in group:
                families[-1] |= self._add(guard, sources, words)
        address = self._array(words)
        size = native.PackedGuard.nbytes
        self._sources.update(zip(itertools.count(address, size), sources))
        fields: list[int] = []
        spans = itertools.pairwise([*starts, (_ALWAYS, len(sources))])
        for ((word, start), (_, end)), used in zip(spans, families, strict=True):
            fields += *word, used, address + start * size, end - start
        return self._table.address, self._array(fields), len(starts)

    def _add(self, guard: Guard, sources: list[str], words: list[int]) -> int:
        """Pack a guard, and return the families of the words that it uses."""
        kind, holder, key, position, expected, source, _ = guard
        table = self._table
        followed = list[object]()
        family = 2 << position % _MAX_FAMILIES if kind == native.SUBJECT else table.family_of(holder) or 1
        if kind == native.SAME_ARGUMENTS:
            fields = 0, key, 0, expected, 0
        elif kind == native.SUBJECT:
            self._subjects = table.keep(holder)
            fields = self._subjects, table.keep(key), 0, *self._found(expected, source, followed, family)
        elif kind == native.CALL:
            position = len(key)
            result = table.keep(expected) if expected is ABSENT else self._found(expected, source)[0]
            is_kept = not can_be_watched(type(expected)) and type(expected) is not dict
            fields = table.keep(holder), self._array(map(self._address, key)), is_kept, result, 0
        elif kind == native.CLASS_ATTRIBUTES:
            members = self._array([self._address(expected[name]) if name in expected else 0 for name in key])
            fields = table.cell_of(holder), table.cell_of(key), 0, members, 0
        else:
            subject = table.cell_of(holder)
            at = self._found(key, source, followed, family) if kind in _BY_POSITION else (table.cell_of(key), 0)
            may_follow = followed if kind < native.CALL else None
            value = (0, 0) if expected is ABSENT else self._found(expected, source, may_follow, family)
            fields = subject, *at, *value
        if kind == native.FIELD and self._follows and objects.is_instance_dict(holder, position):
            kind = native.INSTANCE_DICT
        sources.append(source)
        words += kind, position, *fields, family
        used = table.family_of(holder) | table.family_of(key) | table.family_of(expected)
        for item in followed:
            for each in _guards_of_a_stand_in(item, source):
                used |= self._add(each, sources, words)
        return used

    def _found(
        self, item: object, source: str, followed: list[object] | None = None, family: int = 0
    ) -> tuple[int, int]:
        """Return the addresses of an object's word and, if this adds it to `followed`, of its class's word."""
        table = self._table
        if followed is not None and self._is_to_follow(item):
            table.follow(item, family)
            followed.append(item)
            return table.cell_of(item), table.cell_of(type(item))
        self._sources.setdefault(cell := table.cell_of(item), source)
        return cell, 0

    def _is_to_follow(self, item: object) -> bool:
        return self._follows and not (self._table.has(item) or id(item) in self._fixed) and can_be_followed(item)

    def _word_to_watch(self, guard: Guard) -> _Word:
        table = self._table
        kind, holder, _, position, expected, _, changes_with = guard
        if changes_with:
            return _Word(table.cell_of(changes_with), versions.class_offset(), _NEVER, True)
        if kind == native.LENGTH:
            return _Word(table.cell_of(holder), PyList.fields["length"].offset, position, False)
        if kind == native.FIELD and not (self._is_to_follow(expected) or table.family_of(expected)):
            return _Word(table.cell_of(holder), position, 0 if expected is ABSENT else id(expected), False)
        if kind == native.FIELD and objects.is_instance_dict(holder, position):  # so it is at least a dict
            return _Word(table.cell_of(holder), position, _NEVER, True)
        if kind in _OF_A_DICT and versions.DICTS_HAVE_VERSIONS:
            return _Word(table.cell_of(holder), versions.dict_offset(), _NEVER, True)
        is_counted = kind in _OF_A_DICT and versions.count_changes(holder)
        return _ALWAYS._replace(is_version=True) if is_counted else _ALWAYS

    def _address(self, item: object) -> int:
        """Return the address of an object that is not followed, and have the table watch or keep it."""
        self._table.cell_of(item)
        return id(item)

    def _array(self, words: Iterable[int]) -> int:
        self._arrays.append(made := array.array("q", words))
        return made.buffer_info()[0]


def load() -> None:
    """Load the native check now. Loading lets other threads run, which must not happen amid an update."""
    with contextlib.suppress(CompilerUnavailableError, ProbeError):  # the first use will say so
        _check()


def holds(guard: Guard) -> bool:
    """Return whether a guard holds. It must not be about the arguments."""
    return Checker([guard]).first_broken() is None


def broken_among(guards: list[Guard]) -> list[Guard]:
    """Return the guards that do not hold. None may be about the arguments."""
    if Checker(guards).first_broken() is None:
        return []
    half = len(guards) // 2
    return broken_among(guards[:half]) + broken_among(guards[half:]) if half else guards


def _grouped(guards: list[Guard]) -> list[list[Guard]]:
    """Group the guards that can watch the same word. A group comes after the guard that finds its holder."""
    groups: dict[object, list[Guard]] = {}
    for index, guard in enumerate(guards):
        subject = guard.holder if guard.kind in _OF_A_DICT else guard.changes_with
        groups.setdefault(-index if subject is None else id(subject), []).append(guard)
    return list(groups.values())


def _guards_of_a_stand_in(followed: Any, source: str) -> Iterator[Guard]:
    """Yield the guards that any object must pass to stand in for a followed one, whatever the call has read."""
    if issubclass(type(followed), np.ndarray):
        yield of_array(followed, source, with_elements=False)
    elif issubclass(type(followed), tuple):
        yield Guard(native.LENGTH, followed, None, tuple.__len__(followed), ABSENT, source)
        for index, item in enumerate(tuple.__iter__(followed)):
            yield Guard(native.FIELD, followed, None, PyTuple.fields["items"].offset + index * WORD, item, source)


def _found_by(guards: list[Guard]) -> list[object]:
    """Return the objects that are the program's, since the guards find them in its state or among its arguments."""
    stored = list[object]()
    others = list[object]()
    for kind, _, key, _, expected, _, _ in guards:
        if kind == native.CLASS_ATTRIBUTES:
            others += expected.values()
        elif expected is not ABSENT:
            (others if kind == native.CALL else stored).append(expected)
        if kind in _BY_POSITION:
            stored.append(key)
    return _with_items(stored) + others


def _with_items(items: list[Any]) -> list[Any]:
    """Extend a list with the items of the tuples in it, at any depth, and return it."""
    for item in items:  # it grows meanwhile
        items += tuple.__iter__(item) if issubclass(type(item), tuple) else ()
    return items


def _is_known_by_identity(item: object) -> bool:
    """Return whether a set or `==` could tell an object from a followed one like it."""
    return can_be_followed(item) and not issubclass(type(item), tuple | list | dict | types.CellType)


def _relied_on_by(guards: list[Guard]) -> list[object]:
    """Return the objects that cannot be followed, since the guards need them as they are or after Python has run."""
    found: list[object] = []
    for kind, _, key, _, expected, _, _ in guards:
        if kind == native.CALL:
            found += *key, expected
        elif kind == native.CLASS_ATTRIBUTES:
            found += expected.values()
        elif type(key) is not str and kind in (native.LOOKUP, native.CONTAINS):
            found.append(key)
    return found


def _capacity(guards: list[Guard], holdings: Holdings | None) -> int:
    """Return an upper bound on a table's objects, not counting those that the guards find or rely on."""
    others = len(holdings.references) + len(holdings.compared) + len(holdings.owners) if holdings else 0
    return 8 + 3 * len(guards) + others


def _may_be_updated(guard: Guard) -> bool:
    is_of_a_class = guard.changes_with or (guard.kind == native.FIELD and guard.position == field_offset("__class__"))
    return (guard.kind < native.SUBJECT or guard.kind == native.ARGUMENT_STORED) and not is_of_a_class


def _referring(guard: Guard, refer: Callable[[object], Reference]) -> Guard:
    kind, holder, key, position, expected, source, _ = guard
    return Guard(kind, refer(holder), refer(key), position, None if expected is ABSENT else refer(expected), source)


def _refresh(_: object, phase: tuple[int, int, int], cell: int) -> Any:
    """Return a followed word's object, or None if a guard is broken. The first argument keeps the memory alive."""
    return _fetch()(*phase, cell)


@functools.cache
def _check() -> Any:
    native.REFERENTS.offset = referent_offset()
    return raw.routine_at(startup.load(native.check_without_arguments), 3)


@functools.cache
def _fetch() -> Any:
    return raw.routine_at(startup.load(native.fetch), 4, returns=object)
