"""Mid-sized work on two threads, against one thread, against more threads than cores, and against torch."""

import functools

import torch
from torch import nn

import smallops
from smallops.tuning import crossover, timing

from .programs.parts import descend, mlp
from .races import QUICK, _Races

# Whether each runner is fused, and its number of threads.
_RUNNERS = {
    "smallops": (True, 2),
    "one thread": (True, 1),
    "torch": (False, 2),
    "torch on one thread": (False, 1),
}


def _runners(make_step):
    def runner(is_fused, threads):
        step = make_step()
        timed = timing.statement("step()", step=smallops.fuse(step) if is_fused else step)

        def run(count):
            with crossover.torch_threads(threads):
                return timed(count)

        return run

    return {name: runner(*settings) for name, settings in _RUNNERS.items()}


def training(width, rows):
    def make_step():
        net = mlp(width, width, width, 1, activation=nn.ReLU)
        x = torch.randn(rows, width)
        optimizer = torch.optim.Adam(net.parameters(), 1e-5)
        return lambda: descend(optimizer, net(x).square().mean())

    return _runners(make_step)


def chain(length):
    x, y = torch.randn(2, length)
    return _runners(lambda: lambda: (x * y + 1).tanh() * x.sigmoid() - y)


_SHAPES = [(64, 64)] if QUICK else [(64, 64), (128, 128), (256, 64), (256, 256), (512, 256), (512, 512)]
_LENGTHS = [] if QUICK else [1 << 15, 1 << 18, 1 << 21]
CASES = {f"{width} wide, batch {rows}": functools.partial(training, width, rows) for width, rows in _SHAPES}
CASES |= {f"six elementwise ops on {length:,}": functools.partial(chain, length) for length in _LENGTHS}


class Threads(_Races, cases=CASES, rivals=list(_RUNNERS)[1:]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 600
