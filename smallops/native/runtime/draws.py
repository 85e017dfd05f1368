"""Draws from torch's own generator what torch would, bit for bit, and leaves it where torch would.

Each *filler* takes the generator, where to write, the count, and a pointer to its parameter, if it has one.
"""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from smallops.compiler.primitives import FloatFunction, like, on_stack
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi.generators import GeneratorImpl, PyGenerator, try_to_lock, unlock
from smallops.native.abi.plan import DECLINED, DONE, Frame
from smallops.native.runtime import box_muller, twister

BLOCK = 16  # from this many on, torch draws normals in blocks of this size, and before that in pairs
_HALF = BLOCK // 2
_BLOCKS_AT_ONCE = 16

Out = Pointer[Any]
Filler = Callable[[GeneratorImpl, Out, int, Pointer[Any]], None]
sqrt, log1p, sin, cos = map(FloatFunction, ("llvm.sqrt", "log1p", "sin", "cos"))


class HalfBlocks(Struct):
    """Room for the first or the second halves of several blocks. Side by side, their loop vectorises."""

    values: Annotated[Pointer[float], Inline(_BLOCKS_AT_ONCE * _HALF)]


def point_at(frame: Frame, target: int, slots: Pointer[int]) -> None:
    """Set a slot's `data` to the address of the object in another slot."""
    frame.slots[target].data = frame.slots[slots[0]].object


@functools.cache
def draw_kernel(fill: Filler) -> Callable[..., int]:
    def draw(source: Object, methods: int, out: Out, count: int, parameter: Pointer[Any]) -> int:
        """Fill `out`. Decline first if `source` is no CPU generator, or another thread is using it."""
        generator = PyGenerator(source).impl
        if generator.methods != methods or try_to_lock(generator.mutex):
            return DECLINED
        fill(generator, out, count, parameter)
        unlock(generator.mutex)
        return DONE

    return draw


def singles(generator: GeneratorImpl, out: Out, count: int, _: object) -> None:
    twister.put_singles(generator, out, count)


def doubles(generator: GeneratorImpl, out: Out, count: int, _: object) -> None:
    for at in range(count):
        out[at] = twister.double(generator)


def exponentials(generator: GeneratorImpl, out: Out, count: int, rate: Pointer[float]) -> None:
    scale = -1 / rate[0]
    for at in range(count):
        out[at] = scale * log1p(-twister.double(generator))


def coins(generator: GeneratorImpl, out: Out, count: int, probability: Pointer[float]) -> None:
    for at in range(count):
        out[at] = twister.double(generator) < probability[0]


def integers(generator: GeneratorImpl, out: Out, count: int, bound: Pointer[int]) -> None:
    for at in range(count):
        out[at] = _below(generator, bound[0])


def permutation(generator: GeneratorImpl, out: Out, count: int, _: object) -> None:
    for at in range(count):
        out[at] = at
    for at in range(count - 1):
        other = at + _below(generator, count - at)
        out[at], out[other] = out[other], out[at]


def _below(generator: GeneratorImpl, bound: int) -> int:
    return int(np.uint32(twister.word(generator)) % np.uint32(bound))  # a 32-bit division is faster


def normals_in_pairs(generator: GeneratorImpl, out: Out, count: int, _: object) -> None:
    for at in range(count):
        generator.has_spare_normal = not generator.has_spare_normal
        if generator.has_spare_normal:
            angle = 2 * math.pi * twister.double(generator)
            radius = sqrt(-2.0 * log1p(-twister.double(generator)))
            generator.spare_normal = radius * sin(angle)
            out[at] = radius * cos(angle) + 0.0
        else:
            out[at] = generator.spare_normal + 0.0


def _normals_in_blocks(uniforms: Filler, transform: Callable[[Any, Any], tuple[Any, Any]]) -> Filler:
    def transform_blocks(out: Out, blocks: int) -> None:
        firsts = like(out, on_stack(HalfBlocks).address)
        seconds = like(out, on_stack(HalfBlocks).address)
        for block in range(blocks):
            for at in range(_HALF):
                firsts[block * _HALF + at] = out[block * BLOCK + at]
                seconds[block * _HALF + at] = out[block * BLOCK + _HALF + at]
        for at in range(blocks * _HALF):
            firsts[at], seconds[at] = transform(firsts[at], seconds[at])
        for block in range(blocks):
            for at in range(_HALF):
                out[block * BLOCK + at] = firsts[block * _HALF + at]
                out[block * BLOCK + _HALF + at] = seconds[block * _HALF + at]

    def normals(generator: GeneratorImpl, out: Out, count: int, parameter: Any) -> None:
        for _ in range(1 + (count % BLOCK != 0)):  # if a few are left over, the last 16 are all drawn again
            uniforms(generator, out, count, parameter)
            for block in range(0, count // BLOCK, _BLOCKS_AT_ONCE):
                transform_blocks(out + block * BLOCK, min(count // BLOCK - block, _BLOCKS_AT_ONCE))
            out += count - BLOCK
            count = BLOCK

    return normals


single_normals = _normals_in_blocks(singles, box_muller.of_singles)
double_normals = _normals_in_blocks(doubles, box_muller.of_doubles)
