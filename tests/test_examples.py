import pytest

import smallops

pytest.importorskip("gymnasium")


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
