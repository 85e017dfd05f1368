"""Finds the methods of modules in which a program makes its torch calls, and has them recorded.

Every so many calls of torch's functions, `_sample` looks at the stack. It picks the outermost method of a module
that has not been given up, and puts a `Switch` in that module's class. So cold code is never touched.
"""

import collections
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from smallops.dispatch import checking, recording
from smallops.dispatch.function import untraced
from smallops.dispatch.values import TENSOR_TYPES
from smallops.fusion.budget import PATCHES
from smallops.fusion.capture.errors import Obstacle
from smallops.fusion.capture.python import frames
from smallops.fusion.capture.python.observer import arguments_of
from smallops.fusion.unasked import UnaskedFunction
from smallops.native.abi.search import ProbeError
from smallops.native.compiler.structs import keep_forever
from smallops.native.runtime.builtins import REDIRECTIONS
from smallops.native.runtime.walk import MAX_NUMEL
from smallops.patching import distributions
from smallops.patching.patches import Patches, is_compiled_or_traced, unseen_by_dynamo

CALLS_BEFORE_RECORDING = 48  # about what one recording costs

_MIN_PERIOD, _MAX_PERIOD, _JITTER = 16, 2048, 37  # calls between samples
_SETTLING_CALLS, _CALLS_BETWEEN_REVIEWS = 4 * CALLS_BEFORE_RECORDING, 64
_MAX_DECLINED = 1000
_CALL_IMPL = {"_call_impl", "inner"}  # the functions of torch's that call `forward`
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ANCHOR, _KEY = "_load_state_dict_post_hooks", "_recordings"


class HotMethod:
    """One method of one module, or of all distributions of one class.

    Attributes:
        switch: It is None once the method has been given up.
        replay: Takes the method's place, once that has been called often enough.
        samples: How many have found it running as written.
    """

    def __init__(self, switch: "Switch | None") -> None:
        self.switch, self.calls, self.samples = switch, 0, 0
        self.replay: Replay | None = None
        self.watch: object = None  # a weak reference to the module
        self._seems_hopeless = False

    def is_settling(self) -> bool:
        """Count a sample. Return whether the method may yet be replayed soon, so that those it calls should wait."""
        self.samples += 1
        has_failed = not self.switch or (self.replay is not None and self.replay.dispatcher.obstacle is not None)
        return not has_failed and self.samples // 8 <= self.calls < _SETTLING_CALLS

    def review(self) -> None:
        """Give the method up if, twice in a row, it has met an obstacle and no call of it can be replayed."""
        dispatcher = self.replay.dispatcher if self.replay is not None else None
        obstacle = dispatcher.obstacle if dispatcher and not dispatcher.replays else None
        if dispatcher and obstacle and self._seems_hopeless and (switch := self.switch):
            if len(DECLINED) < _MAX_DECLINED:
                DECLINED[dispatcher.name] = obstacle
            self.switch = self.replay = None
            switch.forget(self)
        self._seems_hopeless = obstacle is not None


class Replay:
    """Calls a method by way of its recordings. To whatever inspects it, it is that method."""

    def __init__(self, method: Callable[..., object], kind: type, name: str) -> None:
        functools.update_wrapper(self, method)
        is_module = issubclass(kind, Module)
        function = method if is_module else distributions.of_attributes(kind, method)
        unasked = UnaskedFunction(function, f"{kind.__name__}.{name.replace('__call__', 'forward')}", _state.takes_grad)
        self._method, self.dispatcher = method, unasked.__smallops__
        self._replay = unasked if is_module else distributions.as_method(unasked)
        self._in_force = _state.in_force

    @unseen_by_dynamo
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        # A program may keep a bound method, and compile it later.
        return (self._method if is_compiled_or_traced() or not self._in_force[0] else self._replay)(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.FunctionType  # `inspect`, and so torch's compilers, find source code only for one

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._method  # so that a bound method equals an earlier one

    def __hash__(self) -> int:
        return hash(self._method)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_method"), name)


class HotMethods(dict[str, HotMethod]):
    """Those of one module, by name.

    Recordings refer to their module, so only the module may own them, or it would never be freed. They hang on one of
    its dicts of hooks, where neither `vars` nor a state dict shows them. A copy or a pickle gets None.
    """

    def __init__(self, module: Module) -> None:
        self.anchor = vars(vars(module)[_ANCHOR])

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()


class Switch:
    """Takes a method's place in its class. Looked up on the class itself, it gives the method as it was."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name, self._own = kind, name, vars(kind).get(name)
        self._function = self._own or _inherited(kind, name)
        self._methods: dict[int, weakref.ref[HotMethod]] = {}  # by the id of the module or the class
        self._is_shared = not issubclass(kind, Module)

    @unseen_by_dynamo
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._as_it_was(owner or self._kind)
        is_watched = is_dynamo_compiling() or recording.THREAD.recorder
        found = None if is_watched else self._methods.get(id(owner if self._is_shared else instance))
        if not (found and (method := found())):
            return types.MethodType(self._function, instance)
        method.calls += 1
        if method.replay is None and method.calls >= CALLS_BEFORE_RECORDING:
            method.replay = Replay(self._function, type(instance), self._name)
        elif not method.calls % _CALLS_BETWEEN_REVIEWS:
            untraced(method.review)
        return types.MethodType(self._function if method.replay is None else method.replay, instance)

    def __reduce__(self) -> tuple[object, ...]:
        """cloudpickle copies a script's classes, with all that is in them."""
        return next, (iter([self._as_it_was(self._kind)]),)

    def add(self, owner: object) -> HotMethod:
        method, key = HotMethod(self), id(owner)
        self._methods[key] = reference = weakref.ref(method)
        # A shallow copy shares the module's hooks, and may keep them when another object has got its id.
        method.watch = weakref.ref(owner, lambda _: self._drop(key, reference))
        if vars(self._kind).get(self._name) is not self:
            PATCHES.count += 1
            setattr(self._kind, self._name, self)
        _state.switches.add(self)
        return method

    def forget(self, method: HotMethod) -> None:
        for key, reference in list(self._methods.items()):
            if reference() in (method, None):
                self._drop(key, reference)
        if not self._methods:
            self.remove()

    def remove(self) -> None:
        self._methods.clear()
        if vars(self._kind).get(self._name) is self:  # or the program has since put in something of its own
            PATCHES.count += 1
            if self._own:
                setattr(self._kind, self._name, self._own)
            else:
                delattr(self._kind, self._name)

    def _drop(self, key: int, reference: object) -> None:
        if self._methods.get(key) is reference:
            del self._methods[key]

    def _as_it_was(self, owner: type) -> object:
        return self._own or getattr(super(self._kind, owner), self._name)


def _inherited(kind: Any, name: str) -> Callable[..., object]:
    @functools.wraps(getattr(kind, name))
    @unseen_by_dynamo
    def _observed_inherited(self: object, /, *args: object, **kwargs: object) -> object:
        return getattr(super(kind, self), name)(*args, **kwargs)

    return _observed_inherited


class _State:
    def __init__(self) -> None:
        self.switches = weakref.WeakSet[Switch]()
        self.modules = weakref.WeakValueDictionary[int, HotMethods]()  # by the id of their dict of hooks
        self.distributions: dict[type, dict[str, HotMethod]] = {}
        self.period, self.samples = _MIN_PERIOD, 0
        self.in_force = [True]  # for the replays that there are now
        self.is_on = self.needs_torchs_nodes = False

    def takes_grad(self) -> bool:
        return not self.needs_torchs_nodes

    def clear(self) -> None:
        self.in_force[0], self.in_force = False, [True]
        for switch in list(self.switches):
            switch.remove()
        for methods in list(self.modules.values()):
            methods.anchor.pop(_KEY, None)
        self.switches.clear()
        self.modules.clear()
        self.distributions.clear()
        self.period, self.samples = _MIN_PERIOD, 0


_state = _State()
DECLINED: dict[str, Obstacle] = {}  # by the method's name, for a profile


def install(patches: Patches) -> None:
    try:
        frames.offsets()
    except ProbeError:  # nothing could be recorded
        return
    REDIRECTIONS.sampler = REDIRECTIONS.sampler or keep_forever(_sample)
    patches.afterwards(_stop)
    _state.is_on = True
    restart()


def restart() -> None:
    """Forget every method, and count as at the start."""
    _state.clear()
    _state.needs_torchs_nodes, REDIRECTIONS.countdown = False, _MIN_PERIOD * _state.is_on


def keep_torchs_nodes() -> None:
    """From now on, record no method that needs grad: a fused node is slow in `create_graph`, and all or nothing."""
    if _state.is_on and not _state.needs_torchs_nodes:
        _state.needs_torchs_nodes = True
        _state.clear()


def _stop() -> None:
    _state.is_on = False
    restart()


@unseen_by_dynamo
def _sample() -> None:
    state = _state
    REDIRECTIONS.countdown = (state.period + state.samples * state.samples % _JITTER) * state.is_on
    is_ours = recording.THREAD.depth or not recording.THREAD.is_counted or checking.THREAD.is_checking
    if is_compiled_or_traced() or is_ours or not state.is_on:
        return
    state.samples += 1
    state.period = min(state.period + 1 + state.period // 16, _MAX_PERIOD)
    for instance, name, arguments in reversed(list(_methods_on(sys._getframe().f_back))):
        kind, is_module = type(instance), isinstance(instance, Module)
        methods = _methods_of(instance) if is_module else state.distributions.setdefault(kind, {})
        if name not in methods:
            is_small = _are_small([*arguments, *(Module.parameters(instance) if is_module else ())])
            methods[name] = _switch(kind, name).add(instance if is_module else kind) if is_small else HotMethod(None)
        if methods[name].is_settling():
            if methods[name].calls:  # or it may be of a module that is made for each call
                state.period = _MIN_PERIOD
            return


def _methods_on(frame: types.FrameType | None) -> Iterator[tuple[Any, str, list[object]]]:
    """Yield the objects whose methods are running, the innermost first, each with the method's name and arguments."""
    while frame:
        code, caller = frame.f_code, frame.f_back
        name = code.co_name
        if _may_be_hot(code):
            instance, *arguments = arguments_of(frame)
            if distributions.is_recordable(instance, name):
                yield instance, name, arguments
            elif issubclass(type(instance), Module) and _is_method(instance, name, code):
                yield instance, "__call__" if name == "forward" and _is_torchs_call(caller) else name, arguments
        frame = caller


def _may_be_hot(code: types.CodeType) -> bool:
    is_method = code.co_argcount and "." in code.co_qualname and not code.co_qualname.startswith("Module.")
    return bool(is_method and not code.co_flags & _SUSPENDING)


def _is_method(module: Any, name: str, code: types.CodeType) -> bool:
    found = inspect.getattr_static(type(module), name, None)
    found = getattr(type(module), name) if type(found) is Switch else found
    is_usual = type(vars(module).get(_ANCHOR)) is collections.OrderedDict and not name.startswith("__")
    return is_usual and inspect.isfunction(found) and getattr(inspect.unwrap(found), "__code__", None) is code


def _is_torchs_call(frame: types.FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") == "torch.utils._contextlib":  # such as `no_grad`'s wrapper
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in _CALL_IMPL and frame.f_globals is vars(torch.nn.modules.module)


def _methods_of(module: Module) -> HotMethods:
    hooks = vars(module)[_ANCHOR]
    if (methods := _state.modules.get(id(hooks))) is None:
        methods = _state.modules[id(hooks)] = vars(hooks)[_KEY] = HotMethods(module)
    return methods


def _switch(kind: type, name: str) -> Switch:
    found = vars(kind).get(name)
    return found if type(found) is Switch else Switch(kind, name)


def _are_small(values: list[object]) -> bool:
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return all(type(each) in TENSOR_TYPES and each.is_cpu and each.numel() <= MAX_NUMEL for each in tensors)
