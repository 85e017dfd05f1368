"""The steps that do a graph's Python arithmetic, and the slots that hold its values."""

import torch

from smallops.dispatch.program import CHANGED_DURING_CALL, FRAME, Address, Held, Made, Objects, ProgramBuilder
from smallops.dispatch.values import Buffer, number_forms
from smallops.graph.arithmetic import AT_START
from smallops.graph.ir import Graph, Node, Symbol, expect
from smallops.graph.lowering.memory import Memory
from smallops.native.abi.plan import NumberForms
from smallops.native.runtime import replay, steps


class NumberLowering:
    """Adds the steps of each stage of a graph's arithmetic.

    A value that is only returned or stored stays in a slot of its own. The others are among the `Numbers`.

    Attributes:
        slot: The slot of the `Numbers`, or zero if the plan needs none.
    """

    def __init__(self, builder: ProgramBuilder, graph: Graph) -> None:
        self._builder = builder
        self._arithmetic = arithmetic = graph.arithmetic
        self._stages, self._waits_for = arithmetic.stages()
        self._used = {each.place for node in graph.nodes for each in node.operands if type(each) is Symbol}
        self._used |= {*arithmetic.outcomes, *(each for step in arithmetic.operations for each in step.operands)}
        self._wanted = {each.place for each in graph.lasting if type(each) is Symbol}
        self._own_slots = {place: Made(slot) for place, slot in arithmetic.inputs.items()}
        self._constants = set(arithmetic.constants)
        self._references: list[Made] = []
        self._native: dict[int, int] = {}  # by place, the index of its forms
        self.slot = builder.new_slot() if self._used or arithmetic.operations else 0

    def set_native(self, places: list[int]) -> None:
        """Note the places of the numbers that native steps will read. Call this before adding any step."""
        changing = dict.fromkeys(each for each in places if each not in self._constants)
        self._native = {place: index for index, place in enumerate(changing)}

    def forms_of(self, symbol: Symbol) -> Address:
        if symbol.place in self._constants:
            return self._builder.keep(number_forms(self._arithmetic.values[symbol.place]))
        return Address(self.slot, self._native[symbol.place] * NumberForms.nbytes)

    def double_of(self, symbol: Symbol) -> Buffer:
        slot, offset = self.forms_of(symbol)
        return Buffer(torch.float64, (), (), slot, offset + NumberForms.fields["double"].offset)

    def object_of(self, symbol: Symbol) -> Made:
        if (place := symbol.place) in self._own_slots:
            return self._own_slots[place]
        return self._builder.call_python(lambda numbers: numbers[1][place], Made(self.slot))

    def may_leave(self, node: Node) -> bool:
        """Return whether a call may turn out, at a node, to take another path than the recorded one."""
        if node.gives is None:
            return node.op is expect
        operations, outcomes = self._stages[node.gives]
        return bool(outcomes or self._native_in(node.gives)) or any(each.may_raise for each in operations)

    def outcomes(self, read: int) -> str:
        return self._arithmetic.shown(self._stages[read].outcomes)

    def hold_references(self, memory: Memory) -> None:
        self._references = list(map(memory.slot_of, self._arithmetic.references().values()))

    def begin(self) -> None:
        if self.slot:
            arithmetic = self._arithmetic
            target = Made(self.slot)
            begin = Held(arithmetic.starter(self._stages[AT_START], self._native_in(AT_START), len(self._native)))
            inputs = Objects((*map(Made, arithmetic.inputs.values()), *self._references))
            self._builder.run(steps.call_python, FRAME, target, begin, len(inputs.items), inputs, CHANGED_DURING_CALL)
            self._builder.run(replay.use_numbers, FRAME, target)

    def take(self, read: int, value: Made, raises: bool) -> Made | None:
        """Add the stage of a read, if anything uses it. Return the slot that will hold None if the stage fails."""
        if read not in self._used and read in self._wanted:
            self._own_slots[read] = value
            return None
        take = self._arithmetic.reader(read, self._stages[read], self._native_in(read), raises)
        status = self._builder.call_python(take, Made(self.slot), value) if read in self._used else None
        self._builder.drop(value)
        return status

    def _native_in(self, read: int) -> dict[int, int]:
        return {place: index for place, index in self._native.items() if self._waits_for.get(place, AT_START) == read}
