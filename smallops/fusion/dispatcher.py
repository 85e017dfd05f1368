"""What Python does for a fused function: it explains and checks calls, and passes the rest on to their `Lifecycle`."""

import functools
from collections.abc import Callable
from dataclasses import replace

from smallops.capture.arguments import Arguments
from smallops.dispatch import checking
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import AS_WRITTEN, Dispatcher, Handle, NativeFunction, settings_for_plans
from smallops.dispatch.obstacles import Code
from smallops.dispatch.signature import by_slot
from smallops.dispatch.trees import Args, Kwargs
from smallops.fusion.checking import CallSnapshot
from smallops.fusion.lifecycle import Lifecycle
from smallops.fusion.policy import Policy
from smallops.fusion.recording import recording_of
from smallops.native.abi.function import UNTIL_EFFECTS, Function
from smallops.native.abi.plan import Frame


class FusedDispatcher(Dispatcher):
    records = True

    def __init__(self, function: NativeFunction, name: str, reference: Callable[..., object], policy: Policy) -> None:
        super().__init__(function, name, reference)
        self.strict = policy.is_strict
        self._lifecycle = Lifecycle(self, policy)
        self.store = self._lifecycle.store
        self.budget = self._lifecycle.budget
        self._trial = Handle(self, dry=UNTIL_EFFECTS)  # a call through it is recorded if need be, and then taken back

    def connect(self, handle: Handle, settings: dict[str, int]) -> None:
        pays = handle is self.function or handle is self.quiet
        super().connect(handle, {"account": self.budget.account.address} if pays else settings)

    def restart(self) -> None:
        self._lifecycle.restart()

    def settings(self) -> dict[str, int]:
        return settings_for_plans(self.store.plans)

    def explain(self, args: Args, kwargs: Kwargs) -> Decision:
        decision = super().explain(args, kwargs)
        if decision.cause is Reason.UNRECORDED and not self.budget.is_spent:
            decision = self._trial(*args, **kwargs)
        decision = self._trial(*args, **kwargs) if decision.code is Code.FILLS_A_CACHE else decision
        return replace(decision, recordings=dict(self._lifecycle.reasons))

    def checked(self, decision: Decision, args: Args, kwargs: Kwargs) -> tuple[Decision, object]:
        if decision.route == "torch" or decision.plan is None:
            return decision, self.quiet(*args, **kwargs)
        recordings = [each for each in map(recording_of, self.store.alike(decision.plan.signature)) if each]
        given = by_slot(args, kwargs)
        for each in recordings:
            each.guards.aim_at(given)
        snapshot = functools.partial(CallSnapshot, [each.footprint for each in recordings], args, kwargs)
        if any(each.branches for each in recordings):  # what another path would change is not known
            before = snapshot()
            try:
                is_recorded = self._lifecycle.replaying(*args, **kwargs) is not checking.NOT_RUN
            finally:
                before.restore()
            if not is_recorded:
                return Decision.refusal(Reason.UNRECORDED), self.quiet(*args, **kwargs)
        return decision, self.beside_torch(snapshot, args, kwargs, False)

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        """Make a call that no recording fits, and return its result. A handle that only asks gets a decision."""
        lifecycle = self._lifecycle
        if caller is self._trial:
            return lifecycle.on_trial(Arguments(frame))
        if caller is lifecycle.replaying:
            return AS_WRITTEN
        if not Function(id(caller)).dry:
            return lifecycle.on_miss(frame, is_counted=caller is self.function)
        if self.budget.is_spent and lifecycle.costly:
            reason = f"it has had to be recorded too often, since {lifecycle.costly.reason}"
            return Decision("torch", reason, cause=Reason.UNRECORDED, code=lifecycle.costly.code)
        return Decision.refusal(Reason.UNRECORDED)
