"""The arguments of a call of a fused function, read back from the entry's frame."""

import itertools
from collections.abc import Collection
from typing import Any

import torch

from smallops.dispatch.decisions import decide
from smallops.dispatch.obstacles import Code, Obstacle
from smallops.dispatch.signature import BySlot, read_tags
from smallops.dispatch.trees import rebuilt
from smallops.native.abi import tags
from smallops.native.abi.cpython import object_at
from smallops.native.abi.plan import FIRST_ARGUMENT, Frame
from smallops.native.runtime import guards as kinds
from smallops.observer.guards import Guard
from smallops.observer.locations import Location
from smallops.observer.objects import has_only_attributes
from smallops.observer.tape import KINDS

_OPAQUE = (tags.UNKNOWN_TYPE, tags.UNKNOWN_WORD, tags.HUGE_INTEGER)


class Arguments:
    """One call's arguments. The signature covers containers and the forms of tensors, and the rest need guards.

    Attributes:
        objects: Each argument and each item in one, by slot.
        tensors, arrays, containers, others: The objects of each kind, by slot. `containers` has only lists and dicts.
        numbers: The numbers that may become symbolic, by slot.
        replaceable: The tensors, the arrays and all containers, for which a later call may have other objects.
        obstacle: Why no call of this signature can be recorded, or None.
    """

    def __init__(self, frame: Frame) -> None:
        self.signature = frame.signature.read(frame.signature_length)
        entries = dict(enumerate(read_tags(iter(self.signature)), FIRST_ARGUMENT))
        found = {slot: tag for slot, (tag, _, _) in entries.items()}
        self.objects = BySlot({slot: object_at(frame.slots[slot].object) for slot in found})
        self.end = FIRST_ARGUMENT + len(found)

        outermost = range(FIRST_ARGUMENT, FIRST_ARGUMENT + tags.Tag.unpack(self.signature[tags.HEADER_LENGTH - 1]).size)
        named = [slot for slot in outermost if found[slot].keyword]
        self._keywords = dict(zip(self.objects[outermost[-1]], named, strict=True)) if named else {}
        self._positional = range(FIRST_ARGUMENT, named[0]) if named else outermost
        self.names: dict[int, int | str] = {slot: slot for slot in self._positional}
        self.names |= {slot: name for name, slot in self._keywords.items()}
        self._items: dict[int, range] = {}  # by a container's slot, the slots of its items, or of a dict's values
        for slot, (tag, _, first) in entries.items():
            if slot in self.names and _can_hold_symbolic_numbers(container := self.objects[slot]):
                items = range(FIRST_ARGUMENT + first, FIRST_ARGUMENT + first + tag.size)
                self._items[slot] = items[1::2] if type(container) is dict else items
                self.names |= {item: item for item in self._items[slot]}

        def of_kind(*kinds: int) -> dict[int, Any]:
            return {slot: self.objects[slot] for slot, tag in found.items() if tag.kind in kinds}

        self.tensors = of_kind(tags.TENSOR)
        self.arrays = of_kind(tags.ARRAY)
        self.containers = of_kind(tags.LIST, tags.DICT)
        self.numbers = {slot: self.objects[slot] for slot in self.names if type(self.objects[slot]) in KINDS}
        self.replaceable = of_kind(tags.TENSOR, tags.ARRAY, *tags.CONTAINERS)
        in_signature = self.replaceable | of_kind(tags.WORD)
        self.others = {slot: each for slot, each in self.objects.items() if slot not in in_signature}
        self._contents = self._current_contents()

        self.obstacle: Obstacle | None = None
        for slot, tag in found.items():
            if tag.kind == tags.OBJECT and -tag.detail not in _OPAQUE:
                code = Code.LIMIT if -tag.detail == tags.TOO_MANY_ARGUMENTS else Code.UNUSUAL_TENSOR
                self.obstacle = Obstacle(code, f"{decide(None, -tag.detail).reason} ({self.shown(slot)})")
            elif tag.kind == tags.OBJECT and isinstance(self.objects[slot], torch.Tensor):
                self.obstacle = Obstacle(Code.UNUSUAL_TENSOR, f"{self.shown(slot)} is of a subclass of Tensor")
        self.types = [type(each) for each in self.replaceable.values()]  # the signature holds some of their addresses

    @property
    def has_objects(self) -> bool:
        """Whether there is an object with attributes among them, besides the first, which is a method's owner."""
        return any(has_only_attributes(type(each)) for slot, each in self.others.items() if slot > FIRST_ARGUMENT)

    def shown(self, slot: int) -> str:
        if holder := next((each for each, items in self._items.items() if slot in items), 0):
            return f"an item of {self.shown(holder)}"
        if slot not in self.names:
            return "an item of an argument"
        name = self.names[slot]
        return f"argument `{name}`" if isinstance(name, str) else f"argument {slot - FIRST_ARGUMENT + 1}"

    def call(self, replacements: dict[int, object]) -> tuple[list[object], dict[str, object]]:
        """Return `args` and `kwargs` with some slots replaced. Lists and dicts are changed, to keep their identity."""
        objects = self.objects | replacements
        for slot, items in reversed(self._items.items()) if replacements else ():
            container = objects[slot]
            new = [objects[item] for item in items]
            if all(objects[item] is self.objects[item] for item in items):
                continue
            if isinstance(container, tuple):
                objects[slot] = rebuilt(container, new)
                continue
            for index, item in enumerate(items):
                is_dict = type(container) is dict
                kind, key = (kinds.LOOKUP, self.objects[item - 1]) if is_dict else (kinds.ITEM, index)
                if objects[item] is not self.objects[item]:
                    Location(kind, container, key).swap(self.objects[item], objects[item])
        self._contents = self._current_contents()
        args = [objects[slot] for slot in self._positional]
        return args, {name: objects[slot] for name, slot in self._keywords.items()}

    def guards(self, changing: Collection[int]) -> list[Guard]:
        """Return guards on the `others` that are not `changing`, and on which arguments are the same object."""
        guards = [
            Guard(kinds.ARGUMENT, position=slot, expected=each, source=self.shown(slot))
            for slot, each in self.others.items()
            if slot not in changing
        ]
        for (first, a), (second, b) in itertools.combinations((self.tensors | self.arrays).items(), 2):
            if str(a.dtype) == str(b.dtype) and a.ndim == b.ndim:  # their sizes may be equal in another call
                guards.append(Guard(kinds.SAME_ARGUMENTS, key=first, position=second, expected=int(a is b)))
        for (first, a), (second, b) in itertools.combinations(self.containers.items(), 2) if self.changed() else ():
            guards.append(Guard(kinds.SAME_ARGUMENTS, key=first, position=second, expected=int(a is b)))
        return guards

    def changed(self) -> list[int]:
        """Return the slots of the lists and dicts whose items the function has changed."""
        now = self._current_contents()
        return [slot for slot, items in self._contents.items() if list(map(id, items)) != list(map(id, now[slot]))]

    def given_items(self, slot: int) -> list[tuple[object, object, int | None]]:
        """Return the key or index, the value and the slot, if known, of each item that a container came with."""
        before = self._contents[slot]
        is_dict = type(self.containers[slot]) is dict
        keys, values = (before[::2], before[1::2]) if is_dict else (range(len(before)), before)
        return list(zip(keys, values, self._items.get(slot) or [None] * len(values), strict=True))

    def undo(self) -> None:
        for slot in self.changed():
            set_contents(self.containers[slot], self._contents[slot])

    def _current_contents(self) -> dict[int, list[object]]:
        return {slot: contents_of(each) for slot, each in self.containers.items()}


def contents_of(container: Any) -> list[object]:
    """Return a list's items, or a dict's keys and values in turn."""
    return list(itertools.chain(*container.items()) if type(container) is dict else container)


def set_contents(container: Any, contents: list[object]) -> None:
    """Give a list or a dict what `contents_of` returned."""
    container.clear()
    if type(container) is dict:
        container.update(zip(contents[::2], contents[1::2], strict=True))
    else:
        container.extend(contents)


def _can_hold_symbolic_numbers(value: object) -> bool:
    return type(value) in (tuple, list, dict) or (isinstance(value, tuple) and hasattr(value, "_make"))
