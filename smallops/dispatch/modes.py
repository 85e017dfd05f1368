"""What may be watching or changing this thread's torch calls. The entry has its own tests for the same."""

import sys
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from smallops.dispatch import active_recording
from smallops.native.runtime.denormals import flushes_denormals
from smallops.torch_internals import (
    DisableTorchFunction,
    ForceDispatchKeyGuard,
    TorchDispatchMode,
    are_functorch_transforms_active,
    dispatch_stack_length,
    excluded_dispatch_keys,
    included_dispatch_keys,
    is_cpp_profiler_enabled,
    is_function_mode_enabled,
    is_profiled,
    is_tracing,
    may_have_tangents,
    pop_dispatch_mode,
    push_dispatch_mode,
    set_grad_enabled,
)


def is_autograd_inspected() -> bool:
    """Return whether anomaly mode or a profiler, even one that C++ has started, expects torch's own nodes to run."""
    return torch.is_anomaly_enabled() or is_cpp_profiler_enabled()


def is_debugged() -> bool:
    """Return whether a debugger may be active. Any trace function counts, since nothing tells a debugger's apart."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.gettrace() is not None or bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None)


def is_traced() -> bool:
    """Return whether a mode, a tracer or a profiler expects to see torch's own code make its calls."""
    return is_profiled() or bool(is_function_mode_enabled() or dispatch_stack_length() or is_tracing())


def is_intercepted() -> bool:
    """Return whether anything but smallops' own recording needs to see each ATen op."""
    own = active_recording.THREAD.recorder is not None
    return bool(dispatch_stack_length() > own or is_tracing() or are_functorch_transforms_active())


def changes_ops() -> bool:
    """Return whether an op may do something other than what its kernel does."""
    return is_intercepted() or torch.is_autocast_enabled("cpu")


def is_watched() -> bool:
    """Return whether every call must reach torch."""
    return is_traced() or changes_ops() or may_have_tangents() or flushes_denormals()


class QuietDispatchMode(TorchDispatchMode):
    """A mode that only its own thread can notice.

    torch's `__enter__` also saves and sets flags of the whole process, which stay set if two threads' blocks overlap.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import Dynamo

    def __enter__(self) -> None:
        push_dispatch_mode(self)

    def __exit__(self, *_: object) -> None:
        pop_dispatch_mode(None)


class _Outer(NamedTuple):
    modes: list[TorchDispatchMode]
    recorder: active_recording.ActiveRecording | None
    guards: tuple[AbstractContextManager[object], ...]
    grad_mode: bool


class Unwatched:
    """A block that suspends torch's modes, the recording and grad mode. Inference mode stays as it is.

    Within it, the dispatch keys are those that the thread had when this object was made.
    """

    def __init__(self) -> None:
        self._keys = {}
        self._outer: list[_Outer] = []
        for inference in (False, True):
            with torch.inference_mode(inference):
                self._keys[inference] = included_dispatch_keys(), excluded_dispatch_keys()

    def __enter__(self) -> None:
        modes = [pop_dispatch_mode(None) for _ in range(dispatch_stack_length())]
        keys = self._keys[torch.is_inference_mode_enabled()]
        guards = DisableTorchFunction(), ForceDispatchKeyGuard(*keys)
        self._outer.append(_Outer(modes, active_recording.THREAD.recorder, guards, torch.is_grad_enabled()))
        active_recording.THREAD.recorder = None
        for guard in guards:
            guard.__enter__()
        set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        modes, active_recording.THREAD.recorder, guards, grad_mode = self._outer.pop()
        set_grad_enabled(grad_mode)
        for guard in reversed(guards):
            guard.__exit__(None, None, None)
        del guard, guards  # in older releases of torch, only this puts the keys back
        for mode in reversed(modes):
            push_dispatch_mode(mode)
