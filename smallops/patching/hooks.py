"""Hooks the function behind a hot method, so that its calls are counted and in time replayed.

The function stays the same object, and nothing is stored in its class or in a module. Native code finds a call's
`HotMethod` by the ids of the function and of the method's *owner*: a module, or a class of distributions. Modules of
one *form* share a `HotMethod`, and so their counts and their recordings.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from smallops.compiler.structs import keep_forever
from smallops.dispatch import checking
from smallops.dispatch.function import connect_early, unseen_by_dynamo, untraced
from smallops.dispatch.obstacles import Code, Obstacle
from smallops.fusion.unasked import UnaskedFunction
from smallops.native import startup
from smallops.native.abi import python_api, vectorcalls
from smallops.native.abi.function import class_holding
from smallops.native.abi.search import python_symbol
from smallops.native.abi.state import STATE
from smallops.native.runtime.hooks import HOOKS, HookRecord, MethodRecord, intercept
from smallops.patching import distributions, inlining
from smallops.system import trust
from smallops.system.interruptions import fork_safe_lock

trust.declare(__file__, trust.Trust.SKIPPED)  # it leads to the recording's modes, which see each op

CALLS_BEFORE_RECORDING = 48  # a method that has come so often will most likely come hundreds of times

_SETTLING_CALLS = 4 * CALLS_BEFORE_RECORDING
_CALLS_BETWEEN_REVIEWS = 64
_MAX_DECLINED = 1000
_MAX_FORMS = 256

DECLINED: dict[str, Obstacle] = {}  # by the method's name, for a profile

_lock = fork_safe_lock()
_hooks: dict[int, "Hook"] = {}  # by the function's id
_dormant: dict[tuple[int, Hashable], UnaskedFunction] = {}  # from before a restart, by that and the form

_HoldsHook: Any = class_holding(HookRecord)
_HoldsMethod: Any = class_holding(MethodRecord)


class Hook(_HoldsHook):
    """One function, and those whose hot method it is or has been. It is installed while any of those is wanted."""

    def __init__(self, function: Callable[..., object], goes_by_class: bool, was_inlined: bool) -> None:
        self.function = _reference(function, _hooks)
        self.methods: dict[int, HotMethod] = {}  # by their owners' ids
        self.forms: dict[Hashable, HotMethod] = {}
        self._owners: dict[int, object] = {}  # weak references
        self.record = record = HookRecord(id(self))
        record.methods = id(self.methods)
        record.goes_by_class = goes_by_class
        record.was_inlined = was_inlined

    def add(self, owner: object, name: str, form: Hashable | None) -> "HotMethod":
        """Without a form, its method is not wanted."""
        if (method := self.forms.get(form)) is None:
            if len(self.forms) >= _MAX_FORMS:
                del self.forms[next(iter(self.forms))]
            method = self.forms[form] = HotMethod(self, owner if isinstance(owner, type) else None, name, form)
            if form is not None and self.record.goes_by_class == isinstance(owner, type):
                method.record.is_wanted = True
        if method.record.is_wanted:
            method.record.is_wanted = self._replace_routine(STATE.usual_vectorcall, startup.load(intercept))
        self.methods[id(owner)] = method
        self._owners[id(owner)] = _reference(owner, self.methods), _reference(owner, self._owners)
        return method

    def listed(self) -> list["HotMethod"]:
        return [*self.methods.copy().values(), *self.forms.values()]  # an owner may die meanwhile

    def give_up(self, methods: list["HotMethod"]) -> None:
        with locked():
            for method in methods:
                method.record.is_wanted = False
                method.set_replay(None, None)
            if not any(each.record.is_wanted for each in self.listed()):
                self._replace_routine(startup.load(intercept), STATE.usual_vectorcall)

    def _replace_routine(self, old: int, new: int) -> bool:
        """Return whether the function now has the new one. It is left alone if another tool has hooked it."""
        if (function := self.function()) is None:
            return False
        if vectorcalls.routine_of(function) == old:
            vectorcalls.set_routine(function, new)
        return bool(vectorcalls.routine_of(function) == new)


class HotMethod(_HoldsMethod):
    """One method of the modules of one form, or of one class of distributions.

    Attributes:
        unasked: Has its recordings, once it has been called often enough.
        samples: How many have found it running as written.
    """

    def __init__(self, hook: Hook, distribution: type | None, name: str, form: Hashable) -> None:
        self._hook = weakref.ref(hook)
        self._distribution = distribution
        self._form = form
        self._seems_hopeless = False
        self._replay: object = None
        self.name = name
        self.samples = 0
        self.unasked: UnaskedFunction | None = None
        self.record = MethodRecord(id(self))
        self.record.next_review = CALLS_BEFORE_RECORDING

    @property
    def replays(self) -> bool:
        return self.unasked is not None and self.unasked.__smallops__.replays

    def is_settling(self) -> bool:
        """Count a sample. Return whether the method may yet be replayed soon, so that those it calls should wait."""
        self.samples += 1
        has_obstacle = (unasked := self.unasked) is not None and unasked.__smallops__.obstacle is not None
        is_hopeful = bool(self.record.is_wanted) and not has_obstacle
        return is_hopeful and self.samples // 8 <= self.record.calls < _SETTLING_CALLS

    def review(self) -> None:
        """Make its replay. Later, give it up if twice in a row it has met an obstacle and no call can be replayed."""
        record = self.record
        hook = self._hook()
        record.next_review = (record.calls // _CALLS_BETWEEN_REVIEWS + 1) * _CALLS_BETWEEN_REVIEWS
        if hook is None:
            return
        if (unasked := self.unasked) is None:
            self._make_replay(hook.function())
            return
        obstacle = None if self.replays or unasked.__smallops__.is_waiting else unasked.__smallops__.obstacle
        if obstacle and self._seems_hopeless:
            self.decline(obstacle)
            hook.give_up([self])
        self._seems_hopeless = obstacle is not None

    def decline(self, obstacle: Obstacle) -> None:
        if len(DECLINED) < _MAX_DECLINED:
            DECLINED[self.name] = obstacle

    def set_replay(self, replay: object, unasked: UnaskedFunction | None) -> None:
        self.record.replay = 0  # before the old one is freed
        self._replay = replay
        self.unasked = unasked
        self.record.replay = 0 if replay is None else id(replay)

    def _make_replay(self, function: Callable[..., object]) -> None:
        unasked = _dormant.pop((id(function), self._form), None)
        if unasked is None or unasked.__smallops__.reference is None:  # another function has the id of a dead one
            adapter = distributions.of_attributes(self._distribution, function) if self._distribution else None
            connect_early(unasked := UnaskedFunction(adapter or function, self.name))
        unasked.__smallops__.restart()
        replay = distributions.as_method(unasked) if self._distribution else unasked
        with locked():
            if self.record.is_wanted and self.unasked is None:
                self.set_replay(replay, unasked)


def locked() -> contextlib.AbstractContextManager[object]:
    """Return a block in which to add methods or give them up. At shutdown, a daemon thread may have died in one."""
    return contextlib.nullcontext() if sys.is_finalizing() else _lock


def hook_of(function: Callable[..., object], goes_by_class: bool, was_inlined: bool) -> Hook:
    if id(function) not in _hooks:
        _hooks[id(function)] = Hook(function, goes_by_class, was_inlined)
    return _hooks[id(function)]


def remove_all(keeps_work: bool) -> None:
    with locked():
        while _hooks:
            key, hook = _hooks.popitem()
            _dormant.update({(key, form): each.unasked for form, each in hook.forms.items() if each.unasked})
            hook.give_up(hook.listed())
            hook.methods.clear()
        for each in list(_dormant)[: -_MAX_FORMS if keeps_work else None]:
            del _dormant[each]
        inlining.restore()


@functools.cache
def prepare() -> None:
    """Load the native code, or raise `ProbeError` or `CompilerUnavailableError`."""
    HOOKS.get_evaluator = python_symbol("_PyInterpreterState_GetEvalFrameFunc")
    HOOKS.usual_evaluator = python_symbol("_PyEval_EvalFrameDefault")
    HOOKS.interpreter = python_api.current_interpreter()
    HOOKS.innermost = python_api.new_thread_local()
    HOOKS.by_function = keep_forever(_hooks)
    HOOKS.review = keep_forever(HotMethod.review)
    HOOKS.on_deep_nesting = keep_forever(_on_deep_nesting)
    HOOKS.not_run = keep_forever(checking.NOT_RUN)
    startup.load(intercept)
    inlining.slot_to_fill()


@unseen_by_dynamo
def _on_deep_nesting(hook: Hook, method: HotMethod | None) -> None:
    untraced(_give_up_nested, hook, method)


def _give_up_nested(hook: Hook, method: HotMethod | None) -> None:
    """Deep recursion must not run out of C stack where Python's own would not."""
    methods = [method] if method and not hook.record.was_inlined else hook.listed()
    for each in methods:
        if each.record.is_wanted:
            each.decline(Obstacle(Code.LIMIT, "its calls nest too deeply"))
    hook.give_up(methods)


def _reference(item: object, table: dict[int, Any]) -> Callable[[], Any]:
    """Return a weak one, which drops the item's entry as it dies. No Python runs then, which could swallow a Ctrl-C."""
    return weakref.ref(item, functools.partial(table.pop, id(item)))
