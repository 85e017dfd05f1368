"""The values that native code needs and that differ from one process to the next."""

from typing import Annotated

from smallops.compiler.structs import Inline, Object, Pointer, Struct

TENSOR_DTYPES = 256  # torch's own numbers for its dtypes are below this
ARRAY_DTYPES = 24  # NumPy's own numbers for its dtypes are below this
BUCKET_BITS = 13


class KeySets(Struct):
    """The dispatch keys that a plain CPU tensor has, and that an undisturbed thread adds and removes."""

    tensor: int
    included: int
    excluded: int


class Globals(Struct):
    allowance: int  # the balance in nanoseconds; see `dispatch.allowance`

    # Found by `probe`.
    tensor_type: Object
    parameter_type: Object
    float_type: Object
    int_type: Object
    bool_type: Object
    str_type: Object
    bytes_type: Object
    tuple_type: Object
    list_type: Object
    dict_type: Object
    slice_type: Object
    size_type: Object
    device_type: Object
    generator_type: Object
    array_type: Object
    numpy_int64_type: Object
    numpy_float32_type: Object
    numpy_float64_type: Object
    none: Object
    forward_ad_globals: Object
    forward_ad_level: Object  # the name of the current level in those globals
    no_forward_ad: Object  # the level while forward AD is off
    profiler_globals: Object
    profiler_flag: Object  # the name of the "is enabled" flag in those globals
    true: Object
    exception: Object
    runtime_error: Object
    out_of_memory: Object  # the message of that error
    usual_vectorcall: int  # the routine that runs an ordinary Python function
    get_trace: int  # the C function behind `sys.gettrace`
    get_tool: int  # the C function behind `sys.monitoring.get_tool`, or null before Python 3.12
    debugger_tool: Object  # `sys.monitoring.DEBUGGER_ID`
    cpu_key: int
    grad_bit: int  # of `ThreadState.modes`
    inference_bit: int
    wrapped_number_bit: int  # of `TensorImpl.flags`
    unshared_counter: int  # the `references` of a `VersionCounter` that has one owner
    keys: Annotated[Pointer[KeySets], Inline(2)]  # outside inference mode, and in it
    itemsizes: Annotated[Pointer[int], Inline(TENSOR_DTYPES)]  # by torch's dtype number; zero if it has no kernels
    descriptors: Annotated[Pointer[Object], Inline(TENSOR_DTYPES)]  # NumPy's dtypes, by torch's dtype number
    array_codes: Annotated[Pointer[int], Inline(ARRAY_DTYPES)]  # torch's numbers by NumPy's, or -1

    # Set by the dispatcher.
    buckets: Pointer[Object]  # tuples of plans, by the hash of their signature
    epoch: int  # part of every signature, so that a change of settings outdates even a plan being made
    freezes: int  # how many `freeze`s are in force; while there is any, the planner is not called
    planner: Object  # called as (function, None, frame address) when a call has no plan
    reporter: Object  # called as (function, plan or None, status)
    tallies: Object  # a list; calls are reported while it has items


STATE = Globals.singleton()
