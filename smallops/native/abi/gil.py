"""Finds the parts of the GIL that show whether a thread waits for it. Without them, smallops never hands it over."""

import ctypes
import struct
import sys
import threading
from typing import Any

from smallops.compiler.structs import WORD, Pointer, Struct, UInt32
from smallops.native.abi import clock, python_api, raw
from smallops.native.abi.search import ProbeError, expect, first, is_readable, python_symbol, uint32_at, word_at

_SEARCHED = 1 << 14  # bytes of the interpreter's state, and of the runtime's
_CONDITION_BYTES = 48
_MAX_WAITER_UNIT = 64  # a word that changes by more than this is no count
_MAX_THREADS = 1 << 12


class Gil(Struct):
    waiters: Pointer[UInt32]  # the word in which the GIL's condition variable counts waiting threads
    one_waiter: int  # what each of those adds to the word; the lower bits are flags
    switches: Pointer[int]  # how often the GIL has gone to another thread
    turn: int  # the value of `switches` when the current turn was first noticed
    turn_began: int  # in nanoseconds
    sched_yield: int  # a C function, which not every system has


GIL = Gil.singleton()


def probe() -> bool:
    """Fill in `GIL`, and return whether that has worked. If not, no thread will ever seem to wait."""
    GIL.waiters = GIL.address  # type: ignore[assignment]
    GIL.one_waiter = 1 << 32
    try:
        expect(sys.platform == "linux", "the system")
        switches = _find_gil() + 3 * WORD  # after the interval, the holder and whether it is locked
        before = word_at(switches)
        offset, one_waiter = _count_in_a_condition()
        expect(0 < before < word_at(switches), "the GIL's count of switches")
        waiters = switches + WORD + offset
        expect(uint32_at(waiters) // one_waiter <= _MAX_THREADS, "the GIL's waiters")
        clock.probe()
        GIL.sched_yield = python_symbol("sched_yield")
    except (ProbeError, AttributeError):
        return False
    GIL.switches = switches  # type: ignore[assignment]
    GIL.waiters = waiters  # type: ignore[assignment]
    GIL.one_waiter = one_waiter
    return True


def _find_gil() -> int:
    """Return the GIL's address. It lies in the interpreter's state, or before Python 3.12 in the runtime's."""
    thread = python_api.current_thread_state()
    held_by_this_thread = struct.pack("Qqi", round(sys.getswitchinterval() * 1e6), thread, 1)
    for base in (python_api.current_interpreter(), python_symbol("_PyRuntime")):
        if all(is_readable(base + offset) for offset in range(0, _SEARCHED + 1, 4096)):
            offset = raw.read_bytes(base, _SEARCHED).find(held_by_this_thread)
            if offset >= 0:
                return base + offset
    raise ProbeError("the GIL was not found")


def _count_in_a_condition() -> tuple[int, int]:
    """Return where a condition variable counts its waiters, and what each adds, by trying out a new one."""
    condition = (ctypes.c_uint32 * 32)()
    libc: Any = ctypes.CDLL(None)
    libc.pthread_cond_init(condition, None)
    # glibc also counts waiters in two groups, which alternate. Only the total is the same in two trials.
    one, other = (_words_with_a_waiter(libc, condition) for _ in range(2))

    def counts(offset: int) -> bool:
        return condition[offset // 4] == 0 < one[offset // 4] == other[offset // 4] <= _MAX_WAITER_UNIT

    offset = first("a condition's waiters", range(0, _CONDITION_BYTES, 4), counts)
    return offset, one[offset // 4]


def _words_with_a_waiter(libc: Any, condition: Any) -> list[int]:
    mutex = (ctypes.c_uint64 * 16)()
    has_mutex = threading.Event()
    libc.pthread_mutex_init(mutex, None)

    def wait() -> None:
        libc.pthread_mutex_lock(mutex)
        has_mutex.set()
        libc.pthread_cond_wait(condition, mutex)
        libc.pthread_mutex_unlock(mutex)

    waiter = threading.Thread(target=wait, name="smallops probe", daemon=True)
    waiter.start()
    has_mutex.wait()
    libc.pthread_mutex_lock(mutex)  # the waiter lets go of it only by waiting
    words = condition[:]
    libc.pthread_cond_signal(condition)
    libc.pthread_mutex_unlock(mutex)
    waiter.join()
    return words
