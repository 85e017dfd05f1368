"""Bounded searches of raw memory, with which the probe finds fields."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable

import torch

from smallops.compiler.structs import WORD
from smallops.native.abi import raw


class ProbeError(Exception):
    """CPython or torch is not laid out as native code expects."""


def expect(condition: object, subject: str) -> None:
    if not condition:
        raise ProbeError(f"{subject} did not verify")


def word_at(address: int) -> int:
    return raw.Word.from_address(address).value


def uint32_at(address: int) -> int:
    return ctypes.c_uint32.from_address(address).value


def byte_at(address: int) -> int:
    return ctypes.c_uint8.from_address(address).value


def is_readable(address: int) -> bool:
    """Return whether a few words can be read at an address. A system call tries it, since that cannot crash."""
    reader, writer = os.pipe()
    try:
        return address > 0 and os.write(writer, raw.words_at(address, 3)) == 3 * WORD
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def python_symbol(name: str) -> int:
    """Return the address of something that the interpreter, or a library which it links to, exports."""
    is_in_c_library = sys.platform == "win32" and not hasattr(ctypes.pythonapi, name)  # a lookup there goes no further
    library = ctypes.CDLL("ucrtbase") if is_in_c_library else ctypes.pythonapi
    expect(hasattr(library, name), name)
    return raw.address_of_routine(library[name])


def first(subject: str, offsets: Iterable[int], matches: Callable[[int], object]) -> int:
    """Return the first offset that matches. Nothing beyond it is read."""
    for offset in offsets:
        if matches(offset):
            return offset
    raise ProbeError(f"{subject} was not found")


def offset_of(subject: str, value: int, base: int, limit: int) -> int:
    """Return the offset of a word with the given value, within the `limit` bytes from `base`."""
    return first(subject, range(0, limit, WORD), lambda offset: word_at(base + offset) == value)


def offset_set_by(subject: str, change: Callable[[], object], base: int, offsets: Iterable[int]) -> int:
    """Return the offset of a word that is null until `change` is called."""
    null = [offset for offset in offsets if word_at(base + offset) == 0]
    _kept_alive = change()
    return first(subject, null, lambda offset: word_at(base + offset))


def zeros(*shape: int, dtype: torch.dtype = torch.float32, requires_grad: bool = False) -> torch.Tensor:
    """Make a tensor to search, whatever the program's default dtype and tensor type."""
    return torch.zeros(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)
