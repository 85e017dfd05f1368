"""What a capture knows of the program's Python state: what the call reads, and what it writes."""

import sys
from collections.abc import Callable, Collection, Hashable, Iterator

import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.graph.ir import Variable
from smallops.native.runtime import guards as kinds
from smallops.native.runtime.replay import TUPLE_ITEM
from smallops.observer import objects
from smallops.observer.changes import Change
from smallops.observer.guards import ABSENT, Guard
from smallops.observer.libraries import user_line
from smallops.observer.locations import Location
from smallops.observer.reads import Reads
from smallops.observer.tape import Tape
from smallops.observer.variables import Variables


class State(Reads):
    """Adds a call's writes to its reads, and decides at the end whether a replay could make them.

    A write that a replay cannot make is guarded as a read of what it replaces. So the call has made no such write if
    all guards still hold at its end, apart from those that its effects explain.

    Attributes:
        repeated_calls: The calls that each replay must repeat, with their arguments, in the order of their last use.
    """

    def __init__(self, arguments: dict[int, object], variables: Variables, tape: Tape) -> None:
        super().__init__(arguments, variables, tape)
        self.repeated_calls: dict[Hashable, tuple[Callable[..., object], tuple[object, ...]]] = {}
        self.warnings: list[str] = []
        self.is_trial = False
        self.write_count = 0
        self._rewrite_count = 0  # of the writes that no replay can make, apart from those to a `.grad`
        self._handed_over: dict[int, object] = {}  # by id, the containers that compiled code might have changed

    def for_survey(self) -> "State":
        """Return a new state that has found the same objects, but has no guards and no variables."""
        tape = Tape()
        other = State({}, Variables(0, None, tape), tape)
        other.found = dict(self.found)
        other.sources = self.sources.copy()
        return other

    # Writes

    def assign(self, location: Location, source: str = "") -> None:
        """Note that a location is about to be assigned or, having been read, deleted."""
        if not self.has(holder := location.holder):
            return
        self.write_count += 1
        where = location.where
        source = source or self.sources.of_item(holder, location.key)
        if where in self.changes.assignments:
            self.changes.assign_again(location)
            return
        taken = self.variables.taken.get(where)
        before = taken.original if taken else location.get()
        was_read = bool(taken) or where in self._guards or id(holder) in self._whole
        fills_a_cache = self.in_library and was_read and before is ABSENT
        change = Change(source, user_line(), is_ours=True, fills_a_cache=fills_a_cache)
        self.changes.assign(location, before, was_read, change)

    def append(self, container: object, items: list[object]) -> None:
        if self.has(container):
            self.changes.append(container, items, Change(self.source(container), user_line(), is_ours=True))

    def write(self, holder: object, key: Hashable = ABSENT, is_certain: bool = True, by_library: bool = False) -> None:
        """Note a write that no replay can make: to a `key` that has just been guarded, or else to any part."""
        if not self.has(holder):
            return
        is_for_good = is_certain and not (by_library or self.in_library or issubclass(type(holder), torch.Tensor))
        if self.is_trial and is_for_good:
            raise UnrecordableError(
                Code.STATE_CHANGE, f"it changes `{self.source(holder)}` in a way that `explain` could not take back"
            )
        self.write_count += 1
        if not is_certain and type(holder) in (dict, list):
            self._handed_over[id(holder)] = holder
        elif not issubclass(type(holder), torch.Tensor) or (is_certain and key != "grad"):
            self._rewrite_count += 1
        change = Change("", user_line(), is_ours=True, fills_a_cache=by_library or self.in_library)
        subject = 0 if issubclass(type(holder), type) else id(holder)  # a write to a class shows in its subclasses too
        self.changes.note((subject, key), change, is_certain)
        if subject in self._whole:
            self.changes.note((subject, ABSENT), change, is_certain)
        if is_certain and key is ABSENT:
            self.changes.rewritten.add(subject)

    def other_changes(self) -> object:
        """Return what stays equal while the call changes only `.grad`s and the values in its assigned locations.

        It is None if code may read some other change that the call has made.
        """
        changes = self.changes
        is_read = not self._measured.isdisjoint(changes.appendings) or not self._whole.isdisjoint(changes.appendings)
        if is_read or changes.rewritten or changes.reinserted or self.memories.have_changed():
            return None
        contents = [list(map(id, objects.items_of(each))) for each in self._handed_over.values()]
        return self._rewrite_count, len(self.warnings), len(changes.assignments), contents

    def import_module(self, name: str) -> None:
        if self.entry(self.find(sys.modules, "sys.modules"), name, name) is ABSENT:
            self.write(sys.modules, name, by_library=True)

    def repeat(self, key: Hashable, touch: Callable[..., object], *args: object) -> None:
        """Have each replay make a call, such as one that marks a cache's entry as the most recently used."""
        self.repeated_calls.pop(key, None)
        self.repeated_calls[key] = touch, args

    def warn(self, message: str, give: Callable[[], object]) -> None:
        """Have each replay give a warning."""
        self.warnings.append(message)
        self.repeat(len(self.warnings), give)

    # Afterwards

    def finish(self) -> None:
        """Complete the guards. The thread must be back in the caller's modes."""
        for function, args, source in self._outside_queries.values():
            self._guards[id(function), kinds.CALL, args] = Guard(kinds.CALL, function, args, 0, function(*args), source)
        # A replay cannot make all the writes to a rewritten object, so that must end as it began.
        changes = self.changes
        for where, (location, before, _, change) in list(changes.assignments.items()):
            if id(location.holder) in changes.rewritten:
                self._guards.setdefault(where, location.guard(before, change.source))
                changes.note((id(location.holder), location.key), changes.assignments.pop(where).change, True)
        for subject in changes.rewritten.intersection(changes.appendings):
            changes.note((subject, ABSENT), changes.appendings.pop(subject).change, False)
        self._make_logs_variables()

    @property
    def guard_count(self) -> int:
        return len(self._guards)

    def guards(self) -> list[Guard]:
        """Return the guards of Python's state, without those of the arguments."""
        return list(self._guards.values())

    def _make_logs_variables(self) -> None:
        """Make a variable of each *log*, a list that is only appended to. A program may start a new one at times."""
        subjects = {subject for subject, _, _ in self._guards} | self.changes.rewritten | self._known_by_identity
        logs = {key for key, each in self.changes.appendings.items() if type(each.container) is list} - subjects
        for where, guard in list(self._guards.items()) if logs else ():
            _, kind, key = where
            is_location = kind in (kinds.LOOKUP, kinds.ATTRIBUTE) or (kind, key) == (kinds.FIELD, "cell_contents")
            if is_location and id(log := guard.expected) in logs and not self.slots.of(log):
                del self._guards[where], self.found[id(log)]
                self._make_variable(Location(kind, guard.holder, key), log, guard.source)

    def keep_containers_apart(self, arguments: dict[int, object], are_changed: bool) -> None:
        """Guard that a list or a dict in a slot is not another that the call reads, if either is changed."""
        logs = {slot: each for slot, each in self.variables.objects.items() if type(each) is list}
        written = {*self.changes.appendings, *(subject for subject, _, _ in self.changes.assignments)}
        for slot, item in (arguments | logs).items():
            for key, other in self.found.items():
                if type(other) is type(item) and other is not item and (key in written or are_changed or slot in logs):
                    self.slots.keep_out_of(slot, other)
            for other_slot in logs.keys() - {slot}:
                self.slots.keep_apart(slot, other_slot)

    def keep_tensors_apart(self, tensors: Collection[torch.Tensor]) -> None:
        """Guard that no argument among some tensors is one of the others."""
        for argument in filter(self.is_argument, tensors):
            for other in tensors:
                self.guard_identity(other, beside=argument)

    def listed_variables(self) -> tuple[Variable, ...]:
        """Return the variables as a graph has them, with references in place of their holders."""
        listed = self.variables.listed
        for each in listed:
            self.holdings.keep(each.key)
        return tuple(
            each if each.kind == TUPLE_ITEM else each._replace(holder=self.holdings.refer(each.holder))
            for each in listed
        )

    def argument_guards(self) -> list[Guard]:
        return self.slots.guards(self.found, self.source)

    def guarded_sources(self) -> frozenset[str]:
        return frozenset(guard.source for guard in self._guards.values())

    def change(self, broken: list[Guard]) -> Change | None:
        """Return the most telling of the changes that a replay could not make, given the guards that are broken."""
        changes = []
        addresses = set(map(id, broken))
        for where, guard in self._guards.items() if broken else ():
            if id(guard) in addresses and not self.changes.explains(where, guard):
                changes.append(self.changes.blame(where, guard))
        for where, (location, original, given, source) in self.variables.taken.items():
            if where not in self.changes.assignments and location.get() is not given:
                changes.append(self.changes.blame(where, location.guard(original, source)))
        return max(changes, key=lambda each: (each.is_ours, not each.fills_a_cache), default=None)

    def assigned(self) -> Iterator[tuple[Location, object, Change]]:
        """Yield each location that a replay must assign to, with its value."""
        for where, (location, before, was_read, change) in self.changes.assignments.items():
            taken = self.variables.taken.get(where)
            value = location.get()
            if where in self.changes.reinserted or not (was_read and value is (taken.given if taken else before)):
                yield location, value, change
