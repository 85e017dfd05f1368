"""A recording: from a captured graph, through the passes and lowering, to a plan and what is known of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from smallops.autograd.attaching import attach
from smallops.autograd.describing import describe
from smallops.autograd.history import History
from smallops.dispatch.decisions import RoutedOp
from smallops.dispatch.function import Handle
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.packing import Plan, pack
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.python.guards import Guards
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.capture.run import Captured, guards_of
from smallops.fusion.checking import Footprint, footprint_of
from smallops.fusion.confirmation import Transcript
from smallops.fusion.graph.ir import Graph
from smallops.fusion.graph.passes import optimize
from smallops.fusion.graph.printing import Printer
from smallops.fusion.lowering import printing
from smallops.fusion.lowering.lower import Lowered, lower, lower_refusal


@dataclass(frozen=True)
class Draft:
    """What outlasts a run that no other has yet confirmed. It holds none of the arguments."""

    guards: Guards  # of the Python state
    transcript: Transcript
    branches: bool  # whether its guards may hold for a call that takes another path


@dataclass(frozen=True)
class Recording(Draft):
    graph: Graph  # after the passes
    lowered: Lowered
    footprint: Footprint

    def routes(self) -> tuple[RoutedOp, ...]:
        spans = self.lowered.spans
        return tuple(
            RoutedOp(each.node.name, "torch" if each.left_to_torch else "numba", each.left_to_torch) for each in spans
        )

    def listing(self) -> str:
        return f"# graph\n{Printer(self.graph).graph()}\n\n# plan\n{printing.show(self.lowered)}"


def draft_of(plan: Plan | None) -> Draft | None:
    return plan.recording if plan and isinstance(plan.recording, Draft) else None


def recording_of(plan: Plan | None) -> Recording | None:
    return plan.recording if plan and isinstance(plan.recording, Recording) else None


class Blueprint(NamedTuple):
    """All that a plan is made of.

    Attributes:
        graph: It is before the passes.
        history: That of its results, if any need grad.
        guards: Those of the state and of the arguments.
        types: The signature has the addresses of some.
    """

    graph: Graph
    history: History | None
    draft: Draft
    guards: Guards
    footprint: Footprint
    argument_end: int
    types: list[type]

    def plan(self, signature: list[int], function: Handle, on_slow: Callable[[], None]) -> Plan:
        """`function` is a handle on the fused function."""
        graph, draft = self.graph, self.draft
        attaching = self.history and functools.partial(attach, self.history, function.__smallops__.name, on_slow)
        with (unwatched := Unwatched()):
            graph = optimize(graph)
            lowered = lower(graph, self.guards, self.argument_end, function, unwatched, attaching)
        plan = pack(lowered.program, signature, "numba", lowered.summary, threads=lowered.threads)
        plan.objects += graph, self.guards, self.types
        plan.recording = Recording(draft.guards, draft.transcript, draft.branches, graph, lowered, self.footprint)
        return plan


class Finished(NamedTuple):
    """A run that has returned, and what can be made of it."""

    recorder: Recorder
    arguments: Arguments
    of_state: Guards
    function: Handle

    def blueprint(self, captured: Captured, draft: Draft) -> Blueprint:
        recorder, arguments, graph, history = self.recorder, self.arguments, captured.graph, None
        if captured.needs_grad:
            history = describe(recorder, captured.results)
            inputs, nodes = tuple(recorder.tracker.inputs), tuple(recorder.nodes)
            graph = replace(
                graph, inputs=inputs, arithmetic=recorder.tape.finish(), nodes=nodes, attached=history.tensors
            )
        guards, footprint = guards_of(recorder, arguments, self.of_state), footprint_of(recorder, graph)
        return Blueprint(graph, history, draft, guards, footprint, arguments.end, arguments.types)

    def candidate(self, graph: Graph, draft: Draft) -> Plan:
        """Return a plan that only tells whether another call is like this one. Most of the work waits for that."""
        plan = self._only_guards(Graph(graph.inputs, graph.arithmetic, variables=graph.variables), "numba", "")
        plan.recording = draft
        return plan

    def refusing(self) -> Plan:
        """Return a plan that has the function run as written, for as long as what prevented recording may be so."""
        recorder, variables = self.recorder, tuple(self.recorder.state.variables.listed)
        graph = Graph(
            tuple(recorder.tracker.inputs), recorder.conditions or recorder.tape.conditions(), variables=variables
        )
        return self._only_guards(graph, "torch", recorder.failure)

    def _only_guards(self, graph: Graph, route: str, reason: str) -> Plan:
        guards = guards_of(self.recorder, self.arguments, self.of_state)
        program = lower_refusal(graph, guards, self.arguments.end, self.function)
        plan = pack(program, self.arguments.signature, route, reason)
        plan.objects += graph, guards, self.arguments.types
        return plan
