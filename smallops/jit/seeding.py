"""Python's part in making a kernel's draws follow torch's seed. `native.runtime.jit.seeds` has the rule."""

import contextlib
import functools
import importlib
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from smallops.dispatch.function import unseen_by_dynamo
from smallops.native import startup
from smallops.native.abi import raw
from smallops.native.abi.generators import STATE_WORDS
from smallops.native.abi.jit import GENERATOR_COUNT, SEEDING, NumbaGenerator
from smallops.native.abi.search import expect
from smallops.native.runtime.jit import seeds
from smallops.ops import stream

Undo = Callable[[], object]  # it must run no Python code, since a replay's journal calls it


@functools.cache
def connect() -> None:
    """Find Numba's generators, and begin to count torch's seeds."""
    helpers = importlib.import_module("numba._helperlib")

    for index, name in enumerate(("get_np_random_state", "get_py_random_state")):
        SEEDING.getters[index] = helpers.c_helpers[name]
    generator = _generator(0)
    found = generator.index, generator.words.read(STATE_WORDS)
    expect(generator.origin and found == helpers.rnd_get_state(generator.address), "Numba's generator")
    if stream.is_native(stream.DOUBLES, torch.float64) and stream.can_rewind(torch.default_generator):
        SEEDING.source = id(torch.default_generator)
        SEEDING.draw_key = startup.load(seeds.draw_key)
    # A second seed of the same number leaves no trace in torch. This is called for each, whatever the devices.
    torch.mps.manual_seed = _counting(torch.mps.manual_seed)


def _counting(original: Callable[[int], None]) -> Any:
    @functools.wraps(original)
    @unseen_by_dynamo
    def counted(seed: int) -> None:
        keyed_generators()  # so that a seed which other compiled code has just set counts as the older
        SEEDING.torch_seeds += 1
        original(seed)

    return counted


def keyed_generators() -> int:
    """Return the mask of this thread's generators that follow torch's seed."""
    return _routine(seeds.keyed, 1)((1 << GENERATOR_COUNT) - 1)


@functools.cache
def keyed_generators_for_guards() -> Callable[[], int]:
    """Return the same function as a builtin, so that a replay runs no Python for it."""
    return startup.builtin(seeds.keyed_generators, None)


def draw_key() -> torch.Tensor:
    return torch.rand((), dtype=torch.float64, device="cpu")


@contextlib.contextmanager
def keyed(generators: int, key: float) -> Iterator[None]:
    """Give some of Numba's generators the state for a key, for a block."""
    saved = raw.new_block(seeds.Saved.nbytes)
    [bits] = struct.unpack("Q", struct.pack("d", key))
    _routine(seeds.enter, 3)(raw.address_of(saved), generators, bits)
    try:
        yield
    finally:
        _routine(seeds.leave, 2)(raw.address_of(saved), generators)


def savers_of_numbas(generators: int) -> list[Callable[[], Undo]]:
    """Return for each of some of Numba's generators a function that saves its state in this thread."""
    return [functools.partial(_save_numbas, index) for index in range(GENERATOR_COUNT) if generators >> index & 1]


def _save_numbas(index: int) -> Undo:
    memory = raw.bytes_class(NumbaGenerator.nbytes).from_address(_generator(index).address)
    return functools.partial(setattr, memory, "raw", memory.raw)


def _generator(index: int) -> NumbaGenerator:
    return NumbaGenerator(raw.routine_at(SEEDING.getters[index], 0)())


@functools.cache
def _routine(function: Callable[..., int], parameter_count: int) -> Callable[..., int]:
    return raw.routine_at(startup.load(function), parameter_count)
