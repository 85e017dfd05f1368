"""The step that assigns a replay's gradients and makes its effects, unless another thread has come first."""

from collections.abc import Callable

from smallops.compiler.structs import joined
from smallops.dispatch.program import FRAME, Held, Made, ProgramBuilder
from smallops.graph.ir import Argument, Container, Effect, Graph, Output, Place, Symbol, Variable
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.prologue import GRAD, Guard, PackedGuards, whereabouts
from smallops.graph.references import Reference
from smallops.native.runtime import commit, guards, replay

_CHANGING = (Output, Container, Symbol, Argument, Reference)
_OF_A_PLACE = (guards.LOOKUP, guards.ENTRY, guards.KEY, guards.ITEM, guards.FIELD, guards.ATTRIBUTE, guards.LENGTH)
_STORED = (guards.ATTRIBUTE, guards.ARGUMENT_STORED)


class CommitLowering:
    """What the call has read of the places that it changes, and on its way to them, is checked once more.

    Attributes:
        may_conflict: Whether it changes a place that it has read, so that it could lose another thread's update.
    """

    def __init__(self, graph: Graph, packed: PackedGuards) -> None:
        self._graph = graph
        places = [each.place for each in graph.effects if each.place]
        self._holders = {_identity(each.holder) for each in places}
        self._entries = {(_identity(each.holder), each.key) for each in places if each.kind == guards.LOOKUP}
        self._assigned = {(each.kind, _identity(each.holder), each.key) for each in places}

        candidates = [each for each in packed if each.kind in _OF_A_PLACE] if places else []
        updated = list(filter(self._is_about_a_change, candidates))
        self._guards = updated + [each for each in candidates if id(each.expected) in self._holders]
        if graph.gradients:  # another thread's backward pass may have made one meanwhile
            self._guards += [each for each in packed if each.kind in _STORED and each.key.get() == GRAD]
        updated_variables = list(filter(self._is_assigned, graph.variables))
        logs = [each for each in graph.variables if Argument(each.slot) in self._holders]
        variables = [Place(each.kind, each.holder, each.key, each.slot) for each in (*updated_variables, *logs)]
        self._places = [each for each in places if each.kind != guards.LENGTH] + variables
        self.may_conflict = bool(updated or updated_variables or any(each.was is not None for each in places))

    def lower(
        self, builder: ProgramBuilder, memory: Memory, make: Callable[[object], Made], flag: bytearray | None
    ) -> None:
        """`make` gives the slot of an operand, and `flag` is to be set at a conflict."""
        graph = self._graph
        if not (graph.gradients or graph.effects):
            return

        def call(effect: Effect) -> list[int]:
            operands = [-make(each).slot if type(each) in _CHANGING else id(each) for each in effect.operands]
            return [id(effect.function), len(operands), *operands]

        def operand(reference: Reference | None) -> int:
            return 0 if reference is None else reference.cell if reference.is_kept else make(reference).slot

        def words_of(guard: Guard) -> list[int]:
            objects = {name: operand(getattr(guard, name)) for name in ("holder", "key", "expected")}
            return guards.PackedGuard.pack(kind=guard.kind, position=guard.position, **objects)

        words = commit.Commit.pack(
            shuns_threads=id(flag) if flag else 0,
            guard_count=len(self._guards),
            guards=[word for each in self._guards for word in words_of(each)],
            place_count=len(self._places),
            places=joined(_packed(each, make(each.holder).slot) for each in self._places),
            gradient_count=len(graph.gradients),
            gradients=joined([memory.homes[holder].slot, make(grad).slot] for holder, grad in graph.gradients),
            call_count=len(graph.effects),
            calls=joined(map(call, graph.effects)),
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


def _packed(place: Place, slot_of_holder: int) -> list[int]:
    expected = commit.ANYTHING if place.was is None else place.was
    return [expected, *replay.Binding.pack(slot=slot_of_holder, **whereabouts(place.kind, place.key))]
