"""The steps of a graph's nodes."""

from collections.abc import Callable, Collection
from typing import cast

import torch

from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.program import FRAME, Address, Compiled, Held, Made, Operand, Program, ProgramBuilder
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError, number_forms
from smallops.graph import chains
from smallops.graph.interpreter import Indices
from smallops.graph.ir import Graph, Input, Node, Root, Symbol, View, assert_true, expect, put_window, take_window
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.choices import Choice
from smallops.graph.lowering.jit_steps import call_kernel
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.prologue import binding
from smallops.graph.lowering.reversibility import Recovery
from smallops.graph.lowering.torch_steps import Span, torch_call, torch_read
from smallops.graph.lowering.transaction import Journaling
from smallops.native.abi.plan import SCRATCH_SLOT
from smallops.native.runtime import paths, replay


def _overwritable(node: Node) -> list[Root]:
    """Return the roots that an elementwise node could overwrite with its result. Their memory is still in the cache."""
    if not (node.formula or node.op is chains.elementwise) or node.may_raise or not node.makes:
        return []
    in_part = {each.root for each in node.operands if type(each) is View and not each.is_whole}
    return [root for root in node.reads if root not in in_part and root.layout == node.makes[0].layout]


class NodeLowering:
    """Adds each node's steps, and keeps its roots for as long as they are needed.

    Attributes:
        spans: The steps that each node became.
        separations: The pairs of slots whose inputs must not overlap for those steps to be right.
        turns: For each check of the path, a hash of the outcomes up to there. See `native.runtime.paths`.
    """

    def __init__(
        self,
        builder: ProgramBuilder,
        memory: Memory,
        numbers: NumberLowering,
        graph: Graph,
        pairs: list[tuple[Node, Choice]],
        transaction: Journaling,
    ) -> None:
        self._builder = builder
        self._memory = memory
        self._numbers = numbers
        self._graph = graph
        self._pairs = pairs
        self._transaction = transaction
        self.spans: list[Span] = []
        self.separations: dict[tuple[int, int], None] = {}
        self.turns: list[int] = []

    def lower(self, tensors: Collection[Root], call: Callable[[Node, Choice], None] | None = None) -> None:
        """Add the steps. `tensors` are the roots that need a tensor, and `call` adds the steps of a call node."""
        builder = self._builder
        memory = self._memory
        graph = self._graph
        last_use = {root: node for node in graph.nodes for root in (*node.makes, *node.reads) if type(root) is Root}
        last_use = {root: node for root, node in last_use.items() if root not in graph.outputs}
        for index, (node, choice) in enumerate(self._pairs):
            recovery = self._transaction.before(index)
            hands_back = recovery is not Recovery.RAISE
            spent = (each for each in _overwritable(node) if last_use.get(each) is node and memory.is_scratch(each))
            for root in () if choice.left_to_torch else (each for each in node.makes if each not in memory.homes):
                memory.allocate(root, root in tensors, graph.outputs.get(root, []), over=next(spent, None))
            first = len(builder.steps)
            leftovers = []
            if choice.program:
                leftovers = self._inline(node, choice.program, choice)
                self._transaction.within(index, first)
            elif node.gives is not None:
                self._read(node, node.gives, hands_back)
            elif choice.left_to_torch:
                self._call_torch(node, hands_back)
            elif choice.body and call:
                call(node, choice)
                self._keep_operands_apart(node)
            elif type(node.op) is JitCall:
                call_kernel(builder, memory, self._numbers, node, hands_back)
            elif node.op is expect:
                outcome = bool(node.args[1])
                self._check_path(paths.expect_flag, self._element(node), outcome, outcome=outcome)
            elif node.op is take_window or node.op is put_window:
                self._copy_window(node)
            elif node.op is assert_true:
                builder.run(replay.require_true, self._element(node))
            homes = {root: memory.homes[root] for root in (*node.reads, *node.makes) if root in memory.homes}
            self.spans.append(Span(first, len(builder.steps), node, choice, homes, recovery))
            self._transaction.after(index)
            for made in leftovers:  # not within the span, since a fallback skips the rest of that
                builder.drop(made)
            for root in homes:
                if last_use.get(root) is node:
                    memory.release(root)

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
            indices, objects = self._objects_of(node)
            value = self._builder.call_python(torch_read(node, indices), *objects)
        else:
            value = self._builder.boxed(self._element(node))
        if status := self._numbers.take(place, value, raises=not hands_back):
            if self._numbers.may_leave(node):
                self._check_path(paths.expect_numbers, status, outcome=self._numbers.outcomes(place))
            elif hands_back:
                self._builder.run(replay.decline_if_none, FRAME, status)
            self._builder.drop(status)

    def _keep_operands_apart(self, call: Node) -> None:
        homes = self._memory.homes
        written, used = (
            {homes[root].slot for root in each if isinstance(root, Input)} for each in (call.writes, call.reads)
        )
        self.separations |= {(min(a, b), max(a, b)): None for a in written for b in used if a != b}

    def keep_arrays_apart(self) -> None:
        """Require that no node writes to an array that the arithmetic uses, since NumPy reads it before they run."""
        arithmetic = self._graph.arithmetic
        homes = self._memory.homes
        arrays = [slot for place, slot in arithmetic.inputs.items() if arithmetic.values[place] is None]
        written = {root for node in self._graph.nodes for root in node.writes if isinstance(root, Input)}
        used = {root for node in self._graph.nodes for root in node.reads}
        arrays += [homes[root].slot for root in self._graph.inputs if root.is_array and root not in used]
        self.separations |= {
            (slot, homes[root].slot): None for slot in arrays for root in written if homes[root].slot != slot
        }

    def _objects_of(self, node: Node) -> tuple[Indices, list[Made]]:
        """Return the objects that Python needs for a node's call: the index of each, and their slots."""
        homes = self._memory.homes
        slots: dict[Root | type[Symbol], int] = {each: homes[each].slot for each in node.reads if each in homes}
        slots |= {Symbol: self._numbers.slot} if Symbol in map(type, node.operands) else {}
        return {key: index for index, key in enumerate(slots)}, list(map(Made, slots.values()))

    def _inline(self, node: Node, program: Program, choice: Choice) -> list[Made]:
        """Add the steps of a node's program. Return the objects that they leave in slots."""
        builder = self._builder
        memory = self._memory
        given = []
        addresses = {SCRATCH_SLOT: Address(SCRATCH_SLOT, memory.scratch.take(program.scratch_size))}
        for slot, value in choice.operands.items():
            if isinstance(value, View):
                addresses[slot] = memory.address_of(value)
            elif program.reads_number(slot) and isinstance(value, Symbol):
                addresses[slot] = self._numbers.forms_of(value)
            elif program.reads_number(slot):
                addresses[slot] = builder.keep_for(value, number_forms)
            elif isinstance(program.arguments[slot], GeneratorArgument):
                given.append(builder.make(replay.put_object, Held(value)))
                addresses[slot] = Address(given[-1].slot)
        results = [each for each in program.outputs if isinstance(each, Buffer) and each.slot >= program.argument_end]
        if [each.dtype for each in results] != [root.layout.dtype for root in node.makes]:
            raise UnsupportedError("another thread changed the default dtype")
        addresses |= {each.slot: memory.homes[root] for each, root in zip(results, node.makes, strict=True)}
        leftovers = builder.inline(program, addresses, choice.length)
        memory.scratch.give_back(addresses[SCRATCH_SLOT].offset)

        for pair in program.separations:
            roots = {each.root for each in map(choice.operands.get, pair[:2]) if isinstance(each, View)}
            if len(roots) == 2 and all(isinstance(root, Input) for root in roots):
                low, high = sorted(memory.homes[root].slot for root in roots)
                self.separations[low, high] = None
        return given + leftovers

    def _call_torch(self, node: Node, hands_back: bool) -> None:
        builder = self._builder
        indices, objects = self._objects_of(node)
        returned = builder.call_python(torch_call(node, indices, hands_back), *objects)
        if hands_back:
            builder.run(replay.decline_if_none, FRAME, returned)
        for index, root in enumerate(node.makes):
            checked = root.layout.is_addressable
            made = builder.make(replay.adopt, returned, index, binding(root.layout) if checked else [0], checked)
            self._memory.homes[root] = Address(made.slot)
        builder.drop(returned)
