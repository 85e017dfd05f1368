"""Whole programs under `smallops run`, against plain torch: `python -m benchmarks.bench_accelerate [PART OF A NAME]`.

Each run is a process of its own, timed from its first training step. The two take turns, so that a change in the
machine's speed bears on both alike. A short run before fills the cache of kernels.
"""

import contextlib
import importlib.util
import math
import os
import sys
from pathlib import Path
from statistics import geometric_mean
from subprocess import PIPE, Popen

from . import IS_FULL
from .programs import HARD, TYPICAL
from .races import QUICK

THREADS = {"default threads": {}, "one thread": {"OMP_NUM_THREADS": "1"}}
SPANS = ("whole run", "last half")
PROGRAMS = {name: each for name, each in (TYPICAL | HARD).items() if importlib.util.find_spec(each.needs)}
_TRACKED = [name for name in PROGRAMS if IS_FULL or name in TYPICAL]
_TRACKED_THREADS = list(THREADS)[: None if IS_FULL else 1]
_ACCELERATED = ("-m", "smallops", "run")
_TURNS = 40


def _seconds(launchers, name, steps, variables):
    """Return for each launcher the seconds of all the steps, and of the last half."""
    options = {"cwd": Path(__file__).parent, "env": os.environ | variables, "text": True, "bufsize": 1}
    turns = min(steps, _TURNS)
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, *launcher, "-m", "programs", name] for launcher in launchers)
        runs = {stack.enter_context(Popen(each, stdin=PIPE, stdout=PIPE, **options)): [] for each in commands}
        for count in (0, *((steps + turn) // turns for turn in range(turns))):  # the first waits until it has started
            for process, seconds in runs.items():
                print(count, file=process.stdin)
                seconds.append(float(process.stdout.readline()))
    return [(sum(seconds), sum(seconds[1 + turns // 2 :])) for seconds in runs.values()]


def races(names, thread_settings=THREADS):
    """Yield each program's name, threads and span, with the seconds of torch and of smallops."""
    for name in names:
        steps = 2 if QUICK else PROGRAMS[name].steps
        _seconds([_ACCELERATED], name, max(steps // 5, 2), {})
        for threads in thread_settings:
            both = _seconds([(), _ACCELERATED], name, steps, THREADS[threads])
            for span, *seconds in zip(SPANS, *both, strict=True):
                yield (name, threads, span), seconds


def summary(seconds, threads, span):
    """Return speed-ups: the mean and the least among the typical programs, and the least of all."""
    gains = {name: theirs / ours for (name, *rest), (theirs, ours) in seconds.items() if rest == [threads, span]}
    typical = [gain for name, gain in gains.items() if name in TYPICAL] or [math.nan]
    return {"geometric mean": geometric_mean(typical), "worst typical": min(typical), "worst": min(gains.values())}


class Accelerate:
    params = (["geometric mean", "worst typical", "worst", *_TRACKED], _TRACKED_THREADS, list(SPANS))
    param_names = ("programs", "threads", "span")

    def setup_cache(self):
        return dict(races(["RNN cell"] if QUICK else _TRACKED, _TRACKED_THREADS))  # processes are slow to start

    setup_cache.timeout = 3600

    def track_share_of_torch_time(self, seconds, programs, threads, span):
        theirs, ours = seconds.get((programs, threads, span), (math.nan, math.nan))
        return 1 / summary(seconds, threads, span).get(programs, theirs / ours)

    track_share_of_torch_time.unit = "1 / speed-up"
    track_share_of_torch_time.pretty_name = "smallops run: its share of torch's time"


if __name__ == "__main__":
    measured = {}
    for case, (theirs, ours) in races(name for name in PROGRAMS if all(part in name for part in sys.argv[1:])):
        measured[case] = theirs, ours
        print(f"{', '.join(case)}: {theirs / ours:.2f}x torch ({ours:.2f} s against {theirs:.2f})", flush=True)
    for case in dict.fromkeys(each[1:] for each in measured):
        print(", ".join(case), *(f"{name} {gain:.2f}x" for name, gain in summary(measured, *case).items()), sep="; ")
