"""The benchmarks measure what their names say."""

import pytest
import torch

from smallops.ops.functions import FUNCTIONS
from smallops.tuning import headline, timing
from tests.support import routed


@pytest.mark.parametrize("case", headline.CASES)
def test_each_case_takes_its_route(case):
    with routed("torch" if "handed to torch" in case else "numba"):
        headline.CASES[case]()["smallops"](2)


def test_wrong_results_in_the_rl_loop_are_noticed(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "sub", torch.add)
    with pytest.raises(AssertionError):
        headline.rl_bookkeeping()


def test_a_race_interleaves_and_gives_the_time_of_one_repetition():
    order = []

    def runner(name, seconds):
        return lambda count: order.append(name) or count * seconds

    times = timing.race({"a": runner("a", 1e-6), "b": runner("b", 3e-6)}, rounds=3)
    assert times == pytest.approx({"a": 1e-6, "b": 3e-6})
    assert order[-6:] == list("abbaab")
