"""The decorator, and what a kernel does at each call."""

import contextlib
import functools
import re
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch import active_recording, modes
from smallops.dispatch.obstacles import Code
from smallops.dispatch.trees import Args, leaves, mapped
from smallops.dispatch.values import TENSOR_TYPES, dtype_name
from smallops.fusion.pickling import reduced
from smallops.fusion.reloading import Reloadable, show_to_reloaders
from smallops.jit import arrays
from smallops.jit.frozen import Frozen, Jitted, as_jitted
from smallops.jit.parameters import Parameters
from smallops.native import startup
from smallops.native.runtime.arrays import for_a_call, for_a_step
from smallops.ops.functions import FUNCTIONS
from smallops.system.trust import Trust, trusted
from smallops.torch_internals import DisableTorchFunction, DispatchKey, is_dispatch_key_excluded, may_have_tangents

F = TypeVar("F", bound=Callable[..., Any])

_COUNTING_KEY = DispatchKey.ADInplaceOrView  # unless it is excluded, writes bump tensors' versions
_copy_of_array = FUNCTIONS["tensor"].__smallops__.quiet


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
    """
    if function is None:
        return functools.partial(kernel, check_bounds=check_bounds)
    if not isinstance(function, types.FunctionType):
        raise TypeError(f"kernel(): function must be a Python function, not {type(function).__name__}")
    return Kernel(function, check_bounds)


class Kernel(Reloadable):
    """The callable that `kernel` returns."""

    def __init__(self, function: types.FunctionType, check_bounds: bool) -> None:
        functools.update_wrapper(self, function)
        Parameters(function)  # it raises for `*args` and `**kwargs`
        self._jitted = Jitted(function, {"boundscheck": check_bounds})
        self._name = function.__name__
        self._version: _Version | None = None
        show_to_reloaders(function)

    @trusted(Trust.OPAQUE)  # it compiles, once
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        version = self.current_version()
        if kwargs or len(args) != len(version.parameters.names):
            args = version.parameters.in_order(args, kwargs)
        viewed = version.for_a_call(*args)
        if type(viewed) is tuple:
            result = version.function(*viewed)
            return None if result is None else arrays.with_tensors(result, _copy_of_array)
        with DisableTorchFunction():
            for name, tensor in version.tensors(args):
                self._check(name, tensor)
        if not (recorder := active_recording.current()):
            return self._run_and_learn(version, args, viewed, not is_dispatch_key_excluded(_COUNTING_KEY))
        names = recorder.call_unwatched(self._compile, version, args)
        written = [tensor for name, tensor in version.tensors(args) if name in names]
        step = types.MethodType(Kernel._step, weakref.proxy(self))  # a guard notices if the program drops it
        result = recorder.call_out(self._name, step, args, written)
        if version.may_return_more(leaves(result)):
            recorder.give_up(Code.RESULT, "a kernel returns None or an empty list where another call may return more")
        return result

    def __reduce__(self) -> Any:
        return reduced(self, "kernel", self._jitted.function, check_bounds=self._jitted.options["boundscheck"])

    @property
    def _numba_type_(self) -> object:
        """The kernel's type in Numba, through which other compiled functions can call it."""
        return self.current_version().function._numba_type_

    def current_version(self) -> "_Version":
        """Return the version for the present code and variables. Numba freezes those, so a change needs a new one."""
        version = self._version
        if version and version.frozen.is_current():
            return version
        if version and (frozen := Frozen(self._jitted)).means_the_same_as(version.frozen):
            version.frozen = frozen
        else:
            version = self._version = _Version(self._jitted)
        return version

    def _check(self, name: str, tensor: torch.Tensor) -> None:
        what = f"{self._name}(): {name}"
        if (tensor.requires_grad and torch.is_grad_enabled()) or _has_tangent(tensor):
            raise RuntimeError(f"{what} requires grad, but a kernel has no gradient: detach it, or use torch.no_grad()")
        if modes.is_intercepted():
            raise RuntimeError(f"{what} is being traced or transformed, but torch cannot see what a kernel does")
        is_dense = type(tensor) in TENSOR_TYPES and tensor.layout is torch.strided and not tensor.is_meta
        if not is_dense or tensor.dtype not in arrays.TYPE_CODES:
            dtypes = ", ".join(map(dtype_name, arrays.TYPE_CODES))
            raise TypeError(f"{what} must be a plain, dense tensor of one of the dtypes {dtypes}")

    def _step(self, *args: object) -> object:
        """Make a call as a step of a fused plan. There, as inside one of torch's ops, the caller counts the writes."""
        version = self.current_version()
        counts_writes = not is_dispatch_key_excluded(_COUNTING_KEY)
        viewed = None if counts_writes else version.for_a_step(*args)
        if type(viewed) is tuple:
            return arrays.with_tensors(version.function(*viewed), _maker("cpu"))
        return self._run_and_learn(version, args, viewed, counts_writes)

    def _run_and_learn(self, version: "_Version", args: Args, form: int | None, counts_writes: bool) -> object:
        """Make a call by the slow path. If native code has given its `form`, later calls like it take the fast one."""
        tensors = version.tensors(args)
        names = self._compile(version, args)
        written = {id(tensor): tensor for name, tensor in tensors if name in names}
        is_illegal = not torch.is_inference_mode_enabled() and any(each.is_inference() for each in written.values())
        if counts_writes and is_illegal:
            raise RuntimeError(f"{self._name}() writes to an inference tensor outside inference mode")
        if form is not None:
            version.masks[form] = sum(1 << bit for bit, name in enumerate(version.parameters.names) if name in names)
        if counts_writes:
            torch.autograd.graph.increment_version(written.values())
        with arrays.on_host(args, written) as hosted:
            result = version.function(*self._arrays(version, hosted, names))
        device = next((tensor.device for _, tensor in tensors if not tensor.is_cpu), "cpu")
        return arrays.with_tensors(result, _maker(device))

    def _arrays(self, version: "_Version", args: Args, written: set[str]) -> list[object]:
        pairs = zip(version.parameters.names, mapped(version.with_checks, args), strict=True)
        return [arrays.as_array(name, value, name in written) for name, value in pairs]

    def _compile(self, version: "_Version", args: Args) -> set[str]:
        """Compile for some arguments if need be, and return the names of those that the kernel writes to.

        The others are read-only arrays, so the compiler itself proves that it leaves them alone.
        """
        if not version.is_compiled:
            return set(version.parameters.names)
        if (form := _form(args)) not in version.written:
            from smallops.jit import compiling

            likely = compiling.assigned(self._jitted.function)
            others = dict.fromkeys(name for name, _ in version.tensors(args) if name not in likely)
            guesses = [likely, *(likely | {name} for name in others), set(version.parameters.names)]
            with arrays.on_host(args, ()) as hosted:
                choices = [self._arrays(version, hosted, each) for each in guesses]
            version.written[form] = guesses[compiling.compile_first(version.function, choices)]
        return version.written[form]


class _Version:
    """A kernel, compiled for one state of its code and of the variables that it uses.

    Attributes:
        written: The names of the arguments that it writes to, by the `_form` of a call's arguments.
        masks: The same as bit masks, by the form that native code works out.
    """

    def __init__(self, jitted: Jitted) -> None:
        self.frozen = Frozen(jitted)
        self._checks_bounds = jitted.options["boundscheck"]
        self._source = jitted.function
        self.function: Any = jitted.function
        self.written: dict[object, set[str]] = {}
        self.masks: dict[int, int] = {}
        self._helpers: dict[object, _Version] = {}
        with contextlib.suppress(ImportError):  # it then runs as plain Python
            from smallops.jit import compiling

            self.function = compiling.dispatcher_for(jitted, self.frozen)
        self.is_compiled = self.function is not jitted.function
        self.for_a_call, self.for_a_step = (_viewer(each, self.masks) for each in (for_a_call, for_a_step))

    @functools.cached_property
    def parameters(self) -> Parameters:
        """The function's parameters. They are found lazily, since a helper may have `*args`, which a kernel may not."""
        return Parameters(self._source)

    def tensors(self, args: Args) -> list[tuple[str, torch.Tensor]]:
        pairs = zip(self.parameters.names, args, strict=True)
        return [(name, each) for name, value in pairs for each in leaves(value) if isinstance(each, torch.Tensor)]

    def with_checks(self, argument: object) -> object:
        """Return an argument as it is, or if it is a compiled helper, a copy of that with bounds checks."""
        if not (self._checks_bounds and self.is_compiled and (jitted := as_jitted(argument))):
            return argument
        if argument not in self._helpers or not self._helpers[argument].frozen.is_current():
            self._helpers[argument] = _Version(jitted._replace(options={**jitted.options, "boundscheck": True}))
        return self._helpers[argument].function

    def may_return_more(self, returned: list[object]) -> bool:
        """Return whether another call may give a tensor where this gave none, which a replay would not notice."""
        kinds = [str(each.return_type) for each in getattr(self.function, "nopython_signatures", ())]
        varies = not kinds or any(re.search("optional|list", kind, re.IGNORECASE) for kind in kinds)
        return varies and (not returned or any(each is None for each in returned))


def _viewer(function: Callable[..., int], masks: dict[int, int]) -> Callable[..., Any]:
    """Return a native function that views a call's tensors as arrays. Outside native mode it always gives None."""
    with contextlib.suppress(CompilerUnavailableError):
        if startup.mode().entry:
            return startup.builtin(function, masks)
    return lambda *_: None


def _maker(device: torch.device | str) -> Callable[[Any], torch.Tensor]:
    return functools.partial(torch.tensor, device=device)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None


def _form(value: object) -> object:
    """Return what decides which branches of a function Numba compiles."""
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return (value.dtype, value.ndim) if isinstance(value, torch.Tensor | np.ndarray) else type(value)
