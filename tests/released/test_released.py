"""What users stored with each release still opens, whole. A folder was written by the commit of its name."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops import thresholds
from tests.fusion.support import replayed, settle
from tests.released import contents
from tests.support import run_python

X = torch.tensor([0.5, -2.0])


@pytest.fixture(params=["457af29", "2bc8224"])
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
        assert_close(vars(each).get("_tree"), vars(expected).get("_tree"))
    assert vars(objects["stateful"][name]).keys() == vars(expected).keys()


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


def test_public_names(folder):
    assert pickle.loads((folder / "names.pickle").read_bytes()).items() <= contents.public_names().items()


def test_a_process_that_has_not_imported_smallops(folder):
    by_old_path = b"csmallops.fusion.kernel\nKernel\n."
    run_python(f"""
        import pickle, sys
        pickle.loads({by_old_path!r})
        pickle.load(open({str(folder / "objects.pickle")!r}, "rb"))
        assert "numba" not in sys.modules
    """)


@torch.no_grad()
def test_a_model_that_was_recorded_under_accelerate():
    folder = Path(__file__).with_name("2bc8224")
    saved = torch.load(folder / "accelerated_model.pt", weights_only=False)
    pickled = pickle.loads((folder / "accelerated_model.pickle").read_bytes())
    for loaded in (saved, pickled, copy.deepcopy(saved)):
        assert_close(loaded.state_dict(), contents.module().state_dict())
        assert_close(loaded(X), contents.module()(X))
        with smallops.accelerate():
            assert_close([loaded(X) for _ in range(500)][-1], contents.module()(X))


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
