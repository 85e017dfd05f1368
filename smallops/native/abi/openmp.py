"""Finds the OpenMP runtime that holds torch's threads, and keeps it usable in a forked child.

GNU's runtime waits for ever in a child whose parent had used it. So the parent lets its threads go before each fork.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from smallops.compiler.structs import Struct
from smallops.native.abi import clock, raw
from smallops.native.abi.search import ProbeError

_SOFT_PAUSE = 1
_LEAST_STACK = 128 << 10  # bytes
_FORKED_WITHOUT_EXEC = 0x40  # one of Linux's flags of a process


class OpenMp(Struct):
    """The addresses of the runtime's functions."""

    run_on_team: int  # `GOMP_parallel`, or null while the threads may not be used
    thread_index: int
    is_in_parallel: int
    cores: int  # how many the process may run on


OPENMP = OpenMp.singleton()


@functools.cache
def is_usable() -> bool:
    """Return whether kernels can run on torch's threads, and if so fill in `OPENMP`."""
    if not (_is_sound and _has_room_on_stacks() and (runtime := _runtime())):
        return False
    OPENMP.thread_index = raw.address_of_routine(runtime.omp_get_thread_num)
    OPENMP.is_in_parallel = raw.address_of_routine(runtime.omp_in_parallel)
    OPENMP.cores = runtime.omp_get_num_procs()
    OPENMP.run_on_team = raw.address_of_routine(runtime.GOMP_parallel)
    return True


@functools.cache
def _runtime() -> Any:
    """Return the library through which torch's own runtime is reached, or None. A preloaded one comes first."""
    for path in (None, str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")):
        with contextlib.suppress(OSError, AttributeError, ProbeError):
            clock.probe()
            library = ctypes.PyDLL(path)
            if library.GOMP_parallel and library.omp_pause_resource_all and _governs_torch(library):
                return library
    return None


def _governs_torch(library: Any) -> bool:
    """Return whether torch's thread count is the library's. The trial affects only this thread, and starts none."""
    count = torch.get_num_threads()
    before = library.omp_get_max_threads()
    try:
        library.omp_set_num_threads(count + 1)
        return torch.get_num_threads() == count + 1
    finally:
        library.omp_set_num_threads(before)


def _has_room_on_stacks() -> bool:
    """Return False if the user has given the runtime's threads stacks that are too small for a product's panel."""
    units = {"B": 0, "": 10, "K": 10, "M": 20, "G": 30}
    settings = (os.environ.get(f"{prefix}_STACKSIZE", "") for prefix in ("OMP", "GOMP", "KMP"))
    sizes = (re.match(r"\s*(\d+)\s*([BKMG]?)", each.upper()) for each in settings)
    return all(int(size[1]) << units[size[2]] >= _LEAST_STACK for size in sizes if size)


def _is_fresh_process() -> bool:
    """Return False in a child that was forked before smallops was imported, where the threads may be gone."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return not int(flags) & _FORKED_WITHOUT_EXEC


def _before_fork() -> None:
    global _has_let_go
    _has_let_go = False  # if the next line is interrupted
    _has_let_go = _is_sound and bool(_runtime()) and not _runtime().omp_pause_resource_all(_SOFT_PAUSE)


def _in_child() -> None:
    global _is_sound
    if not _has_let_go:
        _is_sound = False
        OPENMP.run_on_team = 0
        is_usable.cache_clear()


_is_sound = sys.platform == "linux" and _is_fresh_process()
_has_let_go = False
if _is_sound:
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
