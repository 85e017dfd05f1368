"""Finds the *floor* of a thread's stack: the address below which a recursive kernel must stop."""

import ctypes
import sys

from smallops.compiler.structs import keep_forever
from smallops.native.abi import python_api, raw

_MARGIN = 256 << 10  # bytes, for whatever is called at the deepest level
_MAX_DEPTH = 1 << 30  # bytes, since the stack may have no limit


def floor_finder(key: int) -> int:
    """Return the address of a routine that finds its thread's floor, and stores it under a thread-local key."""

    @ctypes.CFUNCTYPE(ctypes.c_size_t)
    def find_floor() -> int:
        low, high = _extent()
        floor = max(low + min(_MARGIN, (high - low) // 4), high - _MAX_DEPTH, 1)
        python_api.set_thread_local(key, floor)
        return floor

    keep_forever(find_floor)
    return raw.address_of_routine(find_floor)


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
