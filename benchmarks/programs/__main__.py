"""`python -m programs NAME` reads a number of steps from each line of its input, makes them, and prints the seconds."""

import itertools
import os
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
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some libraries log to the standard output
    start, _, needs = (TYPICAL | HARD)[sys.argv[1]]
    __import__(needs)
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    program = start()
    for line in sys.stdin:
        print(seconds_for(program, int(line)), file=answers, flush=True)
