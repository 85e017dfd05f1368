"""Choosing crossovers, from made-up times."""

import pytest
import torch

from smallops.native.abi import openmp
from smallops.ops import OPS
from smallops.thresholds import Crossovers
from smallops.tuning import checks, crossover, timing
from smallops.tuning.crossover import Curve, Point

WORKS = [4**power for power in range(2, 11)]
MODELS = {"numba": (0.1, 1e-3), "numpy": (3, 2e-4), "torch": (2, 5e-4), "cuda": (50, 1e-5)}  # fixed cost, and per unit
MODELS["threads"] = (3, 4e-4)


def curve(name, routes, **noise):
    def seconds(work):
        return {
            route: (MODELS[route][0] + MODELS[route][1] * work) * noise.get(f"{route}_{work}", 1) for route in routes
        }

    return Curve(OPS[name], torch.float32, 1, [Point(work, work, seconds(work)) for work in WORKS])


def test_the_last_point_that_a_route_wins_is_its_threshold():
    assert curve("mul", ["numba", "torch"]).crossovers() == Crossovers(1024, 1024)
    assert curve("argmax", ["numba", "numpy", "torch"]).crossovers() == Crossovers(1024, WORKS[-1])
    assert curve("mm", ["numba", "torch", "cuda"]).crossovers() == Crossovers(1024, 1024, cuda=65536)
    assert curve("mul", ["torch"]).crossovers() == Crossovers(0, 0)


def test_several_threads_have_a_threshold_of_their_own_and_may_raise_that_of_the_kernels():
    assert curve("mul", ["numba", "threads", "torch"], torch_4096=2).crossovers() == Crossovers(
        4**10, 4**10, serial=4096
    )
    never_ahead = {f"threads_{work}": 9 for work in WORKS}
    assert curve("mul", ["numba", "threads", "torch"], **never_ahead).crossovers() == Crossovers(1024, 1024)


@pytest.mark.parametrize("noise", [{"numba_64": 20}, {"torch_262144": 2.5}])
def test_one_disturbed_point_does_not_decide(noise):
    assert curve("mul", ["numba", "torch"], **noise).crossovers().numba == 1024


@pytest.mark.native
def test_measuring_narrows_in_on_the_crossover_and_stops(monkeypatch):
    def modelled(functions, sample, effort):
        return {route: 1e-6 * (MODELS[route][0] + MODELS[route][1] * sample.args[0].numel()) for route in functions}

    monkeypatch.setattr(crossover, "time_routes", modelled)
    with crossover.torch_threads(1):
        found = crossover.measure_typical(OPS["neg"], torch.float32, crossover.THOROUGH)
    assert 3000 < found.crossovers().numba < 3800
    assert max(found.points).size < 1 << 20


@pytest.mark.native
def test_work_is_counted_as_the_op_counts_it():
    with crossover.torch_threads(2):
        found = crossover.measure_typical(
            OPS["mm"], torch.float32, crossover.QUICK._replace(largest=256, refinements=0)
        )
    assert [(point.work, set(point.seconds)) for point in found.points] == [
        (side**3, {"numba", "torch", *["threads"] * openmp.is_usable()}) for side in (4, 8, 16)
    ]


def test_the_checks_say_plainly_what_is_slow():
    slow, fine = (checks.judge_blas({"torch": seconds, "NumPy": 1e-5}) for seconds in (4e-5, 1.1e-5))
    assert (slow.ok, fine.ok) == (False, True)
    assert "products are slow" in slow.message
    hurt, harmless = (checks.judge_threads(8, 3e-4, seconds) for seconds in (6e-4, 2e-4))
    assert (hurt.ok, harmless.ok) == (False, True)
    assert "set_num_threads(1)" in hurt.message


@pytest.mark.native
def test_a_call_may_stop_having_a_kernel_as_it_grows(monkeypatch):
    def kernel_wins(functions, *_):
        return {route: 1e-6 if route == "numba" else 2e-6 for route in functions}

    monkeypatch.setattr(timing, "race_calls", kernel_wins)
    found = crossover.measure_typical(OPS["arange"], torch.int64, crossover.QUICK._replace(largest=1 << 20, slowest=1))
    assert 0 < found.crossovers().numba == found.last_timed("numba").work < max(found.points).size
