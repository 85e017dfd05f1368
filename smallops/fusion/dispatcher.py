"""When to record a fused function, and which recordings to keep."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable

import torch

from smallops.dispatch import checking, decisions
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import UNLIMITED, Dispatcher, Handle, NativeFunction
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.recording import THREAD
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.values import UnsupportedError
from smallops.fusion import budget
from smallops.fusion.budget import MAX_ALIKE, MAX_RECORDINGS, Budget
from smallops.fusion.capture import run
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.numbers import plain
from smallops.fusion.capture.python.guards import Guards
from smallops.fusion.capture.python.libraries import Place, first_line
from smallops.fusion.capture.python.state import Change
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.confirmation import Candidates, transcribe
from smallops.fusion.graph.arithmetic import is_equal
from smallops.fusion.recording import recording_of, refusing_plan, replaying_plan
from smallops.native.abi.function import UNTIL_EFFECTS, Function
from smallops.native.abi.plan import Frame
from smallops.native.abi.search import ProbeError
from smallops.native.compiler.code_cache import CompilerUnavailableError
from smallops.native.interruptions import collector_paused

_VOCABULARY = (None,)
_NO_PLAN = (UnsupportedError, CompilerUnavailableError, ProbeError)


class FusedDispatcher(Dispatcher):
    def __init__(self, function: NativeFunction, reference: Callable[..., object], strict: bool) -> None:
        super().__init__(function, f"fuse({getattr(reference, '__name__', type(reference).__name__)})", reference)
        self.strict, self.plans = strict, list[Plan]()
        self.candidates, self.budget = Candidates(self), Budget()
        self._trial = Handle(self, dry=UNTIL_EFFECTS)  # a call through it is recorded if need be, and then taken back
        self._last_numbers: dict[int | str, object] = {}
        self._changing: set[int | str] = set()  # the number arguments that have had two values
        self._warned: set[str] = set()
        self._changed_state = False  # whether the latest recording was spoiled by that
        self._why_unrecorded = Reason.UNRECORDED.text

    def settings(self) -> dict[str, int]:
        return {
            "vocabulary": id(_VOCABULARY),
            "recordings": id(self.plans),
            "number_parameters": -1,
            "max_numel": UNLIMITED,
            "budget": budget.FULL,
        }

    def explain(self, args: Args, kwargs: Kwargs) -> Decision:
        decision = super().explain(args, kwargs)
        if decision.cause is Reason.UNRECORDED and Function(id(self.function)).budget >= 0:
            decision = self._trial(*args, **kwargs)
        return self._trial(*args, **kwargs) if decision.cause is Reason.FILLED_A_CACHE else decision

    def checked(self, decision: Decision, args: Args, kwargs: Kwargs) -> tuple[Decision, object]:
        if decision.route == "torch" or not (recording := recording_of(decision.plan)):
            return decision, self.quiet(*args, **kwargs)
        return decision, self.beside_torch(functools.partial(recording.snapshot, args, kwargs), args, kwargs, False)

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        """Record a call that no recording fits. Return its result, or to a dry handle a decision."""
        if caller is self.dry:
            return Decision("torch", self._why_unrecorded, cause=Reason.UNRECORDED)
        arguments, payments = Arguments(frame), self.budget.payments
        candidate = self.candidates.fitting(*arguments.call({}))
        undo = checking.Snapshot() if caller is self._trial else None
        recorder = Recorder(arguments, self.strict, undo)
        grad_mode, earlier = torch.is_grad_enabled(), sys.exception()
        try:
            recorder.signals.defer()
            with collector_paused():  # or what a finalizer does would be recorded too
                result = self.record(recorder, arguments, is_trial=undo is not None)
                plan = self._plan(recorder, arguments, result, candidate)
                recorder.nodes.clear()  # now, or the collector would first go through them all
            result = plain(result)
        except BaseException as error:
            if interrupt := _interrupt_behind(error, earlier):
                _clean_up(interrupt, grad_mode)
                raise interrupt from None
            raise
        finally:
            recorder.tape.withdraw()
            if undo:
                undo.restore()
            recorder.tracker.forget_storages()
            recorder.signals.deliver()

        if candidate:
            self.candidates.remove(candidate)
        if plan and plan.recording and plan is not candidate:
            _keep(self.candidates.plans, plan)
        elif plan and not (recorder.failure and (undo or self.strict)):  # so that the next call warns or raises
            _keep(self.plans, plan)
        decision = (
            Decision(plan.route, plan.reason, plan)
            if plan
            else Decision("torch", recorder.failure, cause=recorder.cause)
        )
        if undo:
            return decision
        if caller is self.function:
            decisions.record(self.name, decision)
        if plan and recorder.failure:
            self._complain(recorder.failure, recorder.place)
        # A second run is paid for with the first, and threads that record side by side pay once.
        if payments == self.budget.payments and not (plan and plan is candidate):
            self._pay(Function(id(caller)), recorder, arguments, plan)
        return result

    def record(self, recorder: Recorder, arguments: Arguments, is_trial: bool) -> object:
        for slot, value in arguments.numbers.items():
            if not is_equal(self._last_numbers.setdefault(arguments.names[slot], value), value):
                self._changing.add(arguments.names[slot])
        changing = [slot for slot in arguments.numbers if arguments.names[slot] in self._changing]
        try:
            # A function that changes state may store a symbolic number.
            return run.run(recorder, self.reference, arguments, [] if self._changed_state else changing)
        except UnrecordableError:
            if not is_trial:
                self._complain(recorder.failure, recorder.place)
            return None

    def _plan(self, recorder: Recorder, arguments: Arguments, result: object, candidate: Plan | None) -> Plan | None:
        """Return the plan for calls like this one, or None if the next should be recorded afresh."""
        if not recorder.is_final:
            return None
        try:
            guards = recorder.state.finish()
            can_be_guarded = self._leaves_state_alone(recorder, arguments, guards)
        except (ProbeError, CompilerUnavailableError) as error:
            recorder.failure, can_be_guarded = str(error), False
        if not can_be_guarded:
            return _give_up(recorder, arguments) if recorder.is_final else None
        self.connect(self.quiet, {})
        try:
            if not recorder.failure:
                graph = run.graph_of(recorder, arguments, result)
                transcript = transcribe(graph, recorder.state)
                if (first := recording_of(candidate)) and transcript.confirms(first.transcript):
                    return candidate
                return replaying_plan(graph, transcript, recorder, arguments, guards, self.quiet)
        except (UnrecordableError, *_NO_PLAN) as error:
            recorder.failure = str(error)
        try:
            if not arguments.obstacle:
                return refusing_plan(recorder, arguments, guards, self.quiet)
        except _NO_PLAN:
            pass
        return _give_up(recorder, arguments)

    def _leaves_state_alone(self, recorder: Recorder, arguments: Arguments, guards: Guards) -> bool:
        """If it does not, say why in the recorder. Once may be lazy initialisation. Twice, it is what it does."""
        change = recorder.state.change(guards.broken())
        change = Change("an argument", is_ours=True) if arguments.were_changed() else change
        is_ours = bool(change and (recorder.failure or (change.is_ours and not change.fills_a_cache)))
        again, self._changed_state = self._changed_state, is_ours
        if change is None:
            return True
        recorder.is_final = again and is_ours
        if is_ours and not recorder.failure:
            recorder.failure = f"it changes Python state ({change.source}), which a replay would not"
            recorder.place = change.place
        elif not recorder.failure:
            by_others = f"something else changes `{change.source}` during the call"
            recorder.failure = f"{Reason.FILLED_A_CACHE.text} ({change.source})" if change.is_ours else by_others
            recorder.cause = Reason.FILLED_A_CACHE if change.is_ours else None
            recorder.place = change.place
        return False

    def _pay(self, account: Function, recorder: Recorder, arguments: Arguments, plan: Plan | None) -> None:
        alike = [each for each in (*self.candidates.plans, *self.plans) if each.signature == arguments.signature]
        is_first, filled_cache = len(alike) == 1 and not recorder.failure, recorder.cause is Reason.FILLED_A_CACHE
        self.budget.pay(account, tuple(arguments.signature), is_first, plan is not None, filled_cache)
        if account.budget >= 0:
            return
        earlier = next(filter(None, (recording_of(each) for each in alike if each is not plan)), None)
        broken = earlier.guards.broken() if earlier else []
        place: Place | None
        if recorder.pinned_at:
            cause, place = "a number that keeps changing is used as a plain Python value", recorder.pinned_at
        elif broken and not recorder.failure:
            cause, place = f"`{broken[0].source}` keeps changing: make it an argument", None
        else:
            cause, place = recorder.failure or "its arguments keep changing in shape or identity", recorder.place
        self._why_unrecorded = f"it has had to be recorded too often, since {cause}"
        if self.strict:
            account.budget = 0  # so that the next such call raises too
        self._complain(cause, place, " where no recording fits")

    def _complain(self, reason: str, place: Place | None, when: str = "") -> None:
        file, line = place or first_line(self.reference)
        since = f"since {reason} ({file}, line {line})"
        if self.strict:
            raise RuntimeError(f"smallops.{self.name} cannot be recorded, {since}")
        if (message := f"smallops.{self.name} runs as written{when}, {since}") not in self._warned:
            self._warned.add(message)
            warnings.warn_explicit(message, RuntimeWarning, file, line)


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


def _give_up(recorder: Recorder, arguments: Arguments) -> Plan:
    return pack(None, arguments.signature, "torch", recorder.failure)


def _keep(plans: list[Plan], plan: Plan) -> None:
    signature = plan.signature
    # The second word is the thresholds' epoch.
    current = [each for each in plans if each.signature[:2] == signature[:2] and each is not plan]
    spare = [each for each in current if each.signature == signature][MAX_ALIKE - 1 :]
    kept = [plan, *(each for each in current if not any(each is old for old in spare))][:MAX_RECORDINGS]
    plans[:] = sorted(kept, key=lambda each: each.recording is None)  # a refusal guards less, so it would shadow them
