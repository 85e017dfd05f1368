"""Short measurements that tell whether torch itself is set up well on this machine."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from smallops.dispatch.op import sample
from smallops.ops import OPS
from smallops.tuning import timing
from smallops.tuning.crossover import pinned, torch_threads
from smallops.tuning.inputs import Maker

_SIDE = 64  # small enough that NumPy's BLAS, whose threads torch does not set, uses one
_SLOW_BLAS = 1.7
_THREADS_HURT = 1.15


class Finding(NamedTuple):
    subject: str
    ok: bool
    message: str


def check_blas() -> Finding:
    make = Maker(1, torch.float32)
    pair = sample(make(_SIDE, _SIDE), make(_SIDE, _SIDE))
    runners = {
        "torch": timing.call(torch.mm, pair),
        "NumPy": timing.call(np.matmul, sample(*(tensor.clone().numpy() for tensor in pair.args))),
    }
    kernel = pinned(OPS["mm"], "numba")
    if kernel.__smallops__.explain(*pair).route == "numba":
        runners["smallops' own kernel"] = timing.call(kernel, pair)
    with torch_threads(1):
        return judge_blas(timing.race(runners, rounds=9))


def judge_blas(seconds: dict[str, float]) -> Finding:
    speeds = {name: 2 * _SIDE**3 / time / 1e9 for name, time in seconds.items()}
    torchs = speeds.pop("torch")
    peer = max(speeds, key=speeds.__getitem__)
    measured = f"{torchs:.0f} GFLOP/s on one thread, where {peer} reaches {speeds[peer]:.0f}"
    if speeds[peer] > _SLOW_BLAS * torchs:
        advice = "A build of torch with MKL, OpenBLAS or Accelerate should run layers and convolutions faster"
        return Finding("blas", False, f"torch's matrix products are slow: {measured}. {advice}.")
    return Finding("blas", True, f"torch's matrix products are in order: {measured}.")


def check_threads() -> Finding:
    threads = torch.get_num_threads()
    if threads == 1:
        return Finding("threads", True, "torch uses one thread, which suits small models.")
    with torch.random.fork_rng(devices=[]):
        layers = [nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()]
        net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10))
    forward = timing.call(net, sample(Maker(1, torch.float32)(1, 1, 28, 28)))

    def on(count: int) -> timing.Runner:
        def run(repetitions: int) -> float:
            with torch_threads(count), torch.no_grad():
                return forward(repetitions)

        return run

    seconds = timing.race({"one": on(1), "all": on(threads)}, rounds=9, turn=0.02)
    return judge_threads(threads, seconds["one"], seconds["all"])


def judge_threads(threads: int, on_one: float, on_all: float) -> Finding:
    measured = f"a small conv net takes {on_all * 1e6:.0f} us on {threads} threads and {on_one * 1e6:.0f} us on one"
    if on_all > _THREADS_HURT * on_one:
        advice = "Call torch.set_num_threads(1), or set OMP_NUM_THREADS=1"
        return Finding("threads", False, f"Threads hurt: {measured}. {advice}.")
    return Finding("threads", True, f"Threads do no harm while nothing else runs: {measured}.")
