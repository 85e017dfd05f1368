"""Samples the main thread of a process under `smallops run --profile`, and leaves the samples in a file."""

import atexit
import contextlib
import functools
import operator
import os
import sys
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from smallops.dispatch import allowance
from smallops.dispatch.function import unseen_by_dynamo, untraced
from smallops.native import startup
from smallops.native.abi import python_api, raw
from smallops.native.abi.search import first, python_symbol
from smallops.native.runtime import ticks
from smallops.native.runtime.ticks import TICKS
from smallops.patching.switch import SWITCH
from smallops.profiling.activities import command, moment_of
from smallops.profiling.samples import FOLDER_VARIABLE, IMPORTS, OWN_CODE, WAITING, Activity, Kind, Samples
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.system.trust import Trust, trusted

_SECONDS_BETWEEN_WRITES = 0.25  # a worker of `multiprocessing` ends without a word
# The seconds saved for each nanosecond of allowance that is earned, in units of the time of one `aten.neg`.
_SAVED_PER_CREDIT = 3 / 1500
_BUSY_STEP = 0.016 if sys.platform == "win32" else 0  # the seconds by which a thread's own clock moves
_LONG_CALL = 3e-6 * ticks.PERIOD  # seconds. A sample that is this late was held up by arithmetic


def start() -> None:
    """Sample this process, and any that it forks. Only the main thread can, and only in native mode."""
    if startup.mode().entry and threading.current_thread() is threading.main_thread() and FOLDER_VARIABLE in os.environ:
        sampler = _Sampler(Path(os.environ[FOLDER_VARIABLE]))
        sampler.begin()
        atexit.register(sampler.end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: python_api.acquire_lock(TICKS.adding, True),
                after_in_parent=lambda: python_api.release_lock(TICKS.adding),
                after_in_child=sampler.begin,
            )


def _find_breaker(routine: int) -> int:
    """Return the address of the first field of the interpreter that is set only while a routine's call is pending."""
    interpreter = python_api.current_interpreter()
    read = memoryview(raw.words_at(interpreter, 256)).cast("B").cast("i").tolist
    add = functools.partial(python_api.add_pending_call, routine, 0)
    call: Callable[..., Any] = operator.call
    before, _, during = map(call, (read, add, read))  # any bytecode in between would make the call
    python_api.make_pending_calls()
    fields = list(zip(before, during, read(), strict=True))
    return int(interpreter + 4 * first("`eval_breaker`", range(len(fields)), lambda at: fields[at] == (0, 1, 0)))


class _Sampler:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tick = startup.load(ticks.tick)
        self._sampler = self._on_tick
        TICKS.sampler = id(self._sampler)
        TICKS.take_sample = startup.load(ticks.take_sample)
        if sys.version_info < (3, 13):
            TICKS.breaker = _find_breaker(TICKS.take_sample)
            TICKS.running_thread = python_symbol("_PyThreadState_UncheckedGet")
        negate = functools.partial(torch.ops.aten.neg.default, torch.empty(1, dtype=torch.float32, device="cpu"))
        self._seconds_per_op = min(timeit.repeat(negate, number=100, repeat=10)) / 100

    def begin(self) -> None:
        self._path = self._folder / f"{os.urandom(8).hex()}.json"
        self._samples = Samples(command=command())
        self._earnings = allowance.earnings()
        self._latest = self._written = time.perf_counter()
        self._busy = time.thread_time()
        self._in_torch = self._overhead_in_torch = 0.0

        TICKS.main_thread = python_api.current_thread_state()
        TICKS.is_due = TICKS.native_calls = TICKS.torch_calls = 0
        TICKS.adding = python_api.new_lock()
        TICKS.is_on = True
        python_api.acquire_lock(lock := python_api.new_lock(), True)
        python_api.start_thread(self._tick, lock)  # Python knows nothing of it, so no route changes

    def end(self) -> None:
        TICKS.is_on = False
        rest = time.perf_counter() - self._latest  # a short program may end before the first tick
        self._samples.add(Activity(Kind.OTHER, OWN_CODE, "", False, ()), rest, 0)
        self._write()

    @unseen_by_dynamo
    @trusted(Trust.OPAQUE)
    def _on_tick(self) -> None:
        try:
            untraced(self._sample, sys._getframe(1))
        except Exception as error:  # the program must not notice
            raise_if_from_a_signal(error)

    def _sample(self, frame: FrameType) -> None:
        """Put down the time since the latest sample to what is running now. The samples' own time is left out."""
        seconds = time.perf_counter() - self._latest
        busy = time.thread_time() - self._busy
        activity, overhead = moment_of(frame)
        if activity.kind is Kind.OTHER and activity.name != IMPORTS and busy + _BUSY_STEP < seconds / 2:
            self._samples.add(activity._replace(name=WAITING), seconds - busy, 0)
            seconds = busy
        if overhead is None:  # torch's own backward pass is much like the calls that led to it
            overhead = self._overhead_in_torch / self._in_torch if self._in_torch else 0
        elif activity.kind is Kind.TORCH:
            overhead *= min(seconds, busy) < _LONG_CALL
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
