"""The arguments of a call of a fused function, read back from the entry's frame."""

import itertools
from collections.abc import Collection

import torch

from smallops.dispatch.decisions import decide
from smallops.dispatch.signature import read_tags
from smallops.fusion.capture.numbers import KINDS
from smallops.fusion.capture.python.guards import Guard
from smallops.native.abi import tags
from smallops.native.abi.cpython import object_at
from smallops.native.abi.plan import FIRST_ARGUMENT, Frame
from smallops.native.runtime import guards as kinds

_OPAQUE = (tags.UNKNOWN_TYPE, tags.UNKNOWN_WORD, tags.HUGE_INTEGER)


class Arguments:
    """The signature covers the containers and the forms of tensors. Everything else needs a guard.

    Attributes:
        objects: Each argument and each item in one, by slot.
        tensors, numbers, others: Some of those. The numbers are the ones that may get symbolic numbers.
        replaceable: The tensors and the containers, in whose place a later call may have others.
        obstacle: Why no call of this signature can be recorded, if that is so.
    """

    def __init__(self, frame: Frame) -> None:
        self.signature = frame.signature.read(frame.signature_length)
        found = {slot: tag for slot, (tag, _, _) in enumerate(read_tags(iter(self.signature)), FIRST_ARGUMENT)}
        self.objects = {slot: object_at(frame.slots[slot].object) for slot in found}
        self.end = FIRST_ARGUMENT + len(found)

        outermost = range(FIRST_ARGUMENT, FIRST_ARGUMENT + tags.Tag.unpack(self.signature[tags.HEADER_LENGTH - 1]).size)
        named = [slot for slot in outermost if found[slot].keyword]
        self._keywords = dict(zip(self.objects[outermost[-1]], named, strict=True)) if named else {}
        self._positional = range(FIRST_ARGUMENT, named[0]) if named else outermost
        self.names: dict[int, int | str] = {slot: slot for slot in self._positional}
        self.names |= {slot: name for name, slot in self._keywords.items()}

        self.tensors = {slot: self.objects[slot] for slot, tag in found.items() if tag.kind == tags.TENSOR}
        self.numbers = {slot: self.objects[slot] for slot in self.names if type(self.objects[slot]) in KINDS}
        self.replaceable = self.tensors | {
            slot: self.objects[slot] for slot, tag in found.items() if tag.kind in tags.CONTAINERS
        }
        plain = (tags.TENSOR, tags.WORD, *tags.CONTAINERS)
        self.others = {slot: self.objects[slot] for slot, tag in found.items() if tag.kind not in plain}
        self._containers = [self.objects[slot] for slot, tag in found.items() if tag.kind in (tags.LIST, tags.DICT)]
        self._contents = self._current_contents()

        self.obstacle = ""
        for slot, tag in found.items():
            if tag.kind == tags.ARRAY or (tag.kind == tags.OBJECT and -tag.detail == tags.UNUSUAL_ARRAY):
                self.obstacle = "an argument is a NumPy array, whose use it cannot see: pass a tensor"
            elif tag.kind == tags.OBJECT and -tag.detail not in _OPAQUE:
                self.obstacle = decide(None, -tag.detail).reason
            elif tag.kind == tags.OBJECT and isinstance(self.objects[slot], torch.Tensor):
                self.obstacle = "an argument is of a subclass of Tensor"
        self.types = [type(each) for each in self.objects.values()]  # the signature holds some of their addresses

    def call(self, replacements: dict[int, object]) -> tuple[list[object], dict[str, object]]:
        objects = self.objects | replacements
        args = [objects[slot] for slot in self._positional]
        return args, {name: objects[slot] for name, slot in self._keywords.items()}

    def guards(self, changing: Collection[int], reachable: dict[int, object]) -> list[Guard]:
        """Pin the other objects, and which tensors are one another or among those that the function finds itself."""
        fixed = {slot: each for slot, each in self.others.items() if slot not in changing}
        fixed |= {slot: each for slot, each in self.replaceable.items() if id(each) in reachable}
        guards = [Guard(kinds.ARGUMENT, position=slot, expected=each) for slot, each in fixed.items()]
        for (first, a), (second, b) in itertools.combinations(self.tensors.items(), 2):
            if (a.dtype, a.shape) == (b.dtype, b.shape):
                guards.append(Guard(kinds.SAME_ARGUMENTS, key=first, position=second, expected=int(a is b)))
        return guards

    def is_container(self, item: object) -> bool:
        return any(item is each for each in self._containers)

    def were_changed(self) -> bool:
        return self._current_contents() != self._contents

    def _current_contents(self) -> list[list[int]]:
        return [list(map(id, [*each, *each.values()] if isinstance(each, dict) else each)) for each in self._containers]
