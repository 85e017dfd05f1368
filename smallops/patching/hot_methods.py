"""Finds the methods of modules in which a program makes its torch calls, and has them recorded.

Every so many calls of torch's functions, `_sample` looks at the stack. It picks the outermost method of a module
that has not been given up, and puts an `Interceptor` in that module's class. So cold code is never touched.
"""

import collections
import inspect
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from smallops.dispatch import checking, recording
from smallops.dispatch.function import unseen_by_dynamo
from smallops.dispatch.values import TENSOR_TYPES
from smallops.fusion.capture.python import frames
from smallops.fusion.capture.python.observer import arguments_of
from smallops.native.abi.search import ProbeError
from smallops.native.compiler.structs import keep_forever
from smallops.native.interruptions import raise_if_from_a_signal
from smallops.native.runtime.autograd.walk import MAX_NUMEL
from smallops.native.runtime.builtins import REDIRECTIONS
from smallops.patching import distributions
from smallops.patching.interceptors import HotMethod, Interceptor, Terms
from smallops.patching.patches import Patches, is_compiled_or_traced

_MIN_PERIOD, _MAX_PERIOD, _JITTER = 16, 2048, 37  # calls between samples
_CALL_IMPL = {"_call_impl", "inner"}  # the functions of torch's that call `forward`
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ANCHOR, _KEY = "_load_state_dict_post_hooks", "_recordings"


class HotMethods(dict[str, HotMethod]):
    """Those of one module, by name.

    Recordings refer to their module, so only the module may own them, or it would never be freed. They hang on one of
    its dicts of hooks, where neither `vars` nor a state dict shows them. A copy or a pickle gets None.
    """

    def __init__(self, module: Module) -> None:
        self.anchor = vars(vars(module)[_ANCHOR])

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()


class Sampler:
    """What the samples have found since it was made."""

    def __init__(self) -> None:
        self.terms, self._period, self._samples = Terms(), _MIN_PERIOD, 0
        self._interceptors = weakref.WeakSet[Interceptor]()
        self._modules = weakref.WeakValueDictionary[int, HotMethods]()  # by the id of their dict of hooks
        self._distributions: dict[type, dict[str, HotMethod]] = {}

    @property
    @unseen_by_dynamo
    def countdown(self) -> int:
        """It varies, or every sample of a loop could fall on one line."""
        return self._period + self._samples**2 % _JITTER

    def look_at(self, frame: types.FrameType | None) -> None:
        self._samples += 1
        self._period = min(self._period + 1 + self._period // 16, _MAX_PERIOD)
        for instance, name, arguments in reversed(list(_methods_on(frame))):
            if (method := self._method(instance, name, arguments)).is_settling():
                if method.calls:  # or it may be of a module that is made for each call
                    self._period = _MIN_PERIOD
                return

    def undo(self) -> None:
        self.terms.is_in_force = False
        for interceptor in list(self._interceptors):
            interceptor.remove()
        for methods in list(self._modules.values()):
            methods.anchor.pop(_KEY, None)

    def _method(self, instance: object, name: str, arguments: list[object]) -> HotMethod:
        kind, module = type(instance), instance if isinstance(instance, Module) else None
        methods = self._distributions.setdefault(kind, {}) if module is None else self._methods_of(module)
        if name not in methods:
            methods[name] = HotMethod(None)
            if _are_small([*arguments, *(() if module is None else Module.parameters(module))]):
                found = vars(kind).get(name)
                interceptor = found if type(found) is Interceptor else Interceptor(kind, name, self.terms)
                self._interceptors.add(interceptor)
                methods[name] = interceptor.add(kind if module is None else module)
        return methods[name]

    def _methods_of(self, module: Module) -> HotMethods:
        hooks = vars(module)[_ANCHOR]
        if (methods := self._modules.get(id(hooks))) is None:
            methods = self._modules[id(hooks)] = vars(hooks)[_KEY] = HotMethods(module)
        return methods


_sampler: Sampler | None = None


def install(patches: Patches) -> None:
    try:
        frames.offsets()
    except ProbeError:  # nothing could be recorded
        return
    REDIRECTIONS.sampler = REDIRECTIONS.sampler or keep_forever(_sample)
    patches.afterwards(_replace_sampler, None)
    _replace_sampler(Sampler())


def restart() -> None:
    """Forget every method, and count as at the start."""
    if _sampler:
        _replace_sampler(Sampler())


def _replace_sampler(new: Sampler | None) -> None:
    global _sampler
    old, _sampler, REDIRECTIONS.countdown = _sampler, new, new.countdown if new else 0
    if old:
        old.undo()


@unseen_by_dynamo
def _sample() -> None:
    if not (sampler := _sampler):
        return
    REDIRECTIONS.countdown = sampler.countdown
    is_ours = recording.THREAD.depth or not recording.THREAD.is_counted or checking.THREAD.is_checking
    if not (is_ours or is_compiled_or_traced()):
        try:
            sampler.look_at(sys._getframe().f_back)
        except Exception as error:  # the program's objects may resist inspection in any way, and it never asked for it
            raise_if_from_a_signal(error)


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
    found = getattr(type(module), name) if type(found) is Interceptor else found
    is_usual = type(vars(module).get(_ANCHOR)) is collections.OrderedDict and not name.startswith("__")
    return is_usual and inspect.isfunction(found) and getattr(inspect.unwrap(found), "__code__", None) is code


def _is_torchs_call(frame: types.FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") == "torch.utils._contextlib":  # such as `no_grad`'s wrapper
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in _CALL_IMPL and frame.f_globals is vars(torch.nn.modules.module)


def _are_small(values: list[object]) -> bool:
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return all(type(each) in TENSOR_TYPES and each.is_cpu and each.numel() <= MAX_NUMEL for each in tensors)
