"""The functions of `torch` and `torch.nn.functional` under `accelerate`."""

import numpy as np
import pytest
import torch
from torch import cat
from torch.nn import functional

import smallops
from smallops.native.abi.search import ProbeError, word_at
from smallops.ops.functions import FUNCTIONS
from smallops.patching import functions
from smallops.patching.switch import SWITCH
from smallops.tuning.inputs import Maker
from tests.support import EITHER, NATIVE, check_accelerated, run_python

X = torch.linspace(-2, 2, 8).view(2, 4)


OPS = {op.name: builtin for builtin, op in functions.redirected().items() if not op.uninitialised}


@pytest.mark.parametrize("name", OPS)
def test_each_takes_the_route_of_its_op(name):
    op = FUNCTIONS[name].__smallops__.op
    args, kwargs = op.samples(Maker(9, op.dtypes[0]))[0]
    route = smallops.explain(FUNCTIONS[op.name], *args, **kwargs).route
    check_accelerated(OPS[name] if op.functional else op.reference, *args, **kwargs, route=route)


@pytest.mark.parametrize(
    "call",
    [
        lambda: cat([X, X], dim=1),  # a name that was imported beforehand
        lambda: functional.relu(X),
        lambda: functional.softmax(X, 1),
        lambda: torch.tensor([[1.0, 2.0]]),
        lambda: torch.as_tensor(np.ones(3), dtype=torch.float32),
        lambda: torch.zeros(*[2, 3], **{"dtype": torch.int64}),  # noqa: PIE804
        lambda: list(map(torch.tanh, [X])),
    ],
)
def test_any_way_of_calling_is_redirected(call):
    check_accelerated(call, route="numba")


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.cat([X, X[0]]),
        lambda: torch.tanh(),
        lambda: torch.tanh(X, other=1),
        lambda: torch.tanh(X.half()),
        lambda: torch.zeros(2, requires_grad=True),
        lambda: torch.tensor("a"),
        lambda: torch.tensor(np.ones((2, 3))[:0]),
        lambda: torch._C._nn.elu(X, 1.0, 2.0),
        lambda: torch._C._nn.mse_loss(X, X, 0.5),
    ],
)
def test_the_rest_is_torchs(call):
    check_accelerated(call, route="torch")


@pytest.mark.parametrize("kind", [torch.Tensor, torch.FloatTensor, torch.DoubleTensor, torch.LongTensor])
def test_the_legacy_constructors(kind):
    check_accelerated(kind, [[2, 3]], route="numba")
    check_accelerated(kind, np.array([True, False]), route="numba")
    arrays = [np.linspace(-3, 3, 6).astype(each).reshape(2, 3) for each in ("f4", "f8", "i8", "i4")]
    arrays += [arrays[0].T, arrays[1][:, ::2], arrays[2][0], np.array([np.nan, 1e300]), arrays[0][:0]]
    others = [(2, 3), [], [1.5, True], [[1], [2, 3]], [2**62], [np.nan], [X[0, 0]], arrays[:1], X, "a", None]
    for data in (*arrays, *others):
        check_accelerated(lambda data=data: kind(data), route=EITHER)
    for size in (3, torch.Size([2, 3]), np.array(2)):
        check_accelerated(lambda size=size: kind(size).shape, route="torch")

    def shares():
        return [np.shares_memory(kind(each).numpy(), each) for each in arrays]

    expected = shares()
    with smallops.accelerate():
        assert shares() == expected


def test_every_byte_is_put_back():
    def words():
        builtins = functions.redirected()
        return [word_at(id(each) + at) for each in builtins for at in range(8, type(each).__basicsize__, 8)]

    before = words()
    with smallops.accelerate():
        torch.tanh(X)
        assert (words() != before) == NATIVE
    assert words() == before


def test_they_stay_torchs_if_the_probe_fails(monkeypatch):
    def fail(*_):
        raise ProbeError

    monkeypatch.setattr(functions, "expect", fail)
    monkeypatch.setattr(SWITCH.redirector, "_offset", None)
    with smallops.accelerate(), smallops.profile() as profile:
        assert torch.neg(X).equal(0 - X)
    assert all(name.startswith("Tensor.") for name, _, _ in profile.calls)


@pytest.mark.native
def test_the_probe_holds_whatever_the_count_of_references_to_the_class_of_builtins():
    run_python("""
        import smallops
        from smallops.patching.switch import SWITCH
        held = []
        with smallops.accelerate():
            for _ in range(60):
                held.append(type(len))
                assert SWITCH.redirector._probe()
    """)


def test_an_aten_name_is_left_to_torch_with_keywords_or_a_large_tensor():
    check_accelerated(lambda: torch._C._nn.mse_loss(X, X.flip(0), 2), route="numba")
    check_accelerated(lambda other: torch._C._nn.mse_loss(X, other, reduction=2), -X, route="torch")
    index, table = torch.tensor([1]), torch.ones(1 << 10, 1 << 11)
    check_accelerated(lambda: torch.embedding(table[:4], index), route="numba")
    check_accelerated(lambda: torch.embedding(table, index), route="torch")
