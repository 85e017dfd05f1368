"""Measures the shipped thresholds: `python -m tools.measure_defaults [OP ...]`, on a quiet machine.

They are conservative: the lowest crossover among an op's samples and a strided call, less a margin. The kernels
are held to one thread. Where they can use torch's, they take the thresholds of one thread at every count.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from smallops.dispatch import machine, threshold_file, thresholds
from smallops.dispatch.op import Op, Sample
from smallops.dispatch.threshold_file import Key
from smallops.ops import OPS
from smallops.ops.routine import Routine
from smallops.tuning import crossover
from smallops.tuning.inputs import Maker, strided

MARGIN = 0.75
MOST_ON_ONE_THREAD = 1 << 28  # multiply-adds, for float products that are still ahead at `MOST_TIMED`
MOST_TIMED = 1 << 25
# With more threads a lone product tells little, since torch's overhead and its threads' waking count in a whole step.
# These are from `python -m benchmarks threads`, and hold where the kernels cannot use torch's threads.
MOST_BY_THREADS = {2: 1 << 24, thresholds.MANY_THREADS: 1 << 20}
WAKING = 2e-6  # the seconds that torch is taken to need to start and join its threads


def effort_for(op: Op) -> crossover.Effort:
    """Stop where torch starts to use threads in earnest, except for ops that threads do not help."""
    if op.name.startswith("empty"):
        return crossover.QUICK._replace(largest=1 << 24)
    if op.numpy or isinstance(op, Routine) or op.name == "lstm":
        return crossover.QUICK._replace(largest=1 << 20, slowest=0.01)
    if torch.get_num_threads() > 1:
        return crossover.QUICK._replace(largest=1 << 16)
    return crossover.QUICK._replace(largest=1 << 17, slowest=0.002 if op.offloads else 0.0005)


def forms(op: Op, dtype: torch.dtype) -> list[Callable[[int], Sample]]:
    def nth(place: int) -> Callable[[int], Sample]:
        return lambda size: op.samples(Maker(size, dtype))[place]

    return [*map(nth, range(len(op.samples(Maker(16, dtype))))), lambda size: strided(nth(0)(size))]


def measure(op: Op) -> dict[Key, int]:
    overtaken: dict[Key, list[float]] = {}
    still_ahead: dict[Key, list[float]] = {}  # at the largest size tried, which only bounds the crossover
    floors: dict[Key, float] = {}
    for form in (form for dtype in op.dtypes for form in forms(op, dtype)):
        if curve := crossover.measure(replace(op, uses_threads=False), form, effort_for(op)):
            if curve.threads == 1:  # that of the typical form, which comes first
                floors = floors_of(curve) | floors
            for key, work in curve.entries().items():
                last = curve.last_timed(key.route)
                by_torch = key.route == "numpy" or curve.crossovers().numpy == work
                if last and work < last.work:
                    overtaken.setdefault(key, []).append(work * (MARGIN if by_torch else 1))
                elif last and last.work > min(curve.points).work:
                    still_ahead.setdefault(key, []).append(work)
    # With nothing overtaken, the typical form's bound holds; for NumPy, that of the form that can use it most.
    # A product's work grows faster with some forms than with others, so there too the greatest holds.
    works = {key: max(each) if op.offloads or key.route == "numpy" else each[0] for key, each in still_ahead.items()}
    works |= {key: min(crossovers) for key, crossovers in overtaken.items()}
    if op.offloads:
        works |= {
            key: MOST_ON_ONE_THREAD for key, work in works.items() if key.dtype.is_floating_point and work >= MOST_TIMED
        }
    return {key: round_down(work) for key, work in (works | floors).items()}


def floors_of(curve: crossover.Curve) -> dict[Key, float]:
    """Return the work that each route does in the time that torch would take with any number of threads."""
    points, floors = sorted(curve.points), {}
    fixed = min(point.seconds["torch"] for point in points) + WAKING
    for key in curve.entries():
        timed = [(point.work, point.seconds[key.route]) for point in points if key.route in point.seconds]
        works = [work * min(fixed / seconds, 1) for work, seconds in timed if seconds < 4 * fixed]
        floors[key._replace(threads=thresholds.MANY_THREADS)] = max(works, default=0)
    return floors


def with_whole_steps(entries: dict[Key, int]) -> dict[Key, int]:
    """Give the LSTMs, and the float products that never lose on one thread, the thresholds that whole steps show."""
    never_losing = [key for key, work in entries.items() if key.threads == 1 and work == MOST_ON_ONE_THREAD]
    products = (key for key in never_losing if OPS[key.op].offloads and key.dtype.is_floating_point)
    found = {key._replace(threads=count): most for key in products for count, most in MOST_BY_THREADS.items()}
    lstms = (key for key in entries if "lstm" in key.op and key.dtype is torch.float32 and key.threads in (1, 2))
    return entries | found | dict.fromkeys(lstms, MOST_BY_THREADS[2])


def with_bounds(entries: dict[Key, int]) -> dict[Key, int]:
    """Hold in-place forms to their ops' thresholds, whose timings are steadier, and more threads to fewer's.

    A floor that is no lower than the threshold for two threads is left out.
    """

    def bounds(key: Key) -> list[Key]:
        functional = OPS[key.op].functional or OPS[key.op]
        counts = {key.threads, min(key.threads or 1, 2), 1}
        return [key._replace(op=op, threads=threads) for op in (key.op, functional.name) for threads in counts]

    bounded = {key: min(entries[bound] for bound in bounds(key) if bound in entries) for key in entries}
    is_floor = thresholds.MANY_THREADS.__eq__
    return {
        key: work
        for key, work in bounded.items()
        if not is_floor(key.threads) or work < bounded.get(key._replace(threads=2), 0)
    }


def round_down(work: float) -> int:
    """Keep the two leading bits, since the measurement has no more."""
    spare = max(int(work).bit_length() - 2, 0)
    return int(work) >> spare << spare


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # torch's, about strided arguments
    contents = threshold_file.read(thresholds.DEFAULTS_FILE, OPS)
    contents.machine = machine.hardware() | machine.versions()
    for name in sys.argv[1:] or OPS:
        contents.entries = {key: work for key, work in contents.entries.items() if key.op != name}
        for threads in (1, 2):
            with crossover.torch_threads(threads):
                contents.entries |= measure(OPS[name])
        contents.entries = with_bounds(with_whole_steps(contents.entries))
        threshold_file.write(thresholds.DEFAULTS_FILE, contents)
        print(name, flush=True)
