"""Joins a recording's nodes into one plan, and gives each piece of memory a place for as long as it is needed."""

import array
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from smallops.dispatch.assembler import CHANGED_DURING_CALL, FRAME, Assembler, Made, argument, result_layout
from smallops.dispatch.values import Buffer, number_forms
from smallops.fusion import torch_steps
from smallops.fusion.capture.numbers import KINDS, Tape
from smallops.fusion.capture.tracking import is_addressable
from smallops.fusion.graph import External, Layout, Node, Root, Symbol, View, leaves
from smallops.fusion.torch_steps import Home, Span
from smallops.native.abi import plan as native
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.compiler.structs import round_up
from smallops.native.runtime import replay, steps

_ALIGNMENT = 64


class Arena:
    """Hands out ranges of scratch memory, the lowest that fits first."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: dict[int, int] = {}

    def take(self, size: int) -> int:
        start, size = 0, round_up(max(size, 1), _ALIGNMENT)
        for other in sorted(self._taken):
            if start + size <= other:
                break
            start = self._taken[other]
        self._taken[start] = start + size
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int) -> None:
        del self._taken[start]


class Linker(Assembler):
    """An intermediate lies in scratch memory, unless torch or the caller needs it as a tensor.

    Attributes:
        homes: Where each root is. The caller puts in the externals.
        numbers: The slot of what the tape gave.
        overlaps: The pairs of slots that the steps take to be apart.
    """

    polymorphic = False

    def __init__(self, argument_end: int, tape: Tape) -> None:
        super().__init__(argument_end)
        self.homes: dict[Any, Home] = {}
        self.numbers = 0
        self.overlaps: dict[tuple[int, int], None] = {}
        self._tape, self._arena = tape, Arena()
        self._vacant: list[int] = []
        self._spans: list[Span] = []
        self._constants_of: dict[Any, int] = {}
        self._after_effects = False

    def new_slot(self) -> int:
        return self._vacant.pop() if self._vacant else super().new_slot()

    def address(self, view: View) -> Buffer:
        home = self.homes[view.root]
        return Buffer(*view.layout, home.slot, home.offset + view.start * view.layout.dtype.itemsize)

    def link(self, nodes: list[Node], kept: dict[Root, tuple[Layout, int] | None]) -> None:
        """Add the nodes' steps. The roots in `kept` outlast them: as tensors of a layout and a version, if given."""
        reads = [node.reads for node in nodes]
        last_use = {root: place for place, node in enumerate(nodes) for root in (*node.makes, *reads[place])}
        for_torch = {root for node, roots in zip(nodes, reads, strict=True) if node.is_for_torch for root in roots}
        for place, node in enumerate(nodes):
            node.made_as = {root: root.layout for root in node.makes}
            for root in () if node.is_for_torch else node.makes:
                root.layout, version = kept.get(root) or (root.layout, 0)
                self._place(root, as_tensor=root in for_torch or bool(kept.get(root)), version=version)
            first, spent = len(self._steps), []
            if node.fragment:
                spent = self._splice(node)
            elif node.function:
                self._call_torch(node, reads[place])
            elif node.name == "assert":
                self.run(replay.require_true, self.address(node.args[0]))
            self._after_effects |= node.has_effects
            homes: dict[Any, Home] = {root: self.homes[root] for root in (*reads[place], *node.makes)}
            homes |= {Symbol: Home(self.numbers)} if self.numbers else {}
            self._spans.append(Span(first, len(self._steps), node, homes, self._after_effects))
            for slot in spent:  # after the span, which a fallback skips the rest of
                self._drop(slot)
            self._release(root for root in homes if last_use.get(root) == place and root not in kept)

    @contextlib.contextmanager
    def prologue(self) -> Iterator[None]:
        """Put the steps that the block adds before all others. They are all that a dry call runs."""
        count = len(self._steps)
        yield
        shift = self._harmless_steps = len(self._steps) - count
        self._steps = self._steps[count:] + self._steps[:count]
        self._spans = [span._replace(first=span.first + shift, end=span.end + shift) for span in self._spans]

    def add_fallback(self) -> None:
        """This is the last step."""
        fallback = torch_steps.rescuer([span for span in self._spans if span.end > span.first])
        self._vacant = []  # they are vacant only at the end
        self.run(
            replay.fallback,
            FRAME,
            self.new_slot(),
            self.hold(fallback),
            [self.new_slot()],
            self.hold(CHANGED_DURING_CALL),
        )
        self._has_fallback, self._scratch_size = True, self._arena.size

    def new_tensor(self, layout: Layout, version: int = 0) -> int:
        slot = self.new_slot()
        self.run(steps.new_tensor, FRAME, slot, result_layout(Buffer(*layout, native.ZERO_SLOT), version=version))
        return slot

    def _place(self, root: Root, as_tensor: bool, version: int) -> None:
        if as_tensor:
            self.homes[root] = Home(self.new_tensor(root.layout, version))
        else:
            self.homes[root] = Home(native.SCRATCH_SLOT, self._arena.take(root.layout.nbytes))

    def _release(self, roots: Iterable[Root]) -> None:
        for home in (self.homes[root] for root in roots if not isinstance(root, External)):
            if home.slot == native.SCRATCH_SLOT:
                self._arena.give_back(home.offset)
            else:
                self._drop(home.slot)

    def _drop(self, slot: int) -> None:
        self.run(replay.drop, FRAME, slot, self.hold(CHANGED_DURING_CALL))
        self._vacant.append(slot)

    def _call_torch(self, node: Node, roots: list[Root]) -> None:
        given: dict[Any, int] = {root: self.homes[root].slot for root in roots}
        if any(isinstance(each, Symbol) for each in leaves((node.args, node.kwargs))):
            given[Symbol] = self.numbers
        hands_back = not (self._after_effects or node.has_effects)
        call = torch_steps.torch_call(node, {key: place for place, key in enumerate(given)}, hands_back)
        returned = self.call_python(call, *map(Made, given.values())).slot
        if hands_back:
            self.run(replay.decline_if_none, FRAME, returned)
        for place, root in enumerate(node.makes):
            checked = is_addressable(root.layout)
            made = self.make(replay.adopt, returned, place, binding(root.layout) if checked else [0], checked)
            self.homes[root] = Home(made.slot)
        self._drop(returned)

    def _splice(self, node: Node) -> list[int]:
        """Add a fragment's steps, with each slot moved to where that value is here. Return the slots that it fills."""
        fragment: Any = node.fragment
        if fragment not in self._constants_of:
            self._constants_of[fragment] = self._add_constants(fragment._constants)
            self.hold(fragment._objects)
            self._depends_on_threads |= fragment._depends_on_threads
        scratch = self._arena.take(fragment._scratch_size)
        homes = {
            native.ZERO_SLOT: Home(native.ZERO_SLOT),
            native.LENGTH_SLOT: Home(native.ZERO_SLOT, fragment.call.length),
            native.PLAN_SLOT: Home(native.PLAN_SLOT, self._constants_of[fragment]),
            native.SCRATCH_SLOT: Home(native.SCRATCH_SLOT, scratch),
            native.FRAME_SLOT: Home(native.FRAME_SLOT),
        }
        homes |= {slot: self._operand(value) for slot, value in node.operands.items()}
        results = [slot for slot in fragment.returned if slot >= fragment.argument_end]
        homes |= {slot: self.homes[root] for slot, root in zip(results, node.makes, strict=True)}
        own = {slot: Home(self.new_slot()) for slot in fragment.makers if slot not in results}
        for slot in {slot for slots in fragment.slot_lists.values() for slot in slots} & node.operands.keys():
            own[slot] = Home(self.make(replay.put_object, self.hold(node.operands[slot])).slot)
        homes |= own

        targets = {place: slot for slot, place in fragment.makers.items()}
        ends = [first for _, first in fragment._steps[1:]] + [len(fragment._arguments)]
        for place, ((kernel, first), end) in enumerate(zip(fragment._steps, ends, strict=False)):
            if targets.get(place) in results:
                continue
            self._steps.append([kernel, len(self._arguments)])
            for at in range(first, end):
                base, offset = fragment._arguments[at]
                if at in fragment.slot_lists:
                    self._add_argument([homes[slot].slot for slot in fragment.slot_lists[at]])
                elif place in targets and at == first + 1:
                    self._add_argument(homes[offset].slot)
                else:
                    home = homes[base // native.Slot.nbytes]
                    self._arguments.append(argument(home.slot, home.offset + offset))
        self._arena.give_back(scratch)
        for first, second, _ in fragment._separations:
            pair = [node.operands.get(slot) for slot in (first, second)]
            roots = [each.root for each in pair if isinstance(each, View) and isinstance(each.root, External)]
            if len(set(roots)) == 2:
                low, high = sorted(self.homes[root].slot for root in roots)
                self.overlaps[low, high] = None
        return [home.slot for home in own.values()]

    def _operand(self, value: Any) -> Home:
        if isinstance(value, View):
            buffer = self.address(value)
            return Home(buffer.slot, buffer.offset)
        if isinstance(value, Symbol):
            return Home(self.numbers, self._tape.use(value))
        if type(value) in (*KINDS, bool):
            return Home(native.PLAN_SLOT, self._add_constants(array.array("q", number_forms(value))))
        return Home(native.ZERO_SLOT)


def binding(layout: Layout, **fields: int) -> list[int]:
    form = {
        "dtype": DTYPE_CODES[layout.dtype],
        "rank": len(layout.shape),
        "sizes": layout.shape,
        "strides": layout.strides,
    }
    return replay.Binding.pack(**form, **fields)
