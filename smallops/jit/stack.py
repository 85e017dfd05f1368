"""Has a recursive kernel raise `RecursionError` before its thread runs out of stack."""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from smallops.native.abi import python_api, stack

_KEY, _FIND_FLOOR = "smallops_stack_key", "smallops_find_stack_floor"  # symbols, so that the code can be cached


def emit_check(context: Any, builder: Any) -> None:
    """Emit a comparison of a local variable's address with the lowest that the thread's stack may reach."""
    word = cgutils.intp_t

    def function(name: str, *parameters: Any) -> Any:
        return cgutils.get_or_insert_function(builder.module, ir.FunctionType(word, parameters), name)

    key = builder.ptrtoint(function(_KEY), word)
    floor = cgutils.alloca_once_value(builder, builder.call(function("PyThread_tss_get", word), [key]))
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(floor))):
        builder.store(builder.call(function(_FIND_FLOOR), []), floor)
    with cgutils.if_unlikely(builder, builder.icmp_unsigned("<", builder.ptrtoint(floor, word), builder.load(floor))):
        context.call_conv.return_user_exc(builder, RecursionError, ("a kernel's recursion has used up the stack",))


_key = python_api.new_thread_local()
binding.add_symbol(_KEY, _key)
binding.add_symbol(_FIND_FLOOR, stack.floor_finder(_key))
