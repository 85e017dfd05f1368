"""What can come of recording a call."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from smallops.dispatch.obstacles import Obstacle, Place
from smallops.fusion.capture.python.facts import Fact
from smallops.fusion.capture.status import Outlook
from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.fusion.graph.ir import Graph
from smallops.fusion.recording import Blueprint, Circumstances, Draft


class Clues(NamedTuple):
    """What a call shows of whether later ones will be like it.

    Attributes:
        sizes: Those of all its arguments' dimensions.
        loops: The lengths of what it looped over.
        pinned_at, branched_at: Where it first relied on a changing number's value, and on a tensor's.
        has_compared: Whether it has gone by a comparison of changing numbers.
    """

    sizes: tuple[int, ...]
    loops: frozenset[int]
    pinned_at: Place | None
    branched_at: Place | None
    has_compared: bool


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
class Captured:
    """The call has become a graph.

    Attributes:
        needs_grad: Whether any of its results does.
        conditions: The comparisons of changing numbers that it went by.
        sizes: Those of its arguments and variables.
    """

    graph: Graph
    draft: Draft
    needs_grad: bool
    circumstances: Circumstances
    conditions: Arithmetic
    blueprint: Blueprint | None
    facts: tuple[Fact, ...] | None
    sizes: tuple[int, ...]
    clues: Clues

    def refused(self, obstacle: Obstacle) -> Refused:
        """Return the outcome if the graph is not to be replayed after all."""
        graph = replace(self.circumstances.graph, arithmetic=self.conditions)
        return Refused(obstacle, Outlook.LASTING, self.clues, (), self.circumstances._replace(graph=graph))
