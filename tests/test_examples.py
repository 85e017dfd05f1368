import collections
import itertools
import runpy

import pytest
import torch

import smallops
from tests.support import FAST, NATIVE
from tools.generate import ROOT

pytest.importorskip("gymnasium")


@pytest.mark.parametrize("name", ["arithmetic", "conv_net", "mlp", "recurrent_cell", "seq2seq", "spans"])
def test_the_short_examples_run_and_check_themselves(name, capsys):
    torch.optim.SGD([torch.ones(1)]).step()  # a process's first step imports a module, which stops a recording
    with smallops.profile() as profile:
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out
    assert set(profile.routes) == (set() if name == "spans" else {FAST})  # a profile does not count kernels


def replays(profile):
    """Return how many calls each fused function replayed."""
    counts = collections.Counter()
    for (name, route, _), calls in profile.calls.items():
        if name.startswith("fuse"):
            counts[name] += calls * (route == "numba")
    return list(counts.values())


@pytest.mark.native
def test_ppo_learns():
    import ppo

    with smallops.profile() as profile:
        assert any(score > 150 for _, score in ppo.train(seed=0, limit=20_000))  # at random it is about 22
    assert profile.routes["numba"] > profile.routes["torch"]
    assert [count > 20 for count in replays(profile)] == [True, True]


def test_dqn_learns():
    import dqn

    with smallops.profile() as profile:
        assert any(score > 80 for _, score in dqn.train(seed=0, limit=10_000))  # without learning, at most about 40
    assert [count > 20 for count in replays(profile)] == [NATIVE, NATIVE]


@pytest.mark.native
def test_ppo_on_a_kernels_cartpole_learns_in_replays():
    import cartpole

    with smallops.profile() as profile:
        total, episodes = map(sum, zip(*itertools.islice(cartpole.train(4), 120, 150), strict=True))
    assert total / episodes > 100  # at random it is about 22
    assert max(replays(profile)) > 100
