"""The journal's entries for draws: a copy of a generator, to which it is rewound unless another thread has drawn."""

from typing import Annotated, Any

from smallops.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.generators import (
    MAX_STREAM_WORDS,
    STATE_WORDS,
    GeneratorImpl,
    PyGenerator,
    try_to_lock,
    unlock,
)
from smallops.native.abi.plan import DECLINED, STALE, Frame
from smallops.native.runtime import journal


class Mark(Struct):
    entry: Annotated[Pointer[int], Inline(journal.Entry.nbytes // WORD)]
    generator: GeneratorImpl
    single_thread_flag: Object  # the plan's `journal.Flag`
    is_shared: int  # whether another thread has drawn since
    is_drawing: int  # whether one of the plan's nodes is drawing; it may fail half way
    left: int  # these two say where the plan's latest draw left the generator
    position: int
    stream: Annotated[Pointer[int], Inline(MAX_STREAM_WORDS)]


class DrawLength(Struct):
    """How many words a node takes from a generator, modulo the size of its state."""

    is_known: int
    words: int


def mark(frame: Frame, memory: Pointer[Any], undo: int, source: Object, single_thread_flag: Object) -> None:
    if frame.settled:
        return
    entry = Mark(memory.address)
    generator = PyGenerator(source).impl
    entry.generator = generator
    entry.single_thread_flag = single_thread_flag
    entry.is_shared = try_to_lock(generator.mutex)
    if not entry.is_shared:
        _copy_stream(entry.stream, generator.stream, generator)
        _note_position(entry)
        unlock(generator.mutex)
    entry.is_drawing = 1
    journal.add(frame, entry.address, undo)


def before_draw(frame: Frame, memory: Pointer[Any]) -> None:
    if not frame.settled:
        entry = Mark(memory.address)
        entry.is_shared |= _has_moved(entry)
        entry.is_drawing = 1


def after_draw(frame: Frame, memory: Pointer[Any], draw_length: Object, offset: int) -> None:
    """Note where a node has left the generator.

    Other threads may draw while torch does. That shows if the node always takes the same number of words, which its
    `DrawLength` then holds.
    """
    if frame.settled:
        return
    entry = Mark(memory.address)
    if draw_length and not entry.is_shared:
        usual = DrawLength(cpython.bytes_in(draw_length) + offset)
        words = entry.left - entry.generator.left + STATE_WORDS
        words %= STATE_WORDS
        if not usual.is_known or not journal.has_other_threads():
            usual.is_known = 1
            usual.words = words
        entry.is_shared = words != usual.words
    _note_position(entry)
    entry.is_drawing = 0


def rewind(frame: Frame, entry: Mark, status: int) -> int:
    """Put a generator back to its mark, unless another thread has drawn from it.

    In that case a stale plan declines instead, and its later calls run as written while there are other threads.
    Otherwise it would keep throwing away just the draws that lead to another branch, which would bias them.
    """
    generator = entry.generator
    if not entry.is_shared and not try_to_lock(generator.mutex):
        is_ours = not _has_moved(entry) or (entry.is_drawing != 0 and not journal.has_other_threads())
        if is_ours:
            _copy_stream(generator.stream, entry.stream, generator)
        unlock(generator.mutex)
        if is_ours:
            return status
    if status != STALE:
        return status
    journal.flag_of(entry.single_thread_flag).is_set = True
    return DECLINED


def _copy_stream(target: Pointer[int], source: Pointer[int], generator: GeneratorImpl) -> None:
    for at in range((generator.stream_end.address - generator.stream.address) // WORD):
        target[at] = source[at]


def _note_position(entry: Mark) -> None:
    entry.left = entry.generator.left
    entry.position = _position(entry.generator)


def _has_moved(entry: Mark) -> bool:
    return entry.left != entry.generator.left or entry.position != _position(entry.generator)


def _position(generator: GeneratorImpl) -> int:
    """Return a number that changes with each new block of words, each seed, and each use of the spare normal."""
    return 2 * generator.state[0] + generator.has_spare_normal
