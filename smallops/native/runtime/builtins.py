"""What `accelerate` puts in the `vectorcall` field of torch's functions."""

from smallops.native.abi import cpython
from smallops.native.compiler.structs import Object, Pointer, Struct


class Redirections(Struct):
    targets: Object  # a dict of smallops' functions, by torch's
    sampler: Object  # is called when the countdown ends, to see where the program is
    countdown: int


REDIRECTIONS = Redirections.singleton()


def redirect(builtin: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """A CPython vectorcall function."""
    REDIRECTIONS.countdown -= 1
    if REDIRECTIONS.countdown == 0:
        result = cpython.vectorcall(REDIRECTIONS.sampler, arguments, 0, 0)
        if not result:
            return 0
        cpython.decref(result)
    return cpython.vectorcall(cpython.find_in_dict(REDIRECTIONS.targets, builtin), arguments, count, keywords)
