"""Unmodified programs under `smallops run`, against default torch and against torch with its own speed-ups on.

Each run is a process of its own, and gives two times: that of its loop after a warm-up, and that of the whole process.
"""

import itertools
import subprocess
import sys
import time

from . import programs
from .races import QUICK, _Races, peer

_RIVALS = {"smallops": (["-m", "smallops", "run"], []), "torch": ([], []), "tuned torch": ([], ["tuned"])}


def _runs(name, steps, rival):
    before, after = _RIVALS[rival]
    command = [sys.executable, *before, programs.__file__, name, *map(str, steps), *after]
    while True:
        start = time.perf_counter()
        loop = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        yield loop, time.perf_counter() - start


def _first_twice(runs):
    """A race begins with a run to warm up and one to count repetitions. One process serves for both."""
    yield from [next(runs)] * 2
    yield from runs


def _cases(name, steps):
    shared = {rival: itertools.tee(_first_twice(_runs(name, steps, rival))) for rival in _RIVALS}

    def case_for(part):
        def case():
            return {rival: lambda count, its=its[part]: count * next(its)[part] for rival, its in shared.items()}

        case.rounds = 3
        return case

    return {f"{name}: loop": case_for(0), f"{name}: whole process": case_for(1)}


_PROGRAMS = programs.WITH_TORCH_ALONE | (programs.WITH_GYMNASIUM if peer("gymnasium") else {})
_PROGRAMS |= programs.WITH_STABLE_BASELINES if peer("stable_baselines3") else {}

CASES = {}
for _name, (_, *_steps) in itertools.islice(_PROGRAMS.items(), 1 if QUICK else None):  # processes are slow to start
    CASES |= _cases(_name, (1, 1) if QUICK else _steps)


class Accelerate(_Races, cases=CASES, rivals=["torch", "tuned torch"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
