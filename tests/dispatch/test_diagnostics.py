import doctest

import pytest
import torch

import smallops
from tests.support import FAST

X = torch.ones(4)


@pytest.mark.native
@pytest.mark.parametrize(
    ("function", "args", "route", "reason"),
    [
        (smallops.mul, (X, 2), "numba", "within the threshold"),
        (smallops.mul, (torch.ones(10**6), 2), "torch", "threshold"),
        (smallops.mul, (X.clone().requires_grad_(), 2), "torch", "requires grad"),
        (smallops.mul, (X.half(), 2), "torch", "dtype"),
        (smallops.mul, (X.to("meta"), 2), "torch", "CPU"),
        (smallops.mul, (X, torch.ones(3)), "torch", "broadcast"),
        (smallops.mul_, (X[1:], X[:-1]), "torch", "overlaps"),
        (smallops.floor_divide_, (X.long(), 0), "torch", "error"),
        (smallops.sub, (X.bool(), X.bool()), "torch", "torch raises"),
    ],
)
def test_explain_gives_the_route_and_the_reason(function, args, route, reason):
    decision = smallops.explain(function, *args)
    assert decision.route == route
    assert reason in decision.reason


def test_explain_changes_nothing():
    x, out = torch.ones(3), torch.zeros(3)
    with smallops.profile() as profile:
        assert (
            smallops.explain(smallops.mul_, x, 2).route == smallops.explain(smallops.mul, x, 2, out=out).route == FAST
        )
        assert smallops.explain(smallops.mul_, x, 2j).route == "torch"
    assert (x.tolist(), x._version, out.tolist(), out._version) == ([1, 1, 1], 0, [0, 0, 0], 0)
    assert not profile.routes


def test_explain_names_a_wrong_argument():
    with pytest.raises(TypeError, match="fn must be a smallops function"):
        smallops.explain(torch.mul, X, 2)


@pytest.mark.native
def test_profiles_count_and_nest():
    with smallops.profile() as outer:
        smallops.mul(X, 2)
        with smallops.profile() as inner:
            smallops.mul(X, 2)
            smallops.neg(X.half())
    smallops.mul(X, 2)
    assert (outer.routes, inner.routes) == ({"numba": 2, "torch": 1}, {"numba": 1, "torch": 1})
    header, first, second = (line.split() for line in str(outer).splitlines())
    assert header == ["op", "route", "reason", "calls"]
    assert (first[:2], first[-1], second[:2], second[-1]) == (["mul", "numba"], "2", ["neg", "torch"], "1")


@pytest.mark.native
@pytest.mark.parametrize("module", [smallops, smallops.thresholds])
def test_docstring_examples(module):
    results = doctest.testmod(module, extraglobs={"smallops": smallops, "torch": torch})
    assert results.attempted
    assert not results.failed
