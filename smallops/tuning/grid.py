"""Times an op's typical call against torch's function of the same name."""

from typing import Any

from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning import timing
from smallops.tuning.inputs import typical_sample

TYPICAL_SIZES = (16, 256)  # of the small calls in RL programs, 59% and 89% have at most so many elements
SIZES = (*TYPICAL_SIZES, 4096, 65536)


def race_op(name: str, size: int, rounds: int = 9, turn: float = 0.003) -> dict[str, float]:
    """Return the seconds that a call takes in each library."""
    op = OPS[name]
    functions: dict[str, Any] = {"smallops": FUNCTIONS[name], "torch": op.reference}
    return timing.race_calls(functions, typical_sample(op, size), bool(op.functional), rounds, turn)
