"""`kernel`: a function of scalar loops, compiled by Numba and called on tensors' own memory."""

from smallops.jit.decorator import kernel
from smallops.system import trust

__all__ = ["kernel"]

trust.declare(__file__, trust.Trust.SKIPPED)
