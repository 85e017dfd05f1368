"""torch's small operations without torch's overhead.

>>> smallops.mul(torch.tensor([1.0, 2.0]), 2)
tensor([2., 4.])

Each op takes the arguments of torch's function of its name and returns the same tensor. Tiny work that needs no
gradient runs as native code; everything else goes to torch. `explain` and `profile` tell which.
"""

from smallops import functional, linalg, optim, rl, thresholds
from smallops.dispatch.diagnostics import explain, profile
from smallops.fusion.decorator import fuse
from smallops.jit import kernel
from smallops.ops.functions import namespace as _namespace
from smallops.patching.switch import accelerate

__version__ = "0.1.0"
__all__ = [
    "accelerate",
    "explain",
    "functional",
    "fuse",
    "kernel",
    "linalg",
    "optim",
    "profile",
    "rl",
    "thresholds",
    *_namespace(""),
]

globals().update(_namespace(""))
