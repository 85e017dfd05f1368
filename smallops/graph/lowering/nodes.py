"""The steps of a graph's nodes."""

from typing import cast

import torch

from smallops.dispatch.program import FRAME, Address, Compiled, Held, Made, Operand, Program, ProgramBuilder
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError, number_forms
from smallops.graph import chains
from smallops.graph.ir import Graph, Input, Node, Root, Symbol, View, assert_true, expect, put_window, take_window
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.choices import Choice
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.prologue import binding
from smallops.graph.lowering.reversibility import Recovery
from smallops.graph.lowering.torch_steps import Span, torch_call, torch_read
from smallops.graph.lowering.transaction import Transaction
from smallops.native.abi.plan import SCRATCH_SLOT
from smallops.native.runtime import paths, replay


def _overwritable(node: Node) -> list[Root]:
    """Return the operands that an elementwise node could store its result over, and so keep to memory in the cache."""
    if not (node.formula or node.op is chains.elementwise) or node.may_raise or not node.makes:
        return []
    in_part = {each.root for each in node.operands if type(each) is View and not each.is_whole}
    return [root for root in node.reads if root not in in_part and root.layout == node.makes[0].layout]


class NodeLowering:
    """Adds each node's steps, and keeps its roots for as long as they are needed.

    Attributes:
        spans: Which steps each node became.
        separations: The pairs of inputs' slots that those take to be apart.
        turns: One for each check of the path so far.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        memory: Memory,
        numbers: NumberLowering,
        graph: Graph,
        choices: list[Choice],
        may_conflict: bool,
    ) -> None:
        self._builder = builder
        self._memory = memory
        self._numbers = numbers
        self._graph = graph
        self._choices = list(zip(graph.nodes, choices, strict=True))
        starts = [cast(Symbol, node.args[1]).place for node in graph.nodes if node.op in (take_window, put_window)]
        numbers.find_native([*starts, *(place for choice in choices for place in choice.native_numbers())])
        self.transaction = Transaction(builder, memory, numbers, graph, self._choices, self._may_leave, may_conflict)
        self.spans: list[Span] = []
        self.separations: dict[tuple[int, int], None] = {}
        self.turns: list[int] = []

    def lower(self) -> None:
        builder, memory, graph, pairs = self._builder, self._memory, self._graph, self._choices
        last_use = {root: node for node in graph.nodes for root in (*node.makes, *node.reads) if type(root) is Root}
        tensors = {*graph.outputs, *(root for node, choice in pairs if choice.left_to_torch for root in node.reads)}
        for place, (node, choice) in enumerate(pairs):
            recovery = self.transaction.before(place)
            spent = (each for each in _overwritable(node) if last_use.get(each) is node and memory.is_scratch(each))
            for root in () if choice.left_to_torch else node.makes:
                memory.allocate(root, root in tensors, graph.outputs.get(root, []), over=next(spent, None))
            first = len(builder.steps)
            leftovers = []
            if choice.program:
                leftovers = self._inline(node, choice.program, choice)
                self.transaction.within(place, first)
            elif node.gives is not None:
                self._read(node, node.gives, hands_back=recovery is not Recovery.RAISE)
            elif choice.left_to_torch:
                self._call_torch(node, hands_back=recovery is not Recovery.RAISE)
            elif node.op is expect:
                self._check_path(paths.expect_flag, self._element(node), outcome := bool(node.args[1]), outcome=outcome)
            elif node.op is take_window or node.op is put_window:
                self._copy_window(node)
            elif node.op is assert_true:
                builder.run(replay.require_true, self._element(node))
            homes = {root: memory.homes[root] for root in (*node.reads, *node.makes) if root in memory.homes}
            self.spans.append(Span(first, len(builder.steps), node, choice.left_to_torch, homes, recovery))
            self.transaction.after(place)
            for made in leftovers:  # after the span, which a fallback skips the rest of
                builder.drop(made)
            for root in homes:
                if last_use.get(root) is node and root not in graph.outputs:
                    memory.release(root)
        self._keep_arrays_apart()

    def _may_leave(self, node: Node) -> bool:
        return node.op is expect or (node.gives is not None and self._numbers.may_fail(node.gives))

    def _check_path(self, kernel: Compiled, *operands: Operand, outcome: object) -> None:
        self.turns.append(hash((*self.turns[-1:], outcome)) | 1)
        self._builder.run(kernel, FRAME, *operands, self.turns[-1])

    def _element(self, node: Node) -> Buffer:
        view = cast(View, node.args[0])
        return Buffer(*view.layout, *self._memory.address_of(view))

    def _copy_window(self, node: Node) -> None:
        root, start, window = cast(tuple[View, Symbol, View], node.args)
        window = node.makes[0].whole if node.op is take_window else window
        whole, part = (Buffer(torch.uint8, (), (), *self._memory.address_of(each)) for each in (root, window))
        at = self._numbers.double_of(start)
        sizes = (root.dtype.itemsize, window.layout.nbytes)
        self._builder.run(replay.copy_window, whole, at, part, *sizes, int(node.op is put_window))

    def _read(self, node: Node, place: int, hands_back: bool) -> None:
        if node.left_to_torch:
            given = self._objects_of(node)
            read = torch_read(node, {key: place for place, key in enumerate(given)})
            value = self._builder.call_python(read, *map(Made, given.values()))
        else:
            value = self._builder.boxed(self._element(node))
        if verdict := self._numbers.take(place, value, raises=not hands_back):
            if self._may_leave(node):
                self._check_path(paths.expect_numbers, verdict, outcome=self._numbers.outcomes(place))
            elif hands_back:
                self._builder.run(replay.decline_if_none, FRAME, verdict)
            self._builder.drop(verdict)

    def _keep_arrays_apart(self) -> None:
        """NumPy gets an array before any node has run, so none may write there."""
        arithmetic = self._graph.arithmetic
        homes = self._memory.homes
        arrays = [slot for place, slot in arithmetic.inputs.items() if arithmetic.values[place] is None]
        written = {root for node in self._graph.nodes for root in node.writes if isinstance(root, Input)}
        used = {root for node in self._graph.nodes for root in node.reads}
        arrays += [homes[root].slot for root in self._graph.inputs if root.is_array and root not in used]
        self.separations |= {
            (slot, homes[root].slot): None for slot in arrays for root in written if homes[root].slot != slot
        }

    def _objects_of(self, node: Node) -> dict[Root | type[Symbol], int]:
        """Return the slots that Python needs in order to make a node's call."""
        homes = self._memory.homes
        given: dict[Root | type[Symbol], int] = {each: homes[each].slot for each in node.reads if each in homes}
        return given | ({Symbol: self._numbers.slot} if Symbol in map(type, node.operands) else {})

    def _inline(self, node: Node, program: Program, choice: Choice) -> list[Made]:
        builder = self._builder
        memory = self._memory
        given = []
        places = {SCRATCH_SLOT: Address(SCRATCH_SLOT, memory.scratch.take(program.scratch_size))}
        for slot, value in choice.operands.items():
            if isinstance(value, View):
                places[slot] = memory.address_of(value)
            elif program.reads_number(slot):
                places[slot] = (
                    self._numbers.forms_of(value)
                    if isinstance(value, Symbol)
                    else builder.keep_for(value, number_forms)
                )
            elif isinstance(program.arguments[slot], GeneratorArgument):
                given.append(builder.make(replay.put_object, Held(value)))
                places[slot] = Address(given[-1].slot)
        results = [each for each in program.outputs if isinstance(each, Buffer) and each.slot >= program.argument_end]
        if [each.dtype for each in results] != [root.layout.dtype for root in node.makes]:
            raise UnsupportedError("another thread changed the default dtype")
        places |= {each.slot: memory.homes[root] for each, root in zip(results, node.makes, strict=True)}
        leftovers = builder.inline(program, places, choice.length)
        memory.scratch.give_back(places[SCRATCH_SLOT].offset)

        for pair in program.separations:
            roots = {each.root for each in map(choice.operands.get, pair[:2]) if isinstance(each, View)}
            if len(roots) == 2 and all(isinstance(root, Input) for root in roots):
                low, high = sorted(memory.homes[root].slot for root in roots)
                self.separations[low, high] = None
        return given + leftovers

    def _call_torch(self, node: Node, hands_back: bool) -> None:
        builder = self._builder
        memory = self._memory
        given = self._objects_of(node)
        call = torch_call(node, {key: place for place, key in enumerate(given)}, hands_back)
        returned = builder.call_python(call, *map(Made, given.values()))
        if hands_back:
            builder.run(replay.decline_if_none, FRAME, returned)
        for place, root in enumerate(node.makes):
            checked = root.layout.is_addressable
            made = builder.make(replay.adopt, returned, place, binding(root.layout) if checked else [0], checked)
            memory.homes[root] = Address(made.slot)
        builder.drop(returned)
