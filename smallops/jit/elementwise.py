"""A scalar function as an elementwise op: its loops, the rule that plans it, and the same in Python."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.freezing import TO_PREPARE
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.values import Buffer, NumberArgument, UnsupportedError, broadcast_shape, require_kernels
from smallops.graph.ir import Layout
from smallops.jit import arrays
from smallops.jit.decorator import Kernel, check_tensor
from smallops.jit.versions import Version
from smallops.native.runtime.jit.calls import require_current
from smallops.ops import iteration
from smallops.ops.registry import bind
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import DisableTorchFunction

_KINDS = "bifc"  # NumPy's letters for bools, integers, floats and complex numbers, in the order of promotion
_NUMBERS = bool, int, float, complex, np.bool_, np.integer, np.floating, np.complexfloating


class Elementwise:
    """Applies a scalar kernel to each element of its operands."""

    def __init__(self, scalar: Kernel, name: str, has_signatures: bool) -> None:
        self._scalar = scalar
        self._has_signatures = has_signatures
        self._name = name
        self._loop = functools.cache(functools.partial(_loop_over, scalar))
        self._met: dict[torch.dtype, Version] = {}  # the dtypes of its calls, each with the latest version for it
        # By each dtype that has a plan: its result's dtype, its operand count, and the thread's state when planned.
        self._planned: dict[torch.dtype, tuple[torch.dtype, int, Unwatched]] = {}
        TO_PREPARE.add(self)

    def prepare_to_freeze(self) -> None:
        """Compile the loops that serve the calls without a plan."""
        for dtype, (result_dtype, count, unwatched) in list(self._planned.items()):
            with unwatched:
                if self._met[dtype].is_current():
                    blanks = [Layout.dense(each, (0,)).new_tensor() for each in (result_dtype, *[dtype] * count)]
                    self._loop((1,) * count).current_version().overload_for((0, *blanks))

    def lower(self, version: Version, plan: PlanBuilder) -> Buffer:
        """Add the steps for a call. They hold only while `version` is current."""
        bound = bind(plan.call)
        bound.apply_defaults()
        out = bound.arguments.pop("out")
        operands = list(bound.arguments.values())
        tensors = [each for each in operands if type(each) is Buffer]
        if not (tensors and all(type(each) in (Buffer, NumberArgument, bool, int, float) for each in operands)):
            raise UnsupportedError("its operands are not tensors and numbers")
        dtype = _promoted(operands)
        shape = broadcast_shape(tensors)
        plan.limit_work(math.prod(shape), dtype)
        if not (math.prod(shape) and version.is_compiled):
            raise UnsupportedError("there are no elements, or Numba is switched off")
        result_dtype = _compiled(self._result_dtype, version, dtype, len(operands))
        require_kernels(result_dtype)
        self._met[dtype] = version
        self._planned[dtype] = result_dtype, len(operands), Unwatched()
        if out is None:
            values = plan.result(AbstractEvaluation(_blank_result, (tensors, result_dtype), {}).result)
        elif type(out) is Buffer and out.layout[:2] == (result_dtype, shape) and _may_be_written(out):
            values = plan.scratch(result_dtype, shape)  # an error may come half way
        else:
            raise UnsupportedError("`out` does not have the result's shape and dtype")
        if not plan.call.op.inlined:  # a recording has a guard for that
            plan.check(require_current, id(version))
        loop = iteration.RowLoop(plan, values, result_dtype, [(plan.operand(each, dtype), dtype) for each in operands])
        loop.map_by_rows(functools.partial(_compiled, self._address, dtype, result_dtype))
        if out is not None:
            plan.write(out, int(not out.inference), beside=())
            iteration.copy(plan, out, values)
        return values if out is None else out

    def in_python(self, bound: inspect.BoundArguments) -> Tensor:
        """Make any call that has no plan, by way of torch's ops and a kernel."""
        bound.apply_defaults()
        with DisableTorchFunction():
            for name, value in bound.arguments.items():
                self._check(name, value)
        out = bound.arguments.pop("out")
        operands = list(bound.arguments.values())
        dtype = _promoted(operands)
        device = next((each.device for each in operands if isinstance(each, Tensor) and not each.is_cpu), "cpu")
        if self._met.get(dtype) is not (version := self._scalar.current_version()):
            version.check_not_frozen()
        tensors = [_as_tensor(each).to(device, dtype) for each in operands]
        result = _blank_result(tensors, self._result_dtype(version, dtype, len(tensors)))
        values = result.new_empty(result.numel())
        flat = (each.expand(result.shape).contiguous().view(-1) for each in tensors)
        self._loop((1,) * len(tensors))(len(values), values, *flat)
        self._met[dtype] = version
        if out is None:
            return result.copy_(values.view(result.shape))
        torch.mul(values.view(result.shape), True, out=out)  # so `out` is resized and cast by torch's rules
        if values.is_complex():  # where multiplying makes a NaN of an infinity
            out.data.copy_(values.view(result.shape))
        return cast(Tensor, out)

    def _check(self, name: str, value: object) -> None:
        if isinstance(value, Tensor):
            check_tensor(f"{self._name}(): {name}", value, "a vectorized function")
        elif not (value is None if name == "out" else isinstance(value, _NUMBERS)):
            wanted = "a tensor" if name == "out" else "a tensor or a number"
            raise TypeError(f"{self._name}(): {name} must be {wanted}, not {type(value).__name__}")

    def _result_dtype(self, version: Version, dtype: torch.dtype, count: int) -> torch.dtype:
        """Return the dtype for the kind of number that the function returns, at the operands' precision."""
        returned = version.scalar_result(np.dtype(arrays.TYPE_CODES[dtype]), count)
        if not isinstance(returned, np.dtype):
            raise TypeError(f"{self._name}() must return one number, not {returned}")
        kind = _KINDS.index(returned.kind.replace("u", "i"))
        if self._has_signatures:
            return next((each for each, code in arrays.TYPE_CODES.items() if code == returned.str), torch.int64)
        if kind == _kind_of(dtype):
            return dtype
        if {_KINDS[kind], _KINDS[_kind_of(dtype)]} == {"f", "c"}:
            return dtype.to_real() if dtype.is_complex else dtype.to_complex()
        return _default_dtype(kind)

    def _address(self, dtype: torch.dtype, result_dtype: torch.dtype, steps: tuple[int, ...]) -> int:
        from smallops.jit import compiling

        elements = [np.dtype(arrays.TYPE_CODES[each]) for each in (result_dtype, *[dtype] * len(steps))]
        address, traits = compiling.loop_on_pointers(self._loop(steps).current_version().function, elements)
        if traits.generators or traits.needs_gil:
            raise UnsupportedError("the function draws random numbers, or needs Python")
        return address


def _compiled(function: Callable[..., Any], *args: object) -> Any:
    """Call a function that compiles. If that fails, Python gets the call, and raises the error from there."""
    try:
        return function(*args)
    except UnsupportedError:
        raise
    except Exception as error:
        raise_if_from_a_signal(error)
        raise UnsupportedError("Numba cannot compile the function for these dtypes") from error


def _loop_over(scalar: Kernel, steps: tuple[int, ...]) -> Kernel:
    """Return a kernel for one row. `steps` has a 1 for each operand that moves along it, and a 0 for any other."""
    names = [f"x{index}" for index in range(len(steps))]
    elements = (f"{name}[at]" if step else f"{name}_0" for name, step in zip(names, steps, strict=True))
    lines = [
        "def over(scalar):",
        f"    def loop(count, out, {', '.join(names)}):",
        *(f"        {name}_0 = {name}[0]" for name, step in zip(names, steps, strict=True) if not step),
        "        for at in range(count):",
        f"            out[at] = scalar({', '.join(elements)})",
        "    return loop",
    ]
    made: dict[str, Any] = {}
    exec("\n".join(lines), globals(), made)  # only code with a module's globals is cached
    return Kernel(made["over"](scalar), check_bounds=True)


def _blank_result(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Return a tensor with the shape and the strides that torch's elementwise ops give."""
    return torch.empty_like(functools.reduce(torch.logical_and, tensors[1:], tensors[0].logical_not()), dtype=dtype)


def _may_be_written(out: Buffer) -> bool:
    return not out.inference or torch.is_inference_mode_enabled()


def _as_tensor(operand: Any) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    widest = torch.bool, torch.int64, torch.float64, torch.complex128
    return torch.tensor(operand, dtype=widest[_kind_of_number(type(operand))], device="cpu")


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    """Return what `torch.result_type` would for any number of operands.

    Tensors with dimensions decide first, then those without, and then numbers. A later group counts only if it has a
    higher kind of dtype.
    """
    groups: tuple[list[torch.dtype], ...] = [], [], []
    for each in operands:
        if isinstance(each, Tensor | Buffer):
            groups[not each.shape].append(each.dtype)
        else:
            groups[2].append(_default_dtype(_kind_of_number(each.kind if type(each) is NumberArgument else type(each))))
    dtype, *later = (functools.reduce(torch.promote_types, group) for group in groups if group)
    for other in later:
        if _kind_of(other) > _kind_of(dtype):
            dtype = dtype.to_complex() if dtype.is_floating_point else other
    return dtype


def _kind_of(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _kind_of_number(kind: type) -> int:
    return next(index for index, each in enumerate(_NUMBERS) if issubclass(kind, each)) % len(_KINDS)


def _default_dtype(kind: int) -> torch.dtype:
    floats = torch.get_default_dtype()
    return floats.to_complex() if _KINDS[kind] == "c" else (torch.bool, torch.int64, floats)[kind]
