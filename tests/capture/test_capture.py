"""What capture sees a function read, how it treats libraries and words its reasons, and what a second run catches."""

import dataclasses
import importlib.util
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from typing_extensions import deprecated

import smallops
from smallops.native.abi.search import ProbeError
from smallops.observer import frames, observer
from smallops.observer.calls import Calls
from tests.fusion.support import assert_follows, check, recordings, settle, warns_once

pytestmark = pytest.mark.native

X = torch.ones(1)


# Ways to read that no scan of names would know


def test_getattr_with_a_default_in_a_loop():
    holder = types.SimpleNamespace(gain=2.0)

    def read():
        total = 0
        for name in ("gain", "bias"):
            total += getattr(holder, name, 1.0)
        return total

    assert_follows(read, lambda: setattr(holder, "gain", 3.0))
    assert_follows(read, lambda: setattr(holder, "bias", 5.0))


def test_a_class_pattern():
    settings = dataclasses.make_dataclass("Settings", ["factor"])(2)
    kind = type(settings)

    def read():
        match settings:
            case kind(factor=by):
                return by

    assert_follows(read, lambda: setattr(settings, "factor", 3))


def test_an_attribute_of_a_metaclass():
    kind = type("Meta", (type,), {"factor": 2})("Settings", (), {})
    assert_follows(lambda: kind.factor, lambda: setattr(type(kind), "factor", 3))


def test_a_computed_or_absent_name_in_a_module():
    config = types.ModuleType("config")
    assert_follows(lambda: getattr(config, "SCALE", 1.0), lambda: setattr(config, "SCALE", 5))
    config.k = 2
    assert_follows(lambda: getattr(config, "K".lower()), lambda: setattr(config, "k", 3))


def test_an_attribute_that_only_a_later_argument_has():
    fused, tagged = smallops.fuse(lambda x: x * getattr(x, "weight", 1)), torch.ones(1)
    tagged.weight = 2
    settle(fused, X)
    with warns_once("tensor-attribute", "`weight` of an argument"):
        assert fused(tagged) == 2


@pytest.mark.parametrize("ask", [lambda x, known: x is known[0], lambda x, known: x in known[1]])
@pytest.mark.parametrize("order", [(0, 0, 0, 1), (1, 1, 1, 0)])
def test_whether_an_argument_is_a_known_tensor(ask, order):
    tensors = torch.ones(1), torch.ones(1)
    known = tensors[1], {tensors[1]: None}
    fused = smallops.fuse(lambda x: x * ask(x, known), strict=True)
    assert tuple(fused(tensors[which]) for which in order) == order


def test_what_kind_of_tensor_an_argument_is():
    leaf, parameter = torch.ones(1, requires_grad=True), nn.Parameter(torch.ones(1))
    fused = smallops.fuse(lambda x: x.detach() * isinstance(x, nn.Parameter), strict=True)
    assert [fused(x) for x in (leaf, leaf, leaf, parameter)] == [0, 0, 0, 1]
    fused = smallops.fuse(lambda x: x.detach() * x.is_leaf, strict=True)
    assert [fused(x) for x in (leaf, leaf, leaf, leaf * 1)] == [1, 1, 1, 0]


@pytest.mark.parametrize("use", [lambda x: x.grad is None, lambda x: setattr(x, "grad", None)], ids=["read", "assign"])
@pytest.mark.parametrize("where", ["argument", "attribute", "item"])
@pytest.mark.parametrize("first", ["leaf", "non-leaf", "retaining"])
@pytest.mark.filterwarnings("ignore:smallops")
def test_the_gradient_of_a_non_leaf_gives_only_torchs_warnings(use, where, first):
    holder = types.SimpleNamespace()

    def program(x):
        return use(x if where == "argument" else holder.tensor if where == "attribute" else holder.items[0])

    def make(kind):
        leaf = torch.ones(1, requires_grad=True)
        tensor = leaf if kind == "leaf" else leaf * 2
        if kind == "retaining":
            tensor.retain_grad()
        return tensor

    def warnings_of(function, kind):
        holder.tensor = make(kind)
        holder.items = [make(kind)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*not a leaf Tensor")
            function(make(kind))
        return [(each.filename, each.lineno) for each in caught]

    fused = smallops.fuse(program)
    for kind in [first] * 4 + ["non-leaf"] * 3 + ["leaf"]:
        assert warnings_of(fused, kind) == warnings_of(program, kind)


def test_an_array_that_the_call_writes_through_a_tensor():
    array = (tensor := torch.ones(1)).numpy()
    fused = smallops.fuse(lambda x: tensor.copy_(x) * float(array[0]))
    with warns_once("numpy", "also writes as a tensor"):
        assert [fused(X * n) for n in (1, 1, 1, 2)] == [1, 1, 1, 4]


@pytest.mark.parametrize("batch", [{"x": X}, [X]])
@pytest.mark.filterwarnings("ignore:smallops")
def test_a_container_that_is_an_argument_and_also_part_of_the_state(batch):
    holder, other = types.SimpleNamespace(last=None), batch.copy()
    stores, compares = (
        smallops.fuse(lambda given: setattr(holder, "last", given)),
        smallops.fuse(lambda given: given is other),
    )
    assert [(stores(each), compares(each), holder.last is each) for each in [batch] * 4 + [other]][-1] == (
        None,
        True,
        True,
    )


# Libraries


def test_a_function_within_a_librarys_decorator():
    net, holder = nn.Sequential(nn.Dropout(1.0)), types.SimpleNamespace(scale=2)
    wrapped = torch.autocast("cpu", enabled=False)(net)
    assert_follows(lambda: wrapped(X), net.eval)
    with warnings.catch_warnings(action="ignore"):
        assert_follows(deprecated("old")(lambda: holder.scale), lambda: setattr(holder, "scale", 3))


def test_a_stored_context_manager():
    weight, manager = torch.ones(1, requires_grad=True), torch.set_grad_enabled(True)

    def read():
        with manager:
            return (weight * 2).requires_grad

    assert_follows(read, lambda: setattr(manager, "mode", False))


@pytest.mark.filterwarnings("ignore:smallops")
def test_settings_of_numpy_and_of_warnings_are_set_at_each_call():
    fused = smallops.fuse(lambda: (np.seterr(all="ignore"), warnings.filterwarnings("ignore", "mine"))[1])
    with np.errstate():
        for reset in (False, False, False, False, True):
            if reset:
                np.seterr(all="warn"), warnings.filters.pop(0)
            fused()
            assert (np.geterr()["over"], warnings.filters[0][1].pattern) == ("ignore", "mine")


@pytest.mark.parametrize("name", ["code.model", "sched", "torch.mine"])
def test_the_programs_own_module_with_a_librarys_name(name, tmp_path):
    (path := tmp_path / "mine.py").write_text("SCALE = 2\ndef scale():\n    return SCALE\n")
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert_follows(module.scale, lambda: setattr(module, "SCALE", 3))


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.ReLU, "forward"), (functional, "relu"), (torch, "relu"), (torch.Tensor, "__neg__")]
)
def test_a_patch_to_torch(owner, name, monkeypatch):
    layer = nn.ReLU()
    fused = smallops.fuse(lambda x: -layer(x), strict=True)
    assert settle(fused, X) == -1
    monkeypatch.setattr(owner, name, lambda *_, **__: torch.zeros(1))
    assert fused(X) == 0


# Reasons


def test_only_what_runs_is_an_obstacle():
    class Agent:
        lock: threading.Lock

        def __init__(self):
            self.lock, self.verbose = threading.Lock(), False

        def act(self, x):
            if self.verbose:
                with self.lock:
                    print(eval("x"), torch.manual_seed(0))
            return x + 1

    check(Agent().act, X)


def test_a_refusal_names_the_line_that_ran():
    class Used:
        def act(self, x):
            self.seen.add(1) if 1 not in self.seen else self.seen.clear()

    class Unused:
        def act(self, x):
            self.seen.clear()

    agents = Used(), Unused()
    agents[0].seen = set()
    fused = smallops.fuse(lambda x: agents[0].act(x))
    with warns_once("state-change", "changes Python state (agents[0].seen)") as caught:
        for _ in range(4):
            fused(X)
    assert (caught[0].filename, caught[0].lineno) == (__file__, Used.act.__code__.co_firstlineno + 1)


def test_a_guard_prints_as_the_programs_expression():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Identity())

        def forward(self, x):
            return x * self.net[0].options["scale"].real

    fused = smallops.fuse(agent := Agent())
    with warns_once("keeps-changing", "`self.net[0].options['scale']` keeps changing"):
        agent.net[0].options = options = {}
        for options["scale"] in map(complex, range(20)):
            fused(X)


def test_the_reason_for_a_librarys_training_loop_is_true():
    model = pytest.importorskip("stable_baselines3").PPO(
        "MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1
    )
    model.learn(8)
    fused = smallops.fuse(model.train)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            fused()
    [warning] = [each for each in caught if "smallops" in str(each.message)]
    assert "permutation" in str(warning.message)
    with open(warning.filename) as file:
        assert "permutation" in file.readlines()[warning.lineno - 1]


def test_strict_raises_at_each_call():
    log = list(range(9))
    fused = smallops.fuse(lambda: log.pop(), strict=True)
    fused()
    for _ in range(3):
        with pytest.raises(RuntimeError, match="changes Python state"):
            fused()


def test_too_much_python(monkeypatch):
    monkeypatch.setattr(observer, "MAX_INSTRUCTIONS", 100)
    with warns_once("limit", "more than 100 steps"):
        assert smallops.fuse(lambda x: x * sum(n * n for n in range(100)))(X) == 328350


def test_too_many_values():
    table = list(range(30_000))
    check(lambda x: x * table[-2] * len(table), X)
    with warns_once("limit", "more than 20,000"):
        assert smallops.fuse(lambda x: x * max(table))(X) == 29_999


def test_a_python_whose_frames_are_not_known(monkeypatch):
    def fail():
        raise ProbeError("a frame's data was not found")

    monkeypatch.setattr(frames, "offsets", fail)
    with warns_once("unsupported", "cannot be observed"):
        assert settle(smallops.fuse(lambda x: x + 1), X) == 2


# The second run


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x * n,
        lambda x, n: x + torch.tensor([n]),
        lambda x, n: (torch.neg, torch.abs)[n % 2](x),
        lambda x, n: n,
    ],
)
def test_a_second_run_catches_what_the_observer_misses(use, monkeypatch):
    monkeypatch.setattr(Calls, "call", lambda *_: None)
    values = iter(range(9))
    fused = smallops.fuse(lambda x: use(x, next(values)))
    with warns_once("hidden-state", "two runs differed"):
        assert [fused(X) for _ in range(5)] == [use(X, n) for n in range(5)]


def test_effects_happen_once_a_call_and_the_candidate_goes_away():
    fused, x = smallops.fuse(lambda x: x.add_(1), strict=True), torch.zeros(1)
    with recordings() as made:
        assert [fused(x).item() for _ in range(9)] == list(range(1, 10))
    assert (len(made), fused.__smallops__.store.candidates) == (2, [])
