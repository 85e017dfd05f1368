"""The state machine that takes a fused function's calls from unseen to replayed, or to refused.

Calls are of one *kind* if they have the same signature and satisfy the same guards. Each recorded call moves its kind:

    UNSEEN --captured--> CANDIDATE --repeated--> REPLAYED
      |  ^                   |
      |  '---- passing ------+-- refused, for good or twice in a row --> REFUSED
      '--- too long for now --> POSTPONED

An unasked candidate needs no second run if it is *evident*, which means that such a run could only do the same.

The entry does the rest. It replays a call or runs it as written by its kind's plan, and comes here only if none fits.
"""

import collections
import enum
import functools
import logging
import weakref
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
from smallops.fusion.recording import NO_PLAN, Candidate, PlanInputs, obstacle_of, recording_of, refusal, summary_of
from smallops.fusion.store import Store
from smallops.native.abi.plan import Frame
from smallops.observer.status import Outlook
from smallops.observer.tracing import Tracer
from smallops.observer.variables import ValueHistory
from smallops.system.interruptions import collector_paused
from smallops.system.logs import get_logger

_log = get_logger(__name__)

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
    """The phase in which a recorded call leaves its kind, and the plan to keep for that kind."""

    phase: Phase
    outcome: Outcome
    plan: Plan | None = None


class Lifecycle:
    """Records a function's calls until two of them give the same graph, and then keeps the plan for that.

    Attributes:
        reasons: How many calls have been recorded, by what led to each.
        costly: What to blame if the budget runs out, unless a warning has already named it.
        replaying: A handle that replays a call if it can, and otherwise does not make it.
    """

    def __init__(self, dispatcher: Dispatcher, policy: Policy) -> None:
        self._dispatcher = dispatcher
        self._policy = policy
        self.store = Store(dispatcher)
        self.budget = Budget(policy.is_strict, policy.is_asked)
        self.replaying = Handle(dispatcher, reference=id(checking.not_run))
        self.restart()

    def restart(self) -> None:
        """Reset all counts. The plans become dormant, which spares making them again."""
        self.store.restart()
        self.budget.restart()
        self.reasons = collections.Counter[str]()
        self.costly: Obstacle | None = None
        self._history = ValueHistory()
        self._signatures = collections.deque[list[int]](maxlen=_SIGNATURES_KEPT)  # the latest that were due
        self._was_suspect = False  # whether the latest refusal might have been for a first call only

    def on_miss(self, frame: Frame, is_counted: bool) -> object:
        """Make a call that no plan fits, or return `AS_WRITTEN`. If it `is_counted`, profiles hear of it."""
        if Tracer.is_taken() or not self._is_due(frame):
            return AS_WRITTEN
        return self._record(Arguments(frame), frame.bucket, is_counted)

    def on_trial(self, arguments: Arguments) -> Decision:
        """Record a call and take it back, as `explain` does."""
        settings = self._settings()._replace(max_nodes=MAX_NODES, undo=checking.Snapshot())
        _, (phase, outcome, plan) = self._run(arguments, settings, self.store.fitting_candidate(*arguments.call({})))
        if isinstance(outcome, Refused):
            return outcome.decision(plan)
        assert plan
        self.store.keep(plan, as_candidate=phase is Phase.CANDIDATE)
        return Decision(plan.route, plan.reason, plan)

    # Before a call is recorded

    def _is_due(self, frame: Frame) -> bool:
        """Return whether to record a call. If the budget keeps calls running as written for long, say why."""
        budget = self.budget
        if budget.account.is_due:
            return True
        if budget.is_spent and budget.take_grace():
            summary = summary_of(self.store.fitting_candidate(*Arguments(frame).call({})))
            return summary is not None and not summary.branches
        if budget.is_spent:
            budget.silence()
            if self.costly:
                _log.info("%s: its budget is spent, since %s", self._dispatcher.name, self.costly.reason)
                self._policy.complain(self.costly, when=" where no recording fits")
        elif budget.has_met_many_sizes:
            budget.silence()
            self._policy.complain(Obstacle(Code.KEEPS_CHANGING, _NEW_SIZES), when=" until a call has come often")
        return False

    def _settings(self) -> Settings:
        policy, budget = self._policy, self.budget
        why_too_costly = None if policy.is_asked else budget.why_too_costly
        return Settings(budget.max_nodes, policy.is_asked, policy.is_strict, why_too_costly=why_too_costly)

    def _signature_for_many_sizes(self, signature: list[int], candidate: Plan | None) -> list[Any] | None:
        """Return a signature with `Size`s, if the call is to be recorded for many sizes, as any `candidate` was."""
        others = [candidate.signature] if candidate and candidate.layout.size_index else reversed(self._signatures)
        pattern = SignaturePattern.find(signature, others) if self.budget.has_met_several_sizes else None
        if signature not in self._signatures:
            self._signatures.append(signature)
        return pattern.with_sizes(signature)[0] if pattern and self.budget.try_to_generalize(tuple(signature)) else None

    def _why_recorded(self, arguments: Arguments, candidate: Plan | None) -> tuple[str, str]:
        """Return why no recording fits a call, and the source of the guard that has broken, if one has."""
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
        with_sizes = self._signature_for_many_sizes(arguments.signature, candidate) if may_follow else None
        if may_follow and not with_sizes and self.budget.waits_for_another_size(signature, bucket):
            return AS_WRITTEN
        why, broken = self._why_recorded(arguments, candidate)
        settings = self._settings()._replace(signature=with_sizes, follows_variables=may_follow)
        try:
            result, move = self._run(arguments, settings, candidate)
        except Exception:
            if not self._policy.is_asked:  # it may raise at every call
                self.budget.pay(Run(signature, confirms=False, is_promising=False, sets_up=False))
                self._policy.complain(Obstacle(Code.ERROR, "it raises an error"))
            raise
        was_recorded = result is not AS_WRITTEN
        self.budget.charge_the_process(move.outcome.clues.work, was_recorded, is_lowered=move.phase is Phase.REPLAYED)
        self._keep(move)
        _log_move(self._dispatcher.name, move, why)
        if move.phase is not Phase.POSTPONED:
            why = "a second run checks the first" if move.phase is Phase.REPLAYED else why
            self._report(move, why, is_counted and was_recorded)
            if payments == self.budget.payments:  # threads that record side by side pay once
                self._pay(move, signature, broken, has_discovered=self._history.discoveries > discoveries)
        return result

    def _run(self, arguments: Arguments, settings: Settings, candidate: Plan | None) -> tuple[object, Move]:
        """Capture a call, and return its result and its move. `candidate` is an earlier run whose guards hold."""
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
        self._was_suspect = False
        summary = summary_of(plan)
        assert summary
        self.store.take_candidates(plan.signature, summary.transcript)
        if isinstance(summary, Candidate):
            plan = self._lower(summary.plan_inputs, plan.signature)
        return Move(Phase.REPLAYED if is_confirmed else Phase.CANDIDATE, repeated, plan)

    def _on_captured(
        self, captured: Captured, signature: list[int], candidate: Plan | None, settings: Settings
    ) -> Move:
        plan_inputs = captured.plan_inputs
        self._was_suspect = False
        self._policy.vet(captured)
        if plan_inputs.domain:
            return self._on_captured_for_many_sizes(captured, signature, candidate)
        transcript = plan_inputs.summary.transcript
        first = None if candidate and candidate.domain else summary_of(candidate)
        if first:
            transcript.check_against(first.transcript)
        if self.store.take_candidates(signature, transcript) and first:  # an earlier run took this path
            return Move(Phase.REPLAYED, captured, self._lower(plan_inputs, signature))
        if settings.is_strict or settings.undo:  # lowering may find more obstacles
            return Move(Phase.CANDIDATE, captured, self._lower(plan_inputs, signature))
        return Move(Phase.CANDIDATE, captured, plan_inputs.candidate(signature, self._dispatcher.quiet))

    def _on_captured_for_many_sizes(self, captured: Captured, signature: list[int], candidate: Plan | None) -> Move:
        """Keep a capture for many sizes until a run at another agrees. Any `candidate` has just disagreed."""
        if candidate and (first := summary_of(candidate)):
            self.store.take_candidates(candidate.signature, first.transcript)
            self.budget.note_failure_to_generalize()
        return Move(Phase.CANDIDATE, captured, captured.plan_inputs.candidate(signature, self._dispatcher.quiet))

    def _on_refused(self, refused: Refused, arguments: Arguments, settings: Settings) -> Move:
        is_too_long_for_now = refused.obstacle.code is Code.TOO_MANY_OPS and settings.max_nodes < MAX_NODES
        if is_too_long_for_now or refused.outlook is Outlook.UNAFFORDABLE:
            return Move(Phase.POSTPONED, refused)
        if refused.clues.size and refused.obstacle.code is Code.NO_GAIN:  # nor would it gain at another size
            self.budget.note_failure_to_generalize(is_final=True)
        elif refused.clues.size:  # a recording for one size may yet be made
            if refused.clues.has_coincidence:
                self.budget.note_coincidence(refused.clues.size)
            elif refused.outlook is not Outlook.PASSING:
                # An object that holds its tensors' size, as a `TensorDict` does, ties every recording.
                self.budget.note_failure_to_generalize(is_final=self._policy.is_asked or arguments.has_objects)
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
        retire = weakref.WeakMethod(self._retire_many_sizes if plan_inputs.domain else self._retire)

        def on_slow() -> None:
            if method := retire():
                method(signature)

        return plan_inputs.plan(signature, self._dispatcher.quiet, on_slow)

    # Afterwards

    def _keep(self, move: Move) -> None:
        phase, outcome, plan = move
        if phase is Phase.POSTPONED:
            assert isinstance(outcome, Refused)
            self.budget.postpone(outcome.clues.work)
            obstacle = outcome.obstacle._replace(reason=f"{outcome.obstacle.reason}, which take long to record")
            self._policy.complain(obstacle, when=f" for its next {CALLS_BEFORE_A_LONG_RUN} calls")
        elif plan and not (phase is Phase.REFUSED and self._policy.is_strict):  # so that the next call raises too
            dropped = self.store.keep(plan, as_candidate=phase is Phase.CANDIDATE)
            if dropped and outcome.clues.branched_at:
                self.budget.note_too_many_paths()

    def _report(self, move: Move, why: str, is_counted: bool) -> None:
        phase, outcome, plan = move
        self.reasons[why] += 1
        if is_counted:
            recorded = Decision("numba", f"it is recorded: {why}")
            decision = outcome.decision(plan) if isinstance(outcome, Refused) else recorded
            decisions.record(self._dispatcher.name, decision)
        if phase is Phase.REFUSED and isinstance(outcome, Refused):
            has_other_paths = outcome.clues.branched_at or outcome.clues.has_compared
            self._policy.complain(outcome.obstacle, outcome.others, " on one path" if has_other_paths else "")

    def _pay(self, move: Move, signature: tuple[int, ...], broken: str, has_discovered: bool) -> None:
        phase, outcome, _ = move
        is_promising = (has_discovered or not broken) and not outcome.clues.pinned_at
        self.budget.pay(Run(signature, phase is Phase.REPLAYED, is_promising, sets_up=phase is Phase.UNSEEN))
        obstacle = outcome.obstacle if isinstance(outcome, Refused) else None
        self.costly = None if phase is Phase.REFUSED else _cause_of_cost(outcome.clues, obstacle, broken)

    def _retire_many_sizes(self, signature: list[int]) -> None:
        """Drop a plan for many sizes whose fused nodes do not pay. One for a single size still may."""
        _log.info("%s: dropped its plan for many sizes, since %s", self._dispatcher.name, _NEEDS_TORCHS_NODES)
        self.store.drop_many_sizes(signature)
        self.budget.note_failure_to_generalize(is_final=True)

    def _retire(self, signature: list[int]) -> None:
        """Have a signature run as written, since its fused nodes do not pay."""
        _log.info("%s: dropped a recording, since %s", self._dispatcher.name, _NEEDS_TORCHS_NODES)
        obstacle = Obstacle(Code.HOOK, _NEEDS_TORCHS_NODES)
        self.store.replace_all(refusal(obstacle, signature))
        if not self._policy.is_strict:
            self._policy.complain(obstacle)


def _log_move(name: str, move: Move, why: str) -> None:
    if isinstance(move.outcome, Refused):
        code, reason, line, _ = move.outcome.obstacle
        how_long = "refused" if move.phase is Phase.REFUSED else "refused for now"
        where = " ({}, line {})".format(*line) if line else ""
        _log.info("%s: %s, since %s%s [%s]", name, how_long, reason, where, code)
    elif move.phase is Phase.CANDIDATE:
        _log.info("%s: recorded, since %s", name, why)
    elif move.plan and (recording := recording_of(move.plan)):
        _log.info("%s: replayed from now on, since another call was the same: %s", name, move.plan.reason)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("%s:\n%s", name, recording.listing())


def _cause_of_cost(clues: Clues, obstacle: Obstacle | None, broken: str) -> Obstacle:
    """Return the likeliest reason why a function's calls keep being recorded."""
    changing = functools.partial(Obstacle, Code.KEEPS_CHANGING)
    if clues.pinned_at:
        return changing("a number that keeps changing is used as a plain Python value", clues.pinned_at)
    if obstacle:
        return obstacle
    if broken:
        return changing(f"`{broken}` keeps changing")
    if clues.branched_at:
        return changing("it takes too many different paths", clues.branched_at)
    return changing("its arguments, or the tensors that it finds, keep changing in shape or identity")
