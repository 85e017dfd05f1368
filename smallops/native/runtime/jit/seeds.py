"""Makes a kernel's draws follow torch's seed.

A call that draws takes one number from torch's generator, its *key*. For the length of the call, Numba's generators
get a state that follows from the key. One that the program has seeded itself since `torch.manual_seed` is left alone.
"""

from typing import Annotated

from smallops.compiler.primitives import call_address, copy_bytes, like, out_of_line, to_bits
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.generators import STATE_WORDS, PyGenerator, try_to_lock, unlock
from smallops.native.abi.jit import GENERATOR_COUNT, SEEDING, NumbaGenerator
from smallops.native.abi.plan import Words
from smallops.native.runtime import twister

NO_KEY = -1

# A generator's `origin`. The last grows by one with each of torch's seeds, which so outdates the program's own.
_SET_BY_NUMBA, _KEYED, _SEEDED = 1, 2, 3

_TWISTER_MULTIPLIER = 1812433253
_GAMMA, _FIRST_FACTOR, _SECOND_FACTOR = (
    each - (1 << 64) for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class Saved(Struct):
    """Numba's generators as they were before a call."""

    states: Annotated[Pointer[NumbaGenerator], Inline(GENERATOR_COUNT)]


def draw_key(source: Object) -> int:
    """Return the bits of a float64 from one of torch's generators, as `torch.rand` would draw it, or `NO_KEY`."""
    generator = PyGenerator(source).impl
    if try_to_lock(generator.mutex):
        return NO_KEY
    key = to_bits(twister.double(generator))
    unlock(generator.mutex)
    return key


def keyed(generators: int) -> int:
    """Return the mask of those among some generators that follow torch's seed."""
    for index in range(GENERATOR_COUNT):
        if generators >> index & 1 and _is_seeded(_generator(index)):
            generators ^= 1 << index
    return generators


def keyed_generators(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """Return `keyed` of all the generators. This is a builtin for Python."""
    return cpython.new_int(keyed((1 << GENERATOR_COUNT) - 1))


@out_of_line
def enter(saved: Saved, generators: int, key: int) -> int:
    """Begin a call, given the bits of its key."""
    for index in range(GENERATOR_COUNT):
        if generators >> index & 1 and not _is_seeded(_generator(index)):
            generator = _generator(index)
            copy_bytes(generator, saved.states[index])
            _fill(generator, _scrambled(key) + index * STATE_WORDS * _GAMMA)
    return 0


@out_of_line
def leave(saved: Saved, generators: int) -> int:
    """End a call. Other code finds the generators as they were, unless the kernel has seeded them."""
    for index in range(GENERATOR_COUNT):
        if generators >> index & 1:
            generator = _generator(index)
            if generator.origin == _KEYED:
                copy_bytes(saved.states[index], generator)
            elif generator.origin == _SET_BY_NUMBA:
                generator.origin = _SEEDED + SEEDING.torch_seeds
    return 0


def _generator(index: int) -> NumbaGenerator:
    return NumbaGenerator(call_address(SEEDING.getters[index]))


def _is_seeded(generator: NumbaGenerator) -> bool:
    """Return whether the program has seeded a generator: in a kernel, or just now in other compiled code."""
    first = generator.words[0]
    follows_first = generator.words[1] == (_TWISTER_MULTIPLIER * (first ^ first >> 30) + 1) & 0xFFFF_FFFF
    if generator.origin == _SET_BY_NUMBA and generator.index == STATE_WORDS and follows_first:
        generator.origin = _SEEDED + SEEDING.torch_seeds
    return generator.origin == _SEEDED + SEEDING.torch_seeds


def _fill(generator: NumbaGenerator, start: int) -> None:
    """Fill a state by SplitMix64, which vectorises. The twister's own way of seeding takes twenty times as long."""
    pairs = like(Words(0).items, generator.words.address)
    for at in range(STATE_WORDS // 2):
        pairs[at] = _scrambled(start + at * _GAMMA)
    generator.index = generator.has_spare_normal = 0
    generator.origin = _KEYED


def _scrambled(bits: int) -> int:
    bits = (bits ^ _shifted(bits, 30)) * _FIRST_FACTOR
    bits = (bits ^ _shifted(bits, 27)) * _SECOND_FACTOR
    return bits ^ _shifted(bits, 31)


def _shifted(bits: int, count: int) -> int:
    """Shift right, bringing in zeros."""
    return bits >> count & (1 << 64 - count) - 1
