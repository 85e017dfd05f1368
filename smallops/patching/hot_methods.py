"""Finds the methods of modules in which a program makes its torch calls, and has them recorded.

Every so many calls of torch's functions, a *sample* looks at the stack. It picks the outermost method of a module
that has not been given up, and hooks its function. So cold code is never touched.
"""

import inspect
import itertools
import sys
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module

from smallops.compiler.structs import keep_forever
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch import active_recording, allowance, checking, modes
from smallops.dispatch.freezing import is_frozen
from smallops.dispatch.function import unseen_by_dynamo
from smallops.dispatch.obstacles import Code, Obstacle
from smallops.dispatch.values import TENSOR_TYPES
from smallops.native.abi.search import ProbeError
from smallops.native.runtime.autograd.walk import MAX_NUMEL
from smallops.native.runtime.builtins import REDIRECTIONS
from smallops.observer import frames
from smallops.observer.codes import arguments_of
from smallops.observer.objects import has_only_attributes
from smallops.patching import distributions
from smallops.patching.hooks import HookTable, HotMethod
from smallops.patching.patches import Patches, is_compiled_or_traced
from smallops.system import trust
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import PARAMETERS, SUBMODULES

trust.declare(__file__, trust.Trust.SKIPPED)  # capture's modes see each op that it calls

_MIN_PERIOD, _MAX_PERIOD, _JITTER = 16, 2048, 37  # calls between samples
_CALLS_WHILE_FROZEN = 1 << 14  # between looks at whether that is still so
_MAX_METHODS = 64  # that a sample looks at, from the outermost in
_MAX_MODULES = 500  # the most submodules that a module may have and still be recorded
_CALL_IMPL = {"_call_impl", "inner"}  # the functions of torch's that call `forward`
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Sampler:
    """Takes the samples of one run, ever more rarely while they find nothing new."""

    def __init__(self) -> None:
        self._period = _MIN_PERIOD
        self._samples = 0

    @property
    @unseen_by_dynamo
    def countdown(self) -> int:
        """The calls until the next sample. It varies, or every sample of a loop could fall on one line."""
        return self._period + self._samples**2 % _JITTER

    def look_at(self, table: HookTable, frame: types.FrameType | None) -> None:
        self._samples += 1
        self._period = min(self._period + 1 + self._period // 16, _MAX_PERIOD)
        # A method that is given an object runs much Python for each op, so recording it is slow to pay.
        takes_objects = allowance.has_surplus()
        has_failed = set[types.CodeType]()  # in the recording of a caller
        for instance, name, arguments, code in itertools.islice(_methods_on(frame), _MAX_METHODS):
            has_objects = any(has_only_attributes(type(each)) for each in arguments)
            if has_objects and (code in has_failed or not takes_objects):
                continue
            method, is_new = _hot_method(table, instance, name, arguments)
            if method and is_new and method.replays:  # it shares a recording, and more modules of its form may follow
                self._period = _MIN_PERIOD
                return
            if method and method.note_sample():
                # Sample often again, unless the hook has seen no call: its module may be made anew each time. A method
                # that is given objects is an exception, since samples have become rare while it waited for a surplus.
                if method.record.calls or has_objects:
                    self._period = _MIN_PERIOD
                return
            if method and method.obstacle:
                has_failed.update(method.obstacle.stack)
                takes_objects &= not method.is_saving_up  # or those that it calls would spend its savings


class HotMethodFinder:
    """Starts, restarts and stops the sampling. `sampler` is None while it is off."""

    def __init__(self, table: HookTable) -> None:
        self._table = table
        self.sampler: Sampler | None = None

    def install(self, patches: Patches) -> None:
        try:
            frames.offsets()
            self._table.prepare()
        except (ProbeError, CompilerUnavailableError):  # nothing could be recorded
            return
        REDIRECTIONS.sampler = REDIRECTIONS.sampler or keep_forever(self._sample)
        patches.on_undo(self._replace_sampler, None)
        self._replace_sampler(Sampler())

    def restart(self) -> None:
        if self.sampler:
            self._replace_sampler(Sampler())

    def _replace_sampler(self, new: Sampler | None) -> None:
        with self._table.locked():
            self.sampler = new
            REDIRECTIONS.countdown = new.countdown if new else 0
            self._table.remove_all(keeps_dormant=new is not None)

    @unseen_by_dynamo
    def _sample(self) -> None:
        if not (sampler := self.sampler):
            return
        REDIRECTIONS.countdown = _CALLS_WHILE_FROZEN if is_frozen() else sampler.countdown
        is_ours = active_recording.THREAD.depth or not active_recording.THREAD.is_counted or checking.THREAD.is_checking
        if not (is_ours or is_frozen() or is_compiled_or_traced() or modes.is_debugged()):
            try:
                with self._table.locked():
                    if sampler is self.sampler:  # another thread may have replaced it
                        sampler.look_at(self._table, sys._getframe().f_back)
            except Exception as error:  # inspecting the program's objects may fail in any way, and must go unnoticed
                raise_if_from_a_signal(error)


def _hot_method(table: HookTable, instance: object, name: str, args: list[object]) -> tuple[HotMethod | None, bool]:
    """Return a running method's `HotMethod`, and whether it is new for this owner. If so, hook its function."""
    kind = type(instance)
    module = instance if isinstance(instance, Module) else None
    owner = kind if module is None else module
    function = inspect.getattr_static(kind, name)
    if type(function) is not types.FunctionType:
        return None, False
    hook = table.hook_of(function, goes_by_class=module is None, was_inlined=name != "__call__")
    method = known = hook.methods.get(id(owner))
    if method is None:
        form = (id(kind) if module is None else _form_of(module)) if _are_small(args) else None
        method = hook.add(owner, f"{kind.__name__}.{name.replace('__call__', 'forward')}", form)
        if method.record.is_wanted and "backward" in function.__code__.co_names:  # a recording would find that out late
            hook.give_up([method], Obstacle(Code.SIDE_EFFECT, "it runs a backward pass"))
    if method.record.is_wanted:
        table.inlining.block(kind, name)
    return method, known is None


def _methods_on(frame: types.FrameType | None) -> Iterator[tuple[Any, str, list[object], types.CodeType]]:
    """Yield the methods that are running, the outermost first: the object, the name, the arguments and the code."""
    stack = []
    while frame:
        stack.append(frame)
        frame = frame.f_back
    for running in (each for each in reversed(stack) if _may_be_hot(each.f_code)):
        code = running.f_code
        name = code.co_name
        instance, *arguments = arguments_of(running)
        if distributions.is_recordable(instance, name):
            yield instance, name, arguments, code
        elif issubclass(type(instance), Module) and _is_method(instance, name, code):
            is_called_by_torch = name == "forward" and _is_torchs_call(running.f_back)
            yield instance, "__call__" if is_called_by_torch else name, arguments, code


def _may_be_hot(code: types.CodeType) -> bool:
    is_method = code.co_argcount and "." in code.co_qualname and not code.co_qualname.startswith("Module.")
    return bool(is_method and not code.co_flags & _SUSPENDING)


def _is_method(module: Any, name: str, code: types.CodeType) -> bool:
    found = inspect.getattr_static(type(module), name, None)
    is_usual = PARAMETERS in vars(module) and not name.startswith("__")
    return is_usual and inspect.isfunction(found) and getattr(inspect.unwrap(found), "__code__", None) is code


def _is_torchs_call(frame: types.FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") == "torch.utils._contextlib":  # such as `no_grad`'s wrapper
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in _CALL_IMPL and frame.f_globals is vars(torch.nn.modules.module)


def _form_of(module: Module) -> Hashable | None:
    """Return a module's form, which is its classes and its weights' shapes, or None if it is too large to record."""
    found = [module]
    form = list[object]()
    for each in found:  # it grows meanwhile
        members = vars(each)
        weights = [weight for weight in members[PARAMETERS].values() if weight is not None]
        if not _are_small(weights) or len(found) > _MAX_MODULES:
            return None
        form += id(type(each)), *((weight.shape, weight.requires_grad) for weight in weights)
        found += (
            child for child in members[SUBMODULES].values() if child is not None and id(child) not in map(id, found)
        )
    return tuple(form)


def _are_small(values: Sequence[object]) -> bool:
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return all(type(each) in TENSOR_TYPES and each.is_cpu and each.numel() <= MAX_NUMEL for each in tensors)
