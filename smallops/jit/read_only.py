"""Makes Numba refuse every write to a read-only array. That is how a kernel is known to leave an argument alone.

Numba checks subscripts, ufuncs and methods. It misses writes by way of `.flat`, `np.nditer`, `np.dot`'s output and
a C pointer, and the functions in `_MAY_RETURN_THEIR_ARGUMENT` forget that an array was read-only.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import impl_ret_borrowed
from numba.core.lowering import Lower
from numba.core.typed_passes import NopythonTypeInference
from numba.core.untyped_passes import ReconstructSSA
from numba.extending import intrinsic

_MAY_RETURN_THEIR_ARGUMENT = {("ascontiguousarray", "numpy"): "C", ("asfortranarray", "numpy"): "F"}


class ReadOnlyError(ValueError):
    """Code may write to a read-only array."""


@functools.cache
def enforcing(pipeline: Any) -> type:
    """Return a subclass of one of Numba's compilers, for the program's own functions."""

    class Enforcing(pipeline):
        def define_pipelines(self) -> list[Any]:
            managers: list[Any] = super().define_pipelines()
            for passes in managers:
                passes.add_pass_after(_KeepReadOnly, ReconstructSSA)
                passes.add_pass_after(_RefuseIndirectWrites, NopythonTypeInference)
                passes.finalize()
            return managers

    return Enforcing


@contextlib.contextmanager
def enforced_for_flat() -> Iterator[None]:
    """Check `.flat` in all that Numba compiles in the block, since its own functions write that way too."""
    original = Lower.lower_inst

    def lower_inst(lower: Any, inst: Any) -> None:
        kind = lower.typeof(inst.target.name) if isinstance(inst, ir.SetItem | ir.StaticSetItem) else None
        if isinstance(kind, types.NumpyFlatType) and _is_read_only(kind.array_type):
            raise ReadOnlyError("it writes to `flat` of a read-only array")
        original(lower, inst)

    Lower.lower_inst = lower_inst
    try:
        yield
    finally:
        Lower.lower_inst = original


class _Pass(FunctionPass):
    def __init__(self) -> None:  # Numba's is abstract
        super().__init__()


@register_pass(mutates_CFG=False, analysis_only=False)
class _KeepReadOnly(_Pass):
    _name = "smallops_keep_read_only"

    def run_pass(self, state: Any) -> bool:
        code = state.func_ir
        for block in code.blocks.values():
            for statement in list(block.find_insts(ir.Assign)):
                call = statement.value
                if layout := _MAY_RETURN_THEIR_ARGUMENT.get(ir_utils.guard(ir_utils.find_callname, code, call)):
                    result, function = (block.scope.redefine("$read_only", call.loc) for _ in range(2))
                    steps = {result: call, function: ir.Global("like", _as_writable_as(layout), call.loc)}
                    at = block.body.index(statement)
                    block.body[at:at] = [ir.Assign(value, target, call.loc) for target, value in steps.items()]
                    statement.value = ir.Expr.call(function, [result, *call.list_vars()[1:2]], (), call.loc)
        code._definitions = ir_utils.build_definitions(code.blocks)
        return True


@functools.cache
def _as_writable_as(layout: str) -> object:
    @intrinsic
    def retyped(_: object, result: Any, source: Any) -> object:
        may_be_source = _is_read_only(source) and (source.layout in (layout, "A") or source.ndim < 2)
        kind = result.copy(readonly=may_be_source)

        def emit(context: Any, builder: Any, _: object, args: Any) -> object:
            return impl_ret_borrowed(context, builder, kind, args[0])

        return kind(result, source), emit

    return retyped


@register_pass(mutates_CFG=False, analysis_only=True)
class _RefuseIndirectWrites(_Pass):
    _name = "smallops_refuse_indirect_writes"

    def run_pass(self, state: Any) -> bool:
        kinds = state.typemap
        statements = [each for block in state.func_ir.blocks.values() for each in block.body]
        values = [each.value for each in statements if isinstance(each, ir.Assign) and isinstance(each.value, ir.Expr)]
        written = [each.value for each in values if each.op == "getattr" and each.attr == "ctypes"]
        written = [each for each in written if _is_from_an_argument(state.func_ir, each)]
        for call in (each for each in values if each.op == "call"):
            if getattr(kinds[call.func.name], "typing_key", None) is np.dot:
                written += [*call.args[2:], *(value for name, value in call.kws if name == "out")]
        stores = [each.target for each in statements if isinstance(each, ir.SetItem | ir.StaticSetItem)]
        stores += [each.lhs for each in values if each.op == "inplace_binop"]
        is_to_an_element = any(getattr(kinds[each.name], "ndim", None) == 0 for each in stores)  # as `nditer` gives
        iterated = [each for kind in kinds.values() if isinstance(kind, types.NumpyNdIterType) for each in kind.arrays]
        if any(map(_is_read_only, [*(kinds[each.name] for each in written), *iterated * is_to_an_element])):
            raise ReadOnlyError("it may write to a read-only array")
        return False


def _is_from_an_argument(code: Any, variable: Any) -> bool:
    """Return False for a global array, which is read-only in any case."""
    return not isinstance(ir_utils.guard(ir_utils.get_definition, code, variable), ir.Global | ir.FreeVar)


def _is_read_only(kind: object) -> bool:
    return isinstance(kind, types.Array) and not kind.mutable
