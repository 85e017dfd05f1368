"""What a new process waits for, one thing after another, and what smallops itself holds in memory."""

import json
import os
import subprocess
import sys
import tempfile

STARTUP = """
import json, time
begun = time.perf_counter()
import torch
a = torch.ones(5)
start = time.perf_counter()
import smallops
smallops.mul(a, a)
first = time.perf_counter()
smallops.tanh(a)
further = time.perf_counter()
smallops.kernel(lambda x: x[0])(a)
times = start - begun, first - start, further - first, time.perf_counter() - further
print(json.dumps(dict(zip(["import torch", "first result", "further kernel", "first @kernel"], times))))
"""

# Fills the plan cache several times over, and the pool with results of many sizes.
MEMORY = """
import resource, sys, torch, smallops
smallops.thresholds.set(numba=1 << 15)
source = torch.ones(400, 400)
def churn(function, limit):
    for rows in range(2, limit):
        for columns in range(2, limit):
            function(source[:rows, :columns], 2.0)
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
churn(smallops.mul, 12)
churn(smallops.pow, 12)
churn(torch.mul, 180)
before = peak()
churn(smallops.mul, 180)
churn(smallops.pow, 180)
print(peak() - before)
"""


def _run(program, **environment):
    output = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, **environment})
    return json.loads(output)


class Startup:
    params = (["cold", "warm"], ["import torch", "first result", "further kernel", "first @kernel"])
    param_names = ("cache", "until")

    def setup_cache(self):
        with tempfile.TemporaryDirectory() as cache:
            return {state: _run(STARTUP, SMALLOPS_CACHE_DIR=cache) for state in ("cold", "warm")}

    def track_seconds(self, seconds, cache, until):
        return seconds[cache][until]

    track_seconds.unit = "seconds"


class Memory:
    def setup_cache(self):  # asv's own process is larger, and a child begins with its parent's peak
        _run(MEMORY)  # so that the measured run compiles nothing
        return _run(MEMORY)

    setup_cache.timeout = 600

    def track_cache_and_pool(self, nbytes):
        return nbytes

    track_cache_and_pool.unit = "bytes"
