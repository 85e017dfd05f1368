"""Whether the thread flushes denormals to zero. Then no kernel can stand in for torch's.

Each of torch's obeys the switch in a way of its own, which may depend on an element's place in a vector. Even normal
operands are affected, wherever an intermediate is tiny.
"""

import struct

from smallops.compiler.structs import Struct


class Denormal(Struct):
    """It lies in memory, so that the comparison is made by the CPU and not by the compiler."""

    denormal: float


SAMPLE = Denormal.singleton()
(SAMPLE.denormal,) = struct.unpack("d", struct.pack("q", 1))  # arithmetic may be flushing already


def flushes_denormals() -> bool:
    """Python asks this too."""
    return SAMPLE.denormal == 0.0
