"""Results that share memory with something have torch's base, version counter and limits on writing."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops.dispatch.values import counter_of
from tests.fusion.support import assert_refused, placement, replayed
from tests.patching.support import impatient

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def described(tensors):
    counters = list(map(counter_of, tensors))
    return [
        (
            each.tolist(),
            each.stride(),
            each.storage_offset(),
            placement(each),
            each.is_inference(),
            each._is_view() and torch._C._autograd._get_creation_meta(each),
            counter_of(each) and counters.index(counter_of(each)),
        )
        for each in tensors
    ]


def assert_alike(function, makers, outer):
    """Compare the recorded calls and the replays with torch's. Each of the `makers` gives the argument of one call."""
    fused = smallops.fuse(function, strict=True)

    def outcome(call, make):
        argument = make()
        with outer():
            return described([*call(argument), *([argument] if torch.is_tensor(argument) else [])])

    for make in makers:
        assert outcome(fused, make) == outcome(function, make)
    with replayed():
        outcome(fused, makers[-1])


OF_TENSORS = {
    "a slice": lambda x: [x[1:]],
    "a reshape": lambda x: [x.reshape(-1), x.flatten()[1:], torch.einsum("ab->ba", x)],
    "a write to a reshape": lambda x: [x.reshape(-1).mul_(5)],
    "rows": lambda x: x.unbind(),
    "aliases": lambda x: [x.detach(), x.data, x.detach()[1]],
    "an empty slice": lambda x: [(x * 2)[3:]],
    "a result with gaps": lambda x: [torch.empty_strided((3, 4), (8, 2)).copy_(x)[1:]],
}


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("name", OF_TENSORS)
def test_aliases_of_a_tensor(name, outer, inner):
    assert_alike(MODES[inner]()(OF_TENSORS[name]), [lambda: torch.ones(3, 4)] * 4, MODES[outer])


@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("view", [*(mode()(lambda y: y[0]) for mode in MODES.values()), lambda y: y.unbind()[0]])
def test_a_view_inherits_the_limits_of_whichever_argument_it_has(view, order, outer):
    makers = [lambda: view(torch.ones(1, 3))] * 3 + [lambda: torch.ones(3)] * 3
    assert_alike(lambda x: [x[1:]], makers[::order], MODES[outer])


def test_a_view_of_an_inference_tensor_forbids_a_write():
    assert_alike(lambda x: [x[1:]], [torch.inference_mode()(lambda: torch.ones(3))] * 4, torch.enable_grad)


OF_ARRAYS = {
    "aliases": lambda a: [t := torch.from_numpy(a), t.detach(), t.data, t[1], t[1].detach()],
    "only a view": lambda a: [torch.as_tensor(a)[None]],
    "two conversions": lambda a: [torch.from_numpy(a), torch.from_numpy(a)],
    "parts": lambda a: [torch.from_numpy(a[:2]), torch.from_numpy(a[2:])[0], torch.from_numpy(a[:, 1])],
    "a result of NumPy's": lambda a: [torch.from_numpy(doubled := a * 2), torch.from_numpy(doubled)],
}


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("name", OF_ARRAYS)
def test_tensors_of_an_array(name, outer, inner):
    assert_alike(MODES[inner]()(OF_ARRAYS[name]), [lambda: np.arange(12.0).reshape(3, 4)] * 4, MODES[outer])


def test_a_result_of_inference_mode_still_shares_memory_with_its_array():
    fused = smallops.fuse(torch.inference_mode()(lambda x: (y := x * 2, y.numpy())), strict=True)
    for _ in range(4):
        tensor, array = fused(torch.ones(2))
        array[0] = 7
        assert tensor.tolist() == [7, 2]


X, WEIGHT = torch.ones(3, 4), torch.ones(3, 4, requires_grad=True)
sliced_without_grad = torch.no_grad()(lambda: WEIGHT[1:])
doubled_in_inference = torch.inference_mode()(lambda: X * 2)


@pytest.mark.parametrize(
    ("code", "words", "program"),
    [
        ("gradient", "made without grad", lambda: sliced_without_grad().reshape(-1)),
        ("result", "detached outside", lambda: doubled_in_inference().detach()),
    ],
)
def test_an_alias_that_cannot_be_made_again(code, words, program):
    assert_refused(code, words, program)


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize("use", [lambda x: x[1:], lambda x: x.detach().requires_grad_()])
def test_an_alias_that_gets_grad_under_the_callers_no_grad(use):
    fused = smallops.fuse(function := torch.enable_grad()(use))
    with torch.no_grad():
        found = {(each.requires_grad, each.is_leaf) for each in map(fused, [WEIGHT] * 4)}
        assert found == {(True, function(WEIGHT).is_leaf)}


@pytest.mark.skipif(not hasattr(torch.autograd, "enforce_grad_layout_policy"), reason="needs a newer torch")
@pytest.mark.parametrize("fuse", [lambda function: function, smallops.fuse])
def test_a_gradient_may_be_allowed_any_layout(fuse):
    def learn(weight):
        weight.grad = None
        (X.t().contiguous() * weight.t()).tanh().sum().backward()

    def run(function):
        weight = torch.ones(3, 4, requires_grad=True)
        for is_enforced in [True] * 4 + [False] * 4:
            with torch.autograd.enforce_grad_layout_policy(is_enforced):
                function(weight)
            yield weight.grad

    expected = list(run(learn))
    with impatient():
        assert_close(list(run(fuse(learn))), expected, check_stride=True)
    assert expected[0].stride() != expected[-1].stride()
