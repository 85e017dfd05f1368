"""What a recording cannot follow, and what a replay leaves out. docs/fuse-limits.md lists the same."""

import contextlib
import itertools
import queue
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops.fusion import budget
from smallops.native.abi.function import SIZES_TO_GENERALIZE
from tests.fusion.support import check, recordings, replayed, settle, warns_once
from tests.support import NATIVE, jit, run_python


class Subclass(torch.Tensor):
    pass


def catches(x):
    try:
        return torch.ones(3)[x.long()]
    except IndexError:
        return x


def catches_later(x):
    try:
        with torch.no_grad():
            return torch.rand(8)[x.long() * 2 - 8]
    except (KeyError, IndexError):
        return x


def suppresses(x):
    with contextlib.suppress(IndexError):
        return torch.ones(3)[x.long()]
    return x


class Pair(tuple):
    def __new__(cls, a, b):
        return super().__new__(cls, (a, b))


def reseeds(x):
    torch.manual_seed(3)
    return x + torch.rand(2)


def assigns_data(x):
    x.data = x + 1
    return x


def under_autocast(x):
    with torch.autocast("cpu"):
        return x[None] @ x[:, None]


def popping():
    waiting = list(range(9))
    return lambda x: x + waiting.pop()


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: grad * 2)


def has_many(x):
    print(end="")
    positive = x.unique()
    x.data_ptr()
    return positive + random.random()


def from_a_queue():
    waiting = queue.SimpleQueue()
    for n in range(9):
        waiting.put(torch.full((2,), n))
    return lambda x: x + waiting.get()


def counting():
    counter = itertools.count()
    return lambda x: x + next(counter)


# Each maker gives a fresh function, since some have state.
NOTICED = {
    ("raw-values", "list of tensors"): lambda: lambda x: torch.tensor([x[0], x[1]]),
    ("dynamic-shape", "depends on values"): lambda: lambda x: x.unique(),
    ("compiled-call", "`random.random`"): lambda: lambda x: x + random.random(),
    ("compiled-call", "rand`"): lambda: lambda x: x + np.random.rand(),
    ("error", "catches an error of"): lambda: catches,
    ("error", "catches an error of an"): lambda: catches_later,
    ("error", "catches an error"): lambda: suppresses,
    ("compiled-call", "default_rng"): lambda: lambda x: x + (np.random.default_rng().random() < 2),
    ("result", "its result is a Pair"): lambda: lambda x: Pair(x + 1, x),
    ("compiled-call", "manual_seed"): lambda: reseeds,
    ("tensor-metadata", "assigns to `.data`"): lambda: assigns_data,
    ("tensor-metadata", "changes the shape"): lambda: lambda x: x.unsqueeze_(0) + 1,
    ("mode", "autocast"): lambda: under_autocast,
    ("mode", "within a function transform"): lambda: torch.func.grad(lambda x: x.sum() * x.max().item()),
    ("hook", "straight from a `Function`"): lambda: lambda x: Doubling.apply(x.requires_grad_()),
    ("state-change", "(waiting)"): popping,
    ("compiled-call", "`waiting.get`"): from_a_queue,
    ("hidden-state", "iterator"): counting,
    ("result", "its result['n'] is a set"): lambda: lambda x: {"n": {1}},
    ("tensor-metadata", "another dtype"): lambda: lambda x: (x + 1).view(torch.int32) + 1,
}


def outcomes(function):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    results = [function(torch.tensor([value, 1.0])) for value in (7.0, -2.0, 1.0, -3.0)]
    return [len(each["n"]) if isinstance(each, dict) else each for each in results]


@pytest.mark.parametrize("reason", NOTICED)
def test_what_cannot_be_recorded_runs_as_written(reason):
    def make():
        torch.manual_seed(0)
        return NOTICED[reason]()

    with warns_once(*reason):
        assert_close(outcomes(smallops.fuse(make())), outcomes(make()))
    if NATIVE:
        with pytest.raises(RuntimeError, match="cannot be recorded"):
            outcomes(smallops.fuse(make(), strict=True))


@pytest.mark.native
def test_one_warning_names_each_obstacle_and_its_line():
    with warns_once("compiled-call", "test_limits.py") as caught:
        outcomes(smallops.fuse(has_many))
    first, lines = has_many.__code__.co_firstlineno + 1, str(caught[0].message).splitlines()
    assert (caught[0].filename, caught[0].lineno) == (__file__, first)
    for number, (line, words) in enumerate(zip(lines, ["print", "shape", "data_ptr", "random"], strict=True), first):
        assert words in line
        assert f"line {number})" in line


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        (np.ones(2)[::-1], ("unusual-tensor", "NumPy array")),
        (torch.ones(2).half(), ("unusual-tensor", "dtype")),
        (torch.ones(2).to_sparse(), ("unusual-tensor", "not a plain, dense CPU tensor")),
        (torch.ones(2).as_subclass(Subclass), ("unusual-tensor", "subclass")),
        ([torch.ones(1)] * 300, ("limit", "too many arguments")),
    ],
)
def test_arguments_that_cannot_be_recorded(argument, reason):
    fused = smallops.fuse(lambda x: x * 2)
    with warns_once(*reason):
        for _ in range(3):
            assert type(fused(argument)) is type(argument)
            assert_close(fused(argument), argument * 2)


def test_the_warning_also_names_a_result_that_is_at_fault():
    with warns_once("dynamic-shape", "and its result[1] is a set"):
        smallops.fuse(lambda x: (x.unique(), {1}))(torch.ones(2))


def test_a_long_function_is_recorded_only_once_it_has_come_often(monkeypatch):
    monkeypatch.setattr(budget, "MAX_NODES_AT_ONCE", 2)
    fused, x = smallops.fuse(lambda x: x + 1 + 1 + 1 + 1), torch.zeros(())
    with warns_once("too-many-ops", "more than 2 ops, which take long to record"), recordings() as made:
        assert [fused(x) for _ in range(budget.CALLS_BEFORE_A_LONG_RUN)] == [4] * budget.CALLS_BEFORE_A_LONG_RUN
    assert len(made) == NATIVE
    settle(fused, x)
    with replayed():
        assert fused(x) == 4


@pytest.mark.native
def test_explain_and_profile_say_why_it_was_recorded():
    options = {"mode": "a"}
    fused, x = smallops.fuse(lambda x: x + len(options["mode"])), torch.ones(1)
    with smallops.profile() as profile:
        for options["mode"] in ["a"] * 3 + ["bb"] * 3:
            fused(x)
    assert "it is recorded: `options['mode']` has changed" in str(profile)
    assert str(smallops.explain(fused, x)).splitlines()[1:4] == [
        "  recorded 1 x: there was no recording yet",
        "  recorded 2 x: a second run checks the first",
        "  recorded 1 x: `options['mode']` has changed",
    ]


def test_with_and_finally_catch_nothing():
    def program(x):
        try:
            with torch.no_grad():
                return [each + 1 for each in (each * 2 for each in x)]
        finally:
            x.zero_()

    check(program, torch.ones(2))


def test_a_scripted_module_keeps_its_state_out_of_sight():
    dropout = jit().script(nn.Dropout(1.0))
    fused = smallops.fuse(lambda x: dropout(x))
    with warns_once("compiled-call"):
        assert [fused(torch.ones(())) for _ in map(dropout.train, (True, True, False))] == [0, 0, 1]


@pytest.mark.native
class TestWhatAReplayLeavesOut:
    def test_the_check_repeats_no_effect_on_any_path(self):
        program = """
            import types, torch, smallops
            agent, net = types.SimpleNamespace(count=0, log=[], total=torch.zeros(1)), torch.nn.Linear(1, 1)

            @smallops.fuse(strict=True)
            def step(x):
                agent.count += 1
                agent.log.append(x.item())
                agent.total.add_(1)
                return torch.distributions.Normal(net(x), 1) if x > 0 else net(x).detach().numpy()

            with smallops.profile() as profile:
                for value in [1.0, 1.0, 1.0, 1.0, -1.0] * 4:
                    step(torch.tensor([value]))
            print(agent.count, len(agent.log), int(agent.total), profile.routes["numba"] > 10)
        """
        assert run_python(program, SMALLOPS_CHECK="1").stdout.split() == ["20", "20", "20", "True"]

    def test_the_check_finds_a_stale_result_and_passes_the_rest(self):
        program = """
            import torch, smallops
            x, net = torch.ones(3), torch.nn.Linear(3, 3)
            optimizer = smallops.optim.Adam(net.parameters())

            @smallops.fuse(strict=True)
            def learn(x):
                optimizer.zero_grad()
                net(x.add_(torch.rand(3))).sum().backward()
                optimizer.step()

            with smallops.profile() as profile:
                for _ in range(5):
                    learn(x), smallops.mul_(x, 0.5), smallops.rl.sample_categorical(x)
            assert optimizer.state[net.bias]["step"] == 5 and x._version == 10
            assert profile.routes["numba"] >= 12, profile

            def fails(call):
                try:
                    call()
                except AssertionError as error:
                    print(str(error).splitlines()[0])

            smallops.observer.calls.Calls.call = lambda *_: None  # so that it misses something
            values = iter((1, 1, 2))
            stale = smallops.fuse(lambda x: x * next(values))
            stale(x), stale(x)
            fails(lambda: stale(x))
            smallops.neg.__smallops__.reference = torch.abs
            fails(lambda: smallops.neg(x))
        """
        lines = run_python(program, SMALLOPS_CHECK="1").stdout.splitlines()
        assert [line.partition(".")[0] for line in lines] == [
            "smallops' fuse(<lambda>) disagrees with torch about a result",
            "smallops' neg disagrees with torch about a result",
        ]


@pytest.mark.parametrize(("others", "waits"), [(0, 0), (SIZES_TO_GENERALIZE, 2)])
def test_a_call_waits_for_another_size_only_among_several_and_not_for_long(others, waits):
    counts = budget.Budget(is_strict=False, is_asked=False)
    counts.account.unconfirmed = others
    assert [counts.waits_for_another_size((1,), 0) for _ in range(4)] == [True] * waits + [False] * (4 - waits)
