"""Puts a graph's program together."""

from typing import NamedTuple

from smallops.compiler.structs import joined
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.program import CHANGED_DURING_CALL, FRAME, Held, Made, Objects, Program, ProgramBuilder, Step
from smallops.graph.ir import Graph
from smallops.graph.lowering import prologue, torch_steps
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.choices import choose, needing_tensors
from smallops.graph.lowering.commit import CommitLowering
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.nodes import NodeLowering
from smallops.graph.lowering.outputs import Attach, OutputLowering
from smallops.graph.lowering.prologue import PackedGuards
from smallops.graph.lowering.subroutines import Subroutines
from smallops.graph.lowering.torch_steps import Span
from smallops.graph.lowering.transaction import Transaction
from smallops.native.runtime import paths, replay


class Lowered(NamedTuple):
    program: Program
    spans: list[Span]  # one for each node, a subroutine's too, with its steps counted from the end of the prologue
    threads: int  # torch's thread count, if the routes depend on it

    @property
    def summary(self) -> str:
        in_torch = sum(bool(span.left_to_torch) for span in self.spans)
        return f"it is one plan of {len(self.spans)} ops" + f", {in_torch} of them torch's" * bool(in_torch)


def lower(
    graph: Graph,
    guards: PackedGuards,
    argument_end: int,
    function: object,
    unwatched: Unwatched,
    attach: Attach | None = None,
) -> Lowered:
    """Return the program for a graph. Whoever runs it must keep the graph and the guards alive.

    `function` is a handle on the fused function, and `argument_end` the first slot after its arguments.
    It may raise `MustInlineError`.
    """
    builder = ProgramBuilder(argument_end)
    memory = Memory(builder, graph)
    numbers = NumberLowering(builder, graph)
    choices = choose(graph.nodes, unwatched)
    commit = CommitLowering(graph, guards)
    pairs = list(zip(graph.nodes, choices, strict=True))
    numbers.set_native([place for node, choice in pairs for place in choice.native_numbers(node)])
    transaction = Transaction(builder, memory, numbers, graph, pairs, commit.may_conflict)
    subroutines = Subroutines(builder, memory, numbers, transaction)
    nodes = NodeLowering(builder, memory, numbers, graph, pairs, transaction)
    nodes.lower({*graph.outputs, *needing_tensors(pairs)}, subroutines.call)
    nodes.keep_arrays_apart()
    outputs = OutputLowering(builder, memory, numbers, graph, nodes.spans)
    returned = outputs.lower(attach)
    commit.lower(builder, memory, outputs.make, transaction.flag_for_conflicts)
    builder.writes = [(memory.homes[root].slot, bumps) for root, bumps in graph.version_bumps]
    builder.scratch_size = memory.scratch.size

    # The prologue is made last, since it checks what the other steps rely on.
    body = builder.steps
    builder.steps = []
    if turns := nodes.turns:
        builder.run(paths.skip_if_wrong, FRAME, turns, len(turns))
    prologue.check_call(builder, graph, guards, memory, numbers, function)
    if apart := nodes.separations:
        builder.run(replay.check_apart, FRAME, [slot for pair in apart for slot in pair], len(apart))
    if versions := [[memory.homes[a].slot, memory.homes[b].slot, shared] for a, b, shared in graph.shared_versions]:
        builder.run(replay.check_versions, FRAME, joined(versions), len(versions))
    transaction.admit()
    if graph.effects or any(step.operands[-1:] == (CHANGED_DURING_CALL,) for step in (*builder.steps, *body)):
        builder.steps.insert(0, prologue.hold_arguments(builder))
    builder.begin_effects()  # so a dry call runs nothing more
    with_steps = [span for span in nodes.spans if span.end > span.first]
    take_over = torch_steps.fallback(with_steps, len(builder.steps), numbers.slot)
    builder.steps += body

    target = builder.new_slot(unused=True)
    address = Made(builder.new_slot(unused=True))
    fallback = Step.of(replay.fallback, (Held(take_over), Objects((address,)), CHANGED_DURING_CALL), target)
    threads = max((each.threads for each in choices), default=0)
    return Lowered(builder.build(returned, fallback), nodes.spans + subroutines.spans, threads)


def lower_refusal(graph: Graph, guards: PackedGuards, argument_end: int, function: object) -> Program:
    """Return a program that has the function run as written, for as long as its guards and inputs are the same."""
    builder = ProgramBuilder(argument_end)
    memory = Memory(builder, graph)
    prologue.check_call(builder, graph, guards, memory, NumberLowering(builder, graph), function)
    builder.begin_effects()
    builder.run(replay.decline)
    return builder.build(None)
