"""The layouts through which native code calls what Numba has compiled, and the state of Numba's random generators."""

from typing import Annotated

from smallops.compiler.structs import Inline, Int32, Object, Pointer, Struct, Trailing, UInt32
from smallops.native.abi.function import place_in_object
from smallops.native.abi.generators import STATE_WORDS
from smallops.native.abi.libtorch import MAX_RANK

GENERATOR_COUNT = 2  # Numba has one behind `np.random` and one behind `random`. Each has a bit in a mask of them.

ARRAY, FLOAT, INTEGER, BOOLEAN = range(4)  # the kinds of `JitResult`


class JitFunction(Struct):
    """What native code knows of a `kernel`."""

    vectorcall: int  # null until enabled: CPython then uses the class's `__call__`
    in_python: Object  # that `__call__`, which gets the calls that native code does not make
    version: Object  # a `JitVersion`, or null


class JitVersion(Struct):
    """A function for one state of its code and of the variables that it uses."""

    guards: Pointer[int]  # the operands of `guards.check`, for that state
    names: Object  # a tuple of the parameters' names
    defaults: Object  # a tuple of their defaults, with `names` itself for each that has none
    positional_only: int  # how many of them take no keyword
    positional: int  # how many of them need none
    overloads: Object  # a list of the `JitOverload`s that have a form


class JitOverload(Struct):
    """A version's machine code for one list of types."""

    entry_point: Object  # Numba's compiled wrapper. It takes a tuple of arguments, and trusts their types.
    form: Object  # the bytes of its arguments' form, or null
    written: Object  # bytes: whether it writes to each parameter
    generators: int  # the mask of Numba's generators that it uses
    draws: int  # whether it draws from them, rather than only seeding them
    convert: Object  # the function that makes tensors of what it returns, or null if native code can
    shells: Object  # a list of arrays to use again, or null if the code might keep an array or run Python


for _struct in (JitFunction, JitVersion, JitOverload):
    place_in_object(_struct)


class JitOperand(Struct):
    """An array that a step gives to Numba's code, and the memory at which to point it."""

    shell: Object
    slot: int
    offset: int
    strides: Annotated[Pointer[int], Inline(MAX_RANK)]


class JitResult(Struct):
    """Where a step stores one of the values that Numba's code returns. An array must have these sizes."""

    kind: int
    slot: int
    offset: int
    itemsize: int
    sizes: Annotated[Pointer[int], Inline(MAX_RANK)]


class JitStep(Struct):
    generators: int
    hands_back: int  # whether an error declines the replay, rather than going to the caller
    returns_tuple: int
    operand_count: int
    operands: Annotated[Pointer[JitOperand], Trailing]
    result_count: int
    results: Annotated[Pointer[JitResult], Trailing]


class NumbaGenerator(Struct):
    """One thread's state of one of Numba's Mersenne Twisters."""

    index: Int32
    words: Annotated[Pointer[UInt32], Inline(STATE_WORDS)]
    has_spare_normal: Int32
    spare_normal: float
    origin: Int32  # zero until it is first used. Numba stores 1 for a seed, and only ever tests it for zero.


NumbaGenerator.place(words=4, has_spare_normal=4 + 4 * STATE_WORDS, spare_normal=8 + 4 * STATE_WORDS)
NumbaGenerator.place(origin=16 + 4 * STATE_WORDS)


class Seeding(Struct):
    getters: Annotated[Pointer[int], Inline(GENERATOR_COUNT)]  # the C functions that return the `NumbaGenerator`s
    torch_seeds: int  # how often `torch.manual_seed` has been called
    source: Object  # torch's default generator
    draw_key: int  # the address of `seeds.draw_key`, or null unless native code can draw from that


SEEDING = Seeding.singleton()
