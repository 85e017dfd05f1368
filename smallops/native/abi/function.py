"""A callable object whose calls can be sent straight to native code."""

import ctypes
from typing import Annotated, Any

from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi import cpython, python_api

# A dry call reports on a call instead of making it. It runs the steps that have no effects, or only finds the plan.
UNTIL_EFFECTS = 1
UNTIL_PLANNED = 2

SIZES_TO_GENERALIZE = 4  # with fewer sizes than this, a plan for each is better than one for many sizes
CALL_COUNTERS = 512


class BudgetRecord(Struct):
    """What a fused function may spend on recording. See `fusion.budget`."""

    credit: int  # calls add to it and recordings take from it; nothing is recorded while it is negative
    min_allowance: int  # the least allowance that the process needs for a recording
    unconfirmed: int  # how many signatures have come and have no confirmed recording
    min_patience: int  # bounds on how many calls a signature waits for; within them it grows with `unconfirmed`
    max_patience: int
    misses: int  # the calls that no recording has fitted
    misses_for_any: int  # after this many misses any signature is due, since one plan may serve many sizes
    alarm: int  # once `unconfirmed` reaches this, Python also hears of misses that are not due
    is_due: int  # whether the latest miss is worth recording
    call_counts: Annotated[Pointer[int], Inline(CALL_COUNTERS)]  # the misses, by a hash of their signature


class Function(Struct):
    """What the entry knows of the object that was called."""

    vectorcall: int  # null until enabled: CPython then uses the class's `__call__`
    identity: int  # functions with one identity share their plans
    reference: Object  # gets the calls that go to torch
    vocabulary: Object  # a tuple: the parameters' names, then the constants that options may be
    recordings: Object  # of a fused function only: the list of its plans
    yields_to_debuggers: int  # whether its recordings stand for lines at which a debugger may want to stop
    number_parameters: int  # a bit for each parameter whose numbers are read at run time
    polymorphic: int  # whether dense operands of one shape share a plan whatever that shape is
    ignores_grad: int  # whether it works as if grad mode were off
    latest_bucket: int  # of the plan cache: where the latest call had its plan
    max_numel: int  # a larger argument goes to torch without being planned for
    overhead: int  # the time that its reference takes, counted in calls of a typical torch op
    stands_in: int  # whether it replaces one of torch's functions, so that the allowance pays for its plans
    budget: int  # what it may otherwise spend on planning; see `entry._may_plan`
    account: BudgetRecord  # null if Python is to hear of every call that no recording fits
    dry: int  # zero for real calls, or else `UNTIL_EFFECTS` or `UNTIL_PLANNED`


def place_in_object(struct: type[Struct]) -> None:
    """Move a struct's fields past the header of a Python object."""
    struct.place(**{name: object.__basicsize__ + field.offset for name, field in struct.fields.items()})


place_in_object(Function)


class _MemberDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _TypeSlot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("value", ctypes.c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_TypeSlot)),
    )


def class_holding(struct: type[Struct]) -> Any:
    """Make a class whose instances hold a struct, zeroed at first. This uses CPython's stable ABI alone."""
    ssize_t = 19
    read_only = 1
    members_slot = 72
    subclassable = 1 << 10
    members = (_MemberDef * 2)()
    if field := struct.fields.get("vectorcall"):
        members[0] = _MemberDef(b"__vectorcalloffset__", ssize_t, field.offset, read_only)
    slots = (_TypeSlot * 2)(_TypeSlot(members_slot, ctypes.addressof(members)))
    spec = _TypeSpec(f"{__name__}.Native{struct.__name__}".encode(), struct.nbytes, 0, subclassable, slots)
    return python_api.new_class(ctypes.byref(spec))


NativeCallable: Any = class_holding(Function)


def enable(function: object, entry: int, struct: Any = Function, /, **fields: int) -> None:
    """Send calls of an object that holds a `struct` to `entry`. The caller must keep the objects in `fields` alive."""
    record = struct(id(function))
    for name, value in fields.items():
        setattr(record, name, value)
    record.vectorcall = entry
    # CPython ignores the slot in a class with a Python `__call__`, which torch.compile needs.
    cpython.PyType(id(type(function))).flags |= cpython.HAVE_VECTORCALL


class _Routine(NativeCallable):
    __call__ = None  # CPython insists that a class with a `vectorcall` has the slot


def callable_for(routine: int) -> Any:
    """Return an object whose calls go to a vectorcall function. Unlike a builtin's, they take no level of recursion."""
    enable(function := _Routine(), routine)
    return function
