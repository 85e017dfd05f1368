"""Every op's typical call. The cases come from the op records, so a new op is covered at once."""

from smallops.ops import OPS
from smallops.tuning.grid import SIZES, race_op


class Ops:
    params = (sorted(OPS), SIZES)
    param_names = ("op", "elements")

    def setup_cache(self):
        """Time everything in one process, each op taking turns with its twin."""
        return {(name, size): race_op(name, size) for name in OPS for size in SIZES}

    setup_cache.timeout = 1800

    def track_time(self, seconds, name, size):
        return seconds[name, size]["smallops"] * 1e9

    track_time.unit = "ns"

    def track_share_of_torch_time(self, seconds, name, size):
        """The inverse of the speed-up, since asv takes a rise for a regression."""
        return seconds[name, size]["smallops"] / seconds[name, size]["torch"]

    track_share_of_torch_time.unit = "of torch's time"
