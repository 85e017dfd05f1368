"""`kernel` and `vectorize` against Numba on arrays, and PPO with a `kernel` environment against JAX, on one core."""

import functools
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import cartpole
import smallops
from smallops.tuning.timing import statement

from .races import QUICK, _Races

WHOLE_RUN = 500_000  # steps
PARTS = 2 if QUICK else 10  # of a whole run; each is one call for JAX


def kernel_call(function):
    import numba  # here, so that a whole run pays for the import

    x = torch.ones(4)
    forms = {"smallops": (smallops.kernel(function), x), "Numba": (numba.njit(function), x.numpy().copy())}
    assert np.array_equal(*(np.asarray(form(given)) for form, given in forms.values()))
    return {rival: statement("f(x)", f=form, x=given) for rival, (form, given) in forms.items()}


def _huber(error):
    return 0.5 * error * error if abs(error) <= 1 else abs(error) - 0.5


def vectorized(size):
    import numba

    x = torch.randn(size)
    forms = {
        "smallops": (smallops.vectorize(_huber), x),
        "Numba": (numba.vectorize(["float32(float32)"])(_huber), x.numpy().copy()),
        "torch": (lambda x: torch.where(x.abs() <= 1, 0.5 * x * x, x.abs() - 0.5), x),
    }
    for form, given in forms.values():
        torch.testing.assert_close(torch.as_tensor(form(given)), forms["torch"][0](x))
    return {rival: statement("f(x)", f=form, x=given) for rival, (form, given) in forms.items()}


def _training(rival, envs, updates):
    """Yield the mean return of the episodes in each part of a run, which has some updates."""
    if rival == "JAX":
        from . import in_jax

        return (total / episodes for total, episodes in in_jax.cartpole(cartpole, envs, updates))
    torch.set_num_threads(1)
    run = cartpole.train(envs)
    parts = (np.sum(list(itertools.islice(run, updates)), 0) for _ in itertools.count())
    return (total / episodes for total, episodes in parts)


def settled(envs, updates):
    runs = {rival: _training(rival, envs, updates) for rival in ("smallops", "JAX")}
    for run in runs.values():
        next(run), next(run)
    return {rival: statement("next(run)", run=run) for rival, run in runs.items()}


def _whole_run(rival):
    """Return the seconds from the program's first step to its last, and its mean return in the last part."""
    run = _training(rival, 4, round(WHOLE_RUN / 10 / (4 * cartpole.STEPS)))
    start = time.perf_counter()
    *_, score = itertools.islice(run, PARTS)
    return time.perf_counter() - start, float(score)


def _first_replay(steps):
    """Return the seconds from a rollout's first call to the end of its first replay. That includes importing Numba."""
    collect = cartpole.collector(cartpole.network(2), cartpole.network(1), steps)
    given = torch.zeros(4, 4), torch.zeros(4, dtype=torch.int64)
    start = time.perf_counter()
    for _ in range(3):
        with smallops.profile() as profile:
            collect(*given)
    assert [reason for _, _, reason in profile.calls if "one plan" in reason], str(profile)
    return time.perf_counter() - start, 0


def _in_a_new_process(function, argument):
    """Call one of the two functions above on one core, with smallops' kernels in the disk cache."""
    pin = "os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])" if hasattr(os, "sched_setaffinity") else "pass"
    code = f"import os, json; {pin}; import {__name__} as it; print(json.dumps(it.{function.__name__}({argument!r})))"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    }
    return json.loads(subprocess.run([sys.executable, "-c", code], env=environment, check=True, stdout=-1).stdout)


def whole_runs():
    def run(rival, count):
        seconds, score = _in_a_new_process(_whole_run, rival)
        assert score > (100 if QUICK else 250), f"{rival} has not learnt: {score}"  # at random it is about 22
        return seconds * count

    return {rival: functools.partial(run, rival) for rival in ("smallops", "JAX")}


def first_replay(steps):
    return {"smallops": lambda count: _in_a_new_process(_first_replay, steps)[0] * count}


CASES = {
    "a kernel that reads one element": functools.partial(kernel_call, lambda x: x[0]),
    "a kernel that returns an array": functools.partial(kernel_call, lambda x: x + x),
    "a vectorized function, 5 floats": functools.partial(vectorized, 5),
    "a vectorized function, 1M floats": functools.partial(vectorized, 1 << 20),
    "CartPole PPO, 4 environments, 20 updates": functools.partial(settled, 4, 20),
    "CartPole PPO, 256 environments, 2 updates": functools.partial(settled, 256, 2),
    "CartPole PPO, a whole run": whole_runs,
    "the first replay of 128 steps": functools.partial(first_replay, 128),
    "the first replay of 2,048 steps": functools.partial(first_replay, 8 if QUICK else 2048),
}
for _name in list(CASES)[-3:]:
    CASES[_name].rounds = 3


class Numba(_Races, cases=CASES, rivals=["Numba", "JAX", "torch"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600


class Learning:
    """The mean return in the last tenth of a whole run of CartPole. The most is 500."""

    params, param_names, timeout = ["smallops", "JAX"], ("library",), 600

    def track_return(self, library):
        return _in_a_new_process(_whole_run, library)[1]
