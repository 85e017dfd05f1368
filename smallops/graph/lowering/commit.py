"""The step that assigns a replay's gradients and makes its effects, unless they conflict with another thread's."""

from collections.abc import Callable

from smallops.compiler.structs import joined
from smallops.dispatch.program import FRAME, Held, Made, ProgramBuilder
from smallops.graph.ir import Argument, Container, Destination, Effect, Graph, Output, Symbol, Variable
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.prologue import GRAD, Guard, PackedGuards, location_fields
from smallops.graph.references import Reference
from smallops.native.runtime import commit, guards, replay

_IN_SLOTS = (Output, Container, Symbol, Argument, Reference)  # any other operand is a constant
_OF_LOCATION = (guards.LOOKUP, guards.ENTRY, guards.KEY, guards.ITEM, guards.FIELD, guards.ATTRIBUTE, guards.LENGTH)
_STORED = (guards.ATTRIBUTE, guards.ARGUMENT_STORED)


class CommitLowering:
    """Adds the commit step. It first checks again what the call read at the locations it changes, and on the way there.

    Attributes:
        may_conflict: Whether the call changes a location that it has read, and so could lose another thread's update.
    """

    def __init__(self, graph: Graph, packed: PackedGuards) -> None:
        self._graph = graph
        locations = [each.destination for each in graph.effects if each.destination]
        self._holders = {_identity(each.holder) for each in locations}
        self._entries = {(_identity(each.holder), each.key) for each in locations if each.kind == guards.LOOKUP}
        self._assigned = {(each.kind, _identity(each.holder), each.key) for each in locations}

        candidates = [each for each in packed if each.kind in _OF_LOCATION] if locations else []
        updated = list(filter(self._is_about_a_change, candidates))
        self._guards = updated + [each for each in candidates if id(each.expected) in self._holders]
        if graph.gradients:  # another thread's backward pass may have made one meanwhile
            self._guards += [each for each in packed if each.kind in _STORED and each.key.get() == GRAD]
        updated_variables = list(filter(self._is_assigned, graph.variables))
        containers = [each for each in graph.variables if Argument(each.slot) in self._holders]
        variables = [
            Destination(each.kind, each.holder, each.key, each.slot) for each in (*updated_variables, *containers)
        ]
        self._locations = [each for each in locations if each.kind != guards.LENGTH] + variables
        self.may_conflict = bool(updated or updated_variables or any(each.was is not None for each in locations))

    def lower(
        self, builder: ProgramBuilder, memory: Memory, make: Callable[[object], Made], flag: bytearray | None
    ) -> None:
        """Add the step, if there is anything to commit. `make` gives an operand's slot. A conflict sets `flag`."""
        graph = self._graph
        if not (graph.gradients or graph.effects):
            return

        def packed_call(effect: Effect) -> list[int]:
            operands = [-make(each).slot if type(each) in _IN_SLOTS else id(each) for each in effect.operands]
            return [id(effect.function), len(operands), *operands]

        def operand(reference: Reference | None) -> int:
            return 0 if reference is None else reference.cell if reference.is_kept else make(reference).slot

        def packed_guard(guard: Guard) -> list[int]:
            objects = {name: operand(getattr(guard, name)) for name in ("holder", "key", "expected")}
            return guards.PackedGuard.pack(kind=guard.kind, position=guard.position, **objects)

        words = commit.Commit.pack(
            single_thread_flag=id(flag) if flag else 0,
            guard_count=len(self._guards),
            guards=joined(map(packed_guard, self._guards)),
            location_count=len(self._locations),
            locations=joined(_packed_location(each, make(each.holder).slot) for each in self._locations),
            gradient_count=len(graph.gradients),
            gradients=joined([memory.homes[holder].slot, make(grad).slot] for holder, grad in graph.gradients),
            call_count=len(graph.effects),
            calls=joined(map(packed_call, graph.effects)),
        )
        builder.run(commit.commit, FRAME, words, Held(GRAD), Held(flag))

    def _is_about_a_change(self, guard: Guard) -> bool:
        if guard.kind == guards.LOOKUP:
            return (id(guard.holder), guard.key.get()) in self._entries
        if guard.kind == guards.ATTRIBUTE:
            return (guard.kind, id(guard.holder), guard.key.get()) in self._assigned
        return id(guard.holder) in self._holders

    def _is_assigned(self, variable: Variable) -> bool:
        return (variable.kind, id(variable.holder), variable.key) in self._assigned


def _identity(holder: object) -> object:
    return holder if type(holder) is Argument else id(holder)


def _packed_location(location: Destination, slot_of_holder: int) -> list[int]:
    expected = commit.ANYTHING if location.was is None else location.was
    return [expected, *replay.Binding.pack(slot=slot_of_holder, **location_fields(location.kind, location.key))]
