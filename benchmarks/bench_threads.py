"""Fused training steps of mid-sized nets, at one thread and at two. The defaults for more threads come from these."""

import functools

import torch
from torch import nn

import smallops
from smallops.tuning import timing

from .programs.parts import descend, mlp
from .races import QUICK, _Races


def training(width, rows, threads):
    def runner(wrap):
        net, x = mlp(width, width, width, 1, activation=nn.ReLU), torch.randn(rows, width)
        optimizer = torch.optim.Adam(net.parameters(), 1e-5)
        timed = timing.statement("step()", step=wrap(lambda: descend(optimizer, net(x).square().mean())))

        def run(count):
            before = torch.get_num_threads()
            torch.set_num_threads(threads)
            try:
                return timed(count)
            finally:
                torch.set_num_threads(before)

        return run

    return {"smallops": runner(smallops.fuse), "torch": runner(lambda step: step)}


_SHAPES = [(64, 64)] if QUICK else [(64, 64), (128, 128), (256, 64), (256, 256), (512, 256), (512, 512)]
CASES = {
    f"{width} wide, batch {rows}, threads {threads}": functools.partial(training, width, rows, threads)
    for width, rows in _SHAPES
    for threads in (1, 2)
}


class Threads(_Races, cases=CASES, rivals=["torch"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 600
