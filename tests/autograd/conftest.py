import contextlib
import copy

import pytest
import torch
from torch.testing import assert_close

import smallops
from tests.autograd.support import Net, X, first_of, is_fused
from tests.patching.support import impatient
from tests.support import NATIVE


@pytest.fixture(params=["fuse", "accelerate"])
def agree(request):
    """Give a function which asserts that `use` finds the same with and without smallops, once that has settled."""

    def outcome(body, use, given, is_fast):
        torch.manual_seed(0)
        net, given = Net(body), copy.deepcopy(given)
        call = smallops.fuse(net) if is_fast and request.param == "fuse" else net
        for _ in range(24):
            net.zero_grad()
            (result := first_of(call(given))).sum().backward()
        assert is_fused(result) == (is_fast and NATIVE)
        net.zero_grad()
        return use(call, net, given), [each.grad for each in net.parameters()], torch.rand(())

    def compare(body, use, given=X):
        expected = outcome(body, use, given, is_fast=False)
        with impatient() if request.param == "accelerate" else contextlib.nullcontext():
            found = outcome(body, use, given, is_fast=True)
        assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        return found[0]

    return compare
