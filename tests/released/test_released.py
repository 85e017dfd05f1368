"""What users stored with each release still opens, whole. A folder was written by the commit of its name."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from smallops import thresholds
from tests.fusion.support import replayed, settle
from tests.released import contents

X = torch.tensor([0.5, -2.0])


@pytest.fixture(params=["457af29"])
def folder(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def objects(folder):
    return pickle.loads((folder / "objects.pickle").read_bytes())


@pytest.mark.parametrize("name", contents.STATEFUL)
def test_rl_objects(folder, objects, name):
    make, use = contents.STATEFUL[name]
    (loaded := make()).load_state_dict(torch.load(folder / "state_dicts.pt", weights_only=True)[name])
    use(expected := contents.used(name))
    for each in (loaded, objects["stateful"][name]):
        use(each)
        assert_close(each.state_dict(), expected.state_dict())


def test_optimizers(objects):
    for loaded, expected in zip(objects["optimizers"], contents.optimizers(), strict=True):
        assert type(loaded) is type(expected)
        assert_close(*(contents.step(each).param_groups[0]["params"] for each in (loaded, expected)))
        assert_close(loaded.state_dict()["state"], expected.state_dict()["state"])


def test_functions(objects):
    assert objects["functions"] == contents.functions()
    assert objects["kernel"](X) == 0.5
    settle(objects["fused"], X)
    with replayed():
        assert_close(objects["fused"](X), X.tanh())


@torch.no_grad()
def test_a_fused_module(folder):
    loaded = torch.load(folder / "fused_module.pt", weights_only=False)
    settle(loaded, X)
    with replayed():
        assert_close(loaded(X), contents.module()(X))


def test_thresholds(folder):
    with thresholds.override(numba=1):
        thresholds.load(folder / "thresholds.toml")
        assert (thresholds.get("mul", torch.int64).numba, thresholds.get("functional.linear").numba) == (123, 4567)
