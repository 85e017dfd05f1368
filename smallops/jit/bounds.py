"""Bounds checks for all that Numba compiles along with a kernel. Its own option covers only one function's arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import config, ir
from numba.core.lowering import Lower

_lower_inst = Lower.lower_inst


@contextlib.contextmanager
def checked_everywhere() -> Iterator[None]:
    """Hold Numba's lock for this, so that no other thread compiles meanwhile."""
    before = config.BOUNDSCHECK, Lower.lower_inst
    try:
        config.BOUNDSCHECK, Lower.lower_inst = 1, _lower_with_checks
        yield
    finally:
        config.BOUNDSCHECK, Lower.lower_inst = before


def _lower_with_checks(lower: Any, inst: Any) -> None:
    access = inst.value if isinstance(inst, ir.Assign) else inst
    op = access.op if isinstance(access, ir.Expr) else None
    if op in ("getitem", "static_getitem") or isinstance(access, ir.SetItem | ir.StaticSetItem):
        container = access.value if op else access.target
        if isinstance(lower.typeof(container.name), types.NumpyFlatType):
            index = access.index if type(access.index) is ir.Var else access.index_var  # it may be a constant
            _emit_call(lower, _check_flat, container, index)
    _lower_inst(lower, inst)
    callee = getattr(lower.typeof(access.func.name), "typing_key", None) if op == "call" else None
    if callee is np.lib.stride_tricks.as_strided:
        _emit_call(lower, _check_view, inst.target, access.args[0] if access.args else dict(access.kws)["x"])


def _emit_call(lower: Any, function: object, *variables: Any) -> None:
    kinds = [types.unliteral(lower.typeof(each.name)) for each in variables]
    values = [lower.loadvar(each.name) for each in variables]
    lower.context.compile_internal(lower.builder, function, types.none(*kinds), values)


def _check_flat(flat: Any, index: int) -> None:
    if not 0 <= index < len(flat):  # Numba does not count a negative one from the end
        raise IndexError("the index of `flat` is negative or out of bounds")


def _check_view(view: Any, source: Any) -> None:
    low = high = least = most = 0
    for dim in range(view.ndim):
        reach = (view.shape[dim] - 1) * view.strides[dim]
        low, high = low + min(reach, 0), high + max(reach, 0)
    for dim in range(source.ndim):
        reach = (source.shape[dim] - 1) * source.strides[dim]
        least, most = least + min(reach, 0), most + max(reach, 0)
    if view.size and not (source.size and least <= low and high <= most):
        raise IndexError("`as_strided` reaches beyond the array that it was given")
