"""What `accelerate` puts in the `vectorcall` field of torch's functions."""

from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.runtime.loans import call_unheard


class Redirections(Struct):
    targets: Object  # a dict of smallops' functions, by torch's
    sampler: Object  # is called when the countdown ends, to see where the program is
    countdown: int


REDIRECTIONS = Redirections.singleton()


def redirect(builtin: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """A CPython vectorcall function."""
    REDIRECTIONS.countdown -= 1
    if REDIRECTIONS.countdown == 0 and not call_unheard(REDIRECTIONS.sampler, arguments, 0):
        return 0
    return cpython.vectorcall(cpython.find_in_dict(REDIRECTIONS.targets, builtin), arguments, count, keywords)
