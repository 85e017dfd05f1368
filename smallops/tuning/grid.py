"""Every op's typical call against its torch twin."""

from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning import timing
from smallops.tuning.inputs import typical_sample

TYPICAL_SIZES = (16, 256)  # of the small calls in RL programs, 59% and 89% have at most so many elements
SIZES = (*TYPICAL_SIZES, 4096, 65536)


def race_op(name: str, size: int, rounds: int = 9, turn: float = 0.003) -> dict[str, float]:
    """Return the seconds that a call takes in each library. Each has its own copy of the arguments."""
    op = OPS[name]
    functions = {"smallops": FUNCTIONS[name], "torch": op.twin}
    runners = {library: timing.call(function, typical_sample(op, size)) for library, function in functions.items()}
    return timing.race(runners, rounds, turn)
