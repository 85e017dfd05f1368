"""Shows memory to Numba's code as NumPy arrays, and copies the arrays that come back.

A *shell* is an array that owns no memory, and is pointed at other memory for each call.
"""

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyArray
from smallops.native.abi.libtorch import PyTensor
from smallops.native.abi.plan import Frame, Result, Slot, Words
from smallops.native.abi.state import STATE
from smallops.native.runtime import pool
from smallops.native.runtime.memory import Bytes, copy_run


@scalar_loops
def new_view(slot: Slot, is_writable: int) -> Object:
    """Return an array on the memory of a slot's tensor, or null. It does not keep the tensor alive."""
    impl = slot.impl
    strides = on_stack(Words).items
    for dim in range(impl.rank):
        strides[dim] = impl.strides[dim] * STATE.itemsizes[impl.dtype & 0xFF]
    descriptor = STATE.descriptors[impl.dtype & 0xFF]
    flags = cpython.WRITEABLE * is_writable
    cpython.incref(descriptor)
    return cpython.new_array(STATE.array_type, descriptor, impl.rank, impl.sizes, strides, slot.data, flags, 0)


@scalar_loops
def point(shell: PyArray, data: int, strides: Pointer[int], itemsize: int) -> None:
    shell.data = data
    for dim in range(shell.rank):
        shell.strides[dim] = strides[dim] * itemsize


@scalar_loops
def park(shell: PyArray) -> None:
    """Point a shell at memory that stays, since a debugger may come across it."""
    shell.data = STATE.address
    for dim in range(shell.rank):
        shell.strides[dim] = 0


@scalar_loops
def new_tensor(array: PyArray, frame: Frame) -> Object:
    """Return a contiguous copy of an array as a tensor, or null."""
    result = on_stack(Result)
    result.polymorphic = result.version = 0
    result.is_pooled = result.numel = 1
    result.dtype = STATE.array_codes[array.descriptor.number]
    result.rank = array.rank
    stride = 1
    for dim in range(array.rank - 1, -1, -1):
        result.sizes[dim] = array.sizes[dim]
        result.strides[dim] = stride
        result.numel *= array.sizes[dim]
        stride *= max(array.sizes[dim], 1)
    tensor = pool.take(result, frame)
    if tensor:
        copy_out(array, PyTensor(tensor).impl.storage.data, STATE.itemsizes[result.dtype])
    return tensor


@out_of_line
def copy_out(array: PyArray, target: int, itemsize: int) -> None:
    """Copy an array's elements to consecutive addresses. A shell's flags say nothing, so this goes by the strides."""
    run, rank = _innermost_run(array, itemsize)
    count = 1
    for dim in range(rank):
        count *= array.sizes[dim]
    position = on_stack(Words).items
    for dim in range(rank):
        position[dim] = 0
    source = array.data
    for _ in range(count):
        copy_run(Bytes(target).items, Bytes(source).items, run)
        target += run
        source += _advance(position, array, rank)


@scalar_loops
def _innermost_run(array: PyArray, itemsize: int) -> tuple[int, int]:
    """Return the bytes that are adjacent in an array, and the number of its dimensions that lie outside those."""
    run = itemsize
    rank = array.rank
    while rank and (array.strides[rank - 1] == run or array.sizes[rank - 1] == 1):
        rank -= 1
        run *= array.sizes[rank]
    return run, rank


@scalar_loops
def _advance(position: Pointer[int], array: PyArray, rank: int) -> int:
    """Move a position to the next run, and return how many bytes away that is."""
    distance = 0
    for dim in range(rank - 1, -1, -1):
        position[dim] += 1
        if position[dim] < array.sizes[dim]:
            return distance + array.strides[dim]
        distance -= (position[dim] - 1) * array.strides[dim]
        position[dim] = 0
    return distance
