"""Takes words and uniform numbers from torch's Mersenne Twister. The caller holds its mutex."""

from typing import Any

import numpy as np

from smallops.compiler.primitives import out_of_line
from smallops.compiler.structs import Pointer
from smallops.native.abi.generators import STATE_WORDS, GeneratorImpl

_SHIFT = 397
_TWIST = 0x9908B0DF


def word(generator: GeneratorImpl) -> int:
    if generator.left == 1:
        _twist(generator)
    generator.left -= 1
    generator.next += 1
    return _tempered(generator.state[generator.next - 1])


def double(generator: GeneratorImpl) -> float:
    high = word(generator) & 0x1FFFFF
    return (high << 32 | word(generator)) * 2.0**-53


def put_singles(generator: GeneratorImpl, out: Pointer[Any], count: int) -> None:
    """Write uniform numbers of 24 bits, as many at a time as the state has words."""
    while count:
        if generator.left == 1:
            _twist(generator)
        words = generator.state + generator.next
        taken = min(count, generator.left - 1)
        for at in range(taken):
            out[at] = np.float32(np.int32(_tempered(words[at]) & 0xFFFFFF)) * np.float32(2.0**-24)
        generator.next += taken
        generator.left -= taken
        out += taken
        count -= taken


def _tempered(bits: int) -> int:
    bits ^= bits >> 11
    bits ^= bits << 7 & 0x9D2C5680
    bits ^= bits << 15 & 0xEFC60000
    return bits ^ bits >> 18


@out_of_line
def _twist(generator: GeneratorImpl) -> None:
    state = generator.state
    generator.left = STATE_WORDS + 1
    generator.next = 0
    for at in range(STATE_WORDS - _SHIFT):
        state[at] = state[at + _SHIFT] ^ _mixed(state[at], state[at + 1])
    for at in range(STATE_WORDS - _SHIFT, STATE_WORDS - 1):
        state[at] = state[at + _SHIFT - STATE_WORDS] ^ _mixed(state[at], state[at + 1])
    state[STATE_WORDS - 1] = state[_SHIFT - 1] ^ _mixed(state[STATE_WORDS - 1], state[0])


def _mixed(upper: int, lower: int) -> int:
    return (upper & 0x80000000 | lower & 0x7FFFFFFF) >> 1 ^ _TWIST & -(lower & 1)
