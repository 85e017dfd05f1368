"""When to record a fused function, and which recordings to keep."""

import collections
import functools
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from smallops.dispatch import checking, decisions
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import AS_WRITTEN, UNLIMITED, Dispatcher, Handle, NativeFunction
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.recording import THREAD
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.values import UnsupportedError
from smallops.fusion.budget import CALLS_BEFORE_A_LONG_RUN, MAX_NODES, Budget, Run
from smallops.fusion.capture import run
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.errors import Obstacle, UnrecordableError
from smallops.fusion.capture.python.changes import Change, ChangeError
from smallops.fusion.capture.python.libraries import first_line
from smallops.fusion.capture.python.variables import History
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.checking import CallSnapshot
from smallops.fusion.complaints import Complaints
from smallops.fusion.confirmation import transcribe
from smallops.fusion.recording import Finished, draft_of, recording_of
from smallops.fusion.store import Store
from smallops.native.abi.function import UNTIL_EFFECTS, Function
from smallops.native.abi.plan import Frame
from smallops.native.abi.search import ProbeError
from smallops.native.compiler.code_cache import CompilerUnavailableError
from smallops.native.interruptions import collector_paused

_VOCABULARY = (None,)
_NO_PLAN = (UnsupportedError, CompilerUnavailableError, ProbeError)
_NEW_SIGNATURES = "its arguments keep changing in shape, dtype or layout"


class Outcome(NamedTuple):
    """The plan for calls like one that was recorded. There is none if the next should be recorded afresh."""

    plan: Plan | None = None
    is_confirmed: bool = False


class FusedDispatcher(Dispatcher):
    def __init__(self, function: NativeFunction, reference: Callable[..., object], strict: bool) -> None:
        super().__init__(function, f"fuse({getattr(reference, '__name__', type(reference).__name__)})", reference)
        self.strict, self.store, self.budget, self._history = strict, Store(self), Budget(strict), History()
        self._trial = Handle(self, dry=UNTIL_EFFECTS)  # a call through it is recorded if need be, and then taken back
        self._replaying = Handle(self, reference=id(_not_run))  # one through this is replayed, or else not made
        self._runs = collections.Counter[str]()  # by what led to each
        self._changed_state = False  # whether the latest recording was spoiled by that
        self._costly: Obstacle | None = None  # what to blame if the budget is spent, unless a warning has said it

    @functools.cached_property
    def _complaints(self) -> Complaints:
        return Complaints(self.name, first_line(self.reference), self.strict)

    def connect(self, handle: Handle, settings: dict[str, int]) -> None:
        pays = handle is self.function or handle is self.quiet
        super().connect(handle, {"account": self.budget.account.address} if pays else settings)

    def settings(self) -> dict[str, int]:
        own = {"vocabulary": id(_VOCABULARY), "recordings": id(self.store.plans)}
        return own | {"number_parameters": -1, "max_numel": UNLIMITED}

    def explain(self, args: Args, kwargs: Kwargs) -> Decision:
        decision = super().explain(args, kwargs)
        if decision.cause is Reason.UNRECORDED and not self.budget.is_spent:
            decision = self._trial(*args, **kwargs)
        decision = self._trial(*args, **kwargs) if decision.cause is Reason.FILLED_A_CACHE else decision
        return replace(decision, recordings=dict(self._runs))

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
        """Record a call that no recording fits. Return its result, or to a dry handle a decision."""
        record = Function(id(caller))
        if record.dry and caller is not self._trial:
            too_often = (
                self.budget.is_spent
                and self._costly
                and f"it has had to be recorded too often, since {self._costly.reason}"
            )
            return Decision("torch", too_often or Reason.UNRECORDED.text, cause=Reason.UNRECORDED)
        if caller is self._replaying:
            return AS_WRITTEN
        if record.account and not record.account.is_due and not self._may_confirm(frame):
            return AS_WRITTEN
        return self._record(Arguments(frame), caller)

    def _may_confirm(self, frame: Frame) -> bool:
        """Given a call that the budget does not allow for. Once that is more than a passing thing, say why."""
        if self.budget.is_spent and self.budget.take_grace():
            draft = draft_of(self.store.fitting_candidate(*Arguments(frame).call({})))
            return draft is not None and not draft.branches
        if not self.strict:
            self.budget.silence()
        if not self.budget.is_spent:
            self._complaints.make(Obstacle(_NEW_SIGNATURES), when=" until a call has come often")
        elif self._costly:
            self._complaints.make(self._costly, when=" where no recording fits")
        return False

    def _record(self, arguments: Arguments, caller: Handle) -> object:
        payments, discoveries = self.budget.payments, self._history.discoveries
        candidate = self.store.fitting_candidate(*arguments.call({}))
        why, broken = self._why_recorded(arguments, candidate)
        undo = checking.Snapshot() if caller is self._trial else None
        max_nodes = MAX_NODES if undo else self.budget.max_nodes
        recorder = Recorder(arguments, self._history, max_nodes, self.strict, undo)
        result, (plan, is_confirmed) = self._run(recorder, arguments, candidate, undo)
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
        self._runs[why] += 1
        if caller is self.function:
            decisions.record(self.name, failure if recorder.failure else Decision("numba", f"it is recorded: {why}"))
        if plan and recorder.failure:
            self._complaints.make(Obstacle(recorder.failure, recorder.place), recorder.survey.obstacles)
        if payments == self.budget.payments:  # threads that record side by side pay once
            has_learnt = self._history.discoveries > discoveries or candidate is not None
            is_promising = has_learnt and not recorder.pinned_at
            self.budget.pay(Run(tuple(arguments.signature), is_confirmed, is_promising, plan is None))
            self._costly = None if plan and recorder.failure and not self.strict else _cause_of_cost(recorder, broken)
        return result

    def _run(
        self, recorder: Recorder, arguments: Arguments, candidate: Plan | None, undo: checking.Snapshot | None
    ) -> tuple[object, Outcome]:
        grad_mode, earlier, result = torch.is_grad_enabled(), sys.exception(), None
        try:
            recorder.signals.defer()
            with collector_paused():  # or what a finalizer does would be recorded too
                try:
                    result = self.record(recorder, arguments, is_trial=undo is not None)
                    outcome = self._outcome(recorder, arguments, result, candidate, is_trial=undo is not None)
                finally:
                    result = run.withdraw(recorder, arguments, result)
                recorder.clear()  # now, or the collector would first go through it all
        except BaseException as error:
            if interrupt := _interrupt_behind(error, earlier):
                _clean_up(interrupt, grad_mode)
                raise interrupt from None
            raise
        finally:
            held, result = [result], None  # where `withdraw` can replace it
            recorder.tape.withdraw()
            if undo:
                undo.restore()
                recorder.undo()
                arguments.undo()
            recorder.tracker.forget_storages()
            recorder.signals.deliver()
        return held[0], outcome

    def record(self, recorder: Recorder, arguments: Arguments, is_trial: bool) -> object:
        try:
            return run.run(recorder, self.reference, arguments, self._history)
        except UnrecordableError:
            if not is_trial:
                self._complaints.make(Obstacle(recorder.failure, recorder.place))
            return None

    def _outcome(
        self, recorder: Recorder, arguments: Arguments, result: object, candidate: Plan | None, is_trial: bool
    ) -> Outcome:
        if not recorder.is_final:
            return Outcome()
        try:
            finished = Finished(recorder, arguments, recorder.state.finish(), self.quiet)
            change = recorder.state.change(finished.of_state.broken())
        except (ProbeError, CompilerUnavailableError) as error:
            recorder.failure = str(error)
            return _give_up(recorder, arguments)
        self.connect(self.quiet, {})
        try:
            if not (change or recorder.failure):
                outcome = self._planned(finished, result, candidate, is_trial)
                self._note_change(recorder, None)
                return outcome
        except ChangeError as error:
            change, recorder.failure, recorder.place = error.change, str(error), error.change.place
        except (UnrecordableError, *_NO_PLAN) as error:
            recorder.failure = str(error)
        self._note_change(recorder, change)
        if change:
            return _give_up(recorder, arguments) if recorder.is_final else Outcome()
        try:
            if not arguments.obstacle:
                return Outcome(finished.refusing())
        except _NO_PLAN:
            pass
        return _give_up(recorder, arguments)

    def _planned(self, finished: Finished, result: object, candidate: Plan | None, is_trial: bool) -> Outcome:
        recorder, signature = finished.recorder, finished.arguments.signature
        captured = run.graph_of(recorder, finished.arguments, result)
        transcript, first = transcribe(captured.graph, recorder.state), draft_of(candidate)
        if first:
            transcript.check_against(first.transcript)
        is_confirmed = self.store.take_candidates(signature, transcript) and first is not None
        if not (is_confirmed or is_trial or self.strict):
            return Outcome(finished.candidate(captured.graph, transcript))
        return Outcome(
            finished.replaying(captured, transcript, functools.partial(self._retire, signature)), is_confirmed
        )

    def _note_change(self, recorder: Recorder, change: Change | None) -> None:
        """Once may be lazy initialisation. Twice, it is what the function does."""
        is_ours = bool(change and (recorder.failure or (change.is_ours and not change.fills_a_cache)))
        again, self._changed_state = self._changed_state, is_ours
        self._history.allows_symbolic_numbers = not is_ours
        if change is None:
            return
        recorder.is_final = again and is_ours
        if is_ours and not recorder.failure:
            recorder.failure = f"it changes Python state ({change.source}) in a way that a replay cannot"
            recorder.place = change.place
        elif not recorder.failure:
            by_others = f"something else changes `{change.source}` during the call"
            recorder.failure = f"{Reason.FILLED_A_CACHE.text} ({change.source})" if change.is_ours else by_others
            recorder.cause = Reason.FILLED_A_CACHE if change.is_ours else None
            recorder.place = change.place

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
        reason = "most backward passes through it make a graph, which only torch can: fuse the whole step instead"
        self.store.retire(signature, reason)
        if not self.strict:
            self._complaints.make(Obstacle(reason))


def _cause_of_cost(recorder: Recorder, broken: str) -> Obstacle:
    if recorder.pinned_at:
        return Obstacle("a number that keeps changing is used as a plain Python value", recorder.pinned_at)
    if recorder.failure:
        return Obstacle(recorder.failure, recorder.place)
    if broken:
        return Obstacle(f"`{broken}` keeps changing: make it an argument")
    if recorder.branched_at:
        return Obstacle("it takes too many different paths", recorder.branched_at)
    return Obstacle("its arguments, or the tensors that it finds, keep changing in shape or identity")


def _not_run(*_: object, **__: object) -> object:
    return checking.NOT_RUN


def _interrupt_behind(error: BaseException | None, earlier: BaseException | None) -> KeyboardInterrupt | None:
    """An interrupt can make leaving a mode fail in turn. The `earlier` exception is one that the caller is handling."""
    while error is not None and error is not earlier:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    return None


def _clean_up(interrupt: KeyboardInterrupt, grad_mode: bool) -> None:
    """Once signals no longer wait, one may strike between a change to the thread and the `try` that would undo it."""
    traceback.clear_frames(interrupt.__traceback__)  # which finishes the context managers that it left half way
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    torch.set_grad_enabled(grad_mode)
    THREAD.recorder = None


def _give_up(recorder: Recorder, arguments: Arguments) -> Outcome:
    return Outcome(pack(None, arguments.signature, "torch", recorder.failure))
