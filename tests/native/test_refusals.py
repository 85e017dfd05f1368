"""Each guard of the entry refuses for its own reason, so that none is hidden behind another."""

import contextlib

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch.autograd import forward_ad

import smallops
from smallops.dispatch.decisions import Reason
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
    "negated": (lambda: torch._neg_view(X), Reason.UNUSUAL_TENSOR),
    "saved number": (saved_number, Reason.UNUSUAL_TENSOR),
    "grad": (lambda: X.clone().requires_grad_(), Reason.NEEDS_GRAD),
    "large": (lambda: torch.ones(10**6), Reason.TOO_LARGE),
    "half": (X.half, Reason.UNUSUAL_DTYPE),
    "six dimensions": (lambda: torch.ones([1] * 6), Reason.TOO_MANY_DIMENSIONS),
    "copy-on-write": (lambda: torch._lazy_clone(X.clone()), Reason.UNUSUAL_STORAGE),
    "misaligned": (lambda: torch.frombuffer(bytearray(13), dtype=torch.float32, offset=1), Reason.UNUSUAL_STORAGE),
    "shrunken": (shrunken, Reason.UNUSUAL_STORAGE),
    "huge integer": (lambda: 2**63, Reason.HUGE_INTEGER),
    "long list": (lambda: [1] * 260, Reason.TOO_MANY_ARGUMENTS),
    "half array": (lambda: np.ones((), np.float16), Reason.UNUSUAL_ARRAY),
    "array of six dimensions": (lambda: np.ones([1] * 6), Reason.UNUSUAL_ARRAY),
    "misaligned array": (lambda: np.frombuffer(bytearray(13), np.float32, offset=1), Reason.UNUSUAL_ARRAY),
    "reversed array": (lambda: np.ones(3)[::-1], Reason.UNUSUAL_ARRAY),
    "array with an odd stride": (lambda: as_strided(np.ones(3), (1,), (3,)), Reason.UNUSUAL_ARRAY),
    "large array": (lambda: np.ones(10**6), Reason.TOO_LARGE),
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
    make, cause = ARGUMENTS[name]
    assert reason(X, make()) == cause.text


@pytest.mark.parametrize("name", STATES)
def test_states_of_the_thread(name):
    assert smallops.explain(smallops.mul, X, 2).route == "numba"
    with STATES[name]():
        assert reason(X, 2) == Reason.WATCHED.text


def test_forms_of_call():
    assert reason(*[1] * 260) == Reason.TOO_MANY_ARGUMENTS.text
    assert reason(X, unknown=2) == Reason.UNKNOWN_WORD.text
    assert reason(X[1:], 2, out=X[:-1]) == Reason.OVERLAP.text
    with forward_ad.dual_level():
        assert reason(forward_ad.make_dual(X, X), 2) == Reason.FORWARD_AD.text


def test_a_tensor_without_storage():
    impl = TensorImpl((tensor := torch.ones(3))._cdata)
    with contextlib.ExitStack() as undoing:
        undoing.callback(setattr, impl, "storage", impl.storage)
        impl.storage = 0  # only a C++ extension could make such a one
        assert reason(tensor, 2) == Reason.UNUSUAL_STORAGE.text


def test_only_dense_operands_of_one_shape_share_a_plan():
    square = torch.arange(9.0).view(3, 3)
    for pair in [(square, square), (square, square.T), (square, square[:1]), (square[0], square[0].view(3, 1))]:
        check(smallops.mul, *pair)
    check(smallops.mul, torch.ones(0), 2, route="torch")
