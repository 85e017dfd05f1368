"""The functions that the entry runs, and the Python that it calls back into."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch._C._dynamo import eval_frame

from smallops.dispatch import cache, checking, decisions, portable, recording, thresholds
from smallops.dispatch.assembler import Plan
from smallops.dispatch.decisions import Decision
from smallops.dispatch.op import Accuracy, Op
from smallops.dispatch.planner import plan_call
from smallops.native import startup
from smallops.native.abi.function import Function, NativeCallable, enable
from smallops.native.abi.plan import Frame
from smallops.native.abi.state import STATE
from smallops.native.abi.tags import WATCHED
from smallops.native.compiler.structs import keep_forever
from smallops.native.runtime.entry import PLAN_PRICE

# Where torch gives the same bits, a function that has made this many plans leaves new signatures to it.
_PLANS_IN_BUDGET = 4096
_MAX_DEPTH = 4  # of calls being planned or recorded within each other: each takes 100 KB of the stack
UNLIMITED = 1 << 62

_identities = itertools.count(1)
_connected: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_set_frame_evaluator = eval_frame.set_eval_frame


class Handle(NativeCallable):
    """A second way into a function's plans, which no profile counts. A dry one reports instead of running them."""

    def __init__(self, function: "NativeFunction", dry: bool) -> None:
        self._function, self._dry = function, dry

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        untraced(self._connect)
        return self(*args, **kwargs)

    def _connect(self) -> None:
        _connect_callbacks()
        _connected.add(self)
        epoch = None
        while epoch != STATE.epoch:  # another thread may be changing the thresholds
            epoch, function = STATE.epoch, self._function
            settings = {"identity": function._identity, "reference": id(function._reference), "dry": self._dry}
            enable(self, startup.mode().entry, **settings, **self._settings())

    def _settings(self) -> dict[str, int]:
        return self._function._settings()


class NativeFunction(Handle):
    """Looks like a function, and from its first call on is run by the native entry."""

    def __init__(self, name: str, reference: Callable[..., Any]) -> None:
        self._name, self._reference, self._identity = name, reference, next(_identities)
        self._dry = self._stays_in_python = False
        self._method_name = reference.__name__ if isinstance(reference, types.MethodDescriptorType) else ""

    @property
    def _function(self) -> Self:  # type: ignore[override]
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Python gets here at the first call, under torch.compile, when checking, and outside native mode.
        if torch.compiler.is_dynamo_compiling():
            if self._method_name:  # older releases can follow a method only by its name
                return getattr(args[0], self._method_name)(*args[1:], **kwargs)
            return self._reference(*args, **kwargs)
        if self._stays_in_python and not decisions.tallies:
            return self._reference(*args, **kwargs)
        mode = untraced(startup.mode)
        if mode.entry and torch._C._is_tracing():  # a trace notes the calling line, and is checked against a second
            decisions.record(self._name, decisions.decide(None, WATCHED))
            return self._reference(*args, **kwargs)
        if mode.entry and not mode.checks:
            return super().__call__(*args, **kwargs)
        decision, result = untraced(self._in_python, args, kwargs, False)
        decisions.record(self._name, decision)
        return self._reference(*args, **kwargs) if result is checking.NOT_RUN else result

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Decision:
        if untraced(startup.mode).entry:
            return self._dry_handle(*args, **kwargs)
        return self._in_python(args, kwargs, True)[0]

    @functools.cached_property
    def _dry_handle(self) -> Handle:
        return Handle(self, dry=True)

    @functools.cached_property
    def _quiet_handle(self) -> Handle:
        return Handle(self, dry=False)

    def _in_python(self, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool) -> tuple[Decision, Any]:
        """Return where a call goes, and its result if this has made it."""
        mode = startup.mode()
        if mode.entry and checking.THREAD.is_checking:
            return Decision("torch", "it is part of the check of another call"), checking.NOT_RUN
        if mode.entry:
            return self._checked(args, kwargs)
        self._stays_in_python = mode is not startup.STARTING
        return Decision("torch", f"smallops is in {mode.name} mode: {mode.reason}"), checking.NOT_RUN

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Decision, Any]:
        raise NotImplementedError

    def _settings(self) -> dict[str, int]:
        """Return the fields of its `native.function.Function`."""
        raise NotImplementedError

    def _on_miss(self, frame: Frame, caller: Handle) -> Any:
        raise NotImplementedError


class OpFunction(NativeFunction):
    def __init__(self, op: Op) -> None:
        super().__init__(op.name, op.reference)
        self._op = op
        self.__module__, _, self.__name__ = f"smallops.{op.name}".rpartition(".")
        self.__qualname__ = self.__name__
        self.__signature__ = op.signature
        self.__doc__ = op.doc

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Like torch's functions, never bind. Having this makes `help` and `inspect` see a routine."""
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<function smallops.{self._op.name}>"

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Decision:
        if (record := Function(id(self))).vectorcall:
            self._dry_handle._connect()
            Function(id(self._dry_handle)).budget = record.budget
        return super()._explain(args, kwargs)

    def _in_python(self, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool) -> tuple[Decision, Any]:
        mode = startup.mode()
        if self._op.portable and mode.name == "portable" and mode is not startup.STARTING:
            decision, result = portable.attempt(self._op, args, kwargs, dry)
            return decision, checking.NOT_RUN if decision.route == "torch" else result
        return super()._in_python(args, kwargs, dry)

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Decision, Any]:
        decision = self._dry_handle(*args, **kwargs)
        if decision.route == "torch" or self._op.uninitialised:
            return decision, checking.NOT_RUN
        exact = self._op.accuracy is Accuracy.EXACT and "alpha" not in kwargs
        return decision, checking.beside_torch(
            self._name, self._quiet_handle, self._reference, args, kwargs, decision, exact
        )

    def _settings(self) -> dict[str, int]:
        op, ceiling = self._op, thresholds.ceiling(self._op)
        return {
            "vocabulary": id(op.vocabulary),
            "number_parameters": sum(
                (name in op.run_time_names) << at for at, name in enumerate(op.signature.parameters)
            ),
            "polymorphic": op.polymorphic,
            "ignores_grad": op.ignores_grad,
            "max_numel": UNLIMITED if op.any_size or ceiling is None else ceiling,
            "budget": _PLANS_IN_BUDGET * PLAN_PRICE if op.accuracy is Accuracy.EXACT else UNLIMITED,
        }

    def _on_miss(self, frame: Frame, caller: Handle) -> None:
        plan_call(self._op, frame)


def untraced(function: Any, *args: Any) -> Any:
    """Call a function out of sight of torch.compile, which may be watching this thread's frames."""
    evaluator = _set_frame_evaluator(None)
    try:
        return function(*args)
    finally:
        _set_frame_evaluator(evaluator)


def _on_miss(caller: Handle, _: None, frame: int) -> Any:
    thread, depth = recording.THREAD, recording.THREAD.depth
    if depth >= _MAX_DEPTH and Function(id(caller)).recordings:
        return _on_miss  # which has the function run as written, once its frame is off the stack
    try:
        thread.depth = depth + 1
        return untraced(caller._function._on_miss, Frame(frame), caller)
    finally:
        thread.depth = depth


def _on_verdict(caller: Handle, plan: Plan | None, verdict: int) -> Decision:
    decision = decisions.decide(plan, verdict)
    if isinstance(caller, NativeFunction):
        decisions.record(caller._name, decision)
    return decision


def _on_new_thresholds() -> None:
    cache.invalidate()
    for handle in list(_connected):
        Function(id(handle)).vectorcall = 0  # its next call connects it afresh


@functools.cache
def _connect_callbacks() -> None:
    thresholds.listeners.append(_on_new_thresholds)
    cache.connect()
    STATE.planner, STATE.reporter = keep_forever(_on_miss), keep_forever(_on_verdict)
    STATE.tallies = keep_forever(decisions.tallies)
