"""`kernel`: a function of scalar loops, compiled by Numba and called on tensors' own memory."""

import collections
import contextlib
import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch.autograd import forward_ad

from smallops.dispatch import modes, recording
from smallops.dispatch.trees import Args, leaves, mapped, rebuilt
from smallops.dispatch.values import TENSOR_TYPES, is_plain
from smallops.fusion.capture.numbers import KINDS, plain
from smallops.fusion.capture.python.bytecode import nested
from smallops.fusion.capture.python.libraries import is_library_namespace
from smallops.fusion.capture.python.objects import stored_attribute
from smallops.fusion.graph.arithmetic import is_equal
from smallops.fusion.graph.ir import Layout
from smallops.fusion.pickling import reduced
from smallops.native.compiler import code_cache
from smallops.native.interruptions import raise_if_from_a_signal

sys.modules["smallops.fusion.kernel"] = sys.modules[__name__]  # the name in pickles from 0.1.0

F = TypeVar("F", bound=Callable[..., Any])

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64", "complex64", "complex128")
_MAX_FROZEN_BYTES = 10**6  # Numba copies a contiguous array only up to this size
_TYPE_CODES = {getattr(torch, name): np.dtype(name).str for name in _NAMES}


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


class Kernel:
    def __init__(self, function: types.FunctionType, check_bounds: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._check_bounds, self._signature = function, check_bounds, inspect.signature(function)
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in self._signature.parameters.values()):
            raise TypeError(f"kernel(): {function.__name__} must not take *args or **kwargs")
        self._names = list(self._signature.parameters)
        self._compiled: Any = None
        self._frozen: list[object] = []
        self._written: dict[object, set[str]] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if kwargs or len(args) != len(self._names):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        recorder = recording.current()
        with torch._C.DisableTorchFunction():
            for name, tensor in self._tensors(args):
                self._check(name, tensor)
        if not recorder:
            return self._run(*args)
        names = recorder.call_unwatched(self._compile, plain(args))
        written = [tensor for name, tensor in self._tensors(args) if name in names]
        result = recorder.call_out(self._function.__name__, self._run, args, written)
        if self._may_return_more(list(leaves(result))):
            recorder.give_up("a kernel returns None or an empty list where another call may return more")
        return result

    def __reduce__(self) -> Any:
        return reduced(self, self._function, self._check_bounds)

    @property
    def _numba_type_(self) -> object:
        """Lets one kernel call another."""
        return self._dispatcher()._numba_type_

    def _may_return_more(self, returned: list[object]) -> bool:
        """A replay checks the tensors that a kernel returns, but not the places where it returned none."""
        kinds = [str(each.return_type) for each in getattr(self._compiled, "nopython_signatures", ())]
        varies = not kinds or any(re.search("optional|list", kind, re.IGNORECASE) for kind in kinds)
        return varies and (not returned or any(each is None for each in returned))

    def _tensors(self, args: Args) -> list[tuple[str, torch.Tensor]]:
        pairs = zip(self._names, args, strict=True)
        return [(name, each) for name, value in pairs for each in leaves(value) if isinstance(each, torch.Tensor)]

    def _check(self, name: str, tensor: torch.Tensor) -> None:
        what = f"{self._function.__name__}(): {name}"
        if (tensor.requires_grad and torch.is_grad_enabled()) or _has_tangent(tensor):
            raise RuntimeError(f"{what} requires grad, but a kernel has no gradient: detach it, or use torch.no_grad()")
        if modes.is_intercepted():
            raise RuntimeError(f"{what} is being traced or transformed, but torch cannot see what a kernel does")
        if (
            type(tensor) not in TENSOR_TYPES
            or tensor.dtype not in _TYPE_CODES
            or tensor.is_meta
            or tensor.layout is not torch.strided
        ):
            raise TypeError(f"{what} must be a plain, dense tensor of one of the dtypes {', '.join(_NAMES)}")

    def _run(self, *args: object) -> object:
        tensors = self._tensors(args)
        hosts = {id(tensor): tensor for _, tensor in tensors}
        hosts = {key: tensor if is_plain(tensor) else to_host(tensor) for key, tensor in hosts.items()}
        on_host = mapped(lambda each: hosts.get(id(each), each), args)
        names = self._compile(on_host)
        written = {id(tensor): tensor for name, tensor in tensors if name in names}
        # Inside a fused plan, as inside one of torch's ops, whoever is above counts the writes.
        counts = not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)
        if counts and not torch.is_inference_mode_enabled() and any(each.is_inference() for each in written.values()):
            raise RuntimeError(f"{self._function.__name__}() writes to an inference tensor outside inference mode")
        try:
            result = self._compiled(*self._arrays(on_host, names))
        finally:
            for key, tensor in written.items():
                if hosts[key] is not tensor:
                    tensor.detach().copy_(hosts[key])
                elif counts:
                    torch.autograd.graph.increment_version(tensor)
        device = next((tensor.device for _, tensor in tensors if not tensor.is_cpu), "cpu")
        return mapped(lambda each: _as_tensor(each, device) if isinstance(each, np.ndarray) else each, result)

    def _arrays(self, args: Args, written: set[str]) -> list[object]:
        return [_as_array(name, value, name in written) for name, value in zip(self._names, args, strict=True)]

    def _compile(self, args: Args) -> set[str]:
        """Compile for some arguments if need be, and return the names of those that it writes to.

        The others are read-only arrays, so the compiler itself proves that it leaves them alone.
        """
        dispatcher, form = self._dispatcher(), _form(args)
        if not hasattr(dispatcher, "compile"):
            return set(self._names)
        if form not in self._written:
            import numba

            hosted = mapped(lambda each: to_host(each) if isinstance(each, torch.Tensor) else each, args)
            likely = _assigned(self._function)
            others = dict.fromkeys(name for name, _ in self._tensors(args) if name not in likely)
            for written in (likely, *(likely | {name} for name in others), set(self._names)):
                try:
                    with code_cache.LOCK:
                        dispatcher.compile(tuple(map(numba.typeof, self._arrays(hosted, written))))
                    break
                except Exception as error:  # Numba refuses some writes to a read-only array by accident
                    raise_if_from_a_signal(error)
                    if written == set(self._names):
                        raise
            self._written[form] = written
        return self._written[form]

    def _dispatcher(self) -> Any:
        """Numba freezes the variables that a function uses, so a change of one starts afresh."""
        function = self._function
        values = _frozen_by_numba(function)
        values = [each._dispatcher() if isinstance(each, Kernel) and each is not self else each for each in values]
        if self._compiled is None or len(values) != len(self._frozen) or not all(map(_is_same, values, self._frozen)):
            self._compiled, self._frozen, self._written = function, values, {}
            with contextlib.suppress(ImportError):  # it then runs as plain Python
                import numba

                self._compiled = numba.njit(function, boundscheck=self._check_bounds)
        return self._compiled


def _frozen_by_numba(function: types.FunctionType) -> list[object]:
    (variables, names), visited = _names(function.__code__), set()
    values = [function.__code__, *map(function.__globals__.get, variables)]
    values += [stored_attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
    for value in values:  # it grows meanwhile
        if isinstance(value, tuple):
            values += value
        elif isinstance(value, np.ndarray) and (value.nbytes <= _MAX_FROZEN_BYTES or not value.flags.forc):
            values.append(value.tobytes())
        elif isinstance(value, types.ModuleType) and not is_library_namespace(vars(value)) and value not in visited:
            visited.add(value)
            values += map(vars(value).get, names)
    return values


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that some code uses, and all its names."""
    instructions = [each for inner in nested(code) for each in dis.get_instructions(inner)]
    variables = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    return variables, {name for inner in nested(code) for name in inner.co_names}


def _is_same(value: object, frozen: object) -> bool:
    return value is frozen or (type(value) in (*KINDS, str, bytes) and is_equal(value, frozen))


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg()


def _has_tangent(tensor: torch.Tensor) -> bool:
    return modes.may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None


def _form(value: object) -> object:
    """Return what decides which branches of a function Numba compiles."""
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return (value.dtype, value.ndim) if isinstance(value, torch.Tensor | np.ndarray) else type(value)


def _as_array(name: str, value: object, writable: bool) -> object:
    """View a tensor's memory. `.numpy()` would make its storage non-resizable for good."""
    if isinstance(value, tuple | list):
        items = [_as_array(name, item, writable) for item in value]
        return rebuilt(value, items) if isinstance(value, tuple) else tuple(items)
    if not isinstance(value, torch.Tensor):
        return value
    layout, size = Layout.of(value), value.itemsize
    if not layout.extent:
        return np.empty(layout.shape, _TYPE_CODES[value.dtype])
    if (value.storage_offset() + layout.extent) * size > value.untyped_storage().nbytes():
        raise RuntimeError(f"{name} reaches beyond the end of its storage")
    interface = {
        "version": 3,
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
        "typestr": _TYPE_CODES[value.dtype],
        "data": (value.data_ptr(), not writable),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=value))


def _as_tensor(array: np.ndarray[Any, Any], device: Any) -> torch.Tensor:
    """Copy it, since it may be a view of an argument."""
    return torch.tensor(array if array.flags.c_contiguous else array.copy(), device=device)


def _assigned(function: types.FunctionType) -> set[str]:
    """Return the parameters whose elements a function assigns to, directly or through a view."""
    from numba.core import compiler, ir

    code = compiler.run_frontend(function)
    statements = [each for block in code.blocks.values() for each in block.body]
    sources = collections.defaultdict[str, list[str]](list)
    for each in statements:
        if isinstance(each, ir.Assign):
            is_part = isinstance(each.value, ir.Expr) and each.value.op in ("getitem", "static_getitem")
            source = each.value.value if is_part else each.value
            sources[each.target.name] += [source.name] if isinstance(source, ir.Var) else []
    pending = [each.target.name for each in statements if isinstance(each, ir.SetItem | ir.StaticSetItem)]
    for name in pending:  # it grows meanwhile
        pending += [source for source in sources[name] if source not in pending]
    return set(pending) & set(code.arg_names)
