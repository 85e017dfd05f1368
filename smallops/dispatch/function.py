"""The public function of an op, and the Python that the entry calls back into."""

import functools
import itertools
import weakref
from typing import Any, Self

import torch
from torch._C._dynamo import eval_frame

from smallops.dispatch import cache, decisions, portable, thresholds
from smallops.dispatch.builder import Plan
from smallops.dispatch.decisions import Decision
from smallops.dispatch.op import Accuracy, Op
from smallops.dispatch.planner import plan_call
from smallops.native import runtime
from smallops.native.cpython import keep_forever
from smallops.native.entry import PLAN_PRICE
from smallops.native.function import Function, NativeCallable, enable
from smallops.native.plan import Frame
from smallops.native.state import STATE

# Where torch gives the same bits, a function that has made this many plans leaves new signatures to it.
_PLANS_ON_CREDIT = 4096
_UNLIMITED = 1 << 62

_identities = itertools.count(1)
_connected: "weakref.WeakSet[OpFunction]" = weakref.WeakSet()
_set_frame_evaluator = eval_frame.set_eval_frame


class OpFunction(NativeCallable):
    """Looks like a function, and from its first call on is run by the native entry."""

    def __init__(self, op: Op, dry_copy_of: "OpFunction | None" = None) -> None:
        self._op, self._twin = op, op.twin
        self._identity: int = dry_copy_of._identity if dry_copy_of else next(_identities)
        self._original, self._stays_in_python = dry_copy_of, False
        self.__module__, _, self.__name__ = f"smallops.{op.name}".rpartition(".")
        self.__qualname__ = self.__name__
        self.__signature__ = op.signature
        self.__doc__ = op.doc

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Python gets here at the first call, in portable and off modes, and under torch.compile.
        if not torch.compiler.is_dynamo_compiling():
            if not self._stays_in_python and _untraced(self._connect):
                return self(*args, **kwargs)
            if decisions.tallies or self._op.portable:
                decision, result = _untraced(_without_entry, self._op, args, kwargs, False)
                decisions.record(self._op.name, decision)
                if decision.route != "torch":
                    return result
        return self._twin(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Like torch's functions, never bind. Having this makes `help` and `inspect` see a routine."""
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<function smallops.{self._op.name}>"

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Decision:
        dry = OpFunction(self._op, dry_copy_of=self)
        return dry(*args, **kwargs) if _untraced(dry._connect) else _without_entry(self._op, args, kwargs, True)[0]

    def _connect(self) -> bool:
        mode = runtime.mode()
        entry, self._stays_in_python = mode.entry, not mode.entry and mode is not runtime.STARTING
        if entry:
            _connect_callbacks()
            epoch, op, ceiling = STATE.epoch, self._op, thresholds.ceiling(self._op)
            names = op.signature.parameters
            _connected.add(self)
            enable(
                self,
                entry,
                identity=self._identity,
                twin=id(op.twin),
                vocabulary=id(op.vocabulary),
                number_parameters=sum((name in op.run_time_names) << at for at, name in enumerate(names)),
                sizeless=op.sizeless,
                ignores_grad=op.ignores_grad,
                max_numel=_UNLIMITED if op.any_size or ceiling is None else ceiling,
                credit=self._credit(),
                dry=self._original is not None,
            )
            if STATE.epoch != epoch:  # another thread has just changed the thresholds
                return self._connect()
        return bool(entry)

    def _credit(self) -> int:
        if self._original and (record := Function(id(self._original))).vectorcall:
            return record.credit
        return _PLANS_ON_CREDIT * PLAN_PRICE if self._op.accuracy is Accuracy.EXACT else _UNLIMITED


def _without_entry(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool) -> tuple[Decision, Any]:
    mode = runtime.mode()
    if op.portable and mode.name == "portable" and mode is not runtime.STARTING:
        return portable.attempt(op, args, kwargs, dry)
    return Decision("torch", f"smallops is in {mode.name} mode: {mode.reason}"), None


def _untraced(function: Any, *args: Any) -> Any:
    """Call a function out of sight of torch.compile, which may be watching this thread's frames."""
    evaluator = _set_frame_evaluator(None)
    try:
        return function(*args)
    finally:
        _set_frame_evaluator(evaluator)


def _on_miss(function: OpFunction, _: None, frame: int) -> None:
    _untraced(plan_call, function._op, Frame(frame))


def _on_verdict(function: OpFunction, plan: Plan | None, verdict: int) -> Decision:
    decision = decisions.decide(plan, verdict)
    if function._original is None:
        decisions.record(function._op.name, decision)
    return decision


def _on_new_thresholds() -> None:
    cache.invalidate()
    for function in list(_connected):
        Function(id(function)).vectorcall = 0  # its next call connects it afresh


@functools.cache
def _connect_callbacks() -> None:
    thresholds.listeners.append(_on_new_thresholds)
    cache.connect()
    STATE.planner, STATE.reporter = keep_forever(_on_miss), keep_forever(_on_verdict)
    STATE.tallies = keep_forever(decisions.tallies)
