"""`kernel`: a function of scalar loops, compiled by Numba and called on tensors' own memory."""

import sys

from smallops.jit.decorator import Kernel, kernel

__all__ = ["Kernel", "kernel"]

sys.modules["smallops.fusion.kernel"] = sys.modules[__name__]  # the name in pickles from 0.1.0
