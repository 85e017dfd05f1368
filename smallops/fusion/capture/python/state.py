"""The Python state from before the call that a recording run has come upon, and a guard for each read of it."""

import collections
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.python import objects
from smallops.fusion.capture.python.guards import ABSENT, Guard, Guards, entries, field_offset
from smallops.fusion.capture.python.libraries import Place, user_place
from smallops.native.runtime import guards as kinds

MAX_GUARDS = 20_000
MAX_ARRAY_BYTES = 1 << 16

# A dict of these is not worth showing: `self.net` says more than `self._modules['net']`.
_NAMESPACES = (".__dict__", "._modules", "._parameters", "._buffers")
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
_SPECIAL_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("lt", "le", "eq", "ne", "gt", "ge", "hash", "bool", "neg", "pos", "abs", "invert")),
    *(f"__{name}__" for name in ("len", "iter", "next", "reversed", "contains", "getitem", "missing", "call")),
    *(f"__{name}__" for name in ("int", "float", "complex", "index", "round", "floor", "ceil", "trunc")),
    *(f"__{name}__" for name in ("str", "repr", "format", "array", "torch_function", "instancecheck")),
)
_IS_SPECIAL = frozenset(_SPECIAL_METHODS)


class Change(NamedTuple):
    """A difference between the state before a call and after it.

    Attributes:
        is_ours: Whether the function was seen to write there. If not, it may have been another thread.
        fills_a_cache: Whether it was a library that added an entry, which the next call will find.
    """

    source: str
    place: Place | None = None
    is_ours: bool = False
    fills_a_cache: bool = False


class State:
    """An object is *found* once a guarded read gives it. Any other was made by the call, and needs no guard.

    A write is guarded as a read of what it replaces. So the call has left the state as it was if all guards still hold.

    Attributes:
        found: By id. Classes and modules count as found without being here.
        in_library: Whether the instruction that is being observed is a library's.
        touches: What `repeat` was given, in the order of the last use of each.
    """

    def __init__(self, arguments: dict[int, object]) -> None:
        """`arguments` has by slot the tensors and containers, for which a later call will have others."""
        self.found: dict[int, object] = {}
        self.touches: dict[Hashable, Callable[[], object]] = {}
        self.in_library, self.write_count = False, 0
        self._arguments = {id(tensor): slot for slot, tensor in arguments.items() if isinstance(tensor, torch.Tensor)}
        self._argument_guards: dict[Hashable, Guard] = {}
        self._by_slot = arguments
        self._sources: dict[int, str] = {}
        self._unnamed: set[int] = set()
        self._guards: dict[tuple[int, int, Hashable], Guard] = {}  # by the id of their subject, their kind and a key
        self._later: dict[Hashable, tuple[Callable[..., object], tuple[object, ...], str]] = {}
        self._whole: set[int] = set()
        self._measured: set[int] = set()
        self._typed: set[int] = set()
        self._classes: set[int] = set()  # whose special methods are all guarded
        self._memories: dict[str, range] = {}
        self._writes: dict[Hashable, Change] = {}

    # Finding objects

    def find(self, item: object, source: str, until_named: bool = False) -> Any:
        """With `until_named`, the source will do only until the object is seen as some function's parameter."""
        if type(item) not in objects.PLAIN_ATOMS and item is not ABSENT and id(item) not in self.found:
            self.found[id(item)], self._sources[id(item)] = item, source
            if until_named:
                self._unnamed.add(id(item))
            if issubclass(type(item), tuple | frozenset):
                for place, each in enumerate(objects.items_of(item)):
                    self.find(each, f"{source}[{place}]")
            for part in objects.parts(item):
                self.find(part, source, until_named=True)
        return item

    def name(self, item: object, parameter: str) -> None:
        if id(item) in self._unnamed:
            self._unnamed.remove(id(item))
            self._sources[id(item)] = parameter

    def has(self, item: object) -> bool:
        return id(item) in self.found or issubclass(type(item), type | types.ModuleType)

    def source(self, item: object) -> str:
        if issubclass(type(item), type):
            return vars(type)["__name__"].__get__(item)
        return self._sources.get(id(item), f"a {type(item).__name__}")

    def is_argument(self, item: object) -> bool:
        return id(item) in self._arguments

    # Reads. Each returns what is there, or `ABSENT`.

    def type_of(self, item: object) -> type:
        kind = type(item)
        if slot := self._arguments.get(id(item)):  # a signature does not tell a parameter from a tensor
            self._argument_guards.setdefault(slot, Guard(kinds.ARGUMENT_TYPE, None, None, slot, kind))
        if id(item) not in self._typed and self.has(item):
            self._typed.add(id(item))
            if objects.can_change(kind):
                self.field(item, "__class__", f"type({self.source(item)})")
        return kind

    def field(self, holder: object, name: str, source: str) -> object:
        value = objects.stored_attribute(holder, name) if name != "__class__" else type(holder)
        expected = ABSENT if value is None and name != "cell_contents" else value
        self._add(holder, name, Guard(kinds.FIELD, holder, None, field_offset(name), expected, source))
        return value

    def class_attribute(self, kind: type, name: str) -> Any:
        value = objects.class_attribute(kind, name)
        if objects.can_change(kind) and (id(kind), kinds.CLASS_ATTRIBUTE, name) not in self._guards:
            self._add(
                kind, name, Guard(kinds.CLASS_ATTRIBUTE, kind, name, 0, value, f"{self.source(kind)}.{name}", kind)
            )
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
        """Guard a slot or the like. One that is worked out afresh at each read depends only on what else is guarded."""
        value = objects.stored_attribute(holder, name)
        guard = Guard(kinds.ATTRIBUTE, holder, name, 0, value, f"{self.source(holder)}.{name}")
        guard = guard._replace(changes_with=holder) if name == "__mro__" else guard
        if (id(holder), guard.kind, name) not in self._guards and guard.holds():
            self._add(holder, name, guard)
        return value

    def instance_dict(self, holder: object) -> dict[object, object] | None:
        attributes = objects.instance_dict(holder)
        if attributes is not None and (id(holder), kinds.FIELD, "__dict__") not in self._guards and self.has(holder):
            source = f"{self.source(holder)}.__dict__"
            if issubclass(type(holder), types.ModuleType):  # which keeps one for life
                return self.find(attributes, source)
            offset = objects.instance_dict_offset(holder)
            self._add(holder, "__dict__", Guard(kinds.FIELD, holder, None, offset, attributes, source))
        return attributes

    def argument_attribute(self, tensor: torch.Tensor, name: str) -> None:
        """Other tensors will come in the place of an argument, so it must have no such Python attribute."""
        if name in (objects.instance_dict(tensor) or ()):
            raise UnrecordableError(f"it uses the Python attribute `{name}` of an argument")
        slot = self._arguments[id(tensor)]
        self._argument_guards[slot, name] = Guard(kinds.ARGUMENT_ATTRIBUTE, None, name, slot)

    def identity(self, item: object, beside: object = ABSENT) -> None:
        """Note that it matters whether this very object is an argument: any one, or the one that it is `beside`."""
        if id(item) in self.found and issubclass(type(item), (torch.Tensor, list, dict, tuple)):
            for slot, argument in self._by_slot.items():
                if argument is not item and (beside is ABSENT or beside is argument):
                    self._argument_guards[slot, id(item)] = Guard(kinds.OTHER_ARGUMENT, None, None, slot, item)

    def entry(self, mapping: dict[Any, object], key: object, source: str = "") -> object:
        if type(key) is not str and not objects.is_plain_key(key):
            self.contents(mapping)
            return ABSENT
        value = dict.get(mapping, key, ABSENT)
        if id(mapping) in self.found and not self.guards_entry(mapping, key):
            self._add(mapping, key, Guard(kinds.LOOKUP, mapping, key, 0, value, source or self._item(mapping, key)))
        return value

    def guards_entry(self, mapping: dict[Any, object], key: Hashable) -> bool:
        return (id(mapping), kinds.LOOKUP, key) in self._guards or id(mapping) in self._whole

    def variable(self, namespace: dict[str, object], name: str) -> object:
        if (id(namespace), kinds.LOOKUP, name) in self._guards:
            return namespace.get(name, ABSENT)
        return self.entry(self.find(namespace, "globals()"), name, name)

    def module(self, name: str) -> None:
        if self.entry(self.find(sys.modules, "sys.modules"), name, name) is ABSENT:
            self.write(sys.modules, name, by_library=True)

    def list_item(self, items: list[object], index: int) -> None:
        length = list.__len__(items)
        if not 0 <= index < length:
            self.length(items)
        if -length <= index < length and id(items) in self.found and id(items) not in self._whole:
            index %= length
            value, source = list.__getitem__(items, index), self._item(items, index)
            self._add(items, index, Guard(kinds.ITEM, items, None, index, value, source))

    def length(self, container: Any) -> None:
        if id(container) in self.found and id(container) not in self._measured:
            self._measured.add(id(container))
            is_dict, source = issubclass(type(container), dict), self._shown(container)
            size = dict.__len__(container) if is_dict else list.__len__(container)
            self._add(container, None, Guard(kinds.LENGTH, container, None, size, ABSENT, source))

    def result(
        self,
        subject: object,
        function: Callable[..., object],
        args: tuple[object, ...],
        source: str,
        key: Hashable = None,
    ) -> Any:
        """Guard what a function with no effects tells of an object. It must not raise."""
        if (id(subject), kinds.CALL, key) not in self._guards:
            self._add(subject, key, Guard(kinds.CALL, function, args, 0, function(*args), source))
        return self._guards[id(subject), kinds.CALL, key].expected

    def result_outside(self, function: Callable[..., object], args: tuple[object, ...], source: str) -> None:
        """Guard a setting as the caller has it, outside whatever blocks the call is now in."""
        self._later[function, args] = function, args, source

    def rely_on(self, guard: Guard) -> None:
        self._add(guard.holder, None, guard)

    def contents(self, item: object) -> None:
        """Guard all that an object holds besides its attributes, but not what those things hold in turn."""
        kind = type(item)
        if issubclass(kind, objects.DICT_VIEWS):
            self.contents(*objects.parts(item))
        if id(item) not in self.found or id(item) in self._whole or issubclass(kind, torch.Tensor):
            return
        if issubclass(kind, (dict, *objects.SEQUENCES)):
            self._container(item)
        elif issubclass(kind, Iterator) and kind not in objects.PROXIES:
            raise UnrecordableError(f"it uses the iterator `{self.source(item)}`")
        elif objects.hides_state(kind):
            self._memory(item)
        else:
            return
        self._whole.add(id(item))

    # Writes

    def write(self, holder: object, key: Hashable = ABSENT, is_certain: bool = True, by_library: bool = False) -> None:
        """Note where an entry or an attribute that has just been guarded is written, or else any part of an object."""
        if not self.has(holder):
            return
        self.write_count += 1
        change = Change("", user_place(), True, by_library or self.in_library)
        subject = 0 if issubclass(type(holder), type) else id(holder)  # a write to a class shows in its subclasses too
        for where in [(subject, key)] + [(subject, ABSENT)] * (subject in self._whole):
            if is_certain or where not in self._writes:
                self._writes[where] = change

    def repeat(self, key: Hashable, touch: Callable[[], object]) -> None:
        """Have each replay make a call that marks something as used last."""
        self.touches.pop(key, None)
        self.touches[key] = touch

    # Afterwards

    def finish(self) -> Guards:
        """Return the guards of the state. The thread must be back in the caller's modes."""
        for function, args, source in self._later.values():
            self._guards[id(function), kinds.CALL, args] = Guard(kinds.CALL, function, args, 0, function(*args), source)
        return Guards(self._guards.values())

    def check_apart(self, written: torch.Tensor) -> None:
        """A guard looks at an array before the call, so it would miss what the call writes there through a tensor."""
        start, size = written.untyped_storage().data_ptr(), written.untyped_storage().nbytes()
        for source, addresses in self._memories.items():
            if start < addresses.stop and addresses.start < start + size:
                raise UnrecordableError(f"it reads `{source}`, whose memory it also writes as a tensor")

    def argument_guards(self) -> list[Guard]:
        return list(self._argument_guards.values())

    def sources(self) -> frozenset[str]:
        return frozenset(guard.source for guard in self._guards.values())

    def change(self, broken: list[Guard]) -> Change | None:
        """Return the most telling of the changes that have broken some guards."""
        changes, addresses = [], set(map(id, broken))
        for (subject, _, key), guard in self._guards.items() if broken else ():
            if id(guard) in addresses:
                places = (subject, key), (subject, ABSENT), (0, key)
                write = next(filter(None, map(self._writes.get, places)), Change(""))
                is_new = write.fills_a_cache and guard.expected is ABSENT and guard.key is not None
                changes.append(write._replace(source=guard.source, fills_a_cache=is_new))
        return max(changes, key=lambda each: (each.is_ours, not each.fills_a_cache), default=None)

    def _add(self, subject: object, key: Hashable, guard: Guard) -> None:
        if self._guards.setdefault((id(subject), guard.kind, key), guard) is guard:
            self.find(guard.expected, guard.source)
            self._limit(0)

    def _limit(self, more: int) -> None:
        if len(self._guards) + more > MAX_GUARDS:
            raise UnrecordableError(f"it reads more than {MAX_GUARDS:,} Python values")

    def _container(self, item: Any) -> None:
        kind, source = type(item), self._shown(item)
        base: Any = next(base for base in (dict, *objects.SEQUENCES) if issubclass(kind, base))
        self._limit(base.__len__(item))
        if base is list:
            self.length(item)
            for index in range(list.__len__(item)):
                self.list_item(item, index)
        elif base is dict:
            self.length(item)
            for position, key, value in entries(item):
                if issubclass(type(self.find(key, f"a key of {source}")), torch.Tensor):
                    self.identity(key)
                earlier = objects.is_plain_key(key) and self._guards.get((id(item), kinds.LOOKUP, key))
                value = earlier.expected if earlier else value  # it may have been written since
                if value is not ABSENT:
                    self._add(item, position, Guard(kinds.ENTRY, item, key, position, value, self._item(item, key)))
            if issubclass(kind, collections.OrderedDict) and dict.__len__(item) > 1:
                self.result(item, tuple, (collections.OrderedDict.keys(item),), source)
        else:
            read = tuple if kind is base else lambda subclassed: tuple(base.__iter__(subclassed))
            for each in self.result(item, read, (item,), source):
                if issubclass(type(each), torch.Tensor):
                    self.identity(each)

    def _memory(self, item: object) -> None:
        source, memory = self.source(item), objects.memory_of(item)
        if memory is None:
            raise UnrecordableError(f"it uses `{source}`, a {type(item).__name__} whose state it cannot watch")
        if memory.nbytes > MAX_ARRAY_BYTES:
            raise UnrecordableError(f"it uses the array `{source}`, which is too large to watch")
        self.result(item, objects.snapshot_of_memory, (item,), source)
        self._memories[source] = objects.bounds(memory)
        for each in memory.flat if getattr(memory, "dtype", None) == object else ():  # noqa: E721
            self.find(each, f"an item of {source}")

    def _shown(self, container: object) -> str:
        return self.source(container).removesuffix(".__dict__")

    def _item(self, container: object, key: object) -> str:
        source = self.source(container)
        if type(key) is str and key.isidentifier() and source.endswith(_NAMESPACES):
            return f"{source.rpartition('.')[0]}.{key}"
        if type(key) is str and key.isdigit() and source.endswith("._modules"):
            return f"{source.rpartition('.')[0]}[{key}]"
        return f"{source}[{repr(key) if type(key) in objects.PLAIN_ATOMS else self.source(key)}]"
