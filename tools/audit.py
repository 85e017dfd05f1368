"""Checks the thresholds in use from 1 to 10 million elements: `python -m tools.audit [OP ...]`.

It reports the calls below 0.9x torch and not within 100 ns of it, and, if tuned, those more than 10% and 100 ns
behind the fastest route. The machine is noisy, so a miss is measured again and its better time counts.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

import smallops
from smallops.dispatch import thresholds
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning import crossover, timing
from smallops.tuning.inputs import typical_sample

# Not the sizes at which the tuner measures.
SIZES = (1, 10, 100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000)
SLACK = 100e-9
_SLOWEST = 0.03  # seconds; the definitions of some routines would take minutes and gigabytes at the larger sizes


class Case(NamedTuple):
    description: str
    seconds: float
    torch: float
    fastest: float


def speed(ours: float, theirs: float) -> float:
    """Return our speed relative to a rival's, or at least 1 if the difference is within the slack."""
    return max(theirs / ours, float(ours - theirs <= SLACK))


def audit(name: str, with_routes: bool) -> Iterator[Case]:
    op, function = OPS[name], FUNCTIONS[name]
    routes = {
        route: crossover.pinned(op, route)
        for route in crossover.routes_to_time(op)[1:]
        if with_routes and route != "cuda"
    }
    for size in SIZES:
        sample = typical_sample(op, size)
        route = smallops.explain(function, *sample.args, **sample.kwargs).route
        rivals = {
            key: each
            for key, each in routes.items()
            if each.__smallops__.explain(*sample).route == key.replace(crossover.SPLIT, "numba")
        }
        rivals["reference"] = op.reference
        seconds = timing.race_calls({"ours": function, **rivals}, sample, bool(op.functional), 3, 0.0005)
        speeds = {key: speed(seconds["ours"], seconds[key]) for key in rivals}
        for key in (key for key in rivals if speeds[key] < 0.91):
            again = timing.race_calls({"ours": function, key: rivals[key]}, sample, bool(op.functional), 15, 0.003)
            speeds[key] = max(speeds[key], speed(again["ours"], again[key]))
        description = f"{name}, {size:,} elements, {torch.get_num_threads()} threads, by {route}"
        yield Case(description, seconds["ours"], torch=speeds["reference"], fastest=min(speeds.values()))
        routes = {key: each for key, each in routes.items() if seconds.get(key, 0) < 2 * seconds["ours"] + 50e-6}
        if route == "torch" and seconds["ours"] > 1e-4 and not (rivals.keys() & routes.keys()):
            return  # from here on the call is torch's, and every other route is far behind
        if seconds["reference"] > _SLOWEST:
            return


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # torch's, about the variance of one element
    tuned = bool(thresholds.chosen())  # the defaults promise only to keep up with torch
    cases = []
    for threads in (1, 2):
        with crossover.torch_threads(threads):
            cases += [case for name in sys.argv[1:] or OPS for case in audit(name, tuned)]
    for rival, least in (("torch", 0.9), ("fastest", 1 / 1.1))[: 1 + tuned]:
        ranked = sorted(cases, key=lambda case: getattr(case, rival))
        misses = sum(getattr(case, rival) < least for case in cases)
        print(f"Against {rival}: {misses} of {len(cases)} cases are below {least:.2f}x. The lowest:")
        for case in ranked[: min(max(misses, 3), 40)]:
            print(f"  {getattr(case, rival):.2f}x  {case.description}: {case.seconds * 1e6:,.2f} us")
