"""Pickles that are written now name only public paths, and carry a version."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops import migrations, optim, rl
from tests.released import contents

PUBLIC = {*contents.public_names(), "smallops.migrations.load_decorated"}

MAKERS = {
    **{name: lambda name=name: contents.used(name) for name in contents.STATEFUL},
    **{f"optimizer {index}": lambda index=index: contents.optimizers()[index] for index in range(4)},
    "fused function": lambda: smallops.fuse(torch.tanh),
    "fused module": lambda: smallops.fuse(contents.module()),
    "kernel": lambda: smallops.kernel(contents.first),
}
every_object = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def paths_in(pickled):
    """Return the paths in smallops that a pickle names. Up to protocol 3, each is the argument of one opcode."""
    paths = {argument.replace(" ", ".") for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    return {path for path in paths if path.startswith("smallops")}


def test_functions_and_classes_go_by_their_public_paths():
    for path, item in contents.public_names().items():
        assert paths_in(pickle.dumps(item, 3)) == {path}


@every_object
def test_objects_name_only_public_paths(make):
    assert set() < paths_in(pickle.dumps(make(), 3)) <= PUBLIC


def test_so_does_what_cloudpickle_copies():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Statistics(rl.RunningMeanStd):
        pass

    pickled = cloudpickle.dumps((Statistics(), smallops.fuse(lambda x: -x), smallops.kernel(lambda x: x[0])), 3)
    assert paths_in(pickled) == {"smallops.rl.RunningMeanStd", "smallops.migrations.load_decorated"}
    statistics, negated, first = pickle.loads(pickled)
    assert (statistics.count, first(negated(torch.ones(1)))) == (0, -1)


@every_object
def test_a_newer_pickle_is_refused(make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "PICKLE_VERSION", 3)
        pickled = pickle.dumps(make())
    with pytest.raises(ValueError, match="format version 3, from a newer smallops; this one reads up to 2"):
        pickle.loads(pickled)


def test_a_newer_state_dict_is_refused():
    statistics = rl.RunningMeanStd()
    with pytest.raises(ValueError, match="format version 2, from a newer smallops"):
        statistics.load_state_dict(statistics.state_dict() | {"version": 2})


@every_object
def test_the_version_stays_out_of_objects(make):
    for each in (original := make(), pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        assert type(each) is type(original)
        assert "_pickle_version" not in vars(each)


@pytest.mark.parametrize("flag", [False, True])
def test_options_are_kept(flag):
    assert copy.deepcopy(smallops.fuse(torch.tanh, strict=flag)).__smallops__.strict is flag
    assert copy.deepcopy(smallops.kernel(contents.first, check_bounds=flag))._jitted.options["boundscheck"] is flag


def test_an_optimizers_state_dict_has_no_version():
    ours, torchs = (kind([torch.ones(2)]).state_dict() for kind in (optim.Adam, torch.optim.Adam))
    assert ours == torchs


def test_weights_only_needs_only_the_class_to_be_allowed():
    torch.save(statistics := contents.used("moments"), file := io.BytesIO())
    with torch.serialization.safe_globals([rl.RunningMeanStd]):
        assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True).state_dict(), statistics.state_dict())
