"""torch's CPU generator, which is a Mersenne Twister behind a mutex, and the search for its fields."""

import ctypes
import platform
import struct
import sys
from typing import Annotated, Any, NamedTuple, cast

import torch

from smallops.compiler import code_cache
from smallops.compiler.primitives import external
from smallops.compiler.structs import WORD, Inline, Int32, Pointer, Struct, UInt32, round_up
from smallops.native.abi import raw
from smallops.native.abi.search import byte_at, expect, offset_of, word_at

STATE_WORDS = 624
MAX_STREAM_WORDS = STATE_WORDS // 2 + 8  # 64-bit words, from `GeneratorImpl.stream` to `stream_end`


class _Mutex(NamedTuple):
    """A platform's `std::mutex`: its size, and its library's functions."""

    nbytes: int
    zeros: slice  # the bytes that are zero while it is unlocked
    library: str | None
    try_to_lock: str
    unlock: str


_MUTEXES = {
    ("linux", "x86_64"): _Mutex(40, slice(40), None, "pthread_mutex_trylock", "pthread_mutex_unlock"),
    ("linux", "aarch64"): _Mutex(48, slice(48), None, "pthread_mutex_trylock", "pthread_mutex_unlock"),
    ("win32", "AMD64"): _Mutex(80, slice(16, 24), "msvcp140", "_Mtx_trylock", "_Mtx_unlock"),
}


class GeneratorImpl(Struct):
    methods: int  # its virtual table, which tells it from a GPU's
    mutex: Annotated[Pointer[int], Inline(1)]
    left: Int32  # one more than the words that are unused
    next: UInt32
    state: Annotated[Pointer[UInt32], Inline(STATE_WORDS)]
    spare_normal: float  # they are drawn in pairs
    has_spare_normal: bool
    stream: Annotated[Pointer[int], Inline(1)]  # all that a draw or a seed changes lies before `stream_end`
    stream_end: Annotated[Pointer[int], Inline(1)]


class PyGenerator(Struct):
    impl: GeneratorImpl


try_to_lock = external("try_to_lock_mutex", Int32)  # returns zero on success
unlock = external("unlock_mutex")


def probe() -> int:
    """Find the offsets, and return the CPU generator's virtual table. The draws themselves must then be verified."""
    expect((sys.platform, platform.machine()) in _MUTEXES, "the generator's mutex")
    kind = _MUTEXES[sys.platform, platform.machine()]
    generator = torch.Generator()
    seed = 0x1234_5678_9ABC
    impl = cast(Any, generator.manual_seed(seed))._cdata
    mutex = 2 * WORD  # after the virtual table and the reference counts
    PyGenerator.place(impl=offset_of("a generator's state", impl, id(generator), torch.Generator.__basicsize__))
    device = mutex + kind.nbytes
    is_unlocked = not any(raw.read_bytes(impl + mutex, kind.nbytes)[kind.zeros])
    expect(is_unlocked, "the generator's mutex")
    expect(word_at(impl + device + WORD) == torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr(), "its keys")
    engine = device + 3 * WORD
    expect(word_at(impl + engine) == seed, "the generator's seed")
    state = engine + WORD + 12
    spare = round_up(state + 4 * STATE_WORDS, WORD) + WORD  # after the spare normal of float32
    fields = {"left": engine + WORD, "next": state - 4, "state": state, "spare_normal": spare}
    fields |= {"stream": engine, "stream_end": spare + 2 * WORD}
    GeneratorImpl.place(methods=0, mutex=mutex, has_spare_normal=spare + WORD, **fields)
    expect(GeneratorImpl(impl).state[0] == seed & 0xFFFFFFFF and not byte_at(impl + spare + WORD), "its state")

    first = torch.empty(1, dtype=torch.float64, device="cpu").normal_(generator=generator)
    kept = word_at(impl + spare), byte_at(impl + spare + WORD)
    [bits] = struct.unpack("q", first.normal_(generator=generator).numpy().tobytes())
    expect(kept == (bits, 1), "the generator's spare normal")
    for function, symbol in ((try_to_lock, kind.try_to_lock), (unlock, kind.unlock)):
        code_cache.provide(function.name, raw.address_of_routine(ctypes.CDLL(kind.library)[symbol]))
    return word_at(impl)
