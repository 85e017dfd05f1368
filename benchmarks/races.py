"""Races against other libraries. A case gives runners by rival, and always has one named "smallops"."""

import importlib
import os

import torch

from smallops.tuning import timing

QUICK = bool(os.environ.get("SMALLOPS_BENCH_QUICK"))  # only to see that everything runs


def peer(module):
    """Return a module of the `peers` extra, or None if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def race(case):
    runners, rounds = case(), getattr(case, "rounds", 15)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile and TorchRL turn it off
    return timing.race(runners, *((1, 1e-4) if QUICK else (rounds, 0.02)))


class _Races:
    """The asv benchmarks of a module's `CASES`. A rival that a case lacks is skipped."""

    param_names = ("case", "rival")

    def __init_subclass__(cls, cases, rivals):
        cls.cases, cls.params = cases, (list(cases), ["smallops", *rivals])

    def measure(self):
        return {name: race(case) for name, case in self.cases.items()}

    def track_time(self, seconds, case, rival):
        return seconds[case].get(rival, float("nan"))

    track_time.unit = "seconds"

    def track_share_of_rival_time(self, seconds, case, rival):
        return seconds[case]["smallops"] / seconds[case].get(rival, float("nan"))

    track_share_of_rival_time.unit = "1 / speed-up"
