"""The plans of a segment of a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch

from smallops.autograd import capturing, cpp
from smallops.autograd.aliasing import Aliases
from smallops.autograd.cpp import Node
from smallops.autograd.wiring import Gradients, Wiring
from smallops.capture.arguments import Arguments
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch import allowance
from smallops.dispatch.function import AS_WRITTEN, Dispatcher, Handle, settings_for_plans
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.sizes import Domain
from smallops.dispatch.values import UnsupportedError
from smallops.graph.kernel_choice import overhead_of
from smallops.graph.lowering.lower import lower
from smallops.graph.passes import optimize
from smallops.native.abi.plan import Frame
from smallops.native.abi.search import ProbeError
from smallops.observer.checker import Checker
from smallops.observer.variables import ValueHistory

MAX_PLANS = 8
NO_PLAN = (RuntimeError, UnsupportedError, CompilerUnavailableError, ProbeError)  # torch raises a node's errors later


class Plans(Dispatcher):
    """A segment's plans, one for each signature of its arguments: the gradients, and then the nodes' saved values.

    Calling `quiet` with those returns the gradients that the nodes give, or None if no plan fits.
    """

    def __init__(self) -> None:
        super().__init__(None, "backward", lambda *_: None)
        self.plans: list[Plan] = []
        self.aliases = Aliases()

    @property
    def reason(self) -> str:
        """What a profile says of a replay. It is empty while there is no plan that runs natively."""
        return next((plan.reason for plan in self.plans if plan.route != "torch"), "")

    def settings(self) -> dict[str, int]:
        return settings_for_plans(self.plans)

    def plan_of(self, recorded: capturing.Recorded, arguments: Arguments, domain: Domain | None = None) -> Plan:
        self.connect(self.quiet, {})
        self.aliases.add_all(recorded.aliases)
        graph = recorded.graph
        guards = recorded.guards or Checker(())
        saving = allowance.SAVED_BY_AN_OP * overhead_of(graph.nodes)
        with (unwatched := Unwatched()):
            graph = optimize(graph)
            lowered = lower(graph, guards, arguments.end, self.quiet, unwatched)
        scope = {"threads": lowered.threads, "saving": saving}
        plan = pack(lowered.program, arguments.signature, "numba", lowered.summary, domain, **scope)
        plan.objects += graph, guards, arguments.types
        return plan


class Segment(Plans):
    """The plans of a segment at one size."""

    def __init__(self, wiring: Wiring) -> None:
        super().__init__()
        self.wiring = wiring
        self._dormant: list[Plan] = []
        self._history = ValueHistory()

    def restart(self) -> None:
        """Make the plans dormant until `add_plan` asks for them again."""
        self._dormant = [*self.plans, *self._dormant][:MAX_PLANS]
        self.plans.clear()

    def add_plan(self, nodes: Sequence[Node], args: Sequence[Any]) -> None:
        """Make a plan for arguments like these, unless that has been tried."""
        PlanningHandle(self, self.wiring, nodes)(*args)

    def replay_or_plan(self, nodes: Sequence[Node], args: Sequence[Any]) -> Gradients | None:
        if (results := self.quiet(*args)) is not None:
            return results
        self.add_plan(nodes, args)
        return self.quiet(*args)

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        if isinstance(caller, PlanningHandle):
            arguments = Arguments(frame)
            plan = self._wake(arguments) or cpp.in_clean_thread(lambda: self._plan(caller.nodes, arguments))
            self.plans[:] = plan, *self.plans[: MAX_PLANS - 1]
        return AS_WRITTEN

    def _wake(self, arguments: Arguments) -> Plan | None:
        threads = 0, torch.get_num_threads()
        fitting = (each for each in self._dormant if each.signature == arguments.signature)
        plan = next((each for each in fitting if each.layout.threads in threads), None)
        self._dormant = [each for each in self._dormant if each is not plan]
        return plan

    def _plan(self, nodes: Sequence[Node], arguments: Arguments) -> Plan:
        try:
            return self.plan_of(capturing.record(self.wiring, nodes, arguments, history=self._history), arguments)
        except NO_PLAN as error:
            return pack(None, arguments.signature, "torch", str(error))


class PlanningHandle(Handle):
    """A handle whose call, if no plan fits it, has one made from `nodes`."""

    def __init__(self, plans: Plans, wiring: Wiring, nodes: Sequence[Node]) -> None:
        super().__init__(plans)
        self.wiring = wiring
        self.nodes = nodes
