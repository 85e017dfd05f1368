"""Operators and methods give what torch's do. `tests/ops/opinfo.py` has torch's own inputs for them."""

import math
import operator

import numpy as np
import pytest
import torch

from smallops.patching import methods
from smallops.tuning.inputs import Maker
from tests.support import EITHER, MIXED, UNSEEN, check_accelerated, run_python

BINARY = [
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "matmul"),
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
]
FLOATS, INTEGERS = torch.tensor([1.5, -2.0, 0.0]), torch.tensor([3, -2, 0])


@pytest.mark.parametrize("name", BINARY)
def test_operators_with_anything_on_either_side(name):
    others = [FLOATS + 1, INTEGERS + 3, INTEGERS, FLOATS > 0, 2, 0.3, True, np.float32(2), np.ones(3), [1], None, "a"]
    for tensor in (FLOATS, INTEGERS, FLOATS > 0):
        for other in others:
            check_accelerated(getattr(operator, name), tensor, other, route=EITHER)
            if not name.startswith("i"):  # a number's or an array's own operator may come first
                check_accelerated(getattr(operator, name), other, tensor, route=EITHER + UNSEEN)
    tensor = INTEGERS + 3 if name.strip("i_") in ("and", "or", "xor") else FLOATS + 1
    check_accelerated(getattr(operator, name), tensor, tensor.clone(), route="numba")


@pytest.mark.parametrize("name", [name for name in methods.METHODS if not name.startswith("__")])
def test_methods_take_the_fast_route(name):
    op = methods.METHODS[name]
    args, kwargs = op.samples(Maker(12, op.dtypes[0]))[0]
    args = args if op.name == name else args[:1]
    names = [f"a{index}" for index in range(len(args))]
    call = eval(
        f"lambda {', '.join(names)}, *_: a0.{name}({', '.join([*names[1:], *(f'{k}={v}' for k, v in kwargs.items())])})"
    )
    check_accelerated(call, *args, route="numba")


@pytest.mark.parametrize(
    ("program", "route"),
    [
        (lambda x: 2 * x, "numba"),
        (lambda x: 1 - x, "numba"),
        (lambda x: (-x, abs(x), ~(x > 0)), "numba"),
        (lambda x: [bool(x[0]), bool(x[2]), bool(x[0] * math.nan)], "numba"),
        (lambda x: bool(x), "torch"),
        (lambda x: (x[x > 0], x[torch.tensor([2, 0])], x[None, torch.tensor([1])]), MIXED),
        (lambda x: x[torch.tensor([2, 0])], "numba"),
        (lambda x: x[torch.tensor([3])], MIXED),
        (lambda x: (x[np.array([2, -1])], x[np.arange(3, dtype=np.int32)[::2]], x[None][0, np.array([[1]])]), "numba"),
        (lambda x: operator.setitem(x, np.array([2, 0]), 7), "numba"),
        (lambda x: x[np.array([3])], "torch"),
        (lambda x: (x[np.array(1)], x[np.array([True, False, True])], x[np.arange(3)[::-1].copy()[:0]]), EITHER),
        (lambda x: operator.setitem(x, 1, 7), "numba"),
        (lambda x: operator.setitem(x, 3, 7), "torch"),
        (lambda x: operator.delitem(x, 1), UNSEEN),
        (lambda x: (x[1], x[1:], x[None, ...]), UNSEEN),
        (lambda x: x.add(x, alpha=2), "numba"),
        (lambda x: x.add(x, out=x), "torch"),
        (lambda x: x.sum(input=x), "torch"),
        (lambda x: x.float(torch.int64), "torch"),
        (lambda x: x.where(x > 0, -x), "numba"),
        (lambda x: x.mul(*[2]), UNSEEN),
        (lambda x: {x: 1}[x], UNSEEN),
    ],
)
def test_forms_of_call(program, route):
    check_accelerated(program, FLOATS, route=route)


def test_only_calls_without_a_gradient_are_fast_with_grad():
    leaf = FLOATS.clone().requires_grad_()
    check_accelerated(lambda x: (x > 0, x.argmax(), x[0].item(), x.isnan()), leaf, route="numba")
    check_accelerated(lambda x: (x * 2).tanh().sum(), leaf, route="torch")


@pytest.mark.native
def test_with_smallops_check():
    program = """
        import torch, smallops
        with smallops.accelerate(), smallops.profile() as profile:
            x = torch.ones(3)
            x += x * 2
            x[0] = 1
        assert x.tolist() == [1, 3, 3] and profile.routes["numba"] == 4
    """
    run_python(program, SMALLOPS_CHECK="1")
