"""Lends a thread levels of recursion while smallops' own Python runs, so that the program keeps all of its own."""

from smallops.compiler.primitives import call_address
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi import cpython
from smallops.native.abi.state import STATE

LOAN = 300  # levels; importing the compiler or compiling a kernel takes the most
_AMPLE = 1 << 30  # a limit above this needs no loan, and might overflow


def run_on_loan(function: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Run one of smallops' Python functions with a loan. This is a CPython vectorcall function."""
    loan = lend()
    result = call_address(STATE.usual_vectorcall, function, arguments, count, keywords)
    take_back(loan)
    return result


def call_untraced(callback: Object, arguments: Pointer[Object] | int, count: int) -> bool:
    """Make a call with a loan, hidden from debuggers and profilers. Return False if it has raised an error."""
    thread = cpython.current_thread()
    loan = lend()
    cpython.mute_tracing(thread)
    result = cpython.vectorcall(callback, arguments, count, 0)
    cpython.unmute_tracing(thread)
    take_back(loan)
    cpython.decref(result)
    return result != 0


def lend() -> tuple[int, int]:
    """Raise the thread's recursion limit. Return the new one, and the levels of depth hidden, for `take_back`.

    Both are zero if it has a loan already, since endless recursion must still end in an error.
    """
    thread = cpython.current_thread()
    limit = cpython.recursion_limit()
    if thread.max_levels > limit or limit > _AMPLE:
        return 0, 0
    depth = thread.max_levels - thread.levels_left
    hidden = min(depth, LOAN)  # Python 3.11's `compile` compares the depth with the interpreter's limit
    thread.max_levels = limit + LOAN
    thread.levels_left = limit + LOAN - (depth - hidden)
    return limit + LOAN, hidden


def take_back(loan: tuple[int, int]) -> None:
    raised_limit, hidden = loan
    thread = cpython.current_thread()
    thread.levels_left -= hidden
    if thread.max_levels == raised_limit:  # or `setrecursionlimit` has replaced it
        thread.levels_left -= LOAN
        thread.max_levels -= LOAN
