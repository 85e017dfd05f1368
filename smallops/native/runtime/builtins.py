"""What `accelerate` puts in the `vectorcall` field of torch's functions."""

from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.runtime.loans import call_untraced


class Redirections(Struct):
    targets: Object  # a dict of smallops' functions, by torch's
    sampler: Object  # the function that samples the stack, to find hot methods
    countdown: int  # the calls that are left before the next sample


REDIRECTIONS = Redirections.singleton()


def redirect(builtin: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Pass a call of torch's builtin to smallops' function. This is a CPython vectorcall function."""
    REDIRECTIONS.countdown -= 1
    if REDIRECTIONS.countdown == 0 and not call_untraced(REDIRECTIONS.sampler, arguments, 0):
        return 0
    return cpython.vectorcall(cpython.find_in_dict(REDIRECTIONS.targets, builtin), arguments, count, keywords)
