"""The observer's own decisions, where no whole program could tell one from another check."""

import pytest
import torch

import smallops
from smallops.native import startup
from smallops.observer.variables import ValueHistory, Variables
from tests.fusion.support import agree

pytestmark = pytest.mark.native


@pytest.mark.parametrize(
    ("history", "value", "is_wanted"),
    [
        (ValueHistory(), torch.ones(1), True),
        (None, torch.ones(1), False),
        (ValueHistory(), torch.nn.Parameter(torch.ones(1)), False),
    ],
)
def test_what_becomes_a_variable(history, value, is_wanted):
    startup.mode()
    assert Variables(0, history, None).wants(None, value, "x", among_others=False) == is_wanted


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize("method", ["__getitem__", "count", "index"])
def test_a_changing_number_that_is_given_to_a_method_of_a_list(method):
    table = [3, 0, 0, 1, 2, 5, 4]
    ask = getattr(table, method)
    calls = [(torch.ones(1), each) for each in (0, 1, 2, 3, 4, 5) * 2]
    agree(lambda: lambda x, number: x * ask(number), lambda: calls, replays=0, strict=False)


@pytest.mark.filterwarnings("ignore:smallops")
def test_a_fused_builtin_is_judged_like_one_that_is_called(capsys):
    fused = smallops.fuse(print)
    for _ in range(6):
        fused()
    assert capsys.readouterr().out == "\n" * 6
