"""Draws from torch's own generator what torch would, bit for bit, and leaves it where torch would."""

import math

import numpy as np

from smallops.compiler.primitives import FloatFunction, out_of_line
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi.generators import STATE_WORDS, GeneratorImpl, PyGenerator, try_to_lock, unlock
from smallops.native.abi.plan import DECLINED, DONE, Frame

SINGLES, DOUBLES, NORMALS, INTEGERS, PERMUTATION = range(5)  # the first two are uniform from 0 to 1
MAX_NORMALS = 15  # torch draws more than these with vector approximations of its own

SHIFT = 397  # these two are the Mersenne Twister's constants
TWIST = 0x9908B0DF
sqrt, log1p, sin, cos = map(FloatFunction, ("llvm.sqrt", "log1p", "sin", "cos"))


def point_at(frame: Frame, target: int, slots: Pointer[int]) -> None:
    """Set a slot's `data` to the address of the object in another slot."""
    frame.slots[target].data = frame.slots[slots[0]].object


def draw(source: Object, methods: int, kind: int, out: Pointer[float], count: int, bound: int) -> int:
    """Draw `count` values into `out`. Decline first if `source` is no CPU generator, or another thread is using it."""
    generator = PyGenerator(source).impl
    if generator.methods != methods or try_to_lock(generator.mutex):
        return DECLINED
    if kind == SINGLES:
        for at in range(count):
            out[at] = (_word(generator) & 0xFFFFFF) * 2.0**-24
    elif kind == INTEGERS:
        for at in range(count):
            out[at] = _below(generator, bound)
    elif kind == PERMUTATION:
        for at in range(count):
            out[at] = at
        for at in range(count - 1):
            other = at + _below(generator, count - at)
            out[at], out[other] = out[other], out[at]
    else:
        for at in range(count):
            out[at] = _double(generator) if kind == DOUBLES else _normal(generator)
    unlock(generator.mutex)
    return DONE


def _below(generator: GeneratorImpl, bound: int) -> int:
    return int(np.uint32(_word(generator)) % np.uint32(bound))  # a 32-bit division is faster


def _normal(generator: GeneratorImpl) -> float:
    generator.has_spare_normal = not generator.has_spare_normal
    if not generator.has_spare_normal:
        return generator.spare_normal + 0.0
    angle = 2 * math.pi * _double(generator)
    radius = sqrt(-2.0 * log1p(-_double(generator)))
    generator.spare_normal = radius * sin(angle)
    return radius * cos(angle) + 0.0


def _double(generator: GeneratorImpl) -> float:
    high = _word(generator) & 0x1FFFFF
    return (high << 32 | _word(generator)) * 2.0**-53


def _word(generator: GeneratorImpl) -> int:
    generator.left -= 1
    if generator.left == 0:
        _twist(generator)
    word = generator.state[generator.next]
    generator.next += 1
    word ^= word >> 11
    word ^= word << 7 & 0x9D2C5680
    word ^= word << 15 & 0xEFC60000
    return word ^ word >> 18


@out_of_line
def _twist(generator: GeneratorImpl) -> None:
    state = generator.state
    generator.left = STATE_WORDS
    generator.next = 0
    for at in range(STATE_WORDS - SHIFT):
        state[at] = state[at + SHIFT] ^ _mixed(state[at], state[at + 1])
    for at in range(STATE_WORDS - SHIFT, STATE_WORDS - 1):
        state[at] = state[at + SHIFT - STATE_WORDS] ^ _mixed(state[at], state[at + 1])
    state[STATE_WORDS - 1] = state[SHIFT - 1] ^ _mixed(state[STATE_WORDS - 1], state[0])


def _mixed(upper: int, lower: int) -> int:
    return (upper & 0x80000000 | lower & 0x7FFFFFFF) >> 1 ^ TWIST & -(lower & 1)
