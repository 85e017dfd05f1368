"""Samples the main thread of a process under `smallops run --profile`, and leaves the samples in a file."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import time
import timeit
from pathlib import Path

import torch

from smallops.dispatch import allowance
from smallops.dispatch.function import unseen_by_dynamo
from smallops.native import startup
from smallops.native.abi import python_api
from smallops.native.abi.search import python_symbol
from smallops.native.runtime import ticks
from smallops.native.runtime.ticks import TICKS
from smallops.patching.switch import SWITCH
from smallops.profiling.activities import moment_of
from smallops.profiling.samples import FOLDER_VARIABLE, IMPORTS, WAITING, Kind, Samples
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.system.trust import Trust, trusted

# Programs have next to no use for either, and a stray `SIGURG` does nothing.
_SIGNAL = getattr(signal, "SIGURG", signal.SIGFPE)
_SECONDS_BETWEEN_WRITES = 0.25  # a worker of `multiprocessing` ends without a word
# The seconds saved for each nanosecond of allowance that is earned, in units of the time of one `aten.neg`.
_SAVED_PER_CREDIT = 3 / 1500


def start() -> None:
    """Sample this process, and any that it forks. Only the main thread can, and only in native mode."""
    if startup.mode().entry and threading.current_thread() is threading.main_thread() and FOLDER_VARIABLE in os.environ:
        sampler = _Sampler(Path(os.environ[FOLDER_VARIABLE]))
        sampler.begin()
        atexit.register(sampler.end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=sampler.begin)


class _Sampler:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tick = startup.load(ticks.tick)
        negate = functools.partial(torch.ops.aten.neg.default, torch.empty(1, dtype=torch.float32, device="cpu"))
        self._seconds_per_op = min(timeit.repeat(negate, number=100, repeat=10)) / 100

    def begin(self) -> None:
        self._path = self._folder / f"{os.urandom(8).hex()}.json"
        self._samples = Samples()
        self._earnings = allowance.earnings()
        self._latest = self._written = time.perf_counter()
        self._busy = time.thread_time()
        self._in_torch = self._overhead_in_torch = 0.0

        signal.signal(_SIGNAL, self._on_tick)
        if sys.platform == "win32":
            TICKS.interrupt = python_symbol("PyErr_SetInterruptEx")
            TICKS.first = _SIGNAL
        else:
            signal.siginterrupt(_SIGNAL, False)
            TICKS.interrupt = python_symbol("pthread_kill")
            TICKS.first = threading.get_ident()
            TICKS.second = _SIGNAL
        TICKS.is_due = TICKS.native_calls = TICKS.torch_calls = 0
        TICKS.is_on = True
        python_api.acquire_lock(lock := python_api.new_lock(), True)
        python_api.start_thread(self._tick, lock)  # Python knows nothing of it, so no route changes

    def end(self) -> None:
        TICKS.is_on = False
        self._write()

    @unseen_by_dynamo
    @trusted(Trust.OPAQUE)
    def _on_tick(self, *_: object) -> None:
        try:
            if TICKS.is_on and TICKS.is_due:
                self._sample()
        except Exception as error:  # such as at the recursion limit. The program must not notice
            raise_if_from_a_signal(error)
        finally:
            TICKS.is_due = False

    def _sample(self) -> None:
        """Put down the time since the latest sample to what is running now. The samples' own time is left out."""
        seconds = time.perf_counter() - self._latest
        busy = time.thread_time() - self._busy
        activity, overhead = moment_of(sys._getframe(2))
        if activity.kind is Kind.OTHER and activity.name != IMPORTS and busy < seconds / 2:
            activity = activity._replace(name=WAITING)
        if overhead is None:  # torch's own backward pass is much like the calls that led to it
            overhead = self._overhead_in_torch / self._in_torch if self._in_torch else 0
        elif activity.kind is Kind.TORCH:
            self._in_torch += seconds
            self._overhead_in_torch += seconds * overhead
        self._samples.add(activity, seconds, seconds * overhead)
        if self._latest > self._written + _SECONDS_BETWEEN_WRITES:
            self._write()
        self._latest = time.perf_counter()
        self._busy = time.thread_time()

    def _write(self) -> None:
        samples = self._samples
        samples.native_calls = TICKS.native_calls
        samples.torch_calls = TICKS.torch_calls
        samples.saved = (allowance.earnings() - self._earnings) * _SAVED_PER_CREDIT * self._seconds_per_op
        for name, obstacle in list(SWITCH.hook_table.declined.items()):
            where = f" ({os.path.basename(obstacle.line[0])}, line {obstacle.line[1]})" if obstacle.line else ""
            samples.declined[name] = obstacle.reason + where
        with contextlib.suppress(OSError):  # the process may have outlived the launcher, and so the folder
            samples.write(self._path)
        self._written = time.perf_counter()
