"""`kernel`: a function of scalar loops, compiled by Numba and called on tensors' own memory."""

import sys

from smallops.jit.decorator import Kernel, kernel
from smallops.system import trust

__all__ = ["Kernel", "kernel"]

trust.declare(__file__, trust.Trust.SKIPPED)

sys.modules["smallops.fusion.kernel"] = sys.modules[__name__]  # the name in pickles from 0.1.0
