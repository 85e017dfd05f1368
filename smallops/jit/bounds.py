"""Bounds checks for all that Numba compiles along with a kernel. Its own option covers only one function's arrays."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import config, ir
from numba.core.lowering import Lower
from numba.np import npyimpl

from smallops.jit import stack

_lower_inst = Lower.lower_inst
_lower_ufunc = npyimpl.numpy_ufunc_kernel


@contextlib.contextmanager
def checked_everywhere() -> Iterator[None]:
    """Add checks to all that Numba compiles in the block. Hold Numba's lock, so that no other thread compiles."""
    before = config.BOUNDSCHECK, Lower.lower_inst, npyimpl.numpy_ufunc_kernel
    try:
        config.BOUNDSCHECK = 1
        Lower.lower_inst = _lower_with_checks
        npyimpl.numpy_ufunc_kernel = _ufunc_with_checks
        yield
    finally:
        config.BOUNDSCHECK, Lower.lower_inst, npyimpl.numpy_ufunc_kernel = before


def _lower_with_checks(lower: Any, inst: Any) -> None:
    function, operands = _as_call(lower, inst.value if isinstance(inst, ir.Assign) else inst)
    is_subscript = function is operator.getitem or function is operator.setitem
    if is_subscript and isinstance(lower.typeof(operands[0].name), types.NumpyFlatType):
        _emit_call(lower, _check_flat, *operands[:2])
    if _is_recursive(lower, inst):
        stack.emit_check(lower.context, lower.builder)
    _lower_inst(lower, inst)
    if function is np.lib.stride_tricks.as_strided:
        _emit_call(lower, _check_view, inst.target, operands[0])


def _ufunc_with_checks(context: Any, builder: Any, signature: Any, args: Any, ufunc: Any, kernel: Any) -> Any:
    """Check that a ufunc's operands broadcast to its output. Numba does not when it is given one, as in `a += b`."""
    operands = enumerate(zip(signature.args, args, strict=True))
    arrays = {index: (kind, value) for index, (kind, value) in operands if isinstance(kind, types.Array)}
    for output, other in itertools.permutations(arrays, 2):
        if output >= ufunc.nin:
            kinds, values = zip(arrays[other], arrays[output], strict=True)
            context.compile_internal(builder, _check_broadcast, types.none(*kinds), values)
    return _lower_ufunc(context, builder, signature, args, ufunc, kernel)


def _is_recursive(lower: Any, inst: Any) -> bool:
    is_call = isinstance(inst, ir.Assign) and isinstance(inst.value, ir.Expr) and inst.value.op == "call"
    return is_call and isinstance(lower.typeof(inst.value.func.name), types.RecursiveCall)


def _as_call(lower: Any, node: Any) -> tuple[object, list[Any]]:
    """Return the function that a piece of Numba's IR stands for, and its first operands."""
    op = node.op if isinstance(node, ir.Expr) else None
    if op == "call":
        return getattr(lower.typeof(node.func.name), "typing_key", None), [*node.args, dict(node.kws).get("x")]
    if op in ("getitem", "static_getitem"):
        return operator.getitem, [node.value, node.index if op == "getitem" else node.index_var]
    if isinstance(node, ir.SetItem | ir.StaticSetItem):
        return operator.setitem, [node.target, node.index if isinstance(node, ir.SetItem) else node.index_var]
    return None, []


def _emit_call(lower: Any, function: object, *variables: Any) -> None:
    kinds = [types.unliteral(lower.typeof(each.name)) for each in variables]
    values = [lower.loadvar(each.name) for each in variables]
    lower.context.compile_internal(lower.builder, function, types.none(*kinds), values)


def _check_flat(flat: Any, index: int) -> None:
    if not 0 <= index < len(flat):  # Numba does not count a negative one from the end
        raise IndexError("the index of `flat` is negative or out of bounds")


def _check_broadcast(operand: Any, output: Any) -> None:
    sizes, room = (1, *operand.shape), (1, *output.shape)  # Numba cannot index an empty tuple
    for back in range(1, len(sizes)):
        if back == len(room) or sizes[-back] not in (1, room[-back]):
            raise ValueError("an operand cannot be broadcast to the shape of the output")


def _check_view(view: Any, source: Any) -> None:
    low = high = least = most = 0
    for dim in range(view.ndim):
        reach = (view.shape[dim] - 1) * view.strides[dim]
        low += min(reach, 0)
        high += max(reach, 0)
    for dim in range(source.ndim):
        reach = (source.shape[dim] - 1) * source.strides[dim]
        least += min(reach, 0)
        most += max(reach, 0)
    if view.size and not (source.size and least <= low and high <= most):
        raise IndexError("`as_strided` reaches beyond the array that it was given")
