"""The callables that the native entry runs, and the Python that it calls back into.

A fused function passes attribute lookups on to what it wraps, so a function keeps its state in a `Dispatcher`.
"""

import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import torch

from smallops.compiler.structs import keep_forever
from smallops.dispatch import active_recording, allowance, cache, checking, decisions, portable, thresholds
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.op import Accuracy, Op
from smallops.dispatch.packing import Plan
from smallops.dispatch.planner import plan_call
from smallops.dispatch.trees import Args, Kwargs
from smallops.native import startup
from smallops.native.abi.function import UNTIL_EFFECTS, UNTIL_PLANNED, Function, NativeCallable, enable
from smallops.native.abi.plan import Frame
from smallops.native.abi.state import STATE
from smallops.native.runtime.builtins import REDIRECTIONS
from smallops.native.runtime.entry import PLAN_PRICE
from smallops.system.trust import Trust, trusted
from smallops.torch_internals import eval_frame, is_tracing, skip_in_dynamo

T = TypeVar("T")

# Where torch gives the same bits, a function that has made this many plans leaves new signatures to it.
_PLANS_IN_BUDGET = 4096
_MAX_DEPTH = 4  # of calls being planned or recorded within each other: each takes 100 KB of the stack
UNLIMITED = 1 << 62
_TO_BE_FOUND = UNLIMITED + 1  # as `max_numel`, it has the next miss work out the real limit

_ONLY_NONE = (None,)  # the vocabulary of a function that has no op
_identities = itertools.count(1)
# Not a `WeakValueDictionary`, whose callback is Python, and so would swallow a Ctrl-C.
_connected: "dict[int, weakref.ref[Handle]]" = {}
_set_frame_evaluator = eval_frame.set_eval_frame


class Handle(NativeCallable):
    """A callable that runs a dispatcher's plans. `settings` replace some fields of its native `Function` struct."""

    def __init__(self, dispatcher: "Dispatcher", **settings: int) -> None:
        self.__smallops__ = dispatcher
        self._settings = settings

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        untraced(self.__smallops__.connect, self, self._settings)
        return self(*args, **kwargs)


class NativeFunction(Handle):
    """The handle that users call. From its first call on the native entry runs it, and profiles count its calls."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        super().__init__(dispatcher)
        self._reference = reference = dispatcher.reference
        self._method_name = reference.__name__ if isinstance(reference, types.MethodDescriptorType) else ""

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        # Python gets here at the first call, under torch.compile, when checking, and outside native mode.
        if torch.compiler.is_dynamo_compiling():
            if self._method_name:  # older releases can follow a method only by its name
                return getattr(args[0], self._method_name)(*args[1:], **kwargs)
            return self._reference(*args, **kwargs)
        dispatcher = self.__smallops__
        if dispatcher.stays_in_python and not decisions.tallies:
            return self._reference(*args, **kwargs)
        mode = untraced(startup.mode)
        if mode.entry and is_tracing():  # `torch.jit.trace` notes the calling line, and compares two traces
            decisions.record(dispatcher.name, Decision.refusal(Reason.WATCHED))
            return self._reference(*args, **kwargs)
        if mode.entry and not mode.checks:
            return super().__call__(*args, **kwargs)
        decision, result = untraced(dispatcher.in_python, args, kwargs, False)
        decisions.record(dispatcher.name, decision)
        return self._reference(*args, **kwargs) if result is checking.NOT_RUN else result


class Dispatcher:
    """Does Python's part for one function: planning or recording when no plan fits, explaining and checking.

    Attributes:
        reference: The function that gets the calls which go to torch.
        stays_in_python: Whether the process is outside native mode for good, so that every call goes to `reference`.
        quiet: A handle whose calls no profile counts.
        dry: A handle that runs only the steps that can decline, and returns the `Decision`.
        planning: A handle that returns the `Decision` without touching the arguments' memory.
    """

    records = False  # whether it is a fused function's

    def __init__(self, function: NativeFunction | None, name: str, reference: Callable[..., object]) -> None:
        self.function = function
        self.name = name
        self.reference = reference
        self.stays_in_python = False
        self._identity = next(_identities)
        self.quiet = Handle(self)
        self.dry = Handle(self, dry=UNTIL_EFFECTS)
        self.planning = Handle(self, dry=UNTIL_PLANNED)

    @trusted(Trust.OPAQUE)  # it sets up a route, once
    def connect(self, handle: Handle, settings: dict[str, int]) -> None:
        """Send a handle's calls to the entry."""
        entry = startup.mode().entry
        connect_callbacks()
        _connected[id(handle)] = weakref.ref(handle, functools.partial(_connected.pop, id(handle)))
        epoch = None
        while epoch != STATE.epoch:  # another thread may be changing the thresholds
            epoch = STATE.epoch
            own = {"identity": self._identity, "reference": id(self.reference)}
            own["yields_to_debuggers"] = self.function is not None
            enable(handle, entry, **own | self.settings() | settings)

    def explain(self, args: Args, kwargs: Kwargs) -> Decision:
        return self.dry(*args, **kwargs) if untraced(startup.mode).entry else self.in_python(args, kwargs, True)[0]

    def in_python(self, args: Args, kwargs: Kwargs, dry: bool) -> tuple[Decision, object]:
        """Handle a call that the entry does not get. Return its decision, and its result or `NOT_RUN`."""
        mode = startup.mode()
        if mode.entry and checking.THREAD.is_checking:
            return Decision("torch", "it is part of the check of another call"), checking.NOT_RUN
        if mode.entry:
            return self.checked(self.dry(*args, **kwargs), args, kwargs)
        self.stays_in_python = mode is not startup.STARTING
        return Decision("torch", f"smallops is in {mode.name} mode: {mode.reason}"), checking.NOT_RUN

    def beside_torch(
        self, snapshot: Callable[[], checking.Snapshot], args: Args, kwargs: Kwargs, exact: bool
    ) -> object:
        fast, reference = (functools.partial(each, *args, **kwargs) for each in (self.quiet, self.reference))
        with checking.in_progress():
            return checking.beside_torch(self.name, fast, reference, snapshot(), exact)

    def checked(self, decision: Decision, args: Args, kwargs: Kwargs) -> tuple[Decision, object]:
        """Make a call under `SMALLOPS_CHECK=1`, and return what `in_python` does."""
        raise NotImplementedError

    def settings(self) -> dict[str, int]:
        """Return the fields of the native `Function` struct for this dispatcher's handles."""
        raise NotImplementedError

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        """Plan or record a call for which the entry has found no plan."""
        raise NotImplementedError


class OpDispatcher(Dispatcher):
    def __init__(self, function: NativeFunction, name: str, op: Op) -> None:
        super().__init__(function, name, op.reference)
        self.op = op

    def replace_op(self, op: Op) -> None:
        """Have all the handles run another op, and none of the plans so far."""
        earlier = self.op  # kept alive until the handles no longer have the address of its vocabulary
        self.op = op
        self._identity = next(_identities)
        for reference in _connected.copy().values():
            if (handle := reference()) is not None and handle.__smallops__ is self:
                self.connect(handle, handle._settings)  # noqa: SLF001 - a public name would hide a wrapped one
        del earlier

    def explain(self, args: Args, kwargs: Kwargs) -> Decision:
        if (record := Function(id(self.function))).vectorcall:
            self.connect(self.dry, {"dry": UNTIL_EFFECTS, "budget": record.budget})
        return super().explain(args, kwargs)

    def in_python(self, args: Args, kwargs: Kwargs, dry: bool) -> tuple[Decision, object]:
        mode = startup.mode()
        if self.op.portable and mode.name == "portable" and mode is not startup.STARTING:
            decision, result = portable.attempt(self.op, args, kwargs, dry)
            return decision, checking.NOT_RUN if decision.route == "torch" else result
        return super().in_python(args, kwargs, dry)

    def checked(self, decision: Decision, args: Args, kwargs: Kwargs) -> tuple[Decision, object]:
        if decision.route == "torch" or decision.plan is None or self.op.uninitialised:
            return decision, checking.NOT_RUN
        exact = self.op.accuracy is Accuracy.EXACT and "alpha" not in kwargs
        snapshot = functools.partial(checking.before_op, decision.plan, args, kwargs)
        return decision, self.beside_torch(snapshot, args, kwargs, exact)

    def settings(self) -> dict[str, int]:
        op = self.op
        at_run_time = (name in op.run_time_names for name in op.signature.parameters)
        return {
            "vocabulary": id(op.vocabulary),
            "number_parameters": sum(flag << index for index, flag in enumerate(at_run_time)),
            "polymorphic": op.polymorphic,
            "ignores_grad": op.ignores_grad,
            "max_numel": _max_numel_of(op),
            "stands_in": op.stands_in,
            "overhead": op.overhead,
            "budget": _budget_of(op),
        }

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        thread = active_recording.THREAD
        was_planning = thread.is_planning
        if was_planning and self.op.stands_in:  # a planner that calls torch wants to know what torch does
            return AS_WRITTEN
        if Function(id(caller)).max_numel == _TO_BE_FOUND:
            self.connect(caller, caller._settings)  # noqa: SLF001 - a public name would hide a wrapped one
        try:
            thread.is_planning = True
            plan_call(self.op, frame)
        finally:
            thread.is_planning = was_planning
        return None


class OpFunction(NativeFunction):
    __smallops__: OpDispatcher

    def __init__(self, op: Op, name: str = "") -> None:
        super().__init__(OpDispatcher(self, name or op.name, op))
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
        return f"<function smallops.{self.__smallops__.op.name}>"


class Explainer(NamedTuple):
    """The `__smallops__` of a Python function that leads to routines, for `explain` to see through it."""

    explain: Callable[[Args, Kwargs], Decision]
    op: Op | None = None


def explainer_of(function: object) -> Dispatcher | Explainer | None:
    found = getattr(function, "__smallops__", None)
    is_own = isinstance(found, Dispatcher) and found.function is function  # `functools.wraps` copies the attribute
    return found if is_own or isinstance(found, Explainer) else None


def op_of(function: object) -> Op | None:
    return getattr(getattr(function, "__smallops__", None), "op", None)


def untraced(function: Callable[..., T], *args: object) -> T:
    """Call a function out of sight of torch.compile, which may be watching this thread's frames."""
    evaluator = _set_frame_evaluator(None)
    try:
        return function(*args)
    finally:
        _set_frame_evaluator(evaluator)


def unseen_by_dynamo(function: Callable[..., object]) -> Any:
    """Have torch.compile skip a function's own frames, as it skips those of the torch code that this replaces."""
    skip_in_dynamo(function.__code__)
    return function


def settings_for_plans(plans: list[Plan]) -> dict[str, int]:
    """Return the `Dispatcher.settings` of a function that has a list of plans of its own, rather than an op."""
    own = {"vocabulary": id(_ONLY_NONE), "recordings": id(plans)}
    return own | {"number_parameters": -1, "max_numel": UNLIMITED, "overhead": 1}


def _max_numel_of(op: Op) -> int:
    ceiling = None if op.any_size else thresholds.ceiling(op)
    return UNLIMITED if ceiling is None else ceiling


def _budget_of(op: Op) -> int:
    return _PLANS_IN_BUDGET * PLAN_PRICE if op.accuracy is Accuracy.EXACT else UNLIMITED


def connect_early(function: NativeFunction) -> None:
    """Connect a function before its first call. Otherwise a warning from that call would name a line of smallops."""
    if not startup.mode().checks:
        function.__smallops__.connect(function, {})


def uncounted(function: Callable[..., T], *args: object) -> T:
    """Call a function without letting its torch calls earn allowance or bring on a stack sample.

    A warm process skips such work, and must take the same routes as a cold one.
    """
    countdown = REDIRECTIONS.countdown
    earnings = allowance.earnings()
    try:
        return function(*args)
    finally:
        allowance.take_back(allowance.earnings() - earnings)
        if countdown > 0:
            REDIRECTIONS.countdown = countdown


def _on_miss(caller: Handle, _: None, frame: int) -> object:
    thread = active_recording.THREAD
    depth = thread.depth
    # While Python shuts down, torch aborts if it has to keep a storage's Python object.
    if (depth >= _MAX_DEPTH or sys.is_finalizing()) and Function(id(caller)).recordings:
        return AS_WRITTEN
    try:
        thread.depth = depth + 1
        return uncounted(untraced, caller.__smallops__.on_miss, Frame(frame), caller)
    finally:
        thread.depth = depth


AS_WRITTEN: object = _on_miss  # `on_miss` returns this to have the entry call the reference


@trusted(Trust.OPAQUE)  # it only counts for a profile
def _on_status(caller: Handle, plan: Plan | None, status: int) -> Decision:
    decision = decisions.decide(plan, status)
    if isinstance(caller, NativeFunction) and not active_recording.THREAD.depth:  # else it is the planner's call
        decisions.record(caller.__smallops__.name, decision)
    return decision


def _on_new_thresholds() -> None:
    cache.invalidate()
    for reference in _connected.copy().values():  # a copy, since other threads may connect handles meanwhile
        if (handle := reference()) is not None and isinstance(dispatcher := handle.__smallops__, OpDispatcher):
            record = Function(id(handle))
            record.max_numel = _TO_BE_FOUND
            record.budget = _budget_of(dispatcher.op)


@functools.cache
def connect_callbacks() -> None:
    for function in (_on_miss, _on_status, NativeFunction.__call__, Handle.__call__):
        startup.lend_levels(function)
    thresholds.listeners.append(_on_new_thresholds)
    cache.connect()
    STATE.planner = keep_forever(_on_miss)
    STATE.reporter = keep_forever(_on_status)
    STATE.tallies = keep_forever(decisions.tallies)
