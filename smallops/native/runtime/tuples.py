"""Makes Python's tuples."""

from smallops.compiler.primitives import out_of_line, scalar_loops
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyTuple


@out_of_line
@scalar_loops
def tuple_of(items: Pointer[Object], count: int) -> Object:
    """Return a tuple that takes over some references, or null if one of them is null."""
    made = cpython.new_tuple(count)
    is_whole = made != 0
    for index in range(count):
        is_whole &= items[index] != 0
        if made:
            PyTuple(made).items[index] = items[index]
        else:
            cpython.decref(items[index])
    if not is_whole:
        cpython.decref(made)
    return made if is_whole else 0
