"""What a function assigns, appends and returns, and the tensors that it finds in a new place at each call."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from tests.fusion.support import agree, randoms, recorded, replayed

Step = collections.namedtuple("Step", ["action", "value"])
steps_taken = 0
batch = None


@dataclasses.dataclass
class Output:
    mean: torch.Tensor
    extras: dict


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    mean: torch.Tensor


STATEMENTS = [
    "agent.last = x * 2",
    "agent.count += 1",
    "agent.count += 1; x = x * agent.count",
    "agent.total += x.sum().item()",
    "agent.rate *= 0.9; x = x * max(agent.rate, 0.1)",
    "agent.hidden = agent.hidden * 0.5 + x",
    "agent.pair = (agent.pair[1] + x, agent.pair[0])",
    "agent.table['loss'] = x.mean()",
    "agent.table['n'] = agent.table.get('n', 0) + 1",
    "agent.table.update(a=x.sum().item(), b=1)",
    "agent.items[1] = x + 1",
    "agent.log.append(x + 1)",
    "agent.log.append((x.sum().item(), agent.count)); agent.count += 1",
    "agent.log += [x.max().item()]",
    "agent.window.append(x.sum().item())",
    "agent.memory[agent.count % 5] = x; agent.count += 1",
    "agent.count += 1\n    if agent.count % 3 == 0:\n        agent.hidden.add_(x)",
]


@pytest.mark.parametrize("kind", [types.SimpleNamespace, nn.Module])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_an_effect_happens_at_each_call(kind, statement):
    def make():
        agent = kind()
        names = {"last": None, "count": 0, "total": 0.0, "rate": 1.0, "hidden": torch.zeros(3)}
        names |= {"pair": (torch.ones(3), torch.zeros(3)), "table": {}, "items": [0, 0], "log": []}
        names |= {"window": collections.deque(maxlen=3), "memory": torch.zeros(5, 3)}
        vars(agent).update(names)
        exec(f"def step(x):\n    {statement}\n    return x + 1", scope := {"agent": agent})
        return scope["step"], lambda: {name: getattr(agent, name) for name in names}

    agree(make, randoms((3,), count=16), replays=6)


def test_a_global_and_a_closure():
    def make():
        global steps_taken
        steps_taken = 0
        state = torch.zeros(2)

        def step(x):
            global steps_taken
            nonlocal state
            steps_taken += 1
            return (state := state + x)

        return step, lambda: (steps_taken, state)

    agree(make, randoms((2,)))


def test_a_keyword_default_that_changes():
    def scale(*, by=0):
        return by

    fused = smallops.fuse(lambda x: x * scale(), strict=True)
    for scale.__kwdefaults__["by"] in (1, 2, 2, 2, 3):
        assert fused(torch.ones(())) == scale()


def test_looking_for_a_variable_adds_nothing_to_a_default_dict():
    counts = collections.defaultdict(int)
    fused = smallops.fuse(lambda x: x * counts.get("n", 7), strict=True)
    for counts["n"] in range(4):
        fused(torch.ones(()))
    counts.clear()
    assert (fused(torch.ones(())), counts) == (7, {})


def test_a_change_to_an_argument():
    def program(batch, log):
        batch["y"] = batch.pop("x") + 1
        log.append(batch["y"].sum().item())

    agree(lambda: program, lambda: [({"x": torch.randn(2)}, []) for _ in range(5)])


def test_a_global_tensor_that_is_rebound():
    def rebind():
        global batch
        batch = torch.randn(6, 2)

    agree(
        lambda: (rebind(), (lambda i: batch[i] * 2, rebind))[1],
        lambda: [[torch.randperm(6)] for _ in range(6)],
        replays=4,
    )


def test_a_tensor_that_is_rebound_to_another_layout_or_to_an_argument():
    holder = types.SimpleNamespace(x=torch.ones(2))
    fused = recorded(lambda y: y.add_(1) + holder.x, torch.ones(2))
    holder.x = torch.ones(2, 1)
    assert fused(torch.ones(2)).tolist() == [[3, 3], [3, 3]]
    holder.x = torch.ones(2)
    assert fused(holder.x).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: Step(y, y.sum().item()), lambda step: step.action + step.value),
        (lambda y: Output(y, {"same": y}), lambda output: output.mean * (output.mean is output.extras["same"])),
        (Frozen, lambda frozen: frozen.mean),
        (lambda y: torch.distributions.Normal(y, y.exp()), lambda normal: normal.entropy()),
        (lambda y: torch.distributions.Categorical(logits=y), lambda choice: choice.probs),
        (
            lambda y: torch.distributions.TransformedDistribution(
                torch.distributions.Normal(y, 1), torch.distributions.TanhTransform(cache_size=1)
            ),
            lambda squashed: squashed.log_prob(torch.tensor(0.5)),
        ),
    ],
)
def test_an_object_that_is_returned_and_stored(pack, unpack):
    layer = nn.Linear(2, 2)
    holder = types.SimpleNamespace()

    def program(x):
        holder.made = pack(layer(x))
        return holder.made

    fused = recorded(program, torch.ones(2))
    inputs = torch.randn(2, 2).unbind()
    with replayed():
        results = [fused(each.clone()) for each in inputs]
    assert holder.made is results[1]
    for result, x in zip(results, inputs, strict=True):
        ours, theirs = unpack(result), unpack(expected := program(x))
        assert type(result) is type(expected)
        assert_close(*([each, *torch.autograd.grad(each.sum(), layer.weight)] for each in (ours, theirs)))


def test_explain_takes_the_effects_back():
    agent = types.SimpleNamespace(count=0, log=[])

    def program(x, notes):
        agent.count += 1
        agent.log.append(x.requires_grad_())
        agent.new = notes["seen"] = 1

    smallops.explain(smallops.fuse(program), x := torch.ones(1), notes := {})
    assert (vars(agent), notes, x.requires_grad) == ({"count": 0, "log": []}, {}, False)


def test_a_list_that_is_started_afresh():
    def make():
        agent = types.SimpleNamespace(log=[])

        def step(x):
            agent.log += [x.sum().item()]

        def between():
            log, agent.log = agent.log, agent.log if len(agent.log) < 3 else []
            return log.copy()

        return step, between

    agree(make, randoms((2,), count=12), replays=9)


@pytest.mark.parametrize("how", ["argument", "rebound"])
def test_a_list_that_later_is_one_that_it_reads(how):
    read = [1]
    holder = types.SimpleNamespace(log=[0])
    fused = smallops.fuse(
        lambda x, given: ((given if how == "argument" else holder.log).append(2), x * read[-1])[1], strict=True
    )
    for _ in range(3):
        assert fused(torch.ones(()), [1]) == 1
    holder.log = read
    assert (fused(torch.ones(()), read if how == "argument" else [1]), read) == (2, [1, 2])


def test_the_length_and_the_order_of_a_dict_that_it_assigns_to():
    def make():
        table = {"b": 0}
        starts = iter([{"b": 0}] * 3 + [{"a": 0}] * 3 + [{"b": 0, "a": 0}] * 3)

        def step():
            table["a"] = 1
            count = len(table)
            table["b"] = table.pop("b", 0)
            return count

        return step, lambda: (list(table), table.clear(), table.update(next(starts)))

    agree(make, lambda: [()] * 9, replays=0)


@pytest.mark.parametrize("change", ["items.pop()", "seen.add(1)", "array[0] = 1", "x.unsqueeze_(0)"])
def test_explain_stops_before_what_it_could_not_take_back(change):
    scope = {"items": [0], "seen": set(), "array": np.zeros(1)}
    x = torch.ones(1)
    exec(f"def program(x):\n    {change}", scope)
    assert smallops.explain(smallops.fuse(scope["program"]), x).route == "torch"
    assert (scope["items"], scope["seen"], scope["array"][0], x.shape) == ([0], set(), 0, (1,))


@pytest.mark.filterwarnings("ignore:smallops")
def test_no_symbolic_number_stays_in_a_slice_or_a_partial():
    window, bound = smallops.fuse(lambda x: (slice(value := x.item(), None), functools.partial(max, value)))(
        torch.ones(())
    )
    assert (type(window.start), type(bound.args[0])) == (float, float)
