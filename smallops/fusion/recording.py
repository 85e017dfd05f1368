"""A recording: from a captured graph, through the passes and lowering, to a plan and what is known of it."""

from dataclasses import dataclass

import torch

from smallops.dispatch.checking import Snapshot
from smallops.dispatch.decisions import RoutedOp
from smallops.dispatch.function import Handle
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.trees import Args, Kwargs, tensors_in
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.python.guards import Guards
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.capture.run import guards_of
from smallops.fusion.confirmation import Transcript
from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.fusion.graph.ir import Graph
from smallops.fusion.graph.passes import optimize
from smallops.fusion.graph.printing import Printer
from smallops.fusion.lowering import printing
from smallops.fusion.lowering.lower import Lowered, lower, lower_refusal


@dataclass(frozen=True)
class Recording:
    """What outlasts the recorder. It holds none of the arguments."""

    graph: Graph  # after the passes
    lowered: Lowered
    guards: Guards  # of the Python state
    transcript: Transcript
    generators: list[torch.Generator]
    holders: list[torch.Tensor]  # of the gradients that the function touches

    def routes(self) -> tuple[RoutedOp, ...]:
        spans = self.lowered.spans
        return tuple(
            RoutedOp(each.node.name, "torch" if each.left_to_torch else "numba", each.left_to_torch) for each in spans
        )

    def listing(self) -> str:
        return f"# graph\n{Printer(self.graph).graph()}\n\n# plan\n{printing.show(self.lowered)}"

    def snapshot(self, args: Args, kwargs: Kwargs) -> Snapshot:
        """Return all that a call may change."""
        snapshot, written = Snapshot(self.generators), {root for node in self.graph.nodes for root in node.writes}
        snapshot.grads = [(holder, holder.grad) for holder in self.holders]
        found = [root.holder for root in self.graph.inputs if root in written and not root.is_gradient]
        for tensor in tensors_in((args, kwargs, found, [grad for _, grad in snapshot.grads])):
            snapshot.add_values(tensor)
        return snapshot


def recording_of(plan: Plan | None) -> Recording | None:
    return plan.recording if plan and isinstance(plan.recording, Recording) else None


def replaying_plan(
    graph: Graph, transcript: Transcript, recorder: Recorder, arguments: Arguments, of_state: Guards, function: Handle
) -> Plan:
    guards = guards_of(recorder, arguments, of_state, graph.arithmetic.inputs.values())
    with recorder.unwatched:
        graph = optimize(graph)
        lowered = lower(graph, guards, arguments.end, function, recorder.unwatched)
    in_torch = sum(bool(span.left_to_torch) for span in lowered.spans)
    reason = f"it is one plan of {len(graph.nodes)} ops" + f", {in_torch} of them torch's" * bool(in_torch)
    plan = pack(lowered.program, arguments.signature, "numba", reason, threads=lowered.threads)
    plan.objects += graph, guards, arguments.types
    generators, holders = recorder.generators.watched(), list(recorder.tracker.gradients)
    plan.recording = Recording(graph, lowered, of_state, transcript, generators, holders)
    return plan


def refusing_plan(recorder: Recorder, arguments: Arguments, of_state: Guards, function: Handle) -> Plan:
    """Return a plan that has the function run as written, for as long as what prevented recording may be so."""
    graph = Graph(tuple(recorder.tracker.inputs), Arithmetic())
    guards = guards_of(recorder, arguments, of_state, arguments.numbers)
    plan = pack(lower_refusal(graph, guards, arguments.end, function), arguments.signature, "torch", recorder.failure)
    plan.objects += graph, guards, arguments.types
    return plan
