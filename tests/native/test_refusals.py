"""Each guard of the entry refuses for its own reason, so that none is hidden behind another."""

import contextlib

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch.autograd import forward_ad

import smallops
from smallops.dispatch.decisions import REASONS
from smallops.native.abi import tags
from smallops.native.abi.libtorch import TensorImpl
from tests.support import check

pytestmark = pytest.mark.native

X = torch.ones(3)


def shrunken():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(8)
    return tensor


def saved_number():
    return (torch.ones(1, requires_grad=True) * 2.0).grad_fn._saved_other


ARGUMENTS = {
    "negated": (lambda: torch._neg_view(X), tags.UNUSUAL_TENSOR),
    "saved number": (saved_number, tags.UNUSUAL_TENSOR),
    "grad": (lambda: X.clone().requires_grad_(), tags.NEEDS_GRAD),
    "large": (lambda: torch.ones(10**6), tags.TOO_LARGE),
    "half": (X.half, tags.UNUSUAL_DTYPE),
    "six dimensions": (lambda: torch.ones([1] * 6), tags.TOO_MANY_DIMENSIONS),
    "copy-on-write": (lambda: torch._lazy_clone(X.clone()), tags.UNUSUAL_STORAGE),
    "misaligned": (lambda: torch.frombuffer(bytearray(13), dtype=torch.float32, offset=1), tags.UNUSUAL_STORAGE),
    "shrunken": (shrunken, tags.UNUSUAL_STORAGE),
    "huge integer": (lambda: 2**63, tags.HUGE_INTEGER),
    "long list": (lambda: [1] * 260, tags.TOO_MANY_ARGUMENTS),
    "half array": (lambda: np.ones((), np.float16), tags.UNUSUAL_ARRAY),
    "array of six dimensions": (lambda: np.ones([1] * 6), tags.UNUSUAL_ARRAY),
    "misaligned array": (lambda: np.frombuffer(bytearray(13), np.float32, offset=1), tags.UNUSUAL_ARRAY),
    "reversed array": (lambda: np.ones(3)[::-1], tags.UNUSUAL_ARRAY),
    "array with an odd stride": (lambda: as_strided(np.ones(3), (1,), (3,)), tags.UNUSUAL_ARRAY),
    "large array": (lambda: np.ones(10**6), tags.TOO_LARGE),
}
STATES = {
    "included key": lambda: torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate),
    "excluded key": lambda: torch.autocast("cpu"),
    "function mode": torch.overrides.BaseTorchFunctionMode,
}


def reason(*args, **kwargs):
    return smallops.explain(smallops.mul, *args, **kwargs).reason


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments(name):
    make, verdict = ARGUMENTS[name]
    assert reason(X, make()) == REASONS[verdict]


@pytest.mark.parametrize("name", STATES)
def test_states_of_the_thread(name):
    assert smallops.explain(smallops.mul, X, 2).route == "numba"
    with STATES[name]():
        assert reason(X, 2) == REASONS[tags.WATCHED]


def test_forms_of_call():
    assert reason(*[1] * 260) == REASONS[tags.TOO_MANY_ARGUMENTS]
    assert reason(X, unknown=2) == REASONS[tags.UNKNOWN_WORD]
    assert reason(X[1:], 2, out=X[:-1]) == REASONS[tags.OVERLAP]
    with forward_ad.dual_level():
        assert reason(forward_ad.make_dual(X, X), 2) == REASONS[tags.FORWARD_AD]


def test_a_tensor_without_storage():
    impl = TensorImpl((tensor := torch.ones(3))._cdata)
    with contextlib.ExitStack() as undoing:
        undoing.callback(setattr, impl, "storage", impl.storage)
        impl.storage = 0  # only a C++ extension could make such a one
        assert reason(tensor, 2) == REASONS[tags.UNUSUAL_STORAGE]


def test_only_dense_operands_of_one_shape_share_a_plan():
    square = torch.arange(9.0).view(3, 3)
    for pair in [(square, square), (square, square.T), (square, square[:1]), (square[0], square[0].view(3, 1))]:
        check(smallops.mul, *pair)
    check(smallops.mul, torch.ones(0), 2, route="torch")
