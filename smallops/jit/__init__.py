"""`kernel` and `vectorize`: users' functions, compiled by Numba and called on tensors' own memory."""

from smallops.jit.decorator import kernel
from smallops.jit.vectorized import vectorize
from smallops.system import trust

__all__ = ["kernel", "vectorize"]

trust.declare(__file__, trust.Trust.SKIPPED)
