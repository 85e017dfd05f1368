"""A policy behind a server, one request at a time: `python -m benchmarks.bench_serving`.

Each way has a process of its own, which warms up and then times single requests. The processes take turns.
"""

import contextlib
import json
import os
import subprocess
import sys
import time

import numpy as np
import torch

WAYS = ("torch", "accelerate", "accelerate, frozen", "fuse, frozen")
MEASURES = ("median, us", "99.9th percentile, us", "worst, us", "peak memory, MB")
_WARM_UP = 500
_TURNS, _REQUESTS_PER_TURN = 20, 2500


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()
        self.body = torch.nn.Sequential(*layers, torch.nn.Linear(64, 4))

    def forward(self, observation):
        return self.body(torch.from_numpy(observation)).softmax(-1).argmax().item()


@torch.no_grad()
def _serve(way):
    """Time a turn of requests for each line of input, and then print the measures."""
    import resource  # which Windows lacks

    policy, random = Policy(), np.random.default_rng(0)
    if way != "torch":
        import smallops

        if way.startswith("fuse"):
            policy = smallops.fuse(policy)
        else:
            smallops.accelerate()
    if way.endswith("frozen") or way == "torch":
        for _ in range(_WARM_UP):
            policy(random.random(8, np.float32))
    if way.endswith("frozen"):
        smallops.freeze()
    times = []
    print(flush=True)
    for _ in sys.stdin:
        for observation in [random.random(8, np.float32) for _ in range(_REQUESTS_PER_TURN)]:
            start = time.perf_counter()
            policy(observation)
            times.append(time.perf_counter() - start)
        print(flush=True)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
    print(json.dumps([*(1e6 * np.percentile(times, [50, 99.9, 100])), memory]))


def measure(turns=_TURNS):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with contextlib.ExitStack() as stack:
        servers = {
            way: stack.enter_context(subprocess.Popen([sys.executable, __file__, way], **options)) for way in WAYS
        }
        for server in servers.values():
            server.stdout.readline()
        for server in [*servers.values()] * turns:
            print(file=server.stdin)
            server.stdout.readline()
        return {way: json.loads(server.communicate()[0]) for way, server in servers.items()}


class Serving:
    params = (WAYS, MEASURES)
    param_names = ("way", "measure")

    def setup_cache(self):
        return measure(turns=1 if os.environ.get("SMALLOPS_BENCH_QUICK") else _TURNS)

    setup_cache.timeout = 600

    def track_requests(self, measured, way, name):
        return measured[way][MEASURES.index(name)]


if __name__ == "__main__" and sys.argv[1:]:
    _serve(sys.argv[1])
elif __name__ == "__main__":
    measure(turns=1)  # which fills the cache of kernels
    for name, figures in measure().items():
        print(f"{name}:", "; ".join(f"{each} {figure:,.1f}" for each, figure in zip(MEASURES, figures, strict=True)))
