"""Every op's typical call. The cases come from the op records, so a new op is covered at once."""

from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning import timing
from smallops.tuning.inputs import typical_sample

SIZES = (5, 256, 4096)


class Ops:
    params = (sorted(OPS), SIZES)
    param_names = ("op", "elements")

    def setup_cache(self):
        """Time everything in one process, each op taking turns with its twin."""
        return {(name, size): _race(name, size) for name in OPS for size in SIZES}

    setup_cache.timeout = 1800

    def track_time(self, seconds, name, size):
        return seconds[name, size]["smallops"] * 1e9

    track_time.unit = "ns"

    def track_share_of_torch_time(self, seconds, name, size):
        """The inverse of the speed-up, since asv takes a rise for a regression."""
        return seconds[name, size]["smallops"] / seconds[name, size]["torch"]

    track_share_of_torch_time.unit = "of torch's time"


def _race(name, size):
    functions = {"smallops": FUNCTIONS[name], "torch": OPS[name].twin}
    runners = {
        library: timing.call(function, typical_sample(OPS[name], size)) for library, function in functions.items()
    }
    return timing.race(runners, rounds=9, turn=0.003)
