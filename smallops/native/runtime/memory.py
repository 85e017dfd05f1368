"""Views of the memory at any address, as a word or as bytes."""

from typing import Annotated

from smallops.compiler.structs import Inline, Pointer, Struct, UInt8


class Word(Struct):
    value: int


class Bytes(Struct):
    items: Annotated[Pointer[UInt8], Inline(1)]


def copy_run(target: Pointer[UInt8], source: Pointer[UInt8], size: int) -> None:
    for at in range(size):
        target[at] = source[at]
