"""A fused function that calls a fused step in a loop must do just what the same loop does without `fuse`."""

import array
import collections
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops.capture.loops.templates import Template
from smallops.fusion import recording
from smallops.graph import passes, subgraphs
from tests.fusion.support import agree, captured, form, randoms, recorded, replayed, warns_once
from tests.support import NATIVE

TURNS = 12
State = collections.namedtuple("State", "hidden count")
PROGRAMS = {}


def program(reuses=True, subroutine=True):
    """Register a function that is given the decorator for its step. It returns the loop, and maybe its state."""
    return lambda make: PROGRAMS.update({make.__name__: (make, reuses, subroutine and reuses)})


def iterated(step, x, turns=TURNS):
    for _ in range(turns):
        x = step(x)
    return x


@program()
def a_cell_over_slices(fuse):
    cell = fuse(nn.GRUCell(3, 3))

    @torch.no_grad()
    def loop(x):
        sequence, hidden, seen = x[:, None] * torch.arange(TURNS)[:, None], torch.zeros(2, 3), []
        for at in range(TURNS):
            seen.append(hidden := cell(sequence[:, at], hidden))
        return torch.stack(seen), hidden

    return loop


@program()
def an_index_into_buffers(fuse):
    source, log = torch.randn(TURNS, 3), torch.zeros(TURNS + 1, 2, 3)

    @fuse
    def step(x, at, *, scale):
        log[at + 1] = x * source[at] + log[at]
        return x * scale + at / 10

    def loop(x):
        for at in range(TURNS):
            x = step(x, at, scale=1 / (at + 1))
        return x

    return loop, lambda: (log, log._version)


@program()
def a_method_that_assigns(fuse):
    class Walker:
        def __init__(self):
            self.position, self.time = torch.zeros(2, 3), 0

        @fuse
        def step(self, push):
            self.position = self.position + push * torch.randn(2, 3) + self.time
            self.time += 1
            return {"where": self.position, "time": self.time}

    walker = Walker()
    return lambda x: [walker.step(x) for _ in range(TURNS)], lambda: (walker.position, walker.time)


@program()
def writes_to_what_it_is_given(fuse):
    total, out = torch.zeros(3), torch.zeros(TURNS, 2, 3)

    @fuse
    def step(x, row):
        total.add_(x.sum(0))
        row[0] = total
        x.mul_(0.5)

    def loop(x):
        for row in out:
            step(x, row)

    return loop, lambda: (total, out, total._version, out._version)


@program()
def ops_that_torch_makes(fuse):
    weight = torch.randn(3)

    def loop(x):
        fixed = x.cos()
        for _ in range(TURNS):
            x = step(x, fixed)
        return x

    step = fuse(lambda x, fixed: torch.atan2(x.erf(), weight).erf() + fixed.erf().cosh().erf())
    return loop


@program()
def a_distribution_and_views(fuse):
    @fuse
    def step(state):
        action = torch.distributions.Categorical(logits=state.hidden).sample()
        left, right = torch.cat([state.hidden + action[:, None], state.hidden], 1).chunk(2, 1)
        return State((left * right).tanh()[:, None].squeeze(1), state.count + 1)

    return lambda x: iterated(step, State(x, torch.zeros(())))


@smallops.kernel
def jitter(state, x, size):
    state[0] += np.random.rand()
    return x + state[0] * size, np.ones(2, np.bool_)


@program()
def a_kernel_that_draws_and_writes(fuse):
    state = torch.zeros(1)
    step = fuse(lambda x, size: jitter(state, x, size)[0].float() * torch.rand(3))

    def loop(x):
        for at in range(TURNS):
            x = step(x, at)
        return x

    return loop, lambda: (state, state._version)


@program()
def a_generator_of_its_own(fuse):
    generator = torch.Generator().manual_seed(1)
    step = fuse(lambda x: x + torch.rand(3, generator=generator))
    return lambda x: iterated(step, x), generator.get_state


@program()
def loops_within_loops(fuse):
    inner = fuse(lambda x: x.sin() + 1)
    middle = fuse(lambda x: iterated(inner, x * 2, 5))
    return lambda x: iterated(middle, x)


@program()
def whole_training_steps(fuse):
    layer = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 0.05, momentum=0.5)

    @fuse
    def step(x):
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()

    step(torch.ones(2, 3))
    return lambda x: [step(x + at / 10) for at in range(TURNS)], lambda: (
        layer.weight,
        layer.weight._version,
        layer.bias.grad,
    )


@program()
def gradients_that_add_up(fuse):
    layer = nn.Linear(3, 1)
    step = fuse(lambda x: layer(x).square().mean().backward())

    def loop(x):
        layer.zero_grad()
        for at in range(TURNS):
            step(x + at)

    return loop, lambda: layer.weight.grad


@program()
def a_setting_that_changes_half_way(fuse):
    settings = types.SimpleNamespace(mode="add")
    step = fuse(lambda x: x + 1 if settings.mode == "add" else x * 0.5)

    def loop(x):
        settings.mode = "add"
        x = iterated(step, x)
        settings.mode = "mul"
        return iterated(step, x)

    return loop


@program()
def a_branch_on_the_index(fuse):
    step = fuse(lambda x, at: x + at if at < 7 else x * 0.5)

    def loop(x):
        for at in range(2 * TURNS):
            x = step(x, at)
        return x

    return loop


@program()
def an_argument_that_stays_for_a_while(fuse):
    table = torch.randn(2 * TURNS, 3)
    step = fuse(lambda x, row: x * 0.5 + row + table[0])

    def loop(x):
        for at in range(2 * TURNS):
            x = step(x, table[max(at - 5, 0)])
        return x

    return loop


@program()
def rows_that_come_to_overlap(fuse):
    step = fuse(lambda target, source: target.add_(source * 2).mul_(source))

    def loop(x):
        rows = x.sum(0) * torch.arange(TURNS)[:, None] / 20
        for at in range(TURNS):
            step(rows[at], rows[TURNS - 2 - at])
        return rows

    return loop


@program()
def a_branch_after_the_loop(fuse):
    log = torch.zeros(TURNS, 2, 3)

    @fuse
    def step(x, at):
        log[at] += x * torch.rand(3)
        return x * 1.1

    def loop(x):
        for at in range(TURNS):
            x = step(x, at)
        return x + 1 if x.sum() > 0 else x - 1

    return loop, lambda: log


@program()
def a_result_that_a_later_op_reads_last(fuse):
    cell = fuse(nn.LSTMCell(3, 3))
    return torch.no_grad()(lambda x: iterated(lambda state: cell(x, state), (x, x)))


@program(subroutine=False)
def a_constant_for_an_op_of_torchs(fuse):
    step = fuse(lambda x, scale: x * 0.5 + scale.cosh())

    def loop(x):
        scale = torch.ones(3)
        for _ in range(TURNS):
            x = step(x, scale)
        return x

    return loop


@program()
def a_returned_number_that_is_once_the_argument(fuse):
    rates = types.SimpleNamespace(**{f"rate{at}": at + 0.5 for at in range(TURNS)})
    step = fuse(lambda x, rate: (x * rate, rates.rate1))

    def raise_rates():
        vars(rates).update({name: value + 1 for name, value in vars(rates).items()})

    return lambda x: [step(x, getattr(rates, f"rate{at}")) for at in range(TURNS)], raise_rates


@program()
def rows_that_come_to_share_a_version(fuse):
    rows = torch.zeros(TURNS, 3)
    step = fuse(lambda row: row.add_(1).sum())
    return lambda x: [step(rows.data[at] if at < 6 else rows[at]) for at in range(TURNS)], lambda: rows._version


@program()
def an_integer_too_long_to_print(fuse):
    step, huge = fuse(lambda x, _: x + 1), 10**5000
    return lambda x: [step(x, huge) for _ in range(TURNS)]


@program(subroutine=False)
def a_write_that_cannot_be_taken_back(fuse):
    large = torch.zeros(100_000)
    step = fuse(lambda x: large.index_add_(0, x.abs().long().flatten(), x.flatten())[:3] + x)
    return lambda x: iterated(step, x), lambda: large[:50]


@program(reuses=False)
def results_that_need_grad(fuse):
    step = fuse(nn.Linear(3, 3))
    return lambda x: iterated(step, x)


@program(reuses=False)
def a_step_that_reads_a_value(fuse):
    step = fuse(lambda x: x.sin() * x.max().item())
    return lambda x: iterated(step, x)


@program(reuses=False)
def an_object_that_the_loop_changes(fuse):
    step = fuse(lambda x, box: x * box.scale)

    def loop(x):
        box = types.SimpleNamespace(scale=1)
        for at in range(TURNS):
            box.scale = 1 + (at > 5)
            x = step(x, box)
        return x

    return loop


@program(reuses=False)
def a_list_that_the_step_appends_to(fuse):
    log = []
    step = fuse(lambda x: log.append(y := x + 1) or y)
    return lambda x: iterated(step, x), lambda: list(log)


@program(reuses=False)
def an_index_into_a_list(fuse):
    scales = [at / 5 for at in range(TURNS)]
    step = fuse(lambda x, at: x + scales[at])
    return lambda x: [step(x, at) for at in range(TURNS)]


@pytest.fixture(params=["subroutine", "inlined"])
def lowering(request, monkeypatch):
    monkeypatch.setattr(subgraphs, "MAX_SHORT_LOOP", 0 if request.param == "subroutine" else 10**6)
    return request.param


@pytest.fixture
def reused(monkeypatch):
    calls, original = [], Template.call
    monkeypatch.setattr(Template, "call", lambda *args: (original(*args), calls.append(1))[0])
    return calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loop_does_what_it_would_unfused(name, lowering, reused):
    make, reuses, subroutine = PROGRAMS[name]
    decorators = [lambda function: function, smallops.fuse]
    fused = agree(lambda: make(decorators.pop()), randoms((2, 3), count=12))
    if NATIVE:
        assert (len(reused) >= TURNS) == reuses
        listing = smallops.explain(fused, torch.ones(2, 3)).listing()
        assert ("\nskip(" in listing) == (subroutine and lowering == "subroutine")


@pytest.mark.parametrize("name", ["a_cell_over_slices", "a_distribution_and_views", "a_method_that_assigns"])
def test_the_recorded_call_and_its_replays_give_tensors_of_torchs_form(name, lowering):
    plain, fused = PROGRAMS[name][0](lambda function: function), PROGRAMS[name][0](smallops.fuse)
    plain, fused = (each[0] if type(each) is tuple else each for each in (plain, fused))
    fused = smallops.fuse(fused)
    for x in torch.randn(5, 2, 3):
        assert form(fused(x), [x]) == form(plain(x), [x])


@pytest.mark.parametrize("failing_call", [0, 1, 4])
def test_an_error_in_a_late_turn_comes_from_the_step_and_leaves_what_it_would(failing_call, lowering):
    def make():
        total, log, table = torch.zeros(1), [], torch.randn(5)

        @decorators.pop()
        def step(index):
            total.add_(torch.rand(1))
            try:
                return table[index] + total
            except IndexError:
                log.append("caught")
                return total.clone()

        return lambda indices: [step(each) for each in indices.split(1)], lambda: (total, total._version, len(log))

    def calls():
        return [[torch.tensor([1] * 9 + [7 if call == failing_call else 2, 3])] for call in range(9)]

    decorators = [lambda function: function, smallops.fuse]
    with pytest.warns() if NATIVE and failing_call < 2 else pytest.MonkeyPatch.context():
        agree(make, calls, replays=2 * (failing_call > 1), strict=False)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.tensor([[0.0, 1], [0, 0]]), lambda weight: weight.t_()),
        (lambda: array.array("d", [0, 1]), lambda box: box.reverse()),
        (lambda: bytearray([0, 1]), lambda box: box.reverse()),
    ],
)
def test_a_change_that_is_undone_by_the_end_is_noticed(make, change):
    def loop(step):
        x = iterated(step, torch.zeros(2))
        change(held)
        x = iterated(step, x)
        change(held)
        return x

    held, fused = make(), smallops.fuse(loop)
    step = smallops.fuse(plain := lambda x: x + held[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(4):
            assert_close(fused(step), loop(plain))


def test_explain_takes_a_loop_back(lowering):
    loop, state = PROGRAMS["a_kernel_that_draws_and_writes"][0](smallops.fuse)
    before = torch.get_rng_state()
    smallops.explain(smallops.fuse(loop), torch.ones(2, 3))
    assert_close((state(), torch.get_rng_state()), ((torch.zeros(1), 0), before))


def test_a_long_loop_is_observed_only_at_its_start_and_has_one_step_for_each_turn():
    layer = nn.Linear(3, 3)

    def step(x):
        return torch.tanh(layer(x)).softmax(1) * 2 + x / 3

    def rollout(step, x):
        with torch.no_grad():
            return torch.stack([x := step(x) for _ in range(2048)])

    fused_step, x = smallops.fuse(step), torch.randn(2, 3)
    fused = recorded(lambda x: rollout(fused_step, x), x)
    with replayed():
        assert_close(fused(x), rollout(step, x))
    if NATIVE:
        recording = smallops.explain(fused, x).plan.recording
        assert sum(node.name == "tanh" for node in recording.graph.nodes) <= 3
        assert len(recording.lowered.program.steps) < 2 * 2048 + 100  # the second step of a turn is its part of `stack`


@pytest.mark.native
def test_a_loop_that_must_be_inlined_may_be_too_long_for_that(monkeypatch):
    monkeypatch.setattr(subgraphs, "MAX_SHORT_LOOP", 0)
    monkeypatch.setattr(recording, "MAX_NODES", TURNS)
    decorators = [lambda function: function, smallops.fuse]
    make = PROGRAMS["a_write_that_cannot_be_taken_back"][0]
    with warns_once("too-many-ops"):
        agree(lambda: make(decorators.pop()), randoms((2, 3)), replays=0, strict=False)


@pytest.mark.native
def test_like_calls_of_a_step_are_not_merged(monkeypatch):
    monkeypatch.setattr(subgraphs, "MAX_SHORT_LOOP", 0)
    step = smallops.fuse(lambda x: x.tanh() * 2)
    graph = captured(lambda x: sum(step(x) for _ in range(TURNS)), torch.ones(2))
    calls = [node for node in graph.nodes if type(node.op) is subgraphs.Subgraph]
    assert len(calls) > 1
    assert set(calls) <= set(passes.eliminate_common_subexpressions(graph).nodes)
