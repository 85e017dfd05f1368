"""A replay loses no update of another thread's, and takes back nothing of another thread's."""

import contextlib
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops.graph.lowering import torch_steps
from smallops.native.abi import cpython
from smallops.native.runtime.autograd.gate import GATE
from tests.fusion.support import recorded, replayed
from tests.support import run_python

pytestmark = pytest.mark.native

X, MINUS = torch.ones(1), -torch.ones(1)


@pytest.fixture
def midway(monkeypatch):
    """Give a list of actions. Another thread takes them when a replay next comes to an op that is torch's."""
    actions, binding_for = [], torch_steps.binding_for

    def interrupted(*operands):
        def call(*args, **kwargs):
            while actions:
                pool.submit(actions.pop()).result()
            return function(*args, **kwargs)

        function = binding_for(*operands)
        return call

    monkeypatch.setattr(torch_steps, "binding_for", interrupted)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield actions
    assert not actions, "no replay came that far"


def warmed(function, *args):
    fused = smallops.fuse(function, strict=True)
    for _ in range(6):
        fused(*args)
    with replayed():
        fused(*args)
    return fused


class Slotted:
    __slots__ = ("steps",)


def in_a_cell():
    steps = 0

    def count():
        nonlocal steps
        steps += 1

    return count, lambda: steps


def in_an_attribute(holder):
    def count():
        holder.steps += 1

    holder.steps = 0
    return count, lambda: holder.steps


def in_an_item(holder, key):
    def count():
        holder[key] += 1

    return count, lambda: holder[key]


COUNTERS = {
    "cell": in_a_cell,
    "attribute": lambda: in_an_attribute(types.SimpleNamespace()),
    "slot": lambda: in_an_attribute(Slotted()),
    "dict": lambda: in_an_item({"steps": 0}, "steps"),
    "list": lambda: in_an_item([0], 0),
}


@pytest.mark.parametrize("make", COUNTERS.values(), ids=COUNTERS)
def test_a_count_in_the_middle_of_a_replay(midway, make):
    count, read = make()
    fused = warmed(lambda x: (count(), x.cosh()), X)
    midway.append(count)
    fused(X)
    with replayed():
        fused(X)
    assert read() == 10


@pytest.mark.parametrize(("stats", "key", "other"), [({"a": 1000, "b": 0}, "a", "b"), ([1000, 0], 0, 1)])
def test_the_items_of_an_argument(midway, stats, key, other):
    def program(x, stats):
        stats[key] += 1
        return x.cosh()

    fused = warmed(program, X, stats)
    midway.append(in_an_item(stats, key)[0])
    fused(X, stats)
    midway.append(in_an_item(stats, other)[0])
    with replayed():
        fused(X, stats)
    assert (stats[key], stats[other]) == (1010, 1)


def test_an_item_that_is_added_to_an_argument(midway):
    fused, entries = smallops.fuse(lambda x, entries: entries.setdefault("y", x.cosh()), strict=True), {}
    for _ in range(3):
        fused(X, {})
    midway.append(lambda: entries.update(y=5))
    assert (fused(X, entries), entries) == (5, {"y": 5})


def test_a_best_value(midway):
    agent = types.SimpleNamespace(best=0.0)

    def program(x):
        if (value := x.cosh().item()) > agent.best:
            agent.best = value

    fused = smallops.fuse(program, strict=True)
    for value in range(1, 7):
        fused(X * value)
    midway.append(lambda: setattr(agent, "best", 1e9))
    fused(X * 7)
    assert agent.best == 1e9


def test_a_toggle(midway):
    agent = types.SimpleNamespace(turn="a")

    def toggle():
        agent.turn = "b" if agent.turn == "a" else "a"

    fused = warmed(lambda x: (toggle(), x.cosh()), X)
    midway.append(toggle)
    fused(X)
    assert agent.turn == "b"


def test_a_list_or_a_dict_that_is_swapped_for_a_new_one(midway):
    agent = types.SimpleNamespace(log=[], stats={})

    def program(x):
        agent.log.append(y := x.cosh())
        agent.stats["last"] = y

    fused = warmed(program, X)
    midway.append(lambda: setattr(agent, "log", []))
    fused(X)
    midway.append(lambda: setattr(agent, "stats", {}))
    fused(X)
    assert (len(agent.log), list(agent.stats)) == (2, ["last"])


def test_a_gradient_from_another_threads_pass(midway):
    weight = torch.ones(1, requires_grad=True)
    fused = smallops.fuse(lambda x: (weight * x.sign().cosh().floor()).sum().backward(), strict=True)
    for _ in range(3):
        fused(X)
        weight.grad = None
    midway.append(lambda: (weight * 10).sum().backward())
    fused(X)
    assert weight.grad == 11


@contextlib.contextmanager
def a_pass_under_way():
    has_begun, may_end = threading.Event(), threading.Event()
    (leaf := torch.ones((), requires_grad=True)).register_hook(lambda _: has_begun.set() or (may_end.wait(30) and None))
    with ThreadPoolExecutor(1) as pool:
        pool.submit((leaf * 2).backward)
        assert has_begun.wait(30)
        yield
        may_end.set()


@contextlib.contextmanager
def a_claim():
    _held = cpython.object_at(GATE.claim)
    yield


@contextlib.contextmanager
def no_gate():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GATE, "passes", 0)
        yield


@pytest.mark.parametrize("block", [a_pass_under_way, a_claim, no_gate])
def test_no_replay_adds_to_a_gradient_unless_it_is_known_to_be_alone(block):
    (weight := torch.ones(1, requires_grad=True)).grad = torch.zeros(1)
    fused = recorded(lambda: (weight * 2).sum().backward())
    with block(), smallops.profile() as profile:
        fused()
    assert [route for name, route, _ in profile.calls if name.startswith("fuse")] == ["torch"]
    assert weight.grad == 10


def test_a_conflict_takes_back_writes_draws_and_versions(midway):
    (count, read), total, weight = in_a_cell(), torch.zeros(1), torch.ones(1, requires_grad=True)
    fused = warmed(lambda x: (count(), total.add_(torch.rand(1)), x.cosh() * weight), X)
    torch.manual_seed(0)
    expected = total + torch.rand(1), total._version + 1, torch.get_rng_state()
    torch.manual_seed(0)
    midway.append(count)
    fused(X)
    assert_close((total, total._version, torch.get_rng_state()), expected)
    assert read() == 9
    assert smallops.explain(fused, X).route == "torch"


def replays_beside_a_thread(fused):
    """Count those of one call, of a function that is replayed while it is alone."""
    if len(sys._current_frames()) == 1:
        assert smallops.explain(fused, X).route == "numba"
    with ThreadPoolExecutor(1) as pool, smallops.profile() as profile:
        pool.submit(int).result()
        fused(X)
    return profile.routes["numba"]


def test_a_count_beside_a_write_that_cannot_be_taken_back():
    (count, read), large, index = in_a_cell(), torch.zeros(1 << 16), torch.tensor([0])
    fused = smallops.fuse(lambda x: (count(), large.index_put_((index,), x)), strict=True)
    for _ in range(6):
        fused(X)
    replays = replays_beside_a_thread(fused)
    assert (read(), replays) == (7, 0)


@pytest.mark.parametrize("is_argument", [False, True])
def test_four_threads_count(is_argument):
    shared, interval = {"steps": 0}, sys.getswitchinterval()

    def forward(x, stats=None):
        (stats or shared)["steps"] += 1
        return x.cosh()

    args = (X, shared) if is_argument else (X,)
    fused = warmed(forward, *args)
    threads = [threading.Thread(target=lambda: [fused(*args) for _ in range(500)]) for _ in range(4)]
    shared["steps"] = 1000
    sys.setswitchinterval(1e-5)
    try:
        with smallops.profile() as profile:
            [each.start() for each in threads], [each.join() for each in threads]
    finally:
        sys.setswitchinterval(interval)
    assert shared["steps"] == 3000
    assert profile.routes["numba"] > 0


WRITES = {
    "a column": lambda table: table[:, 0].add_(1),
    "a column, from the other": lambda table: table[:, 0].add_(table[:, 2] + 1),
    "a scatter": lambda table: table.index_put_((torch.arange(3), torch.zeros(3).long()), table[:, 0] + 1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_branch_takes_back_only_its_own_elements(midway, write):
    table = torch.zeros(3, 3)
    fused = recorded(lambda x: (write(table), 1 if x.sinh() > 0 else 2), X)
    midway.append(lambda: table[:, 1].add_(1))
    assert fused(MINUS)[1] == 2
    assert table.tolist() == [[5, 1, 0]] * 3


def test_a_draw_before_a_branch_is_rewound_beside_an_idle_thread(midway):
    def program(x):
        return torch.randn(1), torch.empty(3).exponential_(), torch.randn(20), 1 if x > 0 else 2

    fused = recorded(program, X)
    for x in (MINUS, MINUS, X, MINUS, X):
        torch.manual_seed(0)
        expected = program(x), torch.get_rng_state()
        torch.manual_seed(0)
        assert_close((fused(x), torch.get_rng_state()), expected)
    with replayed():
        fused(X)


DRAWS = {
    "after its draw": lambda x: (torch.rand(1), x.sinh()),
    "between its draws": lambda x: (torch.rand(1), x.sinh(), torch.rand(1)),
    "during its draw": lambda x: (torch.empty(1).cauchy_(), x),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_another_threads_draw_is_not_rewound(midway, draw):
    fused, theirs = recorded(lambda x: (drawn := draw(x), 1 if drawn[1] > 0 else 2), X), []
    midway.append(lambda: theirs.extend(torch.rand(9).tolist()))
    fused(MINUS)
    assert set(theirs).isdisjoint(torch.rand(20).tolist())
    assert smallops.explain(fused, X).route == "torch"  # or it would keep only the draws that take its path


def test_a_draw_of_uncertain_length_before_a_branch_runs_as_written_beside_threads():
    fused = smallops.fuse(lambda x: (torch.poisson(x), 1 if x > 0 else 2), strict=True)
    for _ in range(4):
        fused(X)
    assert replays_beside_a_thread(fused) == 0


def test_the_first_recording_of_a_process_loses_no_update():
    program = """
        import sys, threading, torch, smallops

        class Counting(torch.nn.Module):
            def forward(self, x):
                self.count += 1
                return x.tanh()

        sys.setswitchinterval(2)  # Python itself may switch threads within `Module.__setattr__`
        module = Counting()
        module.count, fused = 0, smallops.fuse(module.forward)
        threads = [threading.Thread(target=lambda: [fused(torch.ones(2)) for _ in range(50)]) for _ in range(3)]
        [each.start() for each in threads], [each.join() for each in threads]
        assert module.count == 150, module.count
    """
    run_python(program)
