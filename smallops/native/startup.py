"""Chooses the mode at first use, and in native mode brings up the entry and the pool."""

import functools
import gc
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from smallops.compiler import code_cache
from smallops.compiler.structs import keep_forever, native_type
from smallops.compiler.target import CompilerUnavailableError
from smallops.native.abi import finalizers, gil, probe, python_api, raw, vectorcalls, verify
from smallops.native.abi.function import callable_for
from smallops.native.abi.search import ProbeError, python_symbol
from smallops.native.abi.state import STATE
from smallops.native.runtime import entry, loans, pool, scratch
from smallops.system.interruptions import collector_paused, raise_if_from_a_signal

T = TypeVar("T")

MODES = ("native", "portable", "off")
_EXPLAINED = ProbeError, CompilerUnavailableError  # errors whose messages are written for users
_OLDEST_GENERATION = 2
_FASTCALL = 0x80  # CPython's `METH_FASTCALL`


@dataclass(frozen=True)
class Mode:
    name: str  # one of `MODES`
    reason: str = ""  # why it is not native
    entry: int = 0  # the entry's address, in native mode
    checks: bool = False  # whether torch is to run beside each fast call


STARTING = Mode("portable", "smallops is starting")

_lock = threading.RLock()
_mode: Mode | None = None
_starting = False


def mode() -> Mode:
    """Return the mode of this process, choosing it at the first call."""
    global _mode, _starting
    if _mode is not None:
        return _mode
    with _lock:
        if _starting:  # a finalizer or a signal handler interrupted the start
            return STARTING
        if _mode is None:
            _starting = True
            try:
                _mode, failed = _choose()
            finally:
                _starting = False
            if failed:
                warnings.warn(
                    f"smallops is in portable mode, where single ops are torch's own: {_mode.reason}", RuntimeWarning, 2
                )
        return _mode


def _choose() -> tuple[Mode, bool]:
    """Return the mode, and whether native mode was wanted but failed."""
    wanted = _setting("SMALLOPS_MODE", MODES)
    reuse = _setting("SMALLOPS_REUSE", ("1", "0")) == "1"
    checks = _setting("SMALLOPS_CHECK", ("0", "1")) == "1"
    if wanted != "native":
        return Mode(wanted, f"SMALLOPS_MODE is {wanted}"), False
    try:
        return Mode("native", entry=_start(reuse), checks=checks), False
    except Exception as error:  # whatever went wrong, torch still works
        raise_if_from_a_signal(error)
        return Mode("portable", str(error) if isinstance(error, _EXPLAINED) else repr(error)), True


def _setting(variable: str, choices: tuple[str, ...]) -> str:
    """Return the value of an environment variable. The first choice is its default."""
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}, not {os.environ[variable]!r}")
    return value


def _start(reuse: bool) -> int:
    # The first call may come inside any torch mode. A new thread is inside none.
    functions = in_new_thread(probe.probe)
    in_new_thread(lambda: verify.verify(functions))
    verify.verify_other_thread(functions)
    in_new_thread(gil.probe)
    for function, address in functions.items():
        code_cache.provide(function.name, address)

    scratch.KEPT.advise = python_symbol("madvise") if sys.platform == "linux" else 0
    address = load(entry.entry)
    load(loans.run_on_loan)  # now, when a failure to compile still leads to portable mode
    # The pool hides revived tensors from the garbage collector, which a debug build of Python forbids.
    if reuse and not (finalizers.is_installed(torch.Tensor) or hasattr(sys, "gettotalrefcount")):
        finalizers.install(torch.Tensor, load(pool.on_death))
        # In Python, the callback would swallow the exception of any signal that came while it ran.
        callback = callable_for(load(scratch.on_collection))
        gc.callbacks.append(functools.partial(callback, "generation", _OLDEST_GENERATION))
        pool.POOL.enabled = True
        pool.POOL.may_reshape = sys.platform != "win32" and STATE.unshared_counter == 1 << 32 | 1
    return address


def load(function: Callable[..., int]) -> int:
    """Return the address of a native function whose annotations give its C signature."""
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    parameters: tuple[object, ...] = tuple(map(native_type, annotations))
    return code_cache.load(function, parameters)


def lend_levels(function: Callable[..., object]) -> None:
    """Keep a Python function from using up the program's recursion limit, when compiled code or `f(*args)` calls it."""
    vectorcalls.set_routine(function, load(loans.run_on_loan))


def builtin(function: Callable[..., int], bound: object) -> Callable[..., Any]:
    """Return a Python builtin that calls a native function with `bound`, a pointer to the arguments and their count."""
    return python_api.new_builtin(_definition(function), id(bound), None)


@functools.cache
def _definition(function: Callable[..., int]) -> int:
    """Return the address of a `PyMethodDef`."""
    name = raw.new_block(function.__name__.encode())
    definition = (raw.Word * 4)(raw.address_of(name), load(function), _FASTCALL, 0)
    keep_forever((name, definition))
    return raw.address_of(definition)


def in_new_thread(work: Callable[[], T]) -> T:
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome.append(work())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, name="smallops probe")
    with collector_paused():  # a finalizer that called an op there would wait for this thread's lock
        thread.start()
        thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _forget_other_threads() -> None:
    """Reset the lock in a forked child, since a thread that the child lacks may have held it."""
    global _lock, _starting
    _lock = threading.RLock()
    _starting = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
