import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from smallops import optim
from tests.support import routed


def with_gradients(special=None):
    torch.manual_seed(0)
    params = [nn.Parameter(each) for each in (torch.ones(40, 30).t(), torch.ones(()), torch.ones(3), torch.ones(2))]
    for param in params[:3]:
        param.grad = torch.randn_like(param)
    if special is not None:
        params[2].grad[1] = special
    return params


def compare(name, *args, route="numba", special=None):
    for _ in range(2):
        ours, theirs = with_gradients(special), with_gradients(special)
        with routed(route):
            result = getattr(optim, name)(iter(ours), *args)
        assert_close(result, getattr(nn.utils, name)(theirs, *args), equal_nan=True)
        assert_close([each.grad for each in ours], [each.grad for each in theirs], equal_nan=True)
        assert [each.grad._version for each in ours[:3]] == [each.grad._version for each in theirs[:3]]


@pytest.mark.parametrize("max_norm", [0, 0.5, 1e4, math.inf])
@pytest.mark.parametrize("order", [1, 2.0, math.inf, 3, "inf"])
def test_norms(max_norm, order):
    compare("clip_grad_norm_", max_norm, order, route="torch" if order in (3, "inf") else "numba")


@pytest.mark.parametrize("special", [math.nan, -math.inf, 1e30])
def test_gradients_that_are_not_finite_or_overflow(special):
    compare("clip_grad_norm_", 1.0, route="torch", special=special)
    compare("clip_grad_value_", 0.5, special=special)
    params = with_gradients(special)
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert params[0].grad.equal(with_gradients()[0].grad)


def test_one_tensor_and_none():
    param = with_gradients()[2]
    optim.clip_grad_norm_(param, 0.1)
    assert_close(param.grad.norm(), torch.tensor(0.1))
    assert optim.clip_grad_norm_([nn.Parameter(torch.ones(1))], 1) == 0


def test_only_a_generator_that_was_empty_is_warned_of():
    def warnings_of(clip, parameters):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert clip((each for each in parameters), 1.0) == 0
        return len(caught)

    for parameters in ([], [nn.Parameter(torch.ones(1))]):
        assert warnings_of(optim.clip_grad_norm_, parameters) == warnings_of(nn.utils.clip_grad_norm_, parameters)
