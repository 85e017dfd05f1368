"""The life of a kind of call of a fused function: when it is recorded, what plan it gets, and what that costs.

A *kind* is a signature with the guards that a call of it needed. Each recorded call moves its kind on:

    UNSEEN --captured--> CANDIDATE --repeated--> REPLAYED
      |  ^                   |
      |  '---- passing ------+-- refused, for good or twice in a row --> REFUSED
      '--- too long for now --> POSTPONED

Where nobody asked for it, a candidate that is *evident* counts as repeated as soon as another call fits it.

The entry does the rest. It replays a call or runs it as written by its kind's plan, and comes here only if none fits.
"""

import collections
import enum
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from smallops.capture.arguments import Arguments
from smallops.capture.node_builder import MAX_NODES
from smallops.capture.recorder import Settings
from smallops.dispatch import checking, decisions
from smallops.dispatch.decisions import Decision
from smallops.dispatch.function import AS_WRITTEN, Dispatcher, Handle
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.packing import Plan
from smallops.dispatch.patterns import SignaturePattern
from smallops.fusion.budget import CALLS_BEFORE_A_LONG_RUN, Budget, Run
from smallops.fusion.capturing import capture
from smallops.fusion.outcomes import Captured, Clues, Outcome, Refused, Repeated
from smallops.fusion.policy import Policy
from smallops.fusion.recording import NO_PLAN, Candidate, PlanInputs, obstacle_of, refusal, summary_of
from smallops.fusion.store import Store
from smallops.native.abi.plan import Frame
from smallops.observer.status import Outlook
from smallops.observer.variables import ValueHistory
from smallops.system.interruptions import collector_paused

_SIGNATURES_KEPT = 32
_NEW_SIZES = "its arguments, or the tensors that it finds, keep changing in shape, dtype or layout"
_NEEDS_TORCHS_NODES = (
    "backward passes through it keep needing torch's own nodes, as hooks and `create_graph` do: "
    "fuse the whole step instead"
)


class Phase(enum.Enum):
    UNSEEN = enum.auto()
    CANDIDATE = enum.auto()
    REPLAYED = enum.auto()
    REFUSED = enum.auto()
    POSTPONED = enum.auto()


class Move(NamedTuple):
    """Where a recorded call leaves its kind, with the plan for that."""

    stage: Phase
    outcome: Outcome
    plan: Plan | None = None


class Lifecycle:
    """That of all the calls of one function.

    Attributes:
        reasons: How many calls have been recorded, by what led to each.
        costly: What to blame if the budget is spent, unless a warning has said it.
    """

    def __init__(self, dispatcher: Dispatcher, policy: Policy) -> None:
        self._dispatcher = dispatcher
        self._policy = policy
        self.store = Store(dispatcher)
        self.budget = Budget(policy.is_strict, policy.is_asked)
        # A call through it is replayed, or else not made.
        self.replaying = Handle(dispatcher, reference=id(checking.not_run))
        self.restart()

    def restart(self) -> None:
        """Count as at the start. The plans are kept, to spare making them again."""
        self.store.restart()
        self.budget.restart()
        self.reasons = collections.Counter[str]()
        self.costly: Obstacle | None = None
        self._history = ValueHistory()
        self._signatures = collections.deque[list[int]](maxlen=_SIGNATURES_KEPT)  # the latest that were due
        self._was_suspect = False  # whether the latest recorded call was

    def on_miss(self, frame: Frame, is_counted: bool) -> object:
        """Make a call that no plan fits, or return `AS_WRITTEN`. If it `is_counted`, profiles hear of it."""
        return self._record(Arguments(frame), frame.bucket, is_counted) if self._is_due(frame) else AS_WRITTEN

    def on_trial(self, arguments: Arguments) -> Decision:
        """Record a call and take it back, as `explain` does."""
        settings = self._settings()._replace(max_nodes=MAX_NODES, undo=checking.Snapshot())
        _, (stage, outcome, plan) = self._run(arguments, settings, self.store.fitting_candidate(*arguments.call({})))
        if isinstance(outcome, Refused):
            return Decision("torch", outcome.obstacle.reason, plan, code=outcome.obstacle.code)
        assert plan
        self.store.keep(plan, as_candidate=stage is Phase.CANDIDATE)
        return Decision(plan.route, plan.reason, plan)

    # Before a call is recorded

    def _is_due(self, frame: Frame) -> bool:
        """If calls are run as written for want of budget, and that is more than a passing thing, say why."""
        budget = self.budget
        if budget.account.is_due:
            return True
        if budget.is_spent and budget.take_grace():
            draft = summary_of(self.store.fitting_candidate(*Arguments(frame).call({})))
            return draft is not None and not draft.branches
        if budget.is_spent:
            budget.silence()
            if self.costly:
                self._policy.complain(self.costly, when=" where no recording fits")
        elif budget.has_met_many_sizes:
            budget.silence()
            self._policy.complain(Obstacle(Code.KEEPS_CHANGING, _NEW_SIZES), when=" until a call has come often")
        return False

    def _settings(self) -> Settings:
        policy, budget = self._policy, self.budget
        return Settings(budget.max_nodes, policy.is_asked, policy.is_strict, max_price=budget.max_price)

    def _general_signature(self, signature: list[int], candidate: Plan | None) -> list[Any] | None:
        """Return one with `Size`s, if the call is to be recorded for many. A second run follows what the first did."""
        others = [candidate.signature] if candidate and candidate.layout.size_index else reversed(self._signatures)
        pattern = SignaturePattern.find(signature, others) if self.budget.has_met_several_sizes else None
        if signature not in self._signatures:
            self._signatures.append(signature)
        return pattern.with_sizes(signature)[0] if pattern and self.budget.try_to_generalize(tuple(signature)) else None

    def _why_recorded(self, arguments: Arguments, candidate: Plan | None) -> tuple[str, str]:
        """Return the reason, and the source of the guard that has broken, if one has."""
        earlier = next(filter(None, map(summary_of, self.store.alike(arguments.signature))), None)
        if earlier is None:
            is_new = self.store.plans or self.store.candidates
            return "its arguments have a new form" if is_new else "there was no recording yet", ""
        earlier.guards.aim_at(arguments.objects)
        if not candidate and (broken := earlier.guards.first_broken()):
            return f"`{broken}` has changed", broken
        return "a number, a tensor's form or the path has changed", ""

    # Recording it

    def _record(self, arguments: Arguments, bucket: int, is_counted: bool) -> object:
        signature = tuple(arguments.signature)
        payments = self.budget.payments
        discoveries = self._history.discoveries
        candidate = self.store.fitting_candidate(*arguments.call({}))
        arguments.obstacle = arguments.obstacle or self._policy.vet_arguments(arguments)
        may_follow = self.budget.may_generalize and not (arguments.obstacle or (candidate and not candidate.domain))
        general = self._general_signature(arguments.signature, candidate) if may_follow else None
        if may_follow and not general and self.budget.waits_for_another_size(signature, bucket):
            return AS_WRITTEN
        why, broken = self._why_recorded(arguments, candidate)
        settings = self._settings()._replace(signature=general, follows_variables=may_follow)
        try:
            result, move = self._run(arguments, settings, candidate)
        except Exception:
            if not self._policy.is_asked:  # it may raise at every call
                self.budget.pay(Run(signature, confirms=False, is_promising=False, sets_up=False))
                self._policy.complain(Obstacle(Code.ERROR, "it raises an error"))
            raise
        was_recorded = result is not AS_WRITTEN
        self.budget.charge_the_process(move.outcome.clues.work, was_recorded, is_lowered=move.stage is Phase.REPLAYED)
        self._keep(move)
        if move.stage is not Phase.POSTPONED:
            why = "a second run checks the first" if move.stage is Phase.REPLAYED else why
            self._report(move, why, is_counted and was_recorded)
            if payments == self.budget.payments:  # threads that record side by side pay once
                self._pay(move, signature, broken, has_discovered=self._history.discoveries > discoveries)
        return result

    def _run(self, arguments: Arguments, settings: Settings, candidate: Plan | None) -> tuple[object, Move]:
        """The `candidate` is the plan of an earlier run whose guards hold for this call."""
        if candidate and candidate.domain:
            follows = settings.signature if candidate.layout.size_index else settings.follows_variables
            candidate = candidate if follows else None
        known = candidate or self.store.fitting_dormant(*arguments.call({}))
        if earlier := summary_of(known):
            earlier.guards.aim_at(arguments.objects)
        if candidate and earlier and earlier.is_evident and not self._policy.is_asked:
            result = AS_WRITTEN
            outcome = cast(Outcome, Repeated(Clues(earlier.work)))
        else:
            result, outcome = capture(self._dispatcher.reference, arguments, self._history, settings, earlier)
        self._dispatcher.connect(self._dispatcher.quiet, {})
        with collector_paused():  # planning makes many objects and next to no garbage
            try:
                if isinstance(outcome, Repeated):
                    assert known
                    if known.domain:
                        known.domain.confirm(outcome.clues.size)
                    move = self._on_repeated(outcome, known, is_confirmed=known is candidate)
                elif isinstance(outcome, Captured):
                    move = self._on_captured(outcome, arguments.signature, candidate, settings)
            except (UnrecordableError, *NO_PLAN) as error:
                obstacle = obstacle_of(error)
                if isinstance(outcome, Captured):
                    outcome = outcome.refused(obstacle)
                else:
                    outcome = Refused(obstacle, Outlook.LASTING, outcome.clues)
            if isinstance(outcome, Refused):
                move = self._on_refused(outcome, arguments, settings)
        return result, move

    def _on_repeated(self, repeated: Repeated, plan: Plan, is_confirmed: bool) -> Move:
        self._was_suspect, draft = False, summary_of(plan)
        assert draft
        self.store.take_candidates(plan.signature, draft.transcript)
        if isinstance(draft, Candidate):
            plan = self._lower(draft.plan_inputs, plan.signature)
        return Move(Phase.REPLAYED if is_confirmed else Phase.CANDIDATE, repeated, plan)

    def _on_captured(
        self, captured: Captured, signature: list[int], candidate: Plan | None, settings: Settings
    ) -> Move:
        first = summary_of(candidate)
        plan_inputs = captured.plan_inputs
        self._was_suspect = False
        self._policy.vet(captured)
        if plan_inputs.domain:
            return self._on_generalized(captured, signature, candidate)
        first = None if candidate and candidate.domain else first
        if first:
            plan_inputs.draft.transcript.check_against(first.transcript)
        if self.store.take_candidates(signature, plan_inputs.draft.transcript) and first:  # it is of another path
            return Move(Phase.REPLAYED, captured, self._lower(plan_inputs, signature))
        if settings.is_strict or settings.undo:  # so as to find all that stands in the way
            return Move(Phase.CANDIDATE, captured, self._lower(plan_inputs, signature))
        return Move(Phase.CANDIDATE, captured, plan_inputs.candidate(signature, self._dispatcher.quiet))

    def _on_generalized(self, captured: Captured, signature: list[int], candidate: Plan | None) -> Move:
        """A run at another size has to agree. If there is a `candidate`, this one did not agree with it."""
        if candidate and (first := summary_of(candidate)):
            self.store.take_candidates(candidate.signature, first.transcript)
            self.budget.note_failure_to_generalize()
        return Move(Phase.CANDIDATE, captured, captured.plan_inputs.candidate(signature, self._dispatcher.quiet))

    def _on_refused(self, refused: Refused, arguments: Arguments, settings: Settings) -> Move:
        if refused.outlook is Outlook.UNAFFORDABLE or (
            refused.obstacle.code is Code.TOO_MANY_OPS and settings.max_nodes < MAX_NODES
        ):
            return Move(Phase.POSTPONED, refused)
        if refused.clues.size and refused.obstacle.code is Code.NO_GAIN:  # nor would it gain at another size
            self.budget.note_failure_to_generalize(is_final=True)
        elif refused.clues.size:  # a recording for one size may yet be made
            if refused.clues.has_coincidence:
                self.budget.note_coincidence(refused.clues.size)
            elif refused.outlook is not Outlook.PASSING:
                self.budget.note_failure_to_generalize(is_final=self._policy.is_asked)
            return Move(Phase.UNSEEN, refused)
        was_suspect = self._was_suspect
        self._was_suspect = refused.outlook is Outlook.SUSPECT
        if refused.outlook is Outlook.PASSING or (self._was_suspect and not was_suspect):
            return Move(Phase.UNSEEN, refused)
        circumstances = refused.circumstances if self._policy.is_asked else None
        plan = refusal(refused.obstacle, arguments.signature, circumstances, self._dispatcher.quiet)
        return Move(Phase.REFUSED, refused, plan)

    def _lower(self, plan_inputs: PlanInputs, signature: list[int]) -> Plan:
        # The reference is weak, or any result would keep the function alive.
        retire = weakref.WeakMethod(self._retire_general if plan_inputs.domain else self._retire)
        on_slow: Callable[[], None] = lambda: method(signature) if (method := retire()) else None  # noqa: E731
        return plan_inputs.plan(signature, self._dispatcher.quiet, on_slow)

    # Afterwards

    def _keep(self, move: Move) -> None:
        stage, outcome, plan = move
        if stage is Phase.POSTPONED:
            assert isinstance(outcome, Refused)
            self.budget.postpone(outcome.clues.work)
            obstacle = outcome.obstacle._replace(reason=f"{outcome.obstacle.reason}, which take long to record")
            self._policy.complain(obstacle, when=f" for its next {CALLS_BEFORE_A_LONG_RUN} calls")
        elif plan and not (stage is Phase.REFUSED and self._policy.is_strict):  # so that the next call raises too
            self.store.keep(plan, as_candidate=stage is Phase.CANDIDATE)

    def _report(self, move: Move, why: str, is_counted: bool) -> None:
        stage, outcome, plan = move
        self.reasons[why] += 1
        decision = Decision("numba", f"it is recorded: {why}")
        if isinstance(outcome, Refused):
            decision = Decision("torch", outcome.obstacle.reason, plan, code=outcome.obstacle.code)
        if is_counted:
            decisions.record(self._dispatcher.name, decision)
        if stage is Phase.REFUSED and isinstance(outcome, Refused):
            has_other_paths = outcome.clues.branched_at or outcome.clues.has_compared
            self._policy.complain(outcome.obstacle, outcome.others, " on one path" if has_other_paths else "")

    def _pay(self, move: Move, signature: tuple[int, ...], broken: str, has_discovered: bool) -> None:
        stage, outcome, _ = move
        is_promising = (has_discovered or not broken) and not outcome.clues.pinned_at
        self.budget.pay(Run(signature, stage is Phase.REPLAYED, is_promising, sets_up=stage is Phase.UNSEEN))
        obstacle = outcome.obstacle if isinstance(outcome, Refused) else None
        self.costly = None if stage is Phase.REFUSED else _cause_of_cost(outcome.clues, obstacle, broken)

    def _retire_general(self, signature: list[int]) -> None:
        """A recording for one size may yet pay."""
        self.store.drop_general(signature)
        self.budget.note_failure_to_generalize(is_final=True)

    def _retire(self, signature: list[int]) -> None:
        obstacle = Obstacle(Code.HOOK, _NEEDS_TORCHS_NODES)
        self.store.replace_all(refusal(obstacle, signature))
        if not self._policy.is_strict:
            self._policy.complain(obstacle)


def _cause_of_cost(clues: Clues, obstacle: Obstacle | None, broken: str) -> Obstacle:
    if clues.pinned_at:
        reason = "a number that keeps changing is used as a plain Python value"
        place = clues.pinned_at
    elif obstacle:
        return obstacle
    elif broken:
        reason = f"`{broken}` keeps changing"
        place = None
    elif clues.branched_at:
        reason = "it takes too many different paths"
        place = clues.branched_at
    else:
        reason = "its arguments, or the tensors that it finds, keep changing in shape or identity"
        place = None
    return Obstacle(Code.KEEPS_CHANGING, reason, place)
