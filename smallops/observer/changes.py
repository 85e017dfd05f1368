"""What a captured call changes in Python's state. A replay can assign to a location, and append to a list."""

import collections
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from smallops.dispatch.obstacles import Code, SourceLine, UnrecordableError
from smallops.native.runtime import guards as kinds
from smallops.observer.guards import ABSENT, Guard
from smallops.observer.locations import Location, Where


class Change(NamedTuple):
    """Describes a change to Python's state, for the message that is given if no replay can make it.

    Attributes:
        is_ours: Whether the function was seen to write there. If not, it may have been another thread.
        fills_a_cache: Whether a library added an entry, which the next call will find.
    """

    source: str
    line: SourceLine | None = None
    is_ours: bool = False
    fills_a_cache: bool = False


class ChangeError(UnrecordableError):
    """A replay could not make the value that the call stores."""

    def __init__(self, change: Change, reason: str) -> None:
        super().__init__(Code.RESULT, reason)
        self.change = change


class Assignment(NamedTuple):
    location: Location
    before: object
    was_read: bool  # if not, nothing says what the location holds at the start of another call
    change: Change


class Appending(NamedTuple):
    container: Any
    base: Any  # `list` or `deque`, whose own methods bypass those of a subclass
    before: tuple[object, ...]
    items: list[object]
    change: Change

    def is_all(self) -> bool:
        """Return whether appending the items is all that has been done to the container."""
        expected = collections.deque([*self.before, *self.items], getattr(self.container, "maxlen", None))
        found = list(self.base.__iter__(self.container))
        return len(found) == len(expected) and all(map(operator.is_, found, expected))


class Changes:
    """The writes of one call.

    Attributes:
        assignments, appendings: The writes that a replay can make too, in the order of the first write to each.
        rewritten: The ids of the objects that were written to in any other way.
        reinserted: The entries that were deleted and assigned again, which moves them to the end.
    """

    def __init__(self) -> None:
        self.assignments: dict[Where, Assignment] = {}
        self.appendings: dict[int, Appending] = {}
        self.rewritten: set[int] = set()
        self.reinserted: set[Where] = set()
        self._by_holder = collections.defaultdict[int, list[Assignment]](list)
        self._others: dict[Hashable, Change] = {}

    def assign(self, location: Location, before: object, was_read: bool, change: Change) -> None:
        """Note the first assignment to a location."""
        self.assignments[location.where] = assignment = Assignment(location, before, was_read, change)
        self._by_holder[id(location.holder)].append(assignment)

    def assign_again(self, location: Location) -> None:
        if location.kind == kinds.LOOKUP and location.get() is ABSENT:
            self.assignments[location.where] = self.assignments.pop(location.where)
            self.reinserted.add(location.where)

    def assignments_to(self, holder: object) -> list[Assignment]:
        return self._by_holder.get(id(holder), [])

    def append(self, container: Any, items: list[object], change: Change) -> None:
        if id(container) not in self.appendings:
            base: Any = list if issubclass(type(container), list) else collections.deque
            self.appendings[id(container)] = Appending(container, base, tuple(base.__iter__(container)), [], change)
        self.appendings[id(container)].items.extend(items)

    def appended_count(self) -> int:
        return sum(len(each.items) for each in self.appendings.values())

    def note(self, where: Hashable, change: Change, is_certain: bool) -> None:
        """Note which line is to blame if a guard breaks."""
        if is_certain or where not in self._others:
            self._others[where] = change

    def growth(self, container: object) -> int:
        """Return how many items the call has added so far."""
        if appending := self.appendings.get(id(container)):
            return len(appending.items)
        assignments = self.assignments_to(container)
        return sum((each.before is ABSENT) - (each.location.get() is ABSENT) for each in assignments)

    def explains(self, where: Where, guard: Guard) -> bool:
        """Return whether a guard is broken by a write that a replay makes too."""
        subject, kind, key = where
        if kind in (kinds.LENGTH, kinds.CALL) and key is None:  # it is about the container as a whole
            appending = self.appendings.get(subject)
            assignments = self._by_holder.get(subject, [])
            is_assigned_dict = bool(assignments) and issubclass(type(assignments[0].location.holder), dict)
            return subject not in self.rewritten and (appending.is_all() if appending else is_assigned_dict)
        assignment = self._assignment(where, guard)
        return assignment is not None and not assignment.change.fills_a_cache

    def blame(self, where: Where, guard: Guard) -> Change:
        subject, _, key = where
        if assignment := self._assignment(where, guard):
            return assignment.change
        write = next(filter(None, map(self._others.get, ((subject, key), (subject, ABSENT), (0, key)))), None)
        if write is None and subject in self.appendings:
            return self.appendings[subject].change
        is_new = write is not None and write.fills_a_cache and guard.expected is ABSENT and guard.key is not None
        return (write or Change(""))._replace(source=guard.source, fills_a_cache=is_new)

    def locations(self) -> Iterator[Location]:
        """Yield the locations in which the call has stored something, apart from the items of deques."""
        yield from (each.location for each in self.assignments.values())
        for each in self.appendings.values():
            end = list.__len__(each.container) if each.base is list else 0
            yield from (Location(kinds.ITEM, each.container, at) for at in range(max(end - len(each.items), 0), end))

    def undo(self) -> None:
        for appending in self.appendings.values():
            appending.base.clear(appending.container)
            appending.base.extend(appending.container, appending.before)
        for location, before, *_ in self.assignments.values():
            if location.kind != kinds.ITEM or location.get() is not ABSENT:
                location.set(before)

    def _assignment(self, where: Where, guard: Guard) -> Assignment | None:
        is_entry = guard.kind in (kinds.ENTRY, kinds.KEY) and type(guard.key).__hash__ is not None
        return self.assignments.get((where[0], kinds.LOOKUP, guard.key) if is_entry else where)
