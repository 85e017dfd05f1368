"""When to record a fused function, and which recordings to keep."""

import collections
import functools
import weakref
from collections.abc import Callable
from dataclasses import replace

from smallops.autograd.watching import Watcher
from smallops.dispatch import checking, decisions
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import AS_WRITTEN, Dispatcher, Handle, NativeFunction, settings_for_plans
from smallops.dispatch.packing import Plan
from smallops.dispatch.trees import Args, Kwargs
from smallops.fusion.budget import CALLS_BEFORE_A_LONG_RUN, MAX_NODES, Budget, Run
from smallops.fusion.capture import run
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.errors import Obstacle, UnrecordableError
from smallops.fusion.capture.python.libraries import first_line
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.checking import CallSnapshot
from smallops.fusion.complaints import Complaints
from smallops.fusion.families import sizes_of
from smallops.fusion.recording import Blueprint, draft_of, recording_of
from smallops.fusion.runs import NO_PLAN, Call, Runs
from smallops.fusion.store import Store
from smallops.native.abi.function import UNTIL_EFFECTS, Function
from smallops.native.abi.plan import Frame

_NEW_SIZES = "its arguments, or the tensors that it finds, keep changing in shape, dtype or layout"


class FusedDispatcher(Dispatcher):
    is_asked = True

    def __init__(self, function: NativeFunction, reference: Callable[..., object], strict: bool) -> None:
        super().__init__(function, f"fuse({getattr(reference, '__name__', type(reference).__name__)})", reference)
        self.strict, self.store, self.budget = strict, Store(self), Budget(strict)
        self._trial = Handle(self, dry=UNTIL_EFFECTS)  # a call through it is recorded if need be, and then taken back
        self._replaying = Handle(self, reference=id(_not_run))  # one through this is replayed, or else not made
        self._runs = Runs(self.quiet, self.store, self._plan, self.vet)
        self._reasons = collections.Counter[str]()  # the runs, by what led to each
        self._costly: Obstacle | None = None  # what to blame if the budget is spent, unless a warning has said it

    @functools.cached_property
    def _complaints(self) -> Complaints:
        return Complaints(self.name, first_line(self.reference), self.strict)

    def vet(self, captured: run.Captured) -> None:
        """Raise `UnrecordableError` to have calls like a recorded one run as written."""

    def connect(self, handle: Handle, settings: dict[str, int]) -> None:
        pays = handle is self.function or handle is self.quiet
        super().connect(handle, {"account": self.budget.account.address} if pays else settings)

    def settings(self) -> dict[str, int]:
        return settings_for_plans(self.store.plans)

    def explain(self, args: Args, kwargs: Kwargs) -> Decision:
        decision = super().explain(args, kwargs)
        if decision.cause is Reason.UNRECORDED and not self.budget.is_spent:
            decision = self._trial(*args, **kwargs)
        decision = self._trial(*args, **kwargs) if decision.cause is Reason.FILLED_A_CACHE else decision
        return replace(decision, recordings=dict(self._reasons))

    def checked(self, decision: Decision, args: Args, kwargs: Kwargs) -> tuple[Decision, object]:
        if decision.route == "torch" or decision.plan is None:
            return decision, self.quiet(*args, **kwargs)
        recordings = [each for each in map(recording_of, self.store.alike(decision.plan.signature)) if each]
        snapshot = functools.partial(CallSnapshot, [each.footprint for each in recordings], args, kwargs)
        if any(each.branches for each in recordings):  # what another path would change is not known
            before = snapshot()
            try:
                is_recorded = self._replaying(*args, **kwargs) is not checking.NOT_RUN
            finally:
                before.restore()
            if not is_recorded:
                return Decision.refusal(Reason.UNRECORDED), self.quiet(*args, **kwargs)
        return decision, self.beside_torch(snapshot, args, kwargs, False)

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        """Make a call that no recording fits. Return its result, or to a dry handle a decision."""
        record = Function(id(caller))
        if caller is self._trial:
            return self._record(Arguments(frame), caller)
        if record.dry:
            reason = Reason.UNRECORDED.text
            if self.budget.is_spent and self._costly:
                reason = f"it has had to be recorded too often, since {self._costly.reason}"
            return Decision("torch", reason, cause=Reason.UNRECORDED)
        if caller is self._replaying or not self._is_due(frame):
            return AS_WRITTEN
        arguments, bucket = Arguments(frame), frame.bucket
        if not self.strict and self._runs.families.finds_a_loop(arguments):
            self.budget.expect_families(False)
            return AS_WRITTEN
        result = self._by_a_family(arguments, bucket, caller)
        return self._record(arguments, caller) if result is checking.NOT_RUN else result

    def _is_due(self, frame: Frame) -> bool:
        """If calls are run as written for want of budget, and that is more than a passing thing, say why."""
        budget, families = self.budget, self._runs.families
        if budget.account.is_due and budget.count_sizes(sizes_of((), families.variables)):
            return True
        if budget.is_spent and budget.take_grace():
            draft = draft_of(self.store.fitting_candidate(*Arguments(frame).call({})))
            return draft is not None and not draft.branches
        if budget.is_spent:
            budget.silence()
            if self._costly:
                self._complaints.make(self._costly, when=" where no recording fits")
        elif budget.has_met_many_sizes:
            budget.silence()
            self._complaints.make(Obstacle(_NEW_SIZES), when=" until a call has come often")
        return False

    def _by_a_family(self, arguments: Arguments, bucket: int, caller: Handle) -> object:
        """Replay a call by a plan that is worked out for it, if there can be one."""
        for family in tuple(self._runs.families.found):
            if self.store.has_plan_from(family, arguments) or not (blueprint := family.blueprint(arguments)):
                continue
            try:
                plan = self._plan(blueprint, arguments.signature)
            except NO_PLAN:
                continue
            plan.reason += ", worked out from other sizes"
            self.store.keep_derived(plan, family, arguments)
            self.budget.pay_for_deriving(bucket)
            if (result := self._replaying(*(call := arguments.call({}))[0], **call[1])) is not checking.NOT_RUN:
                if caller is self.function:
                    decisions.record(self.name, Decision(plan.route, plan.reason, plan))
                return result
        return checking.NOT_RUN

    def _plan(self, blueprint: Blueprint, signature: list[int]) -> Plan:
        retire = weakref.WeakMethod(self._retire)  # or any result would keep the function alive, and all that it reads
        return blueprint.plan(signature, self.quiet, lambda: method(signature) if (method := retire()) else None)

    def _record(self, arguments: Arguments, caller: Handle) -> object:
        payments, discoveries = self.budget.payments, self._runs.history.discoveries
        candidate = self.store.fitting_candidate(*arguments.call({}))
        why, broken = self._why_recorded(arguments, candidate)
        undo = checking.Snapshot() if caller is self._trial else None
        max_nodes = MAX_NODES if undo else self.budget.max_nodes
        recorder = Recorder(arguments, self._runs.history, max_nodes, self.strict, undo, Watcher)
        recorder.is_asked = self.is_asked
        result, (plan, is_confirmed) = self._runs.make(
            Call(recorder, arguments, candidate, undo, is_thorough=self.strict or undo is not None),
            functools.partial(self.record, recorder, arguments, is_trial=undo is not None),
        )
        self.budget.expect_families(self._runs.families.are_likely)
        if recorder.is_too_long and max_nodes < MAX_NODES:
            self.budget.postpone()
            when = f" for its next {CALLS_BEFORE_A_LONG_RUN} calls"
            self._complaints.make(Obstacle(f"{recorder.failure}, which take long to record", recorder.place), when=when)
            return result

        if plan and plan.recording and not is_confirmed:
            self.store.keep(plan, as_candidate=True)
        elif plan and not (recorder.failure and (undo or self.strict)):  # so that the next call warns or raises
            self.store.keep(plan)
        failure = Decision("torch", recorder.failure, plan, recorder.cause)
        if undo:
            return failure if recorder.failure or not plan else Decision(plan.route, plan.reason, plan)
        why = "a second run checks the first" if is_confirmed else why
        self._reasons[why] += 1
        if caller is self.function:
            decisions.record(self.name, failure if recorder.failure else Decision("numba", f"it is recorded: {why}"))
        if plan and recorder.failure:
            when = " on one path" * bool(recorder.branched_at or (recorder.conditions and recorder.conditions.outcomes))
            self._complaints.make(Obstacle(recorder.failure, recorder.place), recorder.survey.obstacles, when)
        if payments == self.budget.payments:  # threads that record side by side pay once
            is_promising = (self._runs.history.discoveries > discoveries or not broken) and not recorder.pinned_at
            self.budget.pay(Run(tuple(arguments.signature), is_confirmed, is_promising, plan is None))
            self._costly = None if plan and recorder.failure and not self.strict else _cause_of_cost(recorder, broken)
        return result

    def record(self, recorder: Recorder, arguments: Arguments, is_trial: bool) -> object:
        try:
            return run.run(recorder, self.reference, arguments, self._runs.history)
        except UnrecordableError:
            if not is_trial:
                self._complaints.make(Obstacle(recorder.failure, recorder.place))
            return None

    def _why_recorded(self, arguments: Arguments, candidate: Plan | None) -> tuple[str, str]:
        """Return the reason, and the source of the guard that has broken, if one has."""
        earlier = next(filter(None, map(draft_of, self.store.alike(arguments.signature))), None)
        if earlier is None:
            is_new = self.store.plans or self.store.candidates
            return "its arguments have a new form" if is_new else "there was no recording yet", ""
        if not candidate and (broken := earlier.guards.broken()):
            return f"`{broken[0].source}` has changed", broken[0].source
        return "a number, a tensor's form or the path has changed", ""

    def _retire(self, signature: list[int]) -> None:
        reason = (
            "backward passes through it keep needing torch's own nodes, as hooks and `create_graph` do: "
            "fuse the whole step instead"
        )
        self.store.retire(signature, reason)
        if not self.strict:
            self._complaints.make(Obstacle(reason))


def _cause_of_cost(recorder: Recorder, broken: str) -> Obstacle:
    if recorder.pinned_at:
        return Obstacle("a number that keeps changing is used as a plain Python value", recorder.pinned_at)
    if recorder.failure:
        return Obstacle(recorder.failure, recorder.place)
    if broken:
        return Obstacle(f"`{broken}` keeps changing")
    if recorder.branched_at:
        return Obstacle("it takes too many different paths", recorder.branched_at)
    return Obstacle("its arguments, or the tensors that it finds, keep changing in shape or identity")


def _not_run(*_: object, **__: object) -> object:
    return checking.NOT_RUN
