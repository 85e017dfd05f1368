"""The asv suite. It runs on the default thresholds and, unless it says otherwise, on one torch thread.

asv starts a process for each case, so most suites measure everything once in `setup_cache`, where
rivals can also take turns, and report through `track_` benchmarks. asv takes a rise for a regression,
so each tracks a value that falls as things get better.
"""

import os
import sys
from pathlib import Path

import torch

import smallops
from smallops.ops import OPS

# Every op, and every program at both thread counts.
IS_FULL = bool(os.environ.get("SMALLOPS_BENCH_FULL"))

# Ops of different families, unless SMALLOPS_BENCH_OPS names others.
_USUAL = "mul,add_,exp,tanh,where,sum,argmax,softmax,sort,cat,gather,mm,functional.linear,functional.dropout,randn"
NAMES = sorted(OPS if IS_FULL else (os.environ.get("SMALLOPS_BENCH_OPS") or _USUAL).split(","))

sys.path.append(str(Path(__file__).parent.parent / "examples"))
torch.set_num_threads(1)
smallops.thresholds.reset()
