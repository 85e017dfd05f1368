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

# For a short run, name the ops to cover: SMALLOPS_BENCH_OPS=mul,argmax
NAMES = sorted(os.environ["SMALLOPS_BENCH_OPS"].split(",") if os.environ.get("SMALLOPS_BENCH_OPS") else OPS)

sys.path.append(str(Path(__file__).parent.parent / "examples"))
torch.set_num_threads(1)
smallops.thresholds.reset()
