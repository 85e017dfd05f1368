"""Lends a thread levels of recursion while smallops' own Python runs, so that the program keeps all of its own."""

from smallops.native.abi import cpython
from smallops.native.abi.state import STATE
from smallops.native.compiler.primitives import call_address
from smallops.native.compiler.structs import Object, Pointer

LOAN = 400  # levels; compiling a kernel or importing the compiler takes most of them
_AMPLE = 1 << 30  # a limit above this needs no loan, and might overflow


def run_on_loan(function: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """A CPython vectorcall function, for a Python function of smallops'."""
    raised_limit = lend()
    result = call_address(STATE.usual_vectorcall, function, arguments, count, keywords)
    take_back(raised_limit)
    return result


def call_unheard(callback: Object, arguments: Pointer[Object], count: int) -> bool:
    """Make a call on loan, of which no debugger or profiler hears. Return False if it has raised an error."""
    thread, raised_limit = cpython.current_thread(), lend()
    cpython.mute_tracing(thread)
    result = cpython.vectorcall(callback, arguments, count, 0)
    cpython.unmute_tracing(thread)
    take_back(raised_limit)
    cpython.decref(result)
    return result != 0


def lend() -> int:
    """Return the thread's new limit, or zero if it has a loan already: endless recursion must still end in an error."""
    thread, limit = cpython.current_thread(), cpython.recursion_limit()
    if thread.max_levels > limit or limit > _AMPLE:
        return 0
    thread.levels_left += limit + LOAN - thread.max_levels
    thread.max_levels = limit + LOAN
    return limit + LOAN


def take_back(raised_limit: int) -> None:
    thread = cpython.current_thread()
    if thread.max_levels == raised_limit:  # or `setrecursionlimit` has ended the loan
        thread.levels_left -= LOAN
        thread.max_levels -= LOAN
