"""Mid-sized work on two threads, against one thread and against torch, and where there are too few cores."""

import functools
import multiprocessing
import os
import sys

import torch
from torch import nn

import smallops
from smallops.tuning import crossover, timing

from .programs.parts import descend, mlp
from .races import QUICK, _Races

# Whether each runner is fused, and its number of threads.
_USUAL = {"smallops": (True, 2), "one thread": (True, 1), "torch": (False, 2), "torch on one thread": (False, 1)}
_STEPS_IN_A_TRIAL = 1000


def _runners(make_step, settings=_USUAL, around=lambda step: step):
    def runner(is_fused, threads):
        step = make_step()
        timed = timing.statement("step()", step=around(smallops.fuse(step) if is_fused else step))

        def run(count):
            with crossover.torch_threads(threads):
                return timed(count)

        return run

    return {name: runner(*each) for name, each in settings.items()}


def _training_step(width=256, rows=256):
    net = mlp(width, width, width, 1, activation=nn.ReLU)
    x = torch.randn(rows, width)
    optimizer = torch.optim.Adam(net.parameters(), 1e-5)
    return lambda: descend(optimizer, net(x).square().mean())


def training(width, rows):
    return _runners(functools.partial(_training_step, width, rows))


def chain(length):
    x, y = torch.randn(2, length)
    return _runners(lambda: lambda: (x * y + 1).tanh() * x.sigmoid() - y)


def more_threads_than_cores():
    return _runners(_training_step, {"smallops": (True, 32 * os.cpu_count()), "two threads": (True, 2)})


def sweep():
    """A process on each core, each with as many threads as there are cores."""

    def in_processes(step):
        def trial():
            for _ in range(_STEPS_IN_A_TRIAL):
                step()

        def run():
            for _ in range(5):  # so that the children inherit the plan
                step()
            children = [multiprocessing.get_context("fork").Process(target=trial) for _ in range(os.cpu_count())]
            for child in children:
                child.start()
            for child in children:
                child.join()

        return run

    return _runners(_training_step, {"smallops": (True, os.cpu_count()), "one thread": (True, 1)}, in_processes)


sweep.rounds = 5

_SHAPES = [(64, 64)] if QUICK else [(64, 64), (128, 128), (256, 64), (256, 256), (512, 256), (512, 512)]
CASES = {f"{width} wide, batch {rows}": functools.partial(training, width, rows) for width, rows in _SHAPES}
if not QUICK:
    CASES |= {f"six elementwise ops on {1 << bits:,}": functools.partial(chain, 1 << bits) for bits in (15, 18, 21)}
    CASES["32 threads for each core"] = more_threads_than_cores
    CASES |= {"a process on each core": sweep} if sys.platform == "linux" else {}


class Threads(_Races, cases=CASES, rivals=[*list(_USUAL)[1:], "two threads"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 600
