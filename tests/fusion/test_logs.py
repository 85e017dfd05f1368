"""`SMALLOPS_LOG` says what becomes of each kind of call, and without it smallops logs nothing."""

import logging

import pytest
import torch

import smallops
from smallops.fusion import budget
from tests.support import run_python

pytestmark = pytest.mark.native

PROGRAM = """
    import logging, torch, smallops

    logging.basicConfig(level=logging.DEBUG)
    double = smallops.fuse(lambda x: x * 2)
    for _ in range(3):
        double(torch.ones(2))
"""


@pytest.fixture
def messages(caplog):
    with caplog.at_level(logging.INFO, "smallops"):
        yield lambda: [each.getMessage() for each in caplog.records]


def test_a_call_that_is_recorded_replayed_and_recorded_again(messages):
    settings = {"name": "tanh"}

    @smallops.fuse
    def step(x):
        return getattr(x, settings["name"])()

    for name in ("tanh", "tanh", "tanh", "relu"):
        settings["name"] = name
        step(torch.ones(2))
    assert messages() == [
        "fuse(step): recorded, since there was no recording yet",
        "fuse(step): replayed from now on, since another call was the same: it is one plan of 1 ops",
        "fuse(step): recorded, since `settings['name']` has changed",
    ]


@pytest.mark.filterwarnings("ignore:smallops")
def test_a_refusal_has_its_line_and_its_code(messages):
    (fused := smallops.fuse(function := lambda x: x.unique()))(torch.ones(2))
    fused(torch.ones(2))
    [message] = messages()
    assert message.startswith("fuse(<lambda>): refused, since ")
    assert message.endswith(f"({__file__}, line {function.__code__.co_firstlineno}) [dynamic-shape]")


def test_a_recording_that_is_dropped(messages):
    fused = smallops.fuse(lambda x, name: x + len(name), strict=True)
    for length in range(budget.MAX_ALIKE + 1):
        for _ in range(2):
            fused(torch.ones(2), "a" * length)
    assert sum("dropped 1 of its recordings" in each for each in messages()) == 1


@pytest.mark.parametrize(("setting", "events", "graphs"), [("", 0, 0), ("1", 2, 0), ("debug", 3, 1)])
def test_the_variable(setting, events, graphs):
    printed = run_python(PROGRAM, SMALLOPS_LOG=setting).stderr
    assert (printed.count("fuse(<lambda>):"), printed.count("# graph")) == (events, graphs)


class Learner(torch.nn.Linear):
    def learn(self, x):
        self(x).sum().backward()


def test_a_method_that_accelerate_gives_up(messages):
    learner = Learner(2, 2)
    with smallops.accelerate():
        for _ in range(100):
            learner.learn(torch.ones(2))
    assert "Learner.learn: dropped for good, since it runs a backward pass [side-effect]" in messages()
