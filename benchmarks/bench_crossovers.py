"""Where each route, and one thread, stops being the fastest. `smallops tune --from-asv` reads these results."""

from smallops.dispatch.values import dtype_name
from smallops.ops import OPS
from smallops.tuning import asv_results, crossover

from . import NAMES

THREADS = (1, 2)
EFFORT = crossover.QUICK._replace(largest=1 << 22, slowest=0.01, rounds=7, refinements=3)


def _case(op, route):
    return f"{op.name} {dtype_name(op.dtypes[0])} {route}"


class Crossovers:
    params = ([_case(OPS[name], route) for name in NAMES for route in OPS[name].thresholds if route != "cuda"], THREADS)
    param_names = ("case", "threads")

    def setup_cache(self):
        works = {}
        for threads in THREADS:
            for op in map(OPS.get, NAMES):
                with crossover.torch_threads(threads):
                    curve = crossover.measure_typical(op, op.dtypes[0], EFFORT)
                if curve and curve.dtype == op.dtypes[0]:
                    works |= {(_case(op, key.route), threads): work for key, work in curve.entries().items()}
        return works

    setup_cache.timeout = 3600

    def track_crossover(self, works, case, threads):
        """The most work for which a route is the quickest: elements, or multiply-adds for a product."""
        return works.get((case, threads), float("nan"))

    track_crossover.unit = "elements or multiply-adds"
    track_crossover.pretty_name = "Crossovers: the most work that each route wins"

    def track_inverse_crossover(self, works, case, threads):
        """The same, for asv to find regressions, which must be rises."""
        return asv_results.to_tracked(works[case, threads]) if (case, threads) in works else float("nan")

    track_inverse_crossover.unit = "1e6 / crossover"
    track_inverse_crossover.pretty_name = "Crossovers, inverted to find regressions"
