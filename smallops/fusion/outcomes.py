"""The three outcomes of recording a call: `Captured`, `Repeated` and `Refused`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from smallops.dispatch.allowance import Work
from smallops.dispatch.decisions import Decision
from smallops.dispatch.obstacles import Obstacle, SourceLine
from smallops.dispatch.packing import Plan
from smallops.fusion.recording import Circumstances, PlanInputs
from smallops.graph.arithmetic import Arithmetic
from smallops.graph.ir import Graph
from smallops.observer.status import Outlook


class Clues(NamedTuple):
    """What recording a call cost, and the signs of whether later calls will be like it.

    Attributes:
        pinned_at: The line that first relied on a symbolic number's value.
        branched_at: The line that first branched on a tensor's value.
        has_compared: Whether it branched on a comparison of symbolic numbers.
        size: The value of the changing size that it tried to follow, if any.
        has_coincidence: Whether that size happened to equal another.
    """

    work: Work
    pinned_at: SourceLine | None = None
    branched_at: SourceLine | None = None
    has_compared: bool = False
    size: int | None = None
    has_coincidence: bool = False


@dataclass(frozen=True)
class Refused:
    """No replay could stand for the call.

    Attributes:
        others: The obstacles after the first.
        circumstances: When another call would be refused too. None means any call of the same signature.
    """

    obstacle: Obstacle
    outlook: Outlook
    clues: Clues
    others: tuple[Obstacle, ...] = ()
    circumstances: Circumstances | None = None

    def decision(self, plan: Plan | None) -> Decision:
        return Decision("torch", self.obstacle.reason, plan, code=self.obstacle.code)


@dataclass(frozen=True)
class Repeated:
    """The call has done just what an earlier one did, whose guards held."""

    clues: Clues


@dataclass(frozen=True)
class Captured:
    """The call has become a graph.

    Attributes:
        graph: The call's own ops. The graph in `plan_inputs` also has those that save tensors for fused nodes.
        conditions: The comparisons of symbolic numbers on which the call branched.
    """

    graph: Graph
    plan_inputs: PlanInputs
    conditions: Arithmetic
    clues: Clues

    def refused(self, obstacle: Obstacle) -> Refused:
        """Return the outcome if the graph is not to be replayed after all."""
        circumstances = self.plan_inputs.circumstances
        graph = replace(circumstances.graph, arithmetic=self.conditions)
        return Refused(obstacle, Outlook.LASTING, self.clues, (), circumstances._replace(graph=graph))


Outcome = Captured | Repeated | Refused
