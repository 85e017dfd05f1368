"""After an error in a replay, the program's state is what Python would have left, and the error is torch's own."""

import math
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional
from torch.testing import assert_close

import smallops
from smallops import rl
from smallops.graph.lowering import torch_steps
from smallops.ops import stream
from tests.fusion.support import recorded, replayed, warns_once

pytestmark = pytest.mark.native

GOOD, BAD = torch.tensor([0]), torch.tensor([1 << 30])
TABLE = torch.arange(3.0)
LARGE = 1 << 16  # elements, of which a scatter gets no backup


def assert_fails_alike(make, good=GOOD, bad=BAD):
    """`make` gives a function, and another that tells of its state. The calls around the bad one must be replays."""

    def history(fuses):
        torch.manual_seed(0)
        function, state = make()
        function = smallops.fuse(function, strict=True) if fuses else function
        for _ in range(6):
            function(good)
        with pytest.raises((IndexError, RuntimeError, ValueError, RuntimeWarning)) as raised:
            function(bad)
        if fuses:
            assert smallops.explain(function, good).route == "numba"
        return (raised.type, str(raised.value)), (state(), torch.get_rng_state())

    (error, actual), (expected_error, expected) = history(True), history(False)
    assert error == expected_error
    assert_close(actual, expected, equal_nan=True)


def test_counts_appends_and_draws_before_a_failed_validation():
    def make():
        agent = types.SimpleNamespace(count=0, log=[], finished=0)

        def forward(x):
            agent.count += 1
            agent.log.append(x * 2)
            action = Categorical(logits=functional.dropout(x)).sample()
            agent.finished += 1
            return action

        return forward, lambda: vars(agent)

    assert_fails_alike(make, torch.ones(4), torch.full((4,), math.nan))


WRITES = {
    "whole": lambda x, index: x.add_(1),
    "a column": lambda x, index: x[:, 1].add_(1),
    "a block, twice": lambda x, index: (x[::2, 1:3].add_(1), x.T[1:, ::3].mul_(2), x[::2, 1:3].add_(1)),
    "from itself": lambda x, index: x[0].add_(x[1]),
    "out": lambda x, index: torch.add(x[1], 1, out=x[0]),
    "a scatter": lambda x, index: x.index_put_((index * 0,), x[1] + 1),
    "torch's": lambda x, index: x.cosh_().clamp_(max=2),
    "a draw": lambda x, index: x.uniform_(),
    "a draw of torch's": lambda x, index: x.exponential_(),
    "half a pair of normals": lambda x, index: x.add_(torch.randn(1)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_before_an_error_is_made_once(write):
    def make():
        x, later = torch.arange(24.0).view(6, 4) / 24, torch.zeros(1)
        return lambda index: (write(x, index), later.add_(TABLE[index])), lambda: (x, x._version, later._version)

    assert_fails_alike(make)


def test_a_write_at_a_changing_place():
    def make():
        agent = types.SimpleNamespace(rows=torch.zeros(LARGE, 2), step=0)

        def program(index):
            agent.rows[agent.step] += 1
            agent.step += 1
            return TABLE[index]

        return program, lambda: (vars(agent), agent.rows._version)

    assert_fails_alike(make)


def test_a_generator_of_the_programs_own():
    def make():
        generator = torch.Generator().manual_seed(1)
        return lambda index: torch.rand(700, generator=generator) + torch.rand(1) + TABLE[index], generator.get_state

    assert_fails_alike(make)


def test_a_kernel_that_writes_and_then_fails():
    @smallops.kernel
    def count(counts, index):
        counts[1] += 1
        counts[index[0]] += 1

    def make():
        counts, calls = torch.zeros(2), []
        return lambda index: (calls.append(1), count(counts, index)), lambda: (counts, calls)

    assert_fails_alike(make)


def test_a_kernel_whose_result_changes_shape_after_a_write():
    head, calls = smallops.kernel(lambda x: x[: x[-1]].copy()), torch.zeros(())
    fused = recorded(lambda x: calls.add_(1) * 0 + head(x).sum(), torch.arange(3))
    assert (fused(torch.arange(3) + 1), calls) == (6, 5)


@pytest.mark.parametrize("library", [torch.optim, smallops.optim])
def test_gradients_and_an_optimizers_step(library):
    def make():
        net = nn.Linear(3, 1)
        optimizer = library.Adam(net.parameters())

        def step(index):
            optimizer.zero_grad()
            net(TABLE).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            net(TABLE * 2).sum().backward()
            return TABLE[index]

        return step, lambda: (
            [(each, each.grad, each._version) for each in net.parameters()],
            [*optimizer.state.values()],
        )

    assert_fails_alike(make)


def test_the_functions_own_blocks_see_the_error():
    seen, total = [], torch.zeros(())

    def program(index):
        try:
            return total.add_(1) + TABLE[index]
        except IndexError as error:
            seen.append(type(error))
        finally:
            total.add_(10)

    assert (recorded(program, GOOD)(BAD), seen, total) == (None, [IndexError], 55)


@pytest.mark.parametrize("kind", [rl.ReplayBuffer, rl.PrioritizedReplayBuffer])
def test_a_large_buffer_is_backed_up_by_rows(kind):
    def make():
        buffer, calls = kind(LARGE, {"x": ((3,), torch.float32)}), []

        def step(index):
            calls.append(1)
            buffer.add(torch.rand(2, 3))
            with torch.no_grad():
                return buffer.sample(4), TABLE[index]

        return step, lambda: (buffer.state_dict(), buffer._fields, calls)

    assert_fails_alike(make)


def test_a_branch_leaves_no_row_in_a_buffer():
    ours, theirs = (rl.PrioritizedReplayBuffer(LARGE, {"x": torch.float32}) for _ in range(2))

    def step(buffer, x):
        if x > 0:
            return x + 1
        buffer.add(x)
        return x + 1 if x < -1 else buffer.add(x * 2)

    fused = smallops.fuse(step, strict=True)
    for x in torch.tensor([-2.0, -2, -2, -0.5, -0.5, -0.5, -2, -0.5, -2]):
        fused(ours, x), step(theirs, x)
    assert_close((ours.state_dict(), ours._fields), (theirs.state_dict(), theirs._fields))


@pytest.mark.parametrize("reads", [False, True])
def test_a_warning_of_numpys_that_is_an_error(reads):
    def make():
        calls, total = [], torch.zeros(1)

        def program(array):
            calls.append(1)
            total.add_(1)
            return torch.from_numpy(1 / ((torch.from_numpy(array) * 1).numpy() if reads else array))

        return program, lambda: (calls, total)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_fails_alike(lambda: _with_new_arrays(*make()), 1.0, 0.0)


def _with_new_arrays(program, state):
    return lambda value: program(np.full(1, value)), state


def test_an_interrupt_takes_the_call_back(monkeypatch):
    interrupts, total, calls = [], torch.zeros(()), []

    def cosh(x):
        if interrupts:
            raise KeyboardInterrupt
        return x.cosh()

    monkeypatch.setattr(torch_steps, "binding_for", lambda *_: cosh)
    fused = recorded(lambda index: (calls.append(1), total.add_(torch.rand(())).cosh(), TABLE[index]), GOOD)
    before = total.clone(), total._version, len(calls), torch.get_rng_state()
    interrupts.append(1)
    with pytest.raises(KeyboardInterrupt):
        fused(GOOD)
    assert_close((total, total._version, len(calls), torch.get_rng_state()), before)


class TestAPointOfNoReturn:
    @pytest.mark.parametrize("bad", [torch.tensor([LARGE]), torch.tensor([3])], ids=["at it", "after it"])
    def test_only_the_writes_that_were_made_are_counted(self, bad):
        def make():
            tensors = before, large, after = torch.zeros(1), torch.zeros(LARGE), torch.zeros(1)

            def program(index):
                large[index] = before.add_(1)
                after.add_(1).add_(TABLE[index])
                large[index] = before.add_(1)

            return program, lambda: [(each, each._version) for each in tensors]

        assert_fails_alike(make, bad=bad)

    def test_what_precedes_it_is_taken_back_if_it_fails_itself(self):
        def make():
            calls, large, total = [], torch.zeros(LARGE), torch.zeros(1)
            return lambda index: (calls.append(1), large.index_put_((index,), total.add_(1))), lambda: (calls, total)

        assert_fails_alike(make)

    def test_an_effect_may_follow_all_that_can_fail(self):
        def make():
            calls, large = [], torch.zeros(LARGE)
            return lambda index: (large.index_put_((index,), TABLE[1]), TABLE[index], calls.append(1)), lambda: calls

        assert_fails_alike(make, bad=torch.tensor([3]))

    @pytest.mark.parametrize(
        ("reason", "rest"),
        [
            (("irreversible", "branches"), lambda index, calls: 1 if index > 0 else 2),
            (("irreversible", "validates"), lambda index, calls: Categorical(logits=TABLE * index)),
            (("irreversible", "after an assignment"), lambda index, calls: (calls.append(1), TABLE[index])),
        ],
    )
    def test_what_may_not_follow_it(self, reason, rest):
        large, calls = torch.zeros(LARGE), []
        fused = smallops.fuse(lambda index: (large.index_put_((index,), large[0] + 1), rest(index, calls)))
        with warns_once(*reason):
            for _ in range(4):
                fused(GOOD)
        assert large[0] == 4

    def test_a_generator_that_cannot_be_rewound(self, monkeypatch):
        monkeypatch.setattr(stream, "can_rewind", lambda _: False)
        fused = smallops.fuse(lambda: 1 if torch.rand(()) < 2 else 0)
        with warns_once("irreversible", "cannot be rewound"):
            assert [fused() for _ in range(3)] == [1] * 3


@pytest.mark.parametrize(
    "change",
    [
        lambda items, x: items.__setitem__(1, x + 1),
        lambda items, x: items.append(x + 1),
        lambda items, x: items.pop(0),
        lambda items, x: items.reverse(),
    ],
)
def test_changes_to_a_list_among_the_arguments(change):
    fused = smallops.fuse(change, strict=True)
    for _ in range(3):
        fused([TABLE * 2, TABLE * 3, 4], TABLE)
    ours, theirs = ([TABLE * 5, TABLE * 6, 4] for _ in range(2))
    with replayed():
        assert_close(fused(ours, TABLE), change(theirs, TABLE))
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "change",
    [
        lambda entries, x: entries.update(b=x + 1, d=2),
        lambda entries, x: entries.pop("b"),
        lambda entries, x: entries.update(a=entries.pop("a")),
        lambda entries, x: entries.clear(),
    ],
)
def test_changes_to_a_dict_among_the_arguments(change):
    fused = smallops.fuse(change, strict=True)
    for _ in range(3):
        fused({"a": TABLE * 2, "b": TABLE * 3, "c": 4}, TABLE)
    ours, theirs = ({"a": TABLE * 5, "b": TABLE * 6, "c": 4} for _ in range(2))
    with replayed():
        assert_close(fused(ours, TABLE), change(theirs, TABLE))
    assert list(ours) == list(theirs)
    assert_close(ours, theirs)


@pytest.mark.parametrize("width", [200, 1500])
def test_a_training_step_needs_no_backup_of_its_weights(width):
    net, target = nn.Linear(width, width), nn.Linear(width, width)
    optimizer = smallops.optim.Adam(net.parameters())

    def step(x):
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()
        rl.polyak_update_(target, net, 0.1)

    fused, x = smallops.fuse(step, strict=True), torch.ones(width)
    fused(x)
    assert smallops.explain(fused, x).plan.layout.scratch_size < 3 * net.weight.nbytes
