"""The advice for made-up samples. A comment in each program says how long its line took, and on what."""

import re
from textwrap import dedent

import pytest

from smallops.profiling.report import as_text, summarize
from smallops.profiling.samples import BACKWARD, COMPILING, OWN_CODE, Activity, Kind, Line, Samples

WORK = {  # each has a kind, a name, a cause, whether it is in a module, and its share of overhead
    "ops": (Kind.TORCH, "Tensor.mul", "NEEDS_GRAD", False, 1),
    "module": (Kind.NATIVE, "Net.forward", "", True, 1),
    "arithmetic": (Kind.TORCH, "", "", True, 0),
    "backward": (Kind.NATIVE, BACKWARD, "", False, 1),
    "autocast": (Kind.TORCH, "Tensor.mul", "WATCHED", False, 1),
    "list": (Kind.TORCH, "torch.tensor", "TOO_MANY_ARGUMENTS", False, 0),
    "gym": (Kind.OTHER, "gymnasium", "", False, 1),
    "python": (Kind.OTHER, OWN_CODE, "", False, 1),
    "recording": (Kind.RECORDING, "", "", True, 0),
    "compiling": (Kind.RECORDING, COMPILING, "", False, 0),
}


@pytest.fixture
def summary_of(tmp_path):
    def summary(program):
        """A line within a function counts as called from the program's last line."""
        (file := tmp_path / "own.py").write_text(dedent(program).strip() + "\n")
        samples, lines, function = Samples(), file.read_text().splitlines(), None
        for number, text in enumerate(lines, 1):
            function = (re.findall(r"^def (\w+)", text) or [function if text.startswith(" ") else None])[0]
            callers = (Line(str(file), len(lines), "<module>"),) * bool(function)
            for seconds, name in re.findall(r"(\d+) (\w+)", text.partition("#")[2]):
                *work, overhead = WORK[name]
                activity = Activity(*work, (*callers, Line(str(file), number, function or "<module>")))
                samples.add(activity, int(seconds), int(seconds) * overhead)
        samples.write(tmp_path / "samples.json")
        return summarize([Samples.read(tmp_path / "samples.json")])

    return summary


def edits(summary):
    return [(each["line"], each["edit"]) for each in summary["changes"]]


def test_an_environment_and_a_training_step_in_one_loop(summary_of):
    summary = summary_of("""
        for epoch in range(10):
            for step in range(100):
                obs = env.step(action)  # 75 gym
                loss = net(obs)  # 5 module
                loss = loss * 2  # 10 ops
                loss.backward()  # 10 backward
                print(loss)
    """)
    environment, step = summary["changes"]
    assert (environment["line"], environment["share"]) == (3, 0.75)
    assert "spent in gymnasium" in environment["edit"]
    assert step["edit"].startswith("Move lines 4 to 6 into a function")
    assert step["estimated_speed_up"] == pytest.approx(1.25)
    assert "1. own.py, line 3: 75% of the time" in as_text(summary)


def test_a_function_is_named_rather_than_its_caller(summary_of):
    summary = summary_of("""
        def learn(x):
            loss = net(x) * 2  # 5 module 10 ops
            loss.backward()  # 10 backward
        while True:
            learn(x)
    """)
    assert edits(summary) == [(1, "Put `@smallops.fuse` on `learn`.")]


def test_a_call_of_a_function_with_an_obstacle_is_not_to_be_fused(summary_of):
    summary = summary_of("""
        def learn():
            x = random.sample(memory, 32)
            loss = net(x) * 2  # 5 module 10 ops
            loss.backward()  # 10 backward 20 recording
        while True:
            learn()
    """)
    [(line, edit)] = edits(summary)
    assert line == 3
    assert "pad them" in edit


def test_a_loop_over_results_is_to_be_batched(summary_of):
    summary = summary_of("""
        def finish():
            for log_prob in saved:
                losses.append(log_prob * 2)  # 10 ops
            sum(losses).backward()  # 10 backward
        finish()
    """)
    [change] = summary["changes"]
    assert (change["line"], change["share"]) == (2, 1)
    assert "Stack the items" in change["edit"]


def test_there_are_at_most_three_and_the_best_come_first(summary_of):
    summary = summary_of("""
        a = x * 2  # 20 autocast
        b = torch.tensor(rows)  # 30 list
        c = x + 1  # 25 compiling
        d = simulate()  # 15 python
    """)
    assert [line for line, _ in edits(summary)] == [None, 2, 1]


@pytest.mark.parametrize(
    "program", ["while True:\n    y = net(x)  # 98 arithmetic 2 ops", "@fuse\ndef f():\n    net(x)  # 9 module\nf()"]
)
def test_there_may_be_nothing_to_gain(summary_of, program):
    assert "There is nothing to gain" in as_text(summary_of(program))
