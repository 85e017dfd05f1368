"""Measures where each route stops being the fastest. The tuner, asv and the shipped defaults all use this."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import NamedTuple

import torch

from smallops.dispatch.function import OpFunction
from smallops.dispatch.op import Crossovers, Op, Sample
from smallops.dispatch.threshold_file import MAX_KERNEL_WORK, Key
from smallops.native.abi import openmp
from smallops.torch_internals import tree_leaves
from smallops.tuning import timing
from smallops.tuning.inputs import typical_sample

SPLIT = "threads"  # it is timed like a route: the kernels on several threads, where "numba" has them on one
_PINS = {
    "torch": Crossovers(0, 0),
    "numba": Crossovers(MAX_KERNEL_WORK, MAX_KERNEL_WORK, serial=MAX_KERNEL_WORK),
    SPLIT: Crossovers(MAX_KERNEL_WORK, MAX_KERNEL_WORK, serial=0),
    "numpy": Crossovers(0, MAX_KERNEL_WORK),
    "cuda": Crossovers(0, 0, cuda=0),
}
# What a time is divided by. torch wins a tie, since its speed depends less on layout. Threads lose one.
_HANDICAPS = {"torch": 1.03, SPLIT: 0.9}
_LOST = 1.5  # a route that is this much slower at two sizes in a row is timed no further
_LATEST_START = 4096  # elements; up to here, a route that takes no call yet is still tried
_HEAD_START = 20e-6  # seconds forgiven to the NumPy route, whose fixed cost would drop it before it can win


class Effort(NamedTuple):
    """How thoroughly to measure. `rounds` and `turn` are as for `timing.race`."""

    largest: int  # elements
    slowest: float  # no larger size is tried once the fastest route takes this many seconds
    rounds: int
    turn: float
    refinements: int  # how often the gap around a crossover is halved


QUICK = Effort(largest=1 << 18, slowest=0.0005, rounds=3, turn=0.0002, refinements=1)
THOROUGH = Effort(largest=10 << 20, slowest=0.1, rounds=5, turn=0.0005, refinements=3)


class Point(NamedTuple):
    size: int
    work: int  # as the op counts it
    seconds: dict[str, float]  # by route


@dataclass
class Curve:
    """The time of one form of call by each route, as its work grows."""

    op: Op
    dtype: torch.dtype  # the one by which its threshold is looked up
    threads: int
    points: list[Point] = field(default_factory=list)

    def crossovers(self) -> Crossovers:
        """Return the crossovers that lose least over all the points, so that no one noisy point decides."""
        points = sorted(self.points)
        ends = range(len(points) + 1)
        serial = _serial_work([point for point in points if SPLIT in point.seconds])
        kernels = [SPLIT if serial and point.work > serial else "numba" for point in points]

        def total(bounds: tuple[int, int]) -> float:
            routes = (kernels[at] if at < bounds[0] else "numpy" if at < bounds[1] else "torch" for at in ends[:-1])
            return sum(map(_cost, points, routes))

        best = min(((a, b) for a in ends for b in (ends[a:] if self.op.numpy else [a])), key=total)
        numba, numpy = (points[end - 1].work if end else 0 for end in best)

        on_gpu = list(itertools.takewhile(lambda point: _cost(point, "cuda") < _cost(point, "torch"), reversed(points)))
        cuda = max(numpy, points[-len(on_gpu) - 1].work if len(on_gpu) < len(points) else 0) if on_gpu else None
        return Crossovers(numba, numpy, cuda, serial)

    def last_timed(self, route: str) -> Point | None:
        ways = {"numba", SPLIT} if route == "numba" else {route}
        return max((point for point in self.points if ways & point.seconds.keys()), default=None)

    def entries(self) -> dict[Key, int]:
        works = {route: getattr(self.crossovers(), route) for route in self.op.thresholds}
        timed = ((route, work) for route, work in works.items() if work is not None)
        return {Key(self.threads, self.dtype, route, self.op.name): work for route, work in timed}


def _serial_work(points: list[Point]) -> int | None:
    """Return the work beyond which several threads beat one, or None if the points do not show that."""

    def total(end: int) -> float:
        return sum(_cost(point, "numba" if at < end else SPLIT) for at, point in enumerate(points))

    end = min(reversed(range(len(points) + 1)), key=total)
    return points[end - 1].work if 0 < end < len(points) else None


def _cost(point: Point, route: str) -> float:
    return math.log(point.seconds.get(route, math.inf) / _HANDICAPS.get(route, 1))


def pinned(op: Op, route: str) -> OpFunction:
    """Return a copy of an op's function that takes one route wherever it can."""
    return OpFunction(replace(op, pinned=_PINS[route]))


def routes_to_time(op: Op) -> tuple[str, ...]:
    """Return the ways in which an op can run with torch's current thread count, torch's first."""
    can_split = op.uses_threads and torch.get_num_threads() > 1 and openmp.is_usable()
    return "torch", *op.routes, *[SPLIT] * can_split


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def time_routes(functions: dict[str, OpFunction], sample: Sample, effort: Effort) -> dict[str, float]:
    """Race those of the pinned functions that really take their route for this call."""
    taken = {route: each.__smallops__.explain(*sample).route for route, each in functions.items()}
    usable = {route: each for route, each in functions.items() if taken[route] == route.replace(SPLIT, "numba")}
    in_place = any(each.__smallops__.op.functional for each in usable.values())
    return timing.race_calls(usable, sample, in_place, effort.rounds, effort.turn)


def measure(op: Op, make_sample: Callable[[int], Sample], effort: Effort, cuda: bool = False) -> Curve | None:
    """Time a call at growing sizes, with torch's current thread count. Return None if it has no kernel."""
    functions = {route: pinned(op, route) for route in routes_to_time(op) if cuda or route != "cuda"}
    decision = functions["numba"].__smallops__.explain(*make_sample(16))
    if decision.route != "numba" or not (decision.plan and decision.plan.dtype):
        return None
    curve = Curve(op, decision.plan.dtype, torch.get_num_threads())

    def add_point(size: int, routes: Sequence[str]) -> Point:
        sample = make_sample(size)
        seconds = time_routes({route: functions[route] for route in routes}, sample, effort)
        # Explaining runs the kernels, so it is not asked of a route that has been left behind.
        curve.points.append(Point(size, _work(functions[routes[-1]], sample, size), seconds))
        return curve.points[-1]

    losses = dict.fromkeys(functions, 0)
    size = 16
    while (routes := [route for route in losses if losses[route] < 2]) != ["torch"]:
        point = add_point(size, routes)
        fastest = min(point.seconds.values())
        if size >= effort.largest or fastest > effort.slowest or (size > 256 and point.work == curve.points[0].work):
            break
        for route in set(routes) - {"torch", "cuda"}:
            if route == SPLIT and losses["numba"] < 2:  # it may win later, however far behind it is now
                continue
            if route not in point.seconds and size < _LATEST_START:
                continue
            seconds = point.seconds.get(route, math.inf) - (_HEAD_START if route == "numpy" else 0)
            losses[route] = losses[route] + 1 + (seconds > _LOST**2 * fastest) if seconds > _LOST * fastest else 0
        size = min(4 * size, effort.largest)

    for _ in range(effort.refinements):
        found = curve.crossovers()
        for below, above in itertools.pairwise(sorted(curve.points)):
            has_crossover = below.work in astuple(found)
            if has_crossover and above.work > below.work and len(below.seconds) > 1:
                add_point(math.isqrt(below.size * above.size), list(below.seconds))
    return curve


def measure_typical(op: Op, dtype: torch.dtype, effort: Effort, cuda: bool = False) -> Curve | None:
    return measure(op, lambda size: typical_sample(op, size, dtype), effort, cuda)


def _work(function: OpFunction, sample: Sample, size: int) -> int:
    """Return a call's work as its op counts it. A plan for many sizes has none, and then it is the largest numel."""
    tensors = (leaf for leaf in tree_leaves(tuple(sample)) if isinstance(leaf, torch.Tensor))
    plan = function.__smallops__.explain(*sample).plan
    return (plan and plan.work) or max((tensor.numel() for tensor in tensors), default=size)
