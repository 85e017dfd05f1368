"""Many threads and processes."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from torch import multiprocessing, nn
from torch.testing import assert_close

import smallops
from tests.endurance import workers
from tests.support import run_python
from tools.generate import ROOT

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]
each_start = pytest.mark.parametrize("start", ["fork", "spawn"])


@pytest.fixture(autouse=True)
def _used_already():
    assert workers.work(torch.ones(3))


@each_start
def test_a_child_works_on_shared_memory(start):
    x = smallops.zeros(3).share_memory_()
    child = multiprocessing.get_context(start).Process(target=workers.work_on_shared, args=(x,))
    child.start()
    child.join()
    assert (child.exitcode, x.tolist()) == (0, [1, 1, 1])


@each_start
def test_data_loader_workers(start):
    # Without batching, each worker's own results are moved to shared memory and then dropped.
    rows = list(torch.utils.data.DataLoader(workers.Rows(), None, num_workers=2, multiprocessing_context=start))
    assert [(row.tolist(), was_fast) for row, was_fast in rows] == [([index] * 3, True) for index in range(40)]


@each_start
def test_asynchronous_vector_environments(start):
    with contextlib.closing(gymnasium.vector.AsyncVectorEnv([workers.make_environment] * 2, context=start)) as envs:
        envs.reset(seed=0)
        assert all(np.isfinite(envs.step(np.array([0, 1]))[0]).all() for _ in range(20))


def test_eight_threads_in_different_grad_modes():
    net, modes = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), [torch.no_grad, torch.inference_mode, torch.enable_grad]
    # `cosh` is a step for torch, during which other threads run.
    fused = smallops.fuse(lambda x, scale: (net(x).cosh() * scale).detach(), strict=True)

    def run(number):
        with modes[number % 3]():
            for step in range(300):
                x = torch.full((1 + step % 2, 3), number + step / 300)
                results = smallops.functional.linear(x, net[0].weight), fused(x, step / 7)
                expected = nn.functional.linear(x, net[0].weight), (net(x).cosh() * (step / 7)).detach()
                assert_close(results, expected)
                for ours, theirs in zip(results, expected, strict=True):
                    assert (ours.requires_grad, ours.is_inference()) == (theirs.requires_grad, theirs.is_inference())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with smallops.profile() as profile, ThreadPoolExecutor(8) as threads:
            list(threads.map(run, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert profile.routes["numba"] > 4000


def test_decorated_functions_of_a_script_pickle_by_name_or_by_value():
    pytest.importorskip("cloudpickle")
    run_python("""
        import pickle, cloudpickle, torch, smallops
        @smallops.fuse
        def doubled(x):
            return x * 2
        @smallops.kernel
        def first(x):
            return x[0]
        copies, by_value = [pickle.loads(pickle.dumps((doubled, first)))], cloudpickle.dumps((doubled, first))
        del doubled, first
        for doubled, first in [*copies, pickle.loads(by_value)]:
            assert first(doubled(torch.ones(1))) == 2
    """)


@pytest.mark.slow
def test_sixteen_processes_on_one_cold_cache(tmp_path):
    program = "import sys, torch; from tests.endurance import workers; assert workers.work(torch.ones(3))"
    cache = {"SMALLOPS_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    children = [subprocess.Popen([sys.executable, "-c", program], env=os.environ | cache) for _ in range(16)]
    assert [child.wait() for child in children] == [0] * 16
    assert {file.suffix for file in tmp_path.iterdir()} == {".bin"}
    run_python(f"{program}; assert 'smallops.compiler.backend' not in sys.modules", **cache)


@pytest.mark.slow
def test_ray_actors():
    pytest.importorskip("ray")
    program = """
        import ray, torch, smallops

        @smallops.fuse(strict=True)
        def scaled(x):
            return x * factor

        @ray.remote(num_cpus=0)
        class Actor:
            @torch.no_grad()
            def collect(self, policy, buffer):
                with smallops.profile() as profile:
                    for step in range(3):
                        buffer.add(scaled(policy(torch.full((2,), float(step)))))
                return buffer, profile.routes

        factor, net = 3, torch.nn.Linear(2, 2).requires_grad_(False)
        policy, buffer = smallops.fuse(net), smallops.rl.ReplayBuffer(8, {"x": ((2,), torch.float32)})
        buffer.add(scaled(policy(-torch.ones(2))))
        ray.init(address="local", num_cpus=1, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
        actors = [Actor.remote() for _ in range(2)]
        for filled, routes in ray.get([each.collect.remote(policy, buffer) for each in actors]):
            torch.testing.assert_close(filled["x"], 3 * net(torch.arange(-1.0, 3)[:, None].expand(4, 2)))
            assert routes == {"numba": 9}, routes
        assert len(buffer) == 1
        ray.shutdown()
    """
    run_python(program, RAY_USAGE_STATS_ENABLED="0")
