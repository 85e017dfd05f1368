"""Has backward passes go by plans."""

from smallops.autograd import gate
from smallops.patching.patches import Patches


def install(patches: Patches) -> None:
    gate.plan_passes(True)
    patches.afterwards(gate.plan_passes, False)
