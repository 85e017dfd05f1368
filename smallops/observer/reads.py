"""The objects that a capture finds in the program's state, and a guard for each read of them."""

import collections
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.signature import BySlot
from smallops.native.runtime import guards as kinds
from smallops.observer import objects
from smallops.observer.changes import Changes
from smallops.observer.checker import holds
from smallops.observer.guards import (
    ABSENT,
    Guard,
    entries,
    field_offset,
    missing_accessors,
    of_array,
    offsets_of,
    referent_offset,
)
from smallops.observer.holdings import Holdings
from smallops.observer.locations import Location, Where
from smallops.observer.memories import Memories
from smallops.observer.slot_guards import SlotGuards
from smallops.observer.sources import Sources
from smallops.observer.tape import KINDS, Tape
from smallops.observer.variables import MAX_ARRAY_BYTES, Variables

MAX_GUARDS = 20_000

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_SPECIAL_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("lt", "le", "eq", "ne", "gt", "ge", "hash", "bool", "neg", "pos", "abs", "invert")),
    *(f"__{name}__" for name in ("len", "iter", "next", "reversed", "contains", "getitem", "missing", "call")),
    *(f"__{name}__" for name in ("int", "float", "complex", "index", "round", "floor", "ceil", "trunc")),
    *(f"__{name}__" for name in ("str", "repr", "format", "array", "torch_function", "instancecheck")),
)
_IS_SPECIAL = frozenset(_SPECIAL_METHODS)


class Reads:
    """The part of `State` that guards what a call reads.

    An object is *found* once a guarded read gives it. Any other was made by the call, or is held by a variable.

    Attributes:
        found: The found objects, by id. Classes and modules count as found without being here.
        without_variables: The ids of the dicts whose entries must not become variables: those that may be a class's,
            and those that are read before the observer hears of it.
        in_library: Whether the instruction that is being observed is a library's.
        may_rely_on_an_address: Whether the program has given compiled code an object whose address might matter.
    """

    def __init__(self, arguments: dict[int, object], variables: Variables, tape: Tape) -> None:
        """`arguments` holds, by slot, the tensors, arrays and containers for which a later call will have others."""
        self.found: dict[int, object] = {}
        self.may_rely_on_an_address = False
        self.in_library = False
        self.variables = variables
        self.changes = Changes()
        self.tape = tape
        self.slots = SlotGuards(arguments)
        self.sources = Sources()
        self._guards: dict[Where, Guard] = {}
        self._outside_queries: dict[Hashable, tuple[Callable[..., object], tuple[object, ...], str]] = {}
        self._known_by_identity: set[int] = set()  # ids of objects reached twice, or compared with another
        self._whole: set[int] = set()  # ids of objects whose contents are all guarded
        self._measured: set[int] = set()  # ids of objects whose length is guarded
        self._typed: set[int] = set()  # ids of objects whose type is guarded
        self._classes: set[int] = set()  # ids of classes whose special methods are guarded
        self.without_variables: set[int] = set()
        self.memories = Memories()
        self.holdings = Holdings(self.sources.of)

    # Finding objects

    def find(self, item: object, source: str, until_named: bool = False, owner: object = None) -> Any:
        """Note an object that the call comes to by a way that has no guard of its own, and return it.

        With `until_named`, the source is used only until the object is seen as some function's parameter.
        An `owner` is an object that has it as a part, for life.
        """
        if type(item) not in objects.PLAIN_ATOMS:
            self.holdings.fixed[id(item)] = item
            if until_named and id(item) not in self.found:
                self.sources.await_name(item)
        return self._reach(item, source, owner)

    def expect(self, item: object, source: str) -> None:
        """Give a source to an object that a guard is about to find, until it is seen as some function's parameter."""
        if type(item) not in objects.PLAIN_ATOMS and id(item) not in self.found:
            self.sources.await_name(item)
            self.sources.put(item, source)

    def find_argument(self, slot: int, arguments: BySlot) -> None:
        """Note an object that is an argument. If it has nothing but attributes, a replay accepts another like it."""
        item = arguments[slot]
        if id(item) in self.found or not objects.has_only_attributes(type(item)):
            self.find(item, "an argument", until_named=True, owner=arguments)
            return
        self._add(item, slot, Guard(kinds.SUBJECT, weakref.ref(arguments), slot, slot, item, "an argument"))
        self.sources.await_name(item)

    def note_exposed_address(self) -> None:
        """Note that compiled code has an object whose address it might use. A library would not let that show."""
        self.may_rely_on_an_address |= not self.in_library

    def rely_on_address(self, item: object) -> None:
        """Note that compiled code has an object, and might hash or print it by its address."""
        if id(item) in self.found and objects.has_only_attributes(type(item)):
            self.holdings.fixed[id(item)] = item

    def _reach(self, item: object, source: str, owner: object = None) -> Any:
        if type(item) in objects.PLAIN_ATOMS or item is ABSENT:
            return item
        if owner is not None:
            self.holdings.owners.setdefault(id(item), owner)
        if id(item) in self.found:
            if type(item) is list:
                self._known_by_identity.add(id(item))
            return item
        self.found[id(item)] = item
        self.sources.put_unless_awaited(item, source)
        if issubclass(type(item), tuple | frozenset):
            reach = self._reach if issubclass(type(item), tuple) else self.find  # a tuple's items can have guards
            for index, each in enumerate(objects.items_of(item)):
                reach(each, f"{source}[{index}]", owner=item)
        for part in objects.parts(item):
            if type(item) is types.MappingProxyType:
                self.without_variables.add(id(part))
            self.guard_part(item, part, source)
        for offset in missing_accessors(item) if type(item) is property else ():
            self._add(item, offset, Guard(kinds.FIELD, item, None, offset, ABSENT, source))
        return item

    def guard_part(self, wrapper: object, part: object, source: str) -> None:
        """Guard the fields in which a compiled object holds another."""
        self.expect(part, source)
        for offset in offsets_of(part, wrapper):
            self._add(wrapper, offset, Guard(kinds.FIELD, wrapper, None, offset, part, source))

    def class_dict(self, kind: type) -> dict[str, object]:
        self.without_variables.add(id(members := objects.class_dict(kind)))
        return self.find(members, f"{self.source(kind)}.__dict__", owner=kind)

    def referring(self, value: object) -> object:
        """Return a reference if a value is one of the program's objects, or else the value."""
        return self.holdings.refer(value) if self.has(value) else value

    def has(self, item: object) -> bool:
        return id(item) in self.found or issubclass(type(item), type | types.ModuleType)

    def source(self, item: object) -> str:
        return self.sources.of(item)

    def is_argument(self, item: object) -> bool:
        """Return whether an object is a tensor that comes in a slot, as an argument or as a variable."""
        return issubclass(type(item), torch.Tensor) and bool(self.slots.of(item))

    def rely_on_identity(self, item: object) -> None:
        """Rely on an object's identity, even if it is a variable or might become one."""
        self._known_by_identity.add(id(item))
        if self.slots.of(item) in self.variables.objects:
            self.find(item, self.source(item))
        if id(item) in self.found:
            self.holdings.compared[id(item)] = item

    def is_changing_array(self, item: object) -> bool:
        return id(item) in self.tape.arrays

    def is_found_variable(self, item: object) -> bool:
        """Return whether a variable's object has been found too, so that a replay will have that very one."""
        return id(item) in self.found and self.slots.of(item) in self.variables.objects

    # Reads. Each returns what is there, or `ABSENT`.

    def type_of(self, item: object) -> type:
        kind = type(item)
        self.tape.pin_type(item)
        if self.is_argument(item):
            self.slots.guard_type(item)
        if id(item) not in self._typed and self.has(item):
            self._typed.add(id(item))
            if objects.can_change(kind):
                self.field(item, "__class__", f"type({self.source(item)})")
        return kind

    def field(self, holder: object, name: str, source: str) -> object:
        value = objects.stored_attribute(holder, name) if name != "__class__" else type(holder)
        expected = ABSENT if value is None else value
        self._add(holder, name, Guard(kinds.FIELD, holder, None, field_offset(name), expected, source))
        return value

    def read(self, location: Location, source: str, among_others: bool = False) -> object:
        value = location.get()
        where = location.where
        if where in self._guards or where in self.changes.assignments or where in self.variables.taken:
            return value
        if not self._is_variable(location, value, source, among_others):
            self._add(location.holder, location.key, location.guard(value, source))
            return value
        self._make_variable(location, value, source)
        return location.get()

    def _is_variable(self, location: Location, value: object, source: str, among_others: bool) -> bool:
        is_fixed = id(value) in self.found or id(location.holder) in self.without_variables
        return not is_fixed and self.variables.wants(location, value, source, among_others)

    def _make_variable(self, location: Location, value: object, source: str) -> None:
        for variable in self.variables.take(location, value, source):
            if type(item := self.variables.objects[variable.slot]) not in KINDS:
                self.slots.add(variable.slot, item)
                self.sources.put_if_new(item, variable.name)

    def class_attribute(self, kind: type, name: str) -> Any:
        value = objects.class_attribute(kind, name)
        if objects.can_change(kind) and (id(kind), kinds.CLASS_ATTRIBUTE, name) not in self._guards:
            source = f"{self.source(kind)}.{name}"
            self._add(kind, name, Guard(kinds.CLASS_ATTRIBUTE, kind, name, 0, value, source, kind))
        return value

    def special_method(self, item: object, name: str) -> Any:
        return self.class_attribute(self.type_of(item), name)

    def special_methods(self, item: object) -> None:
        """Guard all that the interpreter or compiled code may look for in an object's class."""
        kind = self.type_of(item)
        if id(kind) not in self._classes and objects.can_change(kind):
            self._classes.add(id(kind))
            self.stored_attribute(kind, "__mro__")
            namespaces = map(objects.class_dict, reversed(objects.bases(kind)))
            methods = {name: each[name] for each in namespaces for name in _IS_SPECIAL.intersection(each)}
            source = f"a special method of {self.source(kind)}"
            self._add(kind, None, Guard(kinds.CLASS_ATTRIBUTES, kind, _SPECIAL_METHODS, 0, methods, source, kind))
            for name, method in methods.items():
                if type(method) is not types.WrapperDescriptorType:
                    self.find(method, f"{self.source(kind)}.{name}")

    def stored_attribute(self, holder: Any, name: str) -> Any:
        """Guard an attribute that C code stores. One that is made afresh at each read needs no guard of its own."""
        if type(holder) is types.CellType:
            return self.read(Location(kinds.FIELD, holder, "cell_contents"), self.source(holder))
        if objects.is_slot(objects.class_attribute(type(holder), name)):
            return self.read(Location(kinds.ATTRIBUTE, holder, name), f"{self.source(holder)}.{name}")
        value = objects.stored_attribute(holder, name)
        changes_with = holder if name == "__mro__" else None
        guard = Guard(kinds.ATTRIBUTE, holder, name, 0, value, f"{self.source(holder)}.{name}", changes_with)
        if (id(holder), guard.kind, name) not in self._guards and holds(guard):
            self._add(holder, name, guard)
        return value

    def referent(self, reference: weakref.ref[Any]) -> None:
        source = f"{self.source(reference)}()"
        target = weakref.ref.__call__(reference)
        self._add(reference, "()", Guard(kinds.FIELD, reference, None, referent_offset(), target, source))

    def instance_dict(self, holder: object) -> dict[object, object] | None:
        attributes = objects.instance_dict(holder)
        if attributes is not None and (id(holder), kinds.FIELD, "__dict__") not in self._guards and self.has(holder):
            source = f"{self.source(holder)}.__dict__"
            if issubclass(type(holder), types.ModuleType):  # a module keeps its dict for life
                return self.find(attributes, source, owner=holder)
            offset = objects.instance_dict_offset(holder)
            self._add(holder, "__dict__", Guard(kinds.FIELD, holder, None, offset, attributes, source))
        return attributes

    def query(self, tensor: torch.Tensor, function: Callable[[torch.Tensor], bool], source: str) -> None:
        """Guard what a native function says of a tensor."""
        if self.is_argument(tensor):
            self.slots.guard_query(tensor, function, source)
        else:
            self._add(tensor, source, Guard(kinds.QUERY, tensor, function, 0, function(tensor), source))

    def ask(self, holder: object, function: Callable[[Any], object], source: str) -> Any:
        """Guard what a function that runs no Python finds in an object."""
        found = function(holder)
        self._add(holder, None, Guard(kinds.QUERY, holder, function, 0, found, source))
        return found

    def guard_identity(self, item: object, beside: object = ABSENT) -> None:
        """Guard whether a found object is also an argument: any argument, or just the one given as `beside`."""
        if beside is ABSENT or type(beside) not in objects.PLAIN_ATOMS:
            self.rely_on_identity(item)
        if id(item) in self.found and issubclass(type(item), (torch.Tensor, np.ndarray, list, dict, tuple)):
            self.slots.keep_from(item, beside)

    def entry(self, mapping: dict[Any, object], key: object, source: str = "") -> object:
        if type(key) is not str and not objects.is_plain_key(key):
            self.contents(mapping)
            return ABSENT
        if id(mapping) in self.found and not self.guards_entry(mapping, key):
            return self.read(Location(kinds.LOOKUP, mapping, key), source or self.sources.of_item(mapping, key))
        return dict.get(mapping, key, ABSENT)

    def guards_entry(self, mapping: dict[Any, object], key: Hashable) -> bool:
        """Return whether an entry has been read or assigned."""
        where = id(mapping), kinds.LOOKUP, key
        is_known = where in self._guards or where in self.changes.assignments or where in self.variables.taken
        return is_known or id(mapping) in self._whole

    def global_name(self, namespace: dict[str, object], name: str) -> object:
        if (id(namespace), kinds.LOOKUP, name) in self._guards:
            return namespace.get(name, ABSENT)
        return self.entry(self.find(namespace, "globals()"), name, name)

    def list_item(self, items: list[object], index: int, among_others: bool = False) -> None:
        length = list.__len__(items)
        before = length - self.changes.growth(items)
        if not 0 <= index < before:
            self.length(items)
        is_old_item = -length <= index < length and index % length < before
        if is_old_item and id(items) in self.found and id(items) not in self._whole:
            index %= length
            self.read(Location(kinds.ITEM, items, index), self.sources.of_item(items, index), among_others)

    def length(self, container: Any) -> None:
        for location, before, was_read, change in self.changes.assignments_to(container):
            if location.kind == kinds.LOOKUP and not was_read:  # it now matters whether that assignment added an entry
                kind = kinds.LOOKUP if before is ABSENT else kinds.CONTAINS
                self._add(container, location.key, Guard(kind, container, location.key, source=change.source))
        if id(container) in self.found and id(container) not in self._measured:
            self._measured.add(id(container))
            size = objects.length_of(container) - self.changes.growth(container)
            source = self.sources.of_contents(container)
            self._add(container, None, Guard(kinds.LENGTH, container, None, size, ABSENT, source))

    def result(
        self,
        subject: object,
        function: Callable[..., object],
        args: tuple[object, ...],
        source: str,
        key: Hashable = None,
    ) -> Any:
        """Guard the result of a function that tells something of `subject`. It must have no effects, and not raise."""
        if (id(subject), kinds.CALL, key) not in self._guards:
            self._add(subject, key, Guard(kinds.CALL, function, args, 0, function(*args), source))
        return self._guards[id(subject), kinds.CALL, key].expected

    def result_outside(self, function: Callable[..., object], args: tuple[object, ...], source: str) -> None:
        """Guard a setting as the caller has it, outside whatever `with` blocks the call is now in."""
        self._outside_queries[function, args] = function, args, source

    def contents(self, item: object) -> None:
        """Guard all that an object holds besides its attributes, but not what those things hold in turn."""
        kind = type(item)
        if issubclass(kind, objects.DICT_VIEWS):
            self.contents(*objects.parts(item))
        if self.is_changing_array(item):
            raise UnrecordableError(
                Code.NUMPY, "it uses a NumPy array that changes, in a way that a recording cannot follow"
            )
        if id(item) not in self.found or id(item) in self._whole or issubclass(kind, torch.Tensor):
            return
        if issubclass(kind, (dict, *objects.SEQUENCES)):
            self._guard_container(item)
        elif issubclass(kind, Iterator) and kind not in objects.PROXIES:
            raise UnrecordableError(Code.HIDDEN_STATE, f"it uses the iterator `{self.source(item)}`")
        elif objects.hides_state(kind):
            self._guard_memory(item)
        else:
            return
        self._whole.add(id(item))

    def _add(self, subject: object, key: Hashable, guard: Guard) -> None:
        if self.tape.is_symbolic(guard.expected):
            self.tape.pin(guard.expected)  # it was reached other than through its variable
        if self._guards.setdefault((id(subject), guard.kind, key), guard) is guard:
            self._reach(guard.expected, guard.source)
            self._check_limit(0)

    def _check_limit(self, more: int) -> None:
        if len(self._guards) + more > MAX_GUARDS:
            raise UnrecordableError(Code.LIMIT, f"it reads more than {MAX_GUARDS:,} Python values")

    def _guard_container(self, item: Any) -> None:
        kind = type(item)
        source = self.sources.of_contents(item)
        base: Any = next(base for base in (dict, *objects.SEQUENCES) if issubclass(kind, base))
        self._check_limit(base.__len__(item))
        if base is list:
            self.length(item)
            for index in range(list.__len__(item)):
                self.list_item(item, index, among_others=True)
        elif base is dict:
            self._guard_dict(item, source)
        else:
            read = tuple if kind is base else lambda subclassed: tuple(base.__iter__(subclassed))
            before = self.changes.appendings[id(item)].before if id(item) in self.changes.appendings else read(item)
            self._add(item, None, Guard(kinds.CALL, read, (item,), 0, before, source))
            for each in before:
                if issubclass(type(each), torch.Tensor):
                    self.guard_identity(each)

    def _guard_dict(self, mapping: Any, source: str) -> None:
        self.length(mapping)
        keys = []
        for position, key, value in entries(mapping):
            if issubclass(type(self._reach(key, f"a key of {source}")), torch.Tensor):
                self.guard_identity(key)
            location = Location(kinds.LOOKUP, mapping, key)
            shown = self.sources.of_item(mapping, key)
            is_plain = objects.is_plain_key(key)
            assignment = is_plain and self.changes.assignments.get(location.where)
            if assignment and assignment.before is ABSENT:
                self._add(mapping, key, location.guard(ABSENT, shown))
                continue
            keys.append(key)
            if is_plain and self._is_variable(location, value, shown, among_others=True):
                self.read(location, shown, among_others=True)
            if assignment or (is_plain and location.where in self.variables.taken):
                self._add(mapping, position, Guard(kinds.KEY, mapping, key, position, ABSENT, shown))
            else:
                self._add(mapping, position, Guard(kinds.ENTRY, mapping, key, position, value, shown))
        if issubclass(type(mapping), collections.OrderedDict) and len(keys) > 1:
            old = set(map(id, keys))
            order = tuple(key for key in _keys_in_order(mapping) if id(key) in old)
            self._add(mapping, None, Guard(kinds.CALL, _keys_in_order, (mapping,), 0, order, source))

    def _guard_memory(self, item: object) -> None:
        source = self.source(item)
        memory = objects.memory_of(item)
        dtype = getattr(memory, "dtype", np.dtype(np.uint8))
        if memory is None or (dtype.hasobject and dtype.kind != "O"):  # its elements point to what they hold
            raise UnrecordableError(
                Code.HIDDEN_STATE, f"it uses `{source}`, a {type(item).__name__} whose state it cannot watch"
            )
        if memory.nbytes > MAX_ARRAY_BYTES:
            raise UnrecordableError(Code.LIMIT, f"it uses the array `{source}`, which is too large to watch")
        if issubclass(type(item), np.ndarray):
            self._add(item, None, of_array(item, source, with_elements=True))
        else:
            self.result(item, objects.snapshot_of_memory, (item,), source)
        if dtype.names:  # a dtype's names may be assigned
            self.result(item, repr, (dtype,), f"{source}.dtype", "dtype")
        self.memories.add(item, source)
        for each in memory.flat if dtype.kind == "O" else ():
            self.find(each, f"an item of {source}", owner=item)


def _keys_in_order(mapping: collections.OrderedDict[object, object]) -> tuple[object, ...]:
    return tuple(collections.OrderedDict.keys(mapping))
