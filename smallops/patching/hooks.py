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
from smallops.dispatch.freezing import is_frozen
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
from smallops.system.logs import get_logger

trust.declare(__file__, trust.Trust.SKIPPED)  # capture's modes see each op that it calls

_log = get_logger(__name__)

CALLS_BEFORE_RECORDING = 48  # a method that has come so often will most likely come hundreds of times

_MAX_PENDING_CALLS = 4 * CALLS_BEFORE_RECORDING
_CALLS_BETWEEN_REVIEWS = 64
_MAX_DECLINED = 1000
_MAX_FORMS = 256

_HoldsHook: Any = class_holding(HookRecord)
_HoldsMethod: Any = class_holding(MethodRecord)


class HookTable:
    """The hooks of all functions, and what outlasts them.

    Attributes:
        hooks: The hook of each function, by the function's id. Native code reads it.
        dormant: The fused functions from before a restart, by the function's id and the form.
        declined: Why each method was given up, by its name, for `smallops run --profile`.
    """

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self.hooks: dict[int, Hook] = {}
        self.dormant: dict[tuple[int, Hashable], UnaskedFunction] = {}
        self.declined: dict[str, Obstacle] = {}
        self.inlining = inlining.InliningBlocker()

    def prepare(self) -> None:
        """Load the native code, or raise `ProbeError` or `CompilerUnavailableError`."""
        HOOKS.by_function = HOOKS.by_function or keep_forever(self.hooks)
        _load_native_code()

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """Return the lock for adding and giving up methods. At shutdown it is skipped: a dead thread may hold it."""
        return contextlib.nullcontext() if sys.is_finalizing() else self._lock

    def hook_of(self, function: Callable[..., object], goes_by_class: bool, was_inlined: bool) -> "Hook":
        if id(function) not in self.hooks:
            self.hooks[id(function)] = Hook(self, function, goes_by_class, was_inlined)
        return self.hooks[id(function)]

    def remove_all(self, keeps_dormant: bool) -> None:
        with self.locked():
            while self.hooks:
                key, hook = self.hooks.popitem()
                self.dormant.update({(key, form): each.unasked for form, each in hook.forms.items() if each.unasked})
                hook.give_up(hook.all_methods())
                hook.methods.clear()
            for each in list(self.dormant)[: -_MAX_FORMS if keeps_dormant else None]:
                del self.dormant[each]
            self.inlining.restore()


class Hook(_HoldsHook):
    """The hook on one function, with a `HotMethod` for each owner. It is installed while any of those is wanted."""

    def __init__(
        self, table: HookTable, function: Callable[..., object], goes_by_class: bool, was_inlined: bool
    ) -> None:
        self.table = table
        self.function = _weak_reference(function, table.hooks)
        self.methods: dict[int, HotMethod] = {}  # by their owners' ids
        self.forms: dict[Hashable, HotMethod] = {}
        self._owners: dict[int, object] = {}  # the weak references that remove an owner's entries when it dies
        self.record = record = HookRecord(id(self))
        record.methods = id(self.methods)
        record.goes_by_class = goes_by_class
        record.was_inlined = was_inlined

    def add(self, owner: object, name: str, form: Hashable | None) -> "HotMethod":
        """Return the `HotMethod` for a new owner. A form of None means that it is never to be recorded."""
        if (method := self.forms.get(form)) is None:
            if len(self.forms) >= _MAX_FORMS:
                del self.forms[next(iter(self.forms))]
            method = self.forms[form] = HotMethod(self, owner if isinstance(owner, type) else None, name, form)
            if form is not None and self.record.goes_by_class == isinstance(owner, type):
                method.record.is_wanted = True
        if method.record.is_wanted:
            method.record.is_wanted = self._replace_routine(STATE.usual_vectorcall, startup.load(intercept))
        self.methods[id(owner)] = method
        self._owners[id(owner)] = _weak_reference(owner, self.methods), _weak_reference(owner, self._owners)
        return method

    def all_methods(self) -> list["HotMethod"]:
        return [*self.methods.copy().values(), *self.forms.values()]  # an owner may die meanwhile

    def give_up(self, methods: list["HotMethod"], obstacle: Obstacle | None = None) -> None:
        """Have some methods run as written from now on. The obstacle is noted for those that were still wanted."""
        for method in methods:
            if obstacle and method.record.is_wanted:
                _log.info("%s: dropped for good, since %s [%s]", method.name, obstacle.reason, obstacle.code)
                if len(self.table.declined) < _MAX_DECLINED:
                    self.table.declined[method.name] = obstacle
        with self.table.locked():
            for method in methods:
                method.record.is_wanted = False
                method.set_replay(None, None)
            if not any(each.record.is_wanted for each in self.all_methods()):
                self._replace_routine(startup.load(intercept), STATE.usual_vectorcall)

    def _replace_routine(self, old: int, new: int) -> bool:
        """Return whether the function now has the `new` routine. One that another tool has hooked is left alone."""
        if (function := self.function()) is None:
            return False
        if vectorcalls.routine_of(function) == old:
            vectorcalls.set_routine(function, new)
        return bool(vectorcalls.routine_of(function) == new)


class HotMethod(_HoldsMethod):
    """One method of the modules of one form, or of one class of distributions.

    Attributes:
        unasked: The fused function that has its recordings, or None until it has been called often enough.
        obstacle: Why its calls ran as written, as of the latest sample or review.
    """

    def __init__(self, hook: Hook, distribution: type | None, name: str, form: Hashable) -> None:
        self._hook = weakref.ref(hook)
        self._distribution = distribution
        self._form = form
        self._seems_hopeless = False
        self._replay: object = None
        self.name = name
        self._samples = 0
        self.unasked: UnaskedFunction | None = None
        self.obstacle: Obstacle | None = None
        self.record = MethodRecord(id(self))
        self.record.next_review = CALLS_BEFORE_RECORDING

    @property
    def replays(self) -> bool:
        return self.unasked is not None and self.unasked.__smallops__.replays

    @property
    def is_saving_up(self) -> bool:
        return self.unasked is not None and self.unasked.__smallops__.budget.is_saving_up

    def note_sample(self) -> bool:
        """Count a sample that found it running. Return whether it may be replayed soon, so its callees should wait."""
        self._samples += 1
        if unasked := self.unasked:
            self.obstacle = unasked.__smallops__.obstacle
        is_hopeful = bool(self.record.is_wanted) and not self.obstacle
        return is_hopeful and self._samples // 8 <= self.record.calls < _MAX_PENDING_CALLS

    def review(self) -> None:
        """Fuse the method at the first review. Give it up if two later ones in a row find an obstacle and no replay."""
        record = self.record
        hook = self._hook()
        record.next_review = (record.calls // _CALLS_BETWEEN_REVIEWS + 1) * _CALLS_BETWEEN_REVIEWS
        if hook is None or is_frozen():
            return
        if (unasked := self.unasked) is None:
            self._make_replay(hook.table, hook.function())
            return
        self.obstacle = unasked.__smallops__.obstacle
        obstacle = None if self.replays or unasked.__smallops__.is_waiting else self.obstacle
        if obstacle and self._seems_hopeless:
            hook.give_up([self], obstacle)
        self._seems_hopeless = obstacle is not None

    def set_replay(self, replay: object, unasked: UnaskedFunction | None) -> None:
        self.record.replay = 0  # before the old one is freed
        self._replay = replay
        self.unasked = unasked
        self.record.replay = 0 if replay is None else id(replay)

    def _make_replay(self, table: HookTable, function: Callable[..., object]) -> None:
        unasked = table.dormant.pop((id(function), self._form), None)
        if unasked is None or unasked.__smallops__.reference is None:  # another function has the id of a dead one
            adapter = distributions.of_attributes(self._distribution, function) if self._distribution else None
            connect_early(unasked := UnaskedFunction(adapter or function, self.name))
        unasked.__smallops__.restart()
        replay = distributions.as_method(unasked) if self._distribution else unasked
        with table.locked():
            if self.record.is_wanted and self.unasked is None:
                self.set_replay(replay, unasked)


@functools.cache
def _load_native_code() -> None:
    HOOKS.get_evaluator = python_symbol("_PyInterpreterState_GetEvalFrameFunc")
    HOOKS.usual_evaluator = python_symbol("_PyEval_EvalFrameDefault")
    HOOKS.interpreter = python_api.current_interpreter()
    HOOKS.innermost = python_api.new_thread_local()
    HOOKS.review = keep_forever(HotMethod.review)
    HOOKS.on_deep_nesting = keep_forever(_on_deep_nesting)
    HOOKS.not_run = keep_forever(checking.NOT_RUN)
    startup.load(intercept)
    inlining.slot_to_fill()


@unseen_by_dynamo
def _on_deep_nesting(hook: Hook, method: HotMethod | None) -> None:
    untraced(_give_up_nested, hook, method)


def _give_up_nested(hook: Hook, method: HotMethod | None) -> None:
    """Unhook a function whose calls nest deeply, since each hooked call takes C stack."""
    methods = [method] if method and not hook.record.was_inlined else hook.all_methods()
    hook.give_up(methods, Obstacle(Code.LIMIT, "its calls nest too deeply"))


def _weak_reference(item: object, table: dict[int, Any]) -> Callable[[], Any]:
    """Return a weak reference that drops the item's entry. Its callback is no Python, which could swallow a Ctrl-C."""
    return weakref.ref(item, functools.partial(table.pop, id(item)))
