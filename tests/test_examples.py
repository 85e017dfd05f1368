import runpy

import pytest

import smallops
from tools.generate import ROOT

pytest.importorskip("gymnasium")


@pytest.mark.parametrize("name", ["arithmetic", "conv_net", "mlp", "recurrent_cell", "seq2seq", "spans"])
def test_the_short_examples_run_and_check_themselves(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.native
def test_ppo_learns():
    import ppo

    with smallops.profile() as profile:
        assert any(score > 150 for _, score in ppo.train(seed=0, limit=20_000))  # at random it is about 22
    assert profile.routes["numba"] > profile.routes["torch"]


def test_dqn_trains():
    import dqn

    *_, (steps, score) = dqn.train(seed=0, limit=dqn.WARM_UP + 200)
    assert steps > dqn.WARM_UP
    assert score > 8
