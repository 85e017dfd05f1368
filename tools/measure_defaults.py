"""Measures the shipped thresholds: `python -m tools.measure_defaults [OP ...]`, on a quiet machine.

They are conservative: the lowest crossover among an op's samples and a strided call, less a margin.
"""

import sys
import warnings
from collections.abc import Callable

import torch

from smallops.dispatch import machine, threshold_file, thresholds
from smallops.dispatch.op import Op, Sample
from smallops.dispatch.threshold_file import Key
from smallops.ops import OPS
from smallops.ops.routine import Routine
from smallops.tuning import crossover
from smallops.tuning.inputs import Maker, strided

MARGIN = 0.75
MOST_FOR_BLAS = 1 << 18  # on a CPU that torch's BLAS is tuned for, it wins sooner than on others


def effort_for(op: Op) -> crossover.Effort:
    """Stop where torch starts to use threads in earnest, except for ops that threads do not help."""
    if op.name.startswith("empty"):
        return crossover.QUICK._replace(largest=1 << 24)
    if op.numpy or isinstance(op, Routine):
        return crossover.QUICK._replace(largest=1 << 20, slowest=0.01)
    return crossover.QUICK._replace(largest=1 << 16)


def forms(op: Op, dtype: torch.dtype) -> list[Callable[[int], Sample]]:
    def nth(place: int) -> Callable[[int], Sample]:
        return lambda size: op.samples(Maker(size, dtype))[place]

    return [*map(nth, range(len(op.samples(Maker(16, dtype))))), lambda size: strided(nth(0)(size))]


def measure(op: Op) -> dict[Key, int]:
    overtaken: dict[Key, list[float]] = {}
    still_ahead: dict[Key, list[float]] = {}  # at the largest size tried, which only bounds the crossover
    for form in (form for dtype in op.dtypes for form in forms(op, dtype)):
        if curve := crossover.measure(op, form, effort_for(op)):
            for key, work in curve.entries().items():
                last = curve.last_timed(key.route)
                by_torch = key.route == "numpy" or curve.crossovers().numpy == work
                if last and work < last.work:
                    overtaken.setdefault(key, []).append(work * (MARGIN if by_torch else 1))
                elif last and last.work > min(curve.points).work:
                    still_ahead.setdefault(key, []).append(work)
    # With nothing overtaken, the typical form's bound holds; for NumPy, that of the form that can use it most.
    works = {key: bounds[0] if key.route == "numba" else max(bounds) for key, bounds in still_ahead.items()}
    works |= {key: min(crossovers) for key, crossovers in overtaken.items()}
    if op.offloads:
        works |= {key: min(work, MOST_FOR_BLAS) for key, work in works.items() if key.dtype.is_floating_point}
    return {key: round_down(work) for key, work in works.items()}


def with_bounds(entries: dict[Key, int]) -> dict[Key, int]:
    """Hold in-place forms to their ops' thresholds, whose timings are steadier, and two threads to one's."""

    def bounds(key: Key) -> list[Key]:
        functional = OPS[key.op].functional or OPS[key.op]
        return [
            key._replace(op=op, threads=threads) for op in (key.op, functional.name) for threads in (key.threads, 1)
        ]

    return {key: min(entries[bound] for bound in bounds(key) if bound in entries) for key in entries}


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
        contents.entries = with_bounds(contents.entries)
        threshold_file.write(thresholds.DEFAULTS_FILE, contents)
        print(name, flush=True)
