"""Tells whether the thread flushes denormals to zero, in which case no kernel can match torch's results.

Each of torch's kernels obeys the switch in its own way, which may depend on an element's position in a vector. Even
normal operands are affected, wherever an intermediate is tiny.
"""

import struct

from smallops.compiler.structs import Struct


class Denormal(Struct):
    """A denormal that is read from memory, so that the CPU makes the comparison and not the compiler."""

    denormal: float


SAMPLE = Denormal.singleton()
(SAMPLE.denormal,) = struct.unpack("d", struct.pack("q", 1))  # arithmetic may be flushing already


def flushes_denormals() -> bool:
    """Return whether the thread flushes denormals. Python calls this too."""
    return SAMPLE.denormal == 0.0
