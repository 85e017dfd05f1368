"""The steps of a graph's nodes."""

import functools
from numbers import Real
from typing import Any, NamedTuple, cast

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.op import Op
from smallops.dispatch.program import FRAME, Address, Held, Made, Program, ProgramBuilder
from smallops.dispatch.signature import Call, by_slot
from smallops.dispatch.trees import mapped
from smallops.dispatch.values import Buffer, GeneratorArgument, NumberArgument, UnsupportedError, number_forms
from smallops.fusion.graph import chains
from smallops.fusion.graph.ir import (
    Form,
    Graph,
    Input,
    Layout,
    Node,
    Root,
    Symbol,
    View,
    assert_true,
    expect,
    put_window,
    take_window,
)
from smallops.fusion.graph.selection import NO_KERNEL, kernel_call
from smallops.fusion.lowering.memory import Memory
from smallops.fusion.lowering.numbers import NumberLowering
from smallops.fusion.lowering.paths import PathLowering
from smallops.fusion.lowering.prologue import binding
from smallops.fusion.lowering.torch_steps import Span, torch_call, torch_read
from smallops.native.abi.plan import FIRST_ARGUMENT, SCRATCH_SLOT, NumberForms
from smallops.native.abi.tags import FITS_ANY
from smallops.native.runtime import paths, replay


class Choice(NamedTuple):
    """How a node is made: by an op's program on some operands, or else by torch for a reason."""

    program: Program | None = None
    operands: dict[int, object] = {}  # noqa: RUF012 - by the program's slots
    length: int = 0  # of a shape-polymorphic program's tensors
    left_to_torch: str = ""
    threads: int = 0  # torch's thread count, if the choice of a program depends on it

    def native_numbers(self) -> list[int]:
        """Return the places of the changing numbers that the program reads."""
        symbols = ((slot, each) for slot, each in self.operands.items() if type(each) is Symbol)
        return [each.place for slot, each in symbols if self.program and self.program.reads_number(slot)]


def choose(nodes: tuple[Node, ...], unwatched: Unwatched) -> list[Choice]:
    """Ask the planner about each node, as a call on tensors of the same form would."""

    @functools.cache
    def tensor(layout: Layout, requires_grad: bool) -> torch.Tensor:
        return layout.new_tensor().requires_grad_(requires_grad)

    def example(leaf: object) -> object:
        if isinstance(leaf, View | Form):
            return tensor(leaf.layout, isinstance(leaf, View) and leaf.requires_grad)
        return leaf.example if isinstance(leaf, Symbol) else leaf

    program_of = functools.cache(_group_program)

    def for_node(node: Node) -> Choice:
        if node.parts is not None:
            operands = by_slot(node.args, node.kwargs)
            described = tuple(_described(each, slot) for slot, each in operands.items())
            program = program_of(node.op, node.makes[0].layout, described, tuple(node.kwargs))
            return Choice(program, operands, threads=max((for_node(each).threads for each in node.parts), default=0))
        if node.op is take_window or node.op is put_window:
            return Choice()
        if node.left_to_torch or node.only_allocates or node.op is assert_true or node.tells_python:
            return Choice(left_to_torch=node.left_to_torch)
        if not (call := kernel_call(node.op, node.args, node.kwargs)):
            return Choice(left_to_torch=NO_KERNEL)
        decision = mapped(example, call).ask(call.dispatcher.planning, unwatched)
        if not (decision.plan and decision.plan.program):
            return Choice(left_to_torch=decision.reason)
        operands = by_slot(call.args, call.kwargs)
        lengths = (each.layout.extent for each in operands.values() if isinstance(each, View | Form))
        return Choice(decision.plan.program, operands, max(lengths, default=0), threads=decision.plan.layout.threads)

    return list(map(for_node, nodes))


def _overwritable(node: Node) -> list[Root]:
    """Return the operands that an elementwise node could store its result over, and so keep to memory in the cache."""
    if not (node.formula or node.op is chains.elementwise) or node.may_raise or not node.makes:
        return []
    in_part = {each.root for each in node.operands if type(each) is View and not each.is_whole}
    return [root for root in node.reads if root not in in_part and root.layout == node.makes[0].layout]


def _described(operand: object, slot: int) -> object:
    if type(operand) is View:
        return Buffer(*operand.layout, slot)
    value = operand.example if type(operand) is Symbol else operand
    # The planner has seen to it that a part's numbers fit.
    return NumberArgument(type(value), FITS_ANY, slot) if isinstance(value, Real) else value


def _group_program(rule: Any, result: Layout, operands: tuple[object, ...], names: tuple[str, ...]) -> Program:
    args, kwargs = operands[: len(operands) - len(names)], dict(zip(names[::-1], operands[::-1], strict=False))
    plan = PlanBuilder(Call(cast(Op, rule), operands, {}, (), FIRST_ARGUMENT + len(operands), 0))
    rule(plan, out := plan.result(result.new_tensor()), *args, **kwargs)
    return plan.build(out)


class NodeLowering:
    """Adds each node's steps, and keeps its roots for as long as they are needed.

    Attributes:
        spans: Which steps each node became.
        separations: The pairs of inputs' slots that those take to be apart.
    """

    def __init__(
        self, builder: ProgramBuilder, memory: Memory, numbers: NumberLowering, graph: Graph, choices: list[Choice]
    ) -> None:
        self._builder, self._memory, self._numbers, self._graph = builder, memory, numbers, graph
        self._choices = list(zip(graph.nodes, choices, strict=True))
        starts = [cast(Symbol, node.args[1]).place for node in graph.nodes if node.op in (take_window, put_window)]
        numbers.find_native([*starts, *(place for choice in choices for place in choice.native_numbers())])
        last_check = max((place for place, node in enumerate(graph.nodes) if self._may_leave(node)), default=0)
        self.paths = PathLowering(builder, memory, list(graph.nodes[:last_check]))
        self.spans: list[Span] = []
        self.separations: dict[tuple[int, int], None] = {}
        self._after_effects = False

    def lower(self) -> None:
        builder, memory, graph, pairs = self._builder, self._memory, self._graph, self._choices
        last_use = {root: node for node in graph.nodes for root in (*node.makes, *node.reads) if type(root) is Root}
        tensors = {*graph.outputs, *(root for node, choice in pairs if choice.left_to_torch for root in node.reads)}
        for node, choice in pairs:
            self.paths.before(node)
            spent = (each for each in _overwritable(node) if last_use.get(each) is node and memory.is_scratch(each))
            for root in () if choice.left_to_torch else node.makes:
                memory.allocate(root, root in tensors, graph.outputs.get(root, []), over=next(spent, None))
            first, leftovers = len(builder.steps), []
            if choice.program:
                leftovers = self._inline(node, choice.program, choice)
            elif node.gives is not None:
                self._read(node, node.gives)
            elif choice.left_to_torch:
                self._call_torch(node)
            elif node.op is expect:
                self.paths.check(paths.expect_flag, self._element(node), outcome := bool(node.args[1]), outcome=outcome)
            elif node.op is take_window or node.op is put_window:
                self._copy_window(node)
            elif node.op is assert_true:
                builder.run(replay.require_true, self._element(node))
            self._after_effects |= node.has_effects
            homes = {root: memory.homes[root] for root in (*node.reads, *node.makes) if root in memory.homes}
            self.spans.append(Span(first, len(builder.steps), node, choice.left_to_torch, homes, self._after_effects))
            for made in leftovers:  # after the span, which a fallback skips the rest of
                builder.drop(made)
            for root in homes:
                if last_use.get(root) is node and root not in graph.outputs:
                    memory.release(root)
        self._keep_arrays_apart()

    def _may_leave(self, node: Node) -> bool:
        return node.op is expect or (node.gives is not None and self._numbers.may_fail(node.gives))

    def _element(self, node: Node) -> Buffer:
        view = cast(View, node.args[0])
        return Buffer(*view.layout, *self._memory.address_of(view))

    def _copy_window(self, node: Node) -> None:
        root, start, window = cast(tuple[View, Symbol, View], node.args)
        window = node.makes[0].whole if node.op is take_window else window
        whole, part = (Buffer(torch.uint8, (), (), *self._memory.address_of(each)) for each in (root, window))
        slot, offset = self._numbers.forms_of(start)
        at = Buffer(torch.float64, (), (), slot, offset + NumberForms.fields["double"].offset)
        sizes = root.dtype.itemsize, window.layout.nbytes
        self._builder.run(replay.copy_window, whole, at, part, *sizes, int(node.op is put_window))

    def _read(self, node: Node, place: int) -> None:
        if node.left_to_torch:
            given = self._objects_of(node)
            read = torch_read(node, {key: place for place, key in enumerate(given)})
            value = self._builder.call_python(read, *map(Made, given.values()))
        else:
            value = self._builder.boxed(self._element(node))
        if verdict := self._numbers.take(place, value):
            if self._may_leave(node):
                self.paths.check(paths.expect_numbers, verdict, outcome=self._numbers.outcomes(place))
            self._builder.drop(verdict)

    def _keep_arrays_apart(self) -> None:
        """NumPy gets an array before any node has run, so none may write there."""
        arithmetic, homes = self._graph.arithmetic, self._memory.homes
        arrays = [slot for place, slot in arithmetic.inputs.items() if arithmetic.values[place] is None]
        written = {root for node in self._graph.nodes for root in node.writes if isinstance(root, Input)}
        self.separations |= {
            (slot, homes[root].slot): None for slot in arrays for root in written if homes[root].slot != slot
        }

    def _objects_of(self, node: Node) -> dict[Root | type[Symbol], int]:
        """Return the slots that Python needs in order to make a node's call."""
        homes = self._memory.homes
        given: dict[Root | type[Symbol], int] = {each: homes[each].slot for each in node.reads if each in homes}
        return given | ({Symbol: self._numbers.slot} if Symbol in map(type, node.operands) else {})

    def _inline(self, node: Node, program: Program, choice: Choice) -> list[Made]:
        builder, memory, given = self._builder, self._memory, []
        places = {SCRATCH_SLOT: Address(SCRATCH_SLOT, memory.scratch.take(program.scratch_size))}
        for slot, value in choice.operands.items():
            if isinstance(value, View):
                places[slot] = memory.address_of(value)
            elif program.reads_number(slot):
                places[slot] = (
                    self._numbers.forms_of(value) if isinstance(value, Symbol) else builder.keep(number_forms(value))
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

    def _call_torch(self, node: Node) -> None:
        builder, memory, given = self._builder, self._memory, self._objects_of(node)
        hands_back = not (self._after_effects or node.has_effects)
        call = torch_call(node, {key: place for place, key in enumerate(given)}, hands_back)
        returned = builder.call_python(call, *map(Made, given.values()))
        if hands_back:
            builder.run(replay.decline_if_none, FRAME, returned)
        for place, root in enumerate(node.makes):
            checked = root.layout.is_addressable
            made = builder.make(replay.adopt, returned, place, binding(root.layout) if checked else [0], checked)
            memory.homes[root] = Address(made.slot)
        builder.drop(returned)
