"""A fused function: when to record it, and which recordings to keep."""

import functools
import inspect
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from smallops.dispatch import checking, decisions, recording
from smallops.dispatch.assembler import Assembler, Plan
from smallops.dispatch.decisions import Decision
from smallops.dispatch.function import UNLIMITED, Handle, NativeFunction
from smallops.dispatch.values import UnsupportedError
from smallops.fusion import planning
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.dispatch_mode import DispatchMode
from smallops.fusion.capture.function_mode import FunctionMode
from smallops.fusion.capture.numbers import is_equal, plain
from smallops.fusion.capture.python import frames
from smallops.fusion.capture.python.libraries import Place, as_written
from smallops.fusion.capture.python.state import Change
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.confirmation import Candidates, transcribe
from smallops.fusion.graph import UnrecordableError
from smallops.fusion.outputs import Outputs
from smallops.fusion.pickling import reduced
from smallops.native import startup
from smallops.native.abi import tags
from smallops.native.abi.function import Function
from smallops.native.abi.plan import Frame
from smallops.native.abi.search import ProbeError
from smallops.native.compiler.code_cache import CompilerUnavailableError
from smallops.native.interruptions import collector_paused

MAX_RECORDINGS, MAX_ALIKE = 64, 8  # in all, and of one signature
# Each call earns one unit of budget. A recording costs more if the one before it was never used.
_PRICE, _PRICE_IN_VAIN = 250, 2000
_MAX_BUDGET = MAX_RECORDINGS * _PRICE
_VOCABULARY = (None,)
_FILLED_A_CACHE = "it adds an entry"


class Fused(NativeFunction):
    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(f"fuse({getattr(function, '__name__', type(function).__name__)})", function)
        self._strict, self._plans = strict, list[Plan]()
        self._candidates = Candidates(self)
        self._last_numbers: dict[Any, Any] = {}
        self._changing: set[Any] = set()  # the number arguments that have had two values
        self._prepaid: set[tuple[int, ...]] = set()  # the signatures whose only run so far filled a cache
        self._warned: set[str] = set()
        self._changed_state = False  # whether the latest recording was spoiled by that
        self._budget_left, self._payments = _MAX_BUDGET, 0  # after the latest recording
        self._why_unrecorded = decisions.REASONS[tags.UNRECORDED]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._reference, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._reference, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._reference, name, value)

    def __reduce__(self) -> Any:
        return reduced(self, self._reference, self._strict)

    def __repr__(self) -> str:
        return f"<fused {self._reference!r}>"

    def _settings(self) -> dict[str, int]:
        return {
            "vocabulary": id(_VOCABULARY),
            "recordings": id(self._plans),
            "number_parameters": -1,
            "max_numel": UNLIMITED,
            "budget": _MAX_BUDGET,
        }

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Decision:
        decision = super()._explain(args, kwargs)
        if startup.mode().entry and decision._plan is None and decision.reason == self._why_unrecorded:
            if Function(id(self)).budget >= 0:
                decision = self._trial_handle(*args, **kwargs)
            if decision.reason.startswith(_FILLED_A_CACHE):
                decision = self._trial_handle(*args, **kwargs)
        return decision

    @functools.cached_property
    def _trial_handle(self) -> Handle:
        """For `explain`: a call through this one is recorded if need be, and then taken back."""
        return Handle(self, dry=True)

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Decision, Any]:
        decision = self._dry_handle(*args, **kwargs)
        if decision.route == "torch":
            return decision, self._quiet_handle(*args, **kwargs)
        return decision, checking.beside_torch(
            self._name, self._quiet_handle, self._reference, args, kwargs, decision, False
        )

    def _on_miss(self, frame: Frame, caller: Handle) -> Any:
        """Record a call that no recording fits. Return its result, or to a dry handle a decision."""
        if caller._dry and caller is not self._trial_handle:
            return Decision("torch", self._why_unrecorded)
        arguments, payments = Arguments(frame), self._payments
        candidate = self._candidates.fitting(*arguments.call({}))
        undo = checking.Snapshot() if caller._dry else None
        recorder = Recorder(arguments, self._strict, undo, candidate.recording.fragments if candidate else {})
        grad_mode, earlier = torch.is_grad_enabled(), sys.exception()
        try:
            recorder.signals.defer()
            with collector_paused():  # or what a finalizer does would be recorded too
                result = self._record(recorder, arguments, undo)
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
            self._candidates.remove(candidate)
        if plan and plan.recording and plan is not candidate:
            _keep(self._candidates.plans, plan)
        elif plan and not (recorder.failure and (undo or self._strict)):  # so that the next call warns or raises
            _keep(self._plans, plan)
        decision = Decision(plan.route, plan.reason, plan) if plan else Decision("torch", recorder.failure)
        if undo:
            return decision
        if caller is self:
            decisions.record(self._name, decision)
        if plan and recorder.failure:
            self._complain(recorder.failure, recorder.place)
        # A second run is paid for with the first, and threads that record side by side pay once.
        if payments == self._payments and not (plan and plan is candidate):
            self._pay(caller, recorder, arguments, plan)
        return result

    def _record(self, recorder: Recorder, arguments: Arguments, undo: checking.Snapshot | None) -> Any:
        for slot, value in arguments.numbers.items():
            if not is_equal(self._last_numbers.setdefault(arguments.names[slot], value), value):
                self._changing.add(arguments.names[slot])
        changing = {slot: value for slot, value in arguments.numbers.items() if arguments.names[slot] in self._changing}
        try:
            if obstacle := arguments.obstacle or _why_python_cannot_be_observed():
                recorder.place = self._first_line()
                recorder.give_up(obstacle)
                return as_written(self._reference, *arguments.call({}))
            changing = {} if self._changed_state else changing  # or it may store a symbolic number
            symbolic_numbers = {slot: recorder.tape.input(slot, value) for slot, value in changing.items()}
            for root in (self._reference, *arguments.others.values()):
                recorder.state.find(root, "an argument", until_named=True)
            return _watched(recorder, self._reference, *arguments.call(symbolic_numbers))
        except UnrecordableError:
            if not undo:
                self._complain(recorder.failure, recorder.place)
            return None

    def _plan(self, recorder: Recorder, arguments: Arguments, result: Any, candidate: Plan | None) -> Plan | None:
        """Return the plan for calls like this one, or None if the next should be recorded afresh."""
        if not recorder.is_final:
            return None
        try:
            recorder.guards = recorder.state.finish()
            can_be_guarded = self._leaves_state_alone(recorder, arguments)
        except (ProbeError, CompilerUnavailableError) as error:
            recorder.failure, can_be_guarded = str(error), False
        if not can_be_guarded:
            return _give_up(recorder, arguments) if recorder.is_final else None
        self._quiet_handle._connect()
        try:
            if not recorder.failure:
                recorder.tracker.check_externals()
                for root in (root for root in recorder.tracker.externals if root.writes):
                    recorder.state.check_apart(root.tensor)
                outputs = Outputs(recorder, arguments, result)
                transcript = transcribe(recorder, outputs)
                if candidate and transcript.confirms(candidate.recording.transcript):
                    return candidate
                return planning.fused_plan(recorder, arguments, outputs, transcript, id(self._quiet_handle))
        except (UnrecordableError, UnsupportedError, CompilerUnavailableError, ProbeError) as error:
            recorder.failure = str(error)
        try:
            if not arguments.obstacle:
                return planning.refusing_plan(recorder, arguments, id(self._quiet_handle))
        except (UnsupportedError, CompilerUnavailableError, ProbeError):
            pass
        return _give_up(recorder, arguments)

    def _leaves_state_alone(self, recorder: Recorder, arguments: Arguments) -> bool:
        """If it does not, say why in the recorder. Once may be lazy initialisation. Twice, it is what it does."""
        change = recorder.state.change(recorder.guards.broken())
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
            recorder.failure = f"{_FILLED_A_CACHE} ({change.source})" if change.is_ours else by_others
            recorder.place = change.place
        return False

    def _pay(self, caller: Handle, recorder: Recorder, arguments: Arguments, plan: Plan | None) -> None:
        account, self._payments = Function(id(caller)), self._payments + 1
        alike = [each for each in (*self._candidates.plans, *self._plans) if each.signature == arguments.signature]
        in_vain = account.budget <= self._budget_left + 1 and (len(alike) != 1 or bool(recorder.failure))
        price, signature = _PRICE_IN_VAIN if in_vain else _PRICE, tuple(arguments.signature)
        if plan and signature in self._prepaid:
            self._prepaid.remove(signature)
            price = 0
        elif recorder.failure.startswith(_FILLED_A_CACHE) and signature not in self._prepaid:
            self._prepaid.add(signature)
            price = _PRICE
        account.budget = self._budget_left = min(account.budget, _MAX_BUDGET) - price
        if account.budget >= 0:
            return
        earlier = next((each.recording for each in alike if each is not plan and each.recording), None)
        broken = earlier.guards.broken() if earlier else []
        place: Place | None
        if recorder.pinned_at:
            cause, place = "a number that keeps changing is used as a plain Python value", recorder.pinned_at
        elif broken and not recorder.failure:
            cause, place = f"`{broken[0].source}` keeps changing: make it an argument", None
        else:
            cause, place = recorder.failure or "its arguments keep changing in shape or identity", recorder.place
        self._why_unrecorded = f"it has had to be recorded too often, since {cause}"
        if self._strict:
            account.budget = 0  # so that the next such call raises too
        self._complain(cause, place, " where no recording fits")

    def _first_line(self) -> Place:
        code = getattr(inspect.unwrap(getattr(self._reference, "forward", self._reference)), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)

    def _complain(self, reason: str, place: Place | None, when: str = "") -> None:
        file, line = place or self._first_line()
        since = f"since {reason} ({file}, line {line})"
        if self._strict:
            raise RuntimeError(f"smallops.{self._name} cannot be recorded, {since}")
        if (message := f"smallops.{self._name} runs as written{when}, {since}") not in self._warned:
            self._warned.add(message)
            warnings.warn_explicit(message, RuntimeWarning, file, line)


def _watched(recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function within the modes that see its ops, and with the observer of its Python."""
    below, outer = DispatchMode(recorder), recording.THREAD.recorder
    with below, FunctionMode(recorder, below):
        try:
            recording.THREAD.recorder = recorder
            recorder.observer.start()
            result = as_written(function, args, kwargs)
        finally:
            has_seen_all, recording.THREAD.recorder = recorder.observer.stop(), outer
    if not recorder.failure:
        with recorder.attempt:
            recorder.switches.check()
            recorder.generators.check()
    if not (has_seen_all or recorder.failure):
        recorder.give_up("a debugger keeps it from being observed", for_now=True)
    return result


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
    recording.THREAD.recorder = None


def _give_up(recorder: Recorder, arguments: Arguments) -> Plan:
    return Assembler(arguments.end).give_up(arguments.signature, recorder.failure)


def _keep(plans: list[Plan], plan: Plan) -> None:
    signature = plan.signature
    current = [
        each for each in plans if each.signature[:2] == signature[:2] and each is not plan
    ]  # the thresholds' epoch
    spare = [each for each in current if each.signature == signature][MAX_ALIKE - 1 :]
    kept = [plan, *(each for each in current if not any(each is old for old in spare))][:MAX_RECORDINGS]
    plans[:] = sorted(kept, key=lambda each: each.recording is None)  # a refusal guards less, so it would shadow them


def _why_python_cannot_be_observed() -> str:
    try:
        frames.offsets()
    except ProbeError as error:
        return f"this release of Python cannot be observed: {error}"
    return ""
