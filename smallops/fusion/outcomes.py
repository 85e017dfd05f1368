"""What can come of recording a call."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from smallops.dispatch.allowance import Work
from smallops.dispatch.obstacles import Obstacle, SourceLine
from smallops.fusion.recording import Circumstances, PlanInputs
from smallops.graph.arithmetic import Arithmetic
from smallops.graph.ir import Graph
from smallops.observer.status import Outlook


class Clues(NamedTuple):
    """What a call shows of whether later ones will be like it, and what recording it took.

    Attributes:
        pinned_at, branched_at: Where it first relied on a changing number's value, and on a tensor's.
        has_compared: Whether it has gone by a comparison of changing numbers.
        size: The changing one that it has tried to follow, if any.
        has_coincidence: Whether that happened to equal another size.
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
        circumstances: Those under which another call would be refused too. With none, any of its signature would.
    """

    obstacle: Obstacle
    outlook: Outlook
    clues: Clues
    others: tuple[Obstacle, ...] = ()
    circumstances: Circumstances | None = None


@dataclass(frozen=True)
class Repeated:
    """The call has done just what an earlier one did, whose guards held."""

    clues: Clues


@dataclass(frozen=True)
class Captured:
    """The call has become a graph.

    Attributes:
        graph: Unlike the plan_inputs's, it lacks the nodes that fill what fused nodes keep.
        conditions: The comparisons of changing numbers that it went by.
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
