"""Every op's typical call. The cases come from the op records, so a new op is covered at once."""

from smallops.dispatch import offload
from smallops.ops import OPS
from smallops.tuning import crossover
from smallops.tuning.grid import SIZES, race_op
from smallops.tuning.inputs import typical_sample

from . import NAMES

ROUTES = ("numba", crossover.SPLIT, "numpy", "torch", "cuda")
EFFORT = crossover.QUICK._replace(rounds=9, turn=0.002)


class Speedup:
    """By the route that the thresholds choose."""

    params = (NAMES, SIZES)
    param_names = ("op", "elements")

    def setup_cache(self):
        return {(name, size): race_op(name, size) for name in NAMES for size in SIZES}

    setup_cache.timeout = 1800

    def track_share_of_torch_time(self, seconds, name, size):
        return seconds[name, size]["smallops"] / seconds[name, size]["torch"]

    track_share_of_torch_time.unit = "1 / speed-up"


class Routes:
    """By each route that the call can take. Without a GPU, `cuda` is skipped, and at one thread `threads` is."""

    params = (NAMES, ROUTES, SIZES)
    param_names = ("op", "route", "elements")

    def setup_cache(self):
        return {(name, size): _time_routes(OPS[name], size) for name in NAMES for size in SIZES}

    setup_cache.timeout = 1800

    def track_time(self, seconds, name, route, size):
        return seconds[name, size].get(route, float("nan"))

    track_time.unit = "seconds"
    track_time.pretty_name = "Each op's time, by route and size"


def _time_routes(op, size):
    routes = [route for route in crossover.routes_to_time(op) if route != "cuda" or offload.available()]
    return crossover.time_routes(
        {route: crossover.pinned(op, route) for route in routes}, typical_sample(op, size), EFFORT
    )
