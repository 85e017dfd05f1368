"""The layouts of a plan and of the frame in which it runs, and how a kernel becomes a step."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from smallops.compiler import code_cache
from smallops.compiler.primitives import ArgumentReader, compiled
from smallops.compiler.structs import Float32, Inline, Object, Pointer, PointerTo, Struct, Trailing
from smallops.native.abi.libtorch import MAX_RANK, TensorImpl

MAX_SLOTS = 1024
MAX_ARGUMENT_SLOTS = 256
CACHE_LINE = 64  # bytes. Scratch memory is aligned to it, so that no vector straddles two.
STACK_SCRATCH = 8192  # bytes; a plan that needs more gets it from the heap

# The first slots of every frame. The call's arguments follow, then the objects that the plan makes.
ZERO_SLOT, LENGTH_SLOT, PLAN_SLOT, SCRATCH_SLOT, FRAME_SLOT, FIRST_ARGUMENT = range(6)

# What a step returns. A call can be given up only while it has had no effect, or can be taken back.
FAILED = -1  # a Python exception is set
DONE = 0
DECLINED = 1  # torch gets the call, unless the plan has a fallback
STALE = 2  # the plan was recorded in other circumstances, so the next one is tried


class Words(Struct):
    """Room on the stack for five words, such as a tensor's sizes. It also views the memory at any address as words."""

    items: Annotated[Pointer[int], Inline(MAX_RANK)]


class NumberForms(Struct):
    """A Python number in every dtype. A narrower integer is the low bytes of `integer`."""

    integer: int
    double: float
    single: Float32
    truth: bool


class Slot(Struct):
    """One value of a running plan."""

    data: int  # a tensor's first element, or a number's `NumberForms`
    end: int  # just past a tensor's last element
    object: Object
    impl: TensorImpl  # null unless an argument is a tensor
    parameter: int  # which of the function's parameters an argument was given for
    number: Annotated[Pointer[NumberForms], Inline(1)]


class Frame(Struct):
    """The state of one call. It lives on the stack, so calls share nothing."""

    slots: Annotated[Pointer[Slot], Inline(MAX_SLOTS)]
    argument_end: int  # the first slot after the arguments
    inference: int  # whether the thread is in inference mode
    model: TensorImpl  # in a shape-polymorphic call, an argument that has the common shape
    length: int  # the model's number of elements, or zero
    bucket: int  # of the plan cache
    next_plan: int  # where the search goes on if a plan is stale
    plan: int  # the one that is running
    next_step: int  # where it goes on after the current step, which may change that
    wrong_turn: int  # the latest turn at which this call left a recorded path; see `runtime.paths`
    uncounted: int  # the plan whose writes have yet to move the version counters
    journal: int  # the journal's latest entry, or null
    has_backups: int  # whether the journal has any
    has_released_gil: int  # if so, the call has one more reference to each argument
    settled: int  # whether a replay can no longer be taken back
    made_writes: int  # if so, the address of the `Write`s that it has made
    made_write_count: int
    threading: int  # whether this call splits its steps; see `runtime.races`
    lap_began: int  # once that is decided, the time in nanoseconds if the call is in a race, and else zero
    lap_work: int
    signature_length: int
    signature: Annotated[Pointer[int], Inline(MAX_ARGUMENT_SLOTS * (1 + 2 * MAX_RANK))]
    scratch: Annotated[Pointer[int], Inline((STACK_SCRATCH + CACHE_LINE) // 8)]
    temporary: Annotated[Pointer[int], Inline(MAX_SLOTS)]  # for C functions that take pointers


class StepArgument(Struct):
    """One word passed to a kernel: the `data` of a slot, plus an offset."""

    base: int  # where that `data` is, in bytes from the first slot
    offset: int


class PackedStep(Struct):
    kernel: int
    first_argument: int


class Result(Struct):
    """The layout of a new tensor. Its elements are dense."""

    polymorphic: int  # if set, the sizes and strides are the frame's model's
    is_pooled: int  # zero if it is about to get an autograd graph, which would prevent its reuse
    dtype: int
    rank: int
    numel: int
    version: int  # its first `_version`: torch makes some results by ops in place
    sizes: Annotated[Pointer[int], Inline(MAX_RANK)]
    strides: Annotated[Pointer[int], Inline(MAX_RANK)]


class Write(Struct):
    """An argument that the plan changes."""

    slot: int
    version_bumps: int


class PackedSeparation(Struct):
    """Two arguments that must not share memory."""

    first: int
    second: int
    may_coincide: int  # they have one layout, and may be the very same elements


class PackedPlan(Struct):
    """How to run every call of one signature. It holds no address of any tensor's data."""

    signature_length: int
    signature: Annotated[Pointer[int], Trailing]
    min_length: int  # the values of `Frame.length` that it serves
    max_length: int
    threads: int  # torch's thread count, if the route depends on it: asking would slow a tiny call by a tenth
    saving: int  # what each call adds to the allowance
    returned_slot: int  # zero if the calls go to torch
    object_count: int  # new tensors come first, then objects that steps make
    result_count: int
    results: Annotated[Pointer[Result], Trailing]
    scratch_size: int
    step_count: int
    harmless_step_count: int  # the steps before the first effect
    has_fallback: int  # whether one more step follows them, to run in place of any that decline
    keeps_gil: int  # set once a call has been given up after releasing it, which another thread may have caused
    steps: Annotated[Pointer[PackedStep], Trailing]
    arguments: Annotated[Pointer[StepArgument], Trailing]
    separation_count: int
    separations: Annotated[Pointer[PackedSeparation], Trailing]
    write_count: int
    writes: Annotated[Pointer[Write], Trailing]
    constants: Annotated[Pointer[int], Trailing]

    # Whether threads pay; see `runtime.races`.
    prefers_one_thread: int
    lap: int  # it counts the calls that could use threads, up to the end of the next race
    pace_on_one: float  # the best time so far in this race, for each unit of work, or zero
    pace_on_several: float

    # A plan that serves many sizes is filled in for one size at a time; see `runtime.resizing`.
    size_count: int  # zero in any other plan
    size_index: int  # where the size is in the signature, or zero if a `Binding` has it
    least_size: int
    column: int  # the size that it is now filled in for, less `least_size`
    users: int  # how many calls are running it
    serves: Annotated[Pointer[int], Trailing]  # for each column, whether the plan is valid for that size
    blank_count: int
    blanks: Annotated[Pointer[int], Trailing]  # pairs: the index of a word to fill in, and its row of the table
    row_count: int
    table: Annotated[Pointer[int], Trailing]  # the words' values, column after column


@functools.cache
def load_step(kernel: Callable[..., Any], parameters: tuple[object, ...]) -> int:
    """Return the address of a routine that calls `kernel` with a step's arguments."""
    read_arguments = ArgumentReader("read_arguments", parameters)

    @compiled
    def step(arguments: Pointer[StepArgument], slots: Pointer[Slot]) -> int:
        return kernel(*read_arguments(arguments, slots))  # None becomes zero

    return code_cache.load(step, (PointerTo(StepArgument), PointerTo(Slot)))
