"""`python -m programs NAME STEPS` prints the seconds of all a program's steps, and of the last half."""

import itertools
import random
import sys
import time

import numpy as np
import torch
import torch._dynamo  # the first optimizer imports it, which is no part of a step

from . import HARD, TYPICAL


def seconds_for(program, steps):
    start = time.perf_counter()
    for _ in itertools.islice(program, steps):
        pass
    return time.perf_counter() - start


if __name__ == "__main__":
    name, steps = sys.argv[1], int(sys.argv[2])
    start, _, needs = (TYPICAL | HARD)[name]
    __import__(needs)
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    program = start()
    first, last = (seconds_for(program, each) for each in (steps // 2, steps - steps // 2))
    print(first + last, last)
