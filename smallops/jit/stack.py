"""Has a recursive kernel raise `RecursionError` before its thread runs out of stack."""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from smallops.compiler.structs import keep_forever

_MARGIN = 256 << 10  # bytes, for whatever is called at the deepest level
_MOST = 1 << 30  # the stack may have no limit
_KEY, _FIND_FLOOR = "smallops_stack_key", "smallops_find_stack_floor"  # symbols, so that the code can be cached


def emit_check(context: Any, builder: Any) -> None:
    """Compare the address of a local variable with the thread's *floor*, which the first check finds."""
    word = cgutils.intp_t

    def function(name: str, *parameters: Any) -> Any:
        return cgutils.get_or_insert_function(builder.module, ir.FunctionType(word, parameters), name)

    key = builder.ptrtoint(function(_KEY), word)
    floor = cgutils.alloca_once_value(builder, builder.call(function("PyThread_tss_get", word), [key]))
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(floor))):
        builder.store(builder.call(function(_FIND_FLOOR), []), floor)
    with cgutils.if_unlikely(builder, builder.icmp_unsigned("<", builder.ptrtoint(floor, word), builder.load(floor))):
        context.call_conv.return_user_exc(builder, RecursionError, ("a kernel's recursion has used up the stack",))


def _extent() -> tuple[int, int]:
    """Return the lowest and the highest address of this thread's stack."""
    low, other = ctypes.c_size_t(), ctypes.c_size_t()
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").GetCurrentThreadStackLimits(ctypes.byref(low), ctypes.byref(other))
        return low.value, other.value
    libc = ctypes.CDLL(None)
    libc.pthread_self.restype = ctypes.c_size_t
    thread = ctypes.c_size_t(libc.pthread_self())
    if sys.platform == "darwin":
        libc.pthread_get_stackaddr_np.restype = libc.pthread_get_stacksize_np.restype = ctypes.c_size_t
        high = libc.pthread_get_stackaddr_np(thread)
        return high - libc.pthread_get_stacksize_np(thread), high
    attributes = (ctypes.c_int64 * 32)()  # more than any `pthread_attr_t`
    if not libc.pthread_getattr_np(thread, attributes):
        libc.pthread_attr_getstack(attributes, ctypes.byref(low), ctypes.byref(other))
        libc.pthread_attr_destroy(attributes)
    return low.value, low.value + other.value


def _register() -> None:
    api, word = ctypes.pythonapi, ctypes.c_size_t
    key = ctypes.PYFUNCTYPE(word)(("PyThread_tss_alloc", api))()
    ctypes.PYFUNCTYPE(ctypes.c_int, word)(("PyThread_tss_create", api))(key)

    @ctypes.CFUNCTYPE(word)
    def find_floor() -> int:
        low, high = _extent()
        floor = max(low + min(_MARGIN, (high - low) // 4), high - _MOST, 1)
        ctypes.PYFUNCTYPE(ctypes.c_int, word, word)(("PyThread_tss_set", api))(key, floor)
        return floor

    keep_forever(find_floor)
    binding.add_symbol(_KEY, key)
    binding.add_symbol(_FIND_FLOOR, ctypes.cast(find_floor, ctypes.c_void_p).value)


_register()
