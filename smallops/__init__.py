"""torch's small operations without torch's overhead.

>>> smallops.mul(torch.tensor([1.0, 2.0]), 2)
tensor([2., 4.])

Each op takes the arguments of torch's function of its name and returns the same tensor. Tiny work that needs no
gradient runs as native code; everything else goes to torch. `explain` and `profile` tell which.
"""

import os as _os
import sys as _sys

__version__ = "0.2.0"


def _is_smallops_run() -> bool:
    """Return whether this process is `smallops run`, which only starts another and so need not import torch."""
    command = _sys.orig_argv[-len(_sys.argv) :]
    return command[1:2] == ["run"] and _os.path.basename(command[0]) in ("smallops", "smallops.exe")


if not _is_smallops_run():
    from smallops import _api  # noqa: F401
