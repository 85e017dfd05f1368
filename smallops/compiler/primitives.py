"""What native code can do beyond Python. `intrinsics`, `lanes` and `tiles` give these their meaning.

They are declared apart from those, so that a process with a warm cache never imports the compiler.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

from smallops.compiler.structs import native_type

F = TypeVar("F")


@dataclass(frozen=True)
class Primitive:
    """An operation that exists only in native code."""

    name: str

    def __call__(self, *arguments: object) -> Any:
        raise TypeError(f"{self.name} can only be called from native code")


@dataclass(frozen=True)
class FloatFunction(Primitive):
    """An LLVM intrinsic or a libm function. Its arguments are all float32 or all float64."""


@dataclass(frozen=True)
class External(Primitive):
    """A C function, linked by name when the code is loaded so that no address is ever cached.

    With `returns_in_place`, it returns a C++ object, and its first argument is the address at which to make that.
    """

    returns: object
    returns_in_place: bool = False


@dataclass(frozen=True)
class ArgumentReader(Primitive):
    """Turns a step's `plan.Argument`s and the frame into a tuple of the given native types."""

    parameters: tuple[object, ...]


@dataclass(frozen=True)
class ZeroTile(Primitive):
    """Makes a tile of zeros, of `rows` by `vectors`. Its argument is a pointer, which gives the element type."""

    rows: int
    vectors: int


def link_name(name: str) -> str:
    """Return the symbol under which native code knows an `External` or a struct's singleton."""
    return f"smallops.{name}"


def external(name: str, returns: object = None, returns_in_place: bool = False) -> External:
    return External(name, None if returns is None else native_type(returns), returns_in_place)


def compiled(function: F) -> F:
    """Mark a function as native code, if it lies outside `native.runtime` and `kernels`. Only the tests check it."""
    function.is_compiled = True  # type: ignore[attr-defined]
    return function


def out_of_line(function: F) -> F:
    """Keep a native function from being inlined, as for a rare or a large one. It may return at most one word."""
    function.out_of_line = True  # type: ignore[attr-defined]
    return function


def scalar_loops(function: F) -> F:
    """Keep a native function's loops from being vectorised or unrolled, which slows short loops and strided ones."""
    function.scalar_loops = True  # type: ignore[attr-defined]
    return function


def optimized_twice(function: F) -> F:
    """Have LLVM optimise any kernel that calls this twice, to tidy its vectorised loops. It doubles compile time."""
    function.optimized_twice = True  # type: ignore[attr-defined]
    return function


on_stack = Primitive("on_stack")  # (struct class) -> an uninitialised struct
call_address = Primitive("call_address")  # (address, *words) -> the word that the function returns
same_bytes = Primitive("same_bytes")  # (struct, pointer) -> whether the pointer is to a copy of it
copy_bytes = Primitive("copy_bytes")  # (struct, pointer) copies the struct to the pointer
add_atomically = Primitive("add_atomically")  # (address, n) adds to a 32-bit count -> the count before
prefetch = Primitive("prefetch")  # (pointer) starts loading its element into the cache. Any address is safe.

like = Primitive("like")  # (x, value) -> value in x's type, which may be a pointer's; a literal is 64 bits wide
shift_or_zero = Primitive("shift_or_zero")  # (integer, count) -> `integer << count`, or 0 unless 0 <= count < 64
to_bits = Primitive("to_bits")  # (float) -> the integer of its width with its bits
from_bits = Primitive("from_bits")  # (x, integer) -> the float of x's type with those bits
polynomial = Primitive("polynomial")  # (x, coefficients from the constant up) -> its value in x's type

# (total, term) -> their sum, which the compiler may regroup and so vectorise. The grouping is fixed
# when the code is compiled, so it is the same at every call.
add_in_any_order = Primitive("add_in_any_order")

# Lanes are as many elements as fill a vector register. Those beyond `count` are zero and untouched.
lane_count = Primitive("lane_count")  # (pointer) -> the number of lanes for its element type
load_lanes = Primitive("load_lanes")  # (pointer, count) -> lanes
store_lanes = Primitive("store_lanes")  # (pointer, count, lanes)
broadcast_lanes = Primitive("broadcast_lanes")  # (pointer) -> lanes that all hold its element
add_product = Primitive("add_product")  # (total, a, b) -> total + a * b, lane by lane
count_if_less = Primitive("count_if_less")  # (counts, a, b) -> counts + (a < b), for signed integers
store_sums = Primitive("store_sums")  # (pointer, count, tuple of lanes) stores the sum of each of the first `count`

# A tile is a small matrix in registers. It is loaded from and stored to a matrix with dense rows.
# Rows beyond that matrix's repeat its last, and columns beyond its own are zero and untouched.
load_tile = Primitive("load_tile")  # (a tile of the same shape, pointer, row stride, rows, columns) -> a tile
store_tile = Primitive("store_tile")  # (tile, pointer, row stride, rows, columns)
# (tile, column, stride, rows, row) -> the tile plus the outer product of a column and a whole row, given as pointers
add_outer_product = Primitive("add_outer_product")
add_tiles = Primitive("add_tiles")
gate_tile = Primitive("gate_tile")  # (tile, gate) -> the tile, with zeros where the gate is zero or negative
tanh_gate_tile = Primitive("tanh_gate_tile")  # (tile, y) -> the tile times `1 - y * y`, rounded as by `multiply_add`
transpose_tile = Primitive("transpose_tile")  # (square tile) -> its transpose

advance_each = Primitive("advance_each")  # (pointers, counts) -> the pointers, each moved on
# (pointers, steps, index, firsts or None) -> their elements, or for a step of 0 the one in `firsts`.
# The compiler may assume that a store changes none that is still to be read, which lets a loop
# vectorise even when it works in place.
load_each = Primitive("load_each")
