"""What may be watching or changing this thread's torch calls. The entry's own tests are in `signature`."""

import sys
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode

from smallops.dispatch import active_recording
from smallops.native.runtime.denormals import flushes_denormals

is_transformed = torch._C._are_functorch_transforms_active  # by `vmap`, `grad` and their kin


def is_profiled() -> bool:
    """Return whether torch's profiler is on, in any thread."""
    return profiler._is_profiler_enabled


def is_autograd_inspected() -> bool:
    """Return whether anomaly mode or a profiler, even one that C++ has started, expects torch's own nodes to run."""
    return torch.is_anomaly_enabled() or torch._C._autograd._profiler_enabled()


def is_debugged() -> bool:
    """Return whether a debugger may be active. Any trace function counts, since nothing tells a debugger's apart."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.gettrace() is not None or bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None)


def is_traced() -> bool:
    """Return whether a mode, a tracer or a profiler expects to see torch's own code make its calls."""
    return profiler._is_profiler_enabled or bool(
        _is_torch_function_mode_enabled() or _len_torch_dispatch_stack() or _is_tracing()
    )


def is_intercepted() -> bool:
    """Return whether anything but smallops' own recording needs to see each ATen op."""
    own = active_recording.THREAD.recorder is not None
    return bool(_len_torch_dispatch_stack() > own or _is_tracing() or is_transformed())


def changes_ops() -> bool:
    """Return whether an op may do something other than what its kernel does."""
    return is_intercepted() or torch.is_autocast_enabled("cpu")


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Return whether every call must reach torch."""
    return is_traced() or changes_ops() or may_have_tangents() or flushes_denormals()


class _Outer(NamedTuple):
    modes: list[TorchDispatchMode]
    recorder: active_recording.ActiveRecording | None
    guards: tuple[AbstractContextManager[object], ...]
    grad_mode: bool


class Unwatched:
    """A block that leaves the modes entered since this was made, and turns grad mode off. Inference mode stays."""

    def __init__(self) -> None:
        self._keys = {}
        self._outer: list[_Outer] = []
        for inference in (False, True):
            with torch.inference_mode(inference):
                included, excluded = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
                self._keys[inference] = included(), excluded()

    def __enter__(self) -> None:
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(_len_torch_dispatch_stack())]
        keys = self._keys[torch.is_inference_mode_enabled()]
        guards = torch._C.DisableTorchFunction(), torch._C._ForceDispatchKeyGuard(*keys)
        self._outer.append(_Outer(modes, active_recording.THREAD.recorder, guards, torch.is_grad_enabled()))
        active_recording.THREAD.recorder = None
        for guard in guards:
            guard.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        modes, active_recording.THREAD.recorder, guards, grad_mode = self._outer.pop()
        torch._C._set_grad_enabled(grad_mode)
        for guard in reversed(guards):
            guard.__exit__(None, None, None)
        del guard, guards  # in older releases, only this puts the keys back
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)
