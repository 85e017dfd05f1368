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
from smallops.fusion import planning, training
from smallops.fusion.arguments import Arguments
from smallops.fusion.dispatch_mode import DispatchMode
from smallops.fusion.function_mode import FunctionMode
from smallops.fusion.graph import UnrecordableError
from smallops.fusion.guards import same
from smallops.fusion.mentions import Place
from smallops.fusion.numbers import plain
from smallops.fusion.pickling import reduced
from smallops.fusion.recorder import Recorder, as_written
from smallops.fusion.surroundings import Surroundings
from smallops.native import runtime, tags
from smallops.native.code_cache import CompilerUnavailableError
from smallops.native.cpython import collector_paused
from smallops.native.function import Function
from smallops.native.plan import Frame

MAX_RECORDINGS, MAX_ALIKE = 64, 8  # in all, and of one signature
# Each call earns one unit of credit. A recording costs more if the one before it was never used.
_PRICE, _PRICE_IN_VAIN = 250, 2000
_MAX_CREDIT = MAX_RECORDINGS * _PRICE
_VOCABULARY = (None,)


class Fused(NativeFunction):
    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(f"fuse({getattr(function, '__name__', type(function).__name__)})", function)
        self._strict, self._plans = strict, list[Plan]()
        self._last_numbers: dict[Any, Any] = {}
        self._changing: set[Any] = set()  # the number arguments that have had two values
        self._warned: set[str] = set()
        self._changed_state = False  # whether the latest recording was spoiled by that
        self._credit_left, self._payments = _MAX_CREDIT, 0  # after the latest recording
        self._why_unrecorded = decisions.REASONS[tags.UNRECORDED]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._twin, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._twin, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._twin, name, value)

    def __reduce__(self) -> Any:
        return reduced(self, self._twin, self._strict)

    def __repr__(self) -> str:
        return f"<fused {self._twin!r}>"

    def _settings(self) -> dict[str, int]:
        return {
            "vocabulary": id(_VOCABULARY),
            "recordings": id(self._plans),
            "number_parameters": -1,
            "max_numel": UNLIMITED,
            "credit": _MAX_CREDIT,
        }

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Decision:
        decision = super()._explain(args, kwargs)
        if runtime.mode().entry and decision._plan is None and decision.reason == self._why_unrecorded:
            return decision if Function(id(self)).credit < 0 else self._trial_handle(*args, **kwargs)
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
            self._name, self._quiet_handle, self._twin, args, kwargs, decision, False
        )

    def _on_miss(self, frame: Frame, caller: Handle) -> Any:
        """Record a call that no recording fits. Return its result, or to a dry handle a decision."""
        if caller._dry and caller is not self._trial_handle:
            return Decision("torch", self._why_unrecorded)
        arguments, payments = Arguments(frame), self._payments
        surroundings = Surroundings(self._twin, *arguments.others.values())
        undo = checking.Snapshot(surroundings.instances(torch.Generator)) if caller._dry else None
        grad_mode, earlier = torch.is_grad_enabled(), sys.exception()
        recorder = Recorder(surroundings, arguments.tensors, self._strict, undo)
        try:
            with collector_paused():  # or what a finalizer does would be recorded too
                result = self._record(recorder, arguments, undo)
            plan = self._plan(recorder, arguments, result, id(self._quiet_handle))
            result = plain(result)
        except BaseException as error:
            if interrupt := _interrupt_behind(error, earlier):
                _clean_up(interrupt, recorder, grad_mode)
                raise interrupt from None
            raise
        finally:
            recorder.tape.withdraw()
            if undo:
                undo.restore()

        decision = Decision(plan.route, plan.reason, plan) if plan else Decision("torch", recorder.failure)
        if plan and not (undo and recorder.failure):  # a real call must come by to give the warning
            self._keep(plan)
        if undo:
            return decision
        if caller is self:
            decisions.record(self._name, decision)
        if plan and recorder.failure:
            self._complain(recorder.failure, recorder.place)
        if payments == self._payments:  # threads that record side by side pay once
            self._pay(caller, recorder, arguments)
        return result

    def _record(self, recorder: Recorder, arguments: Arguments, undo: checking.Snapshot | None) -> Any:
        surroundings, modes = recorder.surroundings, _modes()
        for slot, value in arguments.numbers.items():
            if not same(self._last_numbers.setdefault(arguments.names[slot], value), value):
                self._changing.add(arguments.names[slot])
        changing = {slot: value for slot, value in arguments.numbers.items() if arguments.names[slot] in self._changing}
        if changing and (surroundings.needs_real_numbers or self._changed_state):  # or it may store a stand-in
            changing, recorder.pinned_at = {}, surroundings.needs_real_numbers
        try:
            if obstacle := arguments.obstacle or surroundings.obstacle:
                recorder.place = surroundings.obstacle_place or self._first_line()
                recorder.give_up(obstacle)
                return as_written(self._twin, *arguments.call({}))
            call = arguments.call({slot: recorder.tape.input(slot, value) for slot, value in changing.items()})
            below, optimizers = DispatchMode(recorder), surroundings.instances(torch.optim.Optimizer)
            outer, recording.THREAD.recorder = recording.THREAD.recorder, recorder
            try:
                with (
                    training.intercepted(optimizers),
                    below,
                    FunctionMode(recorder, below),
                ):
                    result = as_written(self._twin, *call)
            finally:
                recording.THREAD.recorder = outer
            if _modes() != modes:
                recorder.give_up("it leaves grad mode or another of torch's settings changed")
            return result
        except UnrecordableError:
            if not undo:
                self._complain(recorder.failure, recorder.place)
            return None

    def _plan(self, recorder: Recorder, arguments: Arguments, result: Any, function: int) -> Plan | None:
        """Return the plan for calls like this one, or None if the next should be recorded afresh."""
        changed = "an argument" if arguments.were_changed() else recorder.surroundings.change()
        if not recorder.is_final:
            return None
        # Once may be lazy initialisation. Twice, it is what the function does.
        again, self._changed_state = self._changed_state, changed is not None
        if changed is not None:
            if not recorder.failure:
                recorder.failure = f"it changes Python state ({changed}), which a replay would not"
                recorder.place = recorder.surroundings.places.get(changed)
            return Assembler(arguments.end).give_up(arguments.signature, recorder.failure) if again else None
        self._quiet_handle._connect()
        try:
            if not recorder.failure:
                recorder.tracker.check_externals()
                arguments.check_attributes(recorder.surroundings.places)
                return planning.fused_plan(recorder, arguments, result, function)
        except (UnrecordableError, UnsupportedError, CompilerUnavailableError) as error:
            recorder.failure = str(error)
        try:
            if not arguments.obstacle:
                return planning.refusing_plan(recorder, arguments, function)
        except (UnsupportedError, CompilerUnavailableError):
            pass
        return Assembler(arguments.end).give_up(arguments.signature, recorder.failure)

    def _keep(self, plan: Plan) -> None:
        signature = plan.signature
        current = [each for each in self._plans if each.signature[:2] == signature[:2]]  # the thresholds' epoch
        spare = [each for each in current if each.signature == signature][MAX_ALIKE - 1 :]
        self._plans[:] = [plan, *(each for each in current if not any(each is old for old in spare))][:MAX_RECORDINGS]

    def _pay(self, caller: Handle, recorder: Recorder, arguments: Arguments) -> None:
        account, self._payments = Function(id(caller)), self._payments + 1
        alike = [each for each in self._plans if each.signature == arguments.signature]
        in_vain = account.credit <= self._credit_left + 1 and (len(alike) != 1 or bool(recorder.failure))
        account.credit = self._credit_left = min(account.credit, _MAX_CREDIT) - (_PRICE_IN_VAIN if in_vain else _PRICE)
        if account.credit >= 0:
            return
        earlier = alike[1].recording if len(alike) > 1 else None
        name = earlier.surroundings.change() if earlier else None
        place: Place | None
        if recorder.pinned_at:
            cause, place = "a number that keeps changing is used as a plain Python value", recorder.pinned_at
        elif name:
            cause, place = f"`{name}` keeps changing: make it an argument", recorder.surroundings.places.get(name)
        else:
            cause, place = recorder.failure or "its arguments keep changing in shape or identity", recorder.place
        self._why_unrecorded = f"it has had to be recorded too often, since {cause}"
        if self._strict:
            account.credit = 0  # so that the next such call raises too
        self._complain(cause, place, " where no recording fits")

    def _first_line(self) -> Place:
        code = getattr(inspect.unwrap(getattr(self._twin, "forward", self._twin)), "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)

    def _complain(self, reason: str, place: Place | None, when: str = "") -> None:
        file, line = place or self._first_line()
        since = f"since {reason} ({file}, line {line})"
        if self._strict:
            raise RuntimeError(f"smallops.{self._name} cannot be recorded, {since}")
        if (message := f"smallops.{self._name} runs as written{when}, {since}") not in self._warned:
            self._warned.add(message)
            warnings.warn_explicit(message, RuntimeWarning, file, line)


def _interrupt_behind(error: BaseException | None, earlier: BaseException | None) -> KeyboardInterrupt | None:
    """An interrupt can make leaving a mode fail in turn. The `earlier` exception is one that the caller is handling."""
    while error is not None and error is not earlier:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    return None


def _clean_up(interrupt: KeyboardInterrupt, recorder: Recorder, grad_mode: bool) -> None:
    """An interrupt may strike between a change to the thread's state and the `try` that would undo it."""
    traceback.clear_frames(interrupt.__traceback__)  # which finishes the context managers that it left half way
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    torch.set_grad_enabled(grad_mode)
    recording.THREAD.recorder = None
    training.stop_intercepting(recorder.surroundings.instances(torch.optim.Optimizer))


def _modes() -> tuple[object, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
    )
