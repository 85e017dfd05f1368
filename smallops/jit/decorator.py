"""The decorator, and what Python does for a kernel's call. `native.runtime.jit.calls` makes the usual ones."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from smallops.dispatch import active_recording, modes
from smallops.dispatch.values import TENSOR_TYPES, dtype_name
from smallops.fusion.pickling import reduced
from smallops.fusion.reloading import Reloadable, show_to_reloaders
from smallops.jit import arrays, recording, seeding
from smallops.jit.frozen import Jitted, as_jitted
from smallops.jit.parameters import Parameters
from smallops.jit.versions import Version
from smallops.native import startup
from smallops.native.abi.function import class_holding, enable
from smallops.native.abi.jit import JitFunction
from smallops.native.runtime.jit import calls
from smallops.system.trust import Trust, trusted
from smallops.torch_internals import DisableTorchFunction, DispatchKey, is_dispatch_key_excluded, may_have_tangents

F = TypeVar("F", bound=Callable[..., Any])

_Native: Any = class_holding(JitFunction)


@overload
def kernel(function: F, /, *, check_bounds: bool = True) -> F: ...
@overload
def kernel(*, check_bounds: bool = True) -> Callable[[F], F]: ...
def kernel(function: object = None, /, *, check_bounds: bool = True) -> object:
    """Compile a function of scalar loops with Numba, to be called on tensors.

    >>> @kernel
    ... def running_max(x):
    ...     out = np.empty_like(x)
    ...     for i in range(len(x)):
    ...         out[i] = x[i] if i == 0 else max(out[i - 1], x[i])
    ...     return out

    It sees each tensor as a NumPy array on the same memory, and may write to it. The arrays that it returns
    become tensors. An index out of range raises `IndexError`; without `check_bounds` it may crash the process.
    Its random numbers follow `torch.manual_seed`. The function may already be under `numba.njit`.
    """
    if function is None:
        return functools.partial(kernel, check_bounds=check_bounds)
    return Kernel(function, check_bounds)


def source_of(decorator: str, function: object, **options: object) -> Jitted:
    """Return what to compile for a Python function, or for one that is already under a decorator."""
    jitted = Jitted(function, {}) if isinstance(function, types.FunctionType) else as_jitted(function)
    if jitted is None:
        raise TypeError(f"{decorator}(): function must be a Python function, not {type(function).__name__}")
    Parameters(jitted.function, decorator)  # it raises for `*args` and `**kwargs`
    return jitted._replace(options=jitted.options | options)


class Kernel(_Native, Reloadable):
    """The callable that `kernel` returns."""

    def __init__(self, function: Any, check_bounds: bool) -> None:
        self._jitted = source_of("kernel", function, boundscheck=check_bounds)
        functools.update_wrapper(self, self._jitted.function)
        self._decorated = function
        self._name = self._jitted.function.__name__
        self._version: Version | None = None
        self._connected: Version | None = None  # the version whose address native code has
        show_to_reloaders(self._jitted.function)

    @trusted(Trust.OPAQUE)  # only a first call compiles, so the observer must not see that
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        version = self.current_version()
        args = version.parameters.in_order(args, kwargs)
        with DisableTorchFunction():
            for name, tensor in version.parameters.tensors(args):
                check_tensor(f"{self._name}(): {name}", tensor, "a kernel")
        if recorder := active_recording.current():
            return recording.record(recorder, self._name, version, args)
        code = version.overload_for(args)
        version.learn(code, args)
        if not is_dispatch_key_excluded(DispatchKey.ADInplaceOrView):
            code.count_writes(args)
        return code.call(args, seeding.draw_key().item() if code.needs_key() else 0.0, version.with_checks)

    def __reduce__(self) -> Any:
        return reduced(self, "kernel", self._decorated, check_bounds=self._jitted.options["boundscheck"])

    @property
    def _numba_type_(self) -> object:
        """The kernel's type in Numba, through which other compiled functions can call it."""
        return self.current_version().function._numba_type_

    def current_version(self) -> Version:
        """Return the version for the present code and variables. Numba freezes those, so a change needs a new one."""
        version = self._version
        if not (version and version.is_current()):
            version = self._version = Version(self._jitted)
        if version.connect() and version is not self._connected:
            enable(self, startup.load(calls.call), JitFunction, in_python=id(Kernel.__call__))
            JitFunction(id(self)).version, self._connected = id(version), version
        return version

    def version_guard(self) -> tuple[Callable[..., object], object]:
        """Return a function and its argument. A recording holds for as long as that gives the same."""
        return native_version() if self.current_version() is self._connected else Kernel.current_version, self


@functools.cache
def native_version() -> Callable[..., object]:
    return startup.builtin(calls.current_version, None)


def check_tensor(subject: str, tensor: torch.Tensor, kind: str) -> None:
    """Raise unless Numba's code can be given a tensor. `kind` says what that code is."""
    if (tensor.requires_grad and torch.is_grad_enabled()) or _has_tangent(tensor):
        raise RuntimeError(f"{subject} requires grad, but {kind} has no gradient: detach it, or use torch.no_grad()")
    if modes.is_intercepted():
        raise RuntimeError(f"{subject} is being traced or transformed, but torch cannot see what {kind} does")
    is_dense = type(tensor) in TENSOR_TYPES and tensor.layout is torch.strided and not tensor.is_meta
    if not is_dense or tensor.dtype not in arrays.TYPE_CODES:
        dtypes = ", ".join(map(dtype_name, arrays.TYPE_CODES))
        raise TypeError(f"{subject} must be a plain, dense tensor of one of the dtypes {dtypes}")


def _has_tangent(tensor: torch.Tensor) -> bool:
    return may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None
