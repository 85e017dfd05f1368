"""Scratch memory that is too large for the stack.

The largest block within a limit is kept for the next call, until a full collection. `malloc` may give it back to the
system, and the page faults of a new one can take longer than the plan.
"""

from smallops.compiler.primitives import call_address
from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.plan import CACHE_LINE
from smallops.native.abi.state import STATE


class Block(Struct):
    """The start of an allocation."""

    size: int


class KeptBlock(Struct):
    block: Block  # null while a call has it
    advise: int  # the C function `madvise`, or null on a system other than Linux


KEPT = KeptBlock.singleton()
HEADER = Block.nbytes
MAX_KEPT_BYTES = 8 << 20
_HUGE_PAGE = 2 << 20
_USE_HUGE_PAGES = 14  # `MADV_HUGEPAGE`


def take(size: int) -> int:
    """Return the address of `size` bytes, with a cache line to spare, or null."""
    block = KEPT.block
    KEPT.block = Block(0)
    if not block or block.size < size:
        cpython.free(block)
        block = Block(cpython.malloc(HEADER + size + CACHE_LINE))
        if not block:
            return 0
        block.size = size
        if size > MAX_KEPT_BYTES and KEPT.advise:  # each call will fault it in afresh
            start = (block.address + _HUGE_PAGE - 1) & -_HUGE_PAGE
            call_address(KEPT.advise, start, (block.address + size - start) & -_HUGE_PAGE, _USE_HUGE_PAGES)
    return block.address + HEADER


def give_back(address: int, keeps: int) -> None:
    block = Block(address - HEADER)
    if keeps and not KEPT.block and block.size <= MAX_KEPT_BYTES:
        KEPT.block = block
    else:
        cpython.free(block)


def on_collection(callback: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Free the kept block at a full collection. This is a CPython vectorcall function.

    Its arguments are the key "generation", the number of the oldest one, and then the two that `gc` gives a callback.
    """
    if cpython.dict_get(arguments[3], arguments[0]) == arguments[1]:
        cpython.free(KEPT.block)
        KEPT.block = Block(0)
    cpython.hold(STATE.none)
    return STATE.none
