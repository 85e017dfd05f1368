"""A recording: from a captured graph, through the passes and lowering, to a plan and what is known of it."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smallops.autograd import gate
from smallops.autograd.attaching import attach
from smallops.autograd.fused_nodes import NodeCredit
from smallops.autograd.history import History
from smallops.capture.node_builder import MAX_NODES
from smallops.capture.transcript import Transcript
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch.allowance import Work
from smallops.dispatch.decisions import RoutedOp
from smallops.dispatch.function import Handle
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.sizes import Domain
from smallops.dispatch.values import UnsupportedError
from smallops.fusion.checking import Footprint
from smallops.graph.ir import Graph
from smallops.graph.lowering import printing
from smallops.graph.lowering.choices import MustInlineError
from smallops.graph.lowering.lower import Lowered, lower, lower_refusal
from smallops.graph.lowering.transaction import may_add_to_gradients
from smallops.graph.passes import optimize
from smallops.graph.printing import Printer
from smallops.graph.subgraphs import inline_calls, inlined_size
from smallops.native.abi.search import ProbeError
from smallops.observer.checker import Checker

NO_PLAN = (UnsupportedError, CompilerUnavailableError, ProbeError)


@dataclass(frozen=True)
class RunSummary:
    """What is kept of a captured call, to compare it with later ones. It holds none of the arguments."""

    guards: Checker
    transcript: Transcript
    branches: bool  # whether its guards may hold for a call that takes another path
    work: Work
    is_evident: bool  # whether a second run could only do the same


@dataclass(frozen=True)
class Candidate(RunSummary):
    """A capture that has yet to be confirmed and lowered."""

    plan_inputs: "PlanInputs"


@dataclass(frozen=True)
class Recording(RunSummary):
    """A capture that has been lowered."""

    graph: Graph  # after the passes
    lowered: Lowered
    footprint: Footprint
    account: NodeCredit | None  # whether its fused nodes pay

    def restart(self) -> None:
        if self.account:
            self.account.restart()

    def routes(self) -> tuple[RoutedOp, ...]:
        spans = self.lowered.spans
        return tuple(
            RoutedOp(each.node.name, "torch" if each.left_to_torch else "numba", each.left_to_torch) for each in spans
        )

    def listing(self) -> str:
        return f"# graph\n{Printer(self.graph).graph()}\n\n# plan\n{printing.show(self.lowered)}"


def summary_of(plan: Plan | None) -> RunSummary | None:
    return plan.recording if plan and isinstance(plan.recording, RunSummary) else None


def recording_of(plan: Plan | None) -> Recording | None:
    return plan.recording if plan and isinstance(plan.recording, Recording) else None


class Circumstances(NamedTuple):
    """All that a call relied on, besides its signature.

    Attributes:
        graph: The call's inputs, variables and arithmetic, without any nodes.
        guards: The guards on Python's state and on the arguments.
        types: Types that the signature refers to by address, kept here so that they stay alive.
    """

    graph: Graph
    guards: Checker
    argument_end: int
    types: list[type]

    def only_checked(
        self, signature: list[int], function: Handle, route: str, reason: str, domain: Domain | None = None
    ) -> Plan:
        """Return a plan that checks these circumstances, and does nothing else."""
        program = lower_refusal(self.graph, self.guards, self.argument_end, function)
        plan = pack(program, signature, route, reason, domain)
        plan.objects.append(self)
        return plan


class PlanInputs(NamedTuple):
    """All that is needed to make a recording's plan.

    Attributes:
        graph: The graph before the passes.
        history: The autograd history of the results, if any need grad.
        domain: The sizes that the plan is to serve, if it is for many.
        signature: The signature with `Size`s, if it is for many.
    """

    graph: Graph
    history: History | None
    summary: RunSummary
    circumstances: Circumstances
    footprint: Footprint
    domain: Domain | None = None
    signature: list[int] | None = None

    def candidate(self, signature: list[int], function: Handle) -> Plan:
        """Return a plan that only tells whether another call is like this one. Lowering waits for that."""
        plan = self.circumstances.only_checked(self.signature or signature, function, "numba", "", self.domain)
        plan.recording = Candidate(**vars(self.summary), plan_inputs=self)
        return plan

    def plan(self, signature: list[int], function: Handle, on_slow: Callable[[], None]) -> Plan:
        """Run the passes and lower the graph. `on_slow` is called if the plan's fused nodes turn out not to pay."""
        if not (domain := self.domain):
            return self._plan(signature, function, on_slow)
        if not domain.claim.acquire(blocking=False):
            raise UnsupportedError("another thread is making its plan")
        try:
            plan = self._plan(signature, function, on_slow)
        except TypeError as error:
            raise UnsupportedError("one of its ops has no plan for a size that changes") from error
        domain.is_closed = True
        plan.reason += f", for {np.count_nonzero(domain.serves)} sizes"
        return plan

    def _plan(self, signature: list[int], function: Handle, on_slow: Callable[[], None]) -> Plan:
        _, guards, argument_end, _ = self.circumstances
        account = NodeCredit(function.__smallops__.name, on_slow) if self.history else None
        attaching = functools.partial(attach, self.history, account, self.domain) if self.history and account else None
        with (unwatched := Unwatched()):
            given = guards, argument_end, function, unwatched, attaching
            try:
                lowered = lower(graph := optimize(self.graph), *given)
            except MustInlineError:
                if inlined_size(self.graph.nodes) > MAX_NODES:
                    raise UnrecordableError(Code.TOO_MANY_OPS, f"it makes more than {MAX_NODES:,} ops") from None
                lowered = lower(graph := optimize(inline_calls(self.graph)), *given)
        if may_add_to_gradients(graph):
            gate.watch_passes()
        scope = {"threads": lowered.threads, "saving": self.summary.work.saving}
        plan = pack(lowered.program, self.signature or signature, "numba", lowered.summary, self.domain, **scope)
        plan.objects += graph, self.circumstances
        plan.recording = Recording(
            **vars(self.summary), graph=graph, lowered=lowered, footprint=self.footprint, account=account
        )
        return plan


def refusal(
    obstacle: Obstacle, signature: list[int], circumstances: Circumstances | None = None, function: Handle | None = None
) -> Plan:
    """Return a plan that has calls run as written: in some circumstances, or else all of a signature."""
    plan = pack(None, signature, "torch", obstacle.reason)
    with contextlib.suppress(*NO_PLAN):
        if circumstances and function:
            plan = circumstances.only_checked(signature, function, "torch", obstacle.reason)
    plan.code = obstacle.code
    return plan


def obstacle_of(error: Exception) -> Obstacle:
    return error.obstacle if isinstance(error, UnrecordableError) else Obstacle(Code.UNSUPPORTED, str(error))
