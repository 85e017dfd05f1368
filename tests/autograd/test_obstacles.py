"""A function whose gradients a fused node could not stand for runs as written, each for a reason of its own."""

import numpy as np
import pytest
import torch
from torch import nn

import smallops
from smallops.autograd import cpp, describing, formulas, origins, rebuilding
from smallops.observer import attributes
from tests.fusion.support import assert_refused, warns_once
from tests.patching.support import impatient

pytestmark = pytest.mark.native

X, ARRAY = torch.arange(6.0), np.ones(6, np.float32)
LSTM = nn.LSTM(4, 256)
WEIGHT, MANY = nn.Parameter(X.clone()), [nn.Parameter(X.clone()) for _ in range(300)]


def with_two_counters():
    data = (product := X * 2).data
    return product[0].detach(), data[0].detach(), WEIGHT * data


def through_ties():
    return torch.autograd.grad((WEIGHT * WEIGHT).max(), WEIGHT, create_graph=True)[0].detach()


def with_a_view_whose_base_is_detached():
    view = (product := WEIGHT * 2)[:3]
    product.detach_()
    return view


@pytest.mark.parametrize(
    ("code", "words", "program"),
    [
        ("unusual-tensor", "another dtype", lambda: (WEIGHT * 2).half()),
        ("gradient", "that kernels do not take", lambda: (WEIGHT.half() * WEIGHT.half()).float()),
        ("gradient", "MaxBackward1", through_ties),
        ("gradient", "with several of its results", with_two_counters),
        ("gradient", "none of its ops made", lambda: (WEIGHT * 2).view(2, 3).t_()),
        ("gradient", "autograd has lost track of", with_a_view_whose_base_is_detached),
        ("gradient", "a large LSTM", lambda: LSTM(torch.ones(1, 80, 4))[0]),
        ("limit", "too many of the tensors", lambda: sum(each * each for each in MANY)),
    ],
)
def test_an_obstacle(code, words, program):
    assert_refused(code, words, program)


def test_a_part_of_an_array_that_is_returned_and_saved():
    fused = smallops.fuse(lambda array: (part := torch.from_numpy(array[:3]), WEIGHT[:2] * part[:2]))
    with warns_once("gradient", "part of an array"):
        for _ in range(4):
            fused(ARRAY)


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
@pytest.mark.parametrize("make", [X.view(2, 3).to_sparse_csr, lambda: torch.nested.nested_tensor([X, X[:2]])])
def test_an_unusual_operand_that_the_function_mode_has_not_seen(make):
    def program():
        with torch._C.DisableTorchFunction():
            return unusual * WEIGHT[1]

    unusual = make()
    assert_refused("unusual-tensor", "it uses a tensor that is not a plain, dense one", program)


def test_the_base_of_an_argument_that_it_comes_by_unobserved(monkeypatch):
    monkeypatch.setattr(attributes, "_of_a_tensor", lambda *_: None)
    fused = smallops.fuse(lambda view: view._base * 2)
    with warns_once("gradient", "by way of the base of a view"):
        for _ in range(4):
            fused(WEIGHT.view(2, 3))


def test_a_saved_tensor_whose_history_leads_to_an_input_that_its_node_does_not(monkeypatch):
    def contents(_, tensor, __):
        return [None if tensor is None else describing._SavedTensor(tensor, cpp.edge_of(MANY[0]))]

    monkeypatch.setattr(describing._Region, "_contents", contents)
    assert_refused("gradient", "needs a view that it wrote to", lambda: (WEIGHT * X, MANY[0] + 1))


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(origins, "_MAX_NODES", 3)
    assert_refused("limit", "autograd nodes", lambda: sum(WEIGHT * each for each in range(5)))


@pytest.mark.parametrize("field", ["kind", "saved"])
def test_a_node_that_torch_makes_otherwise_the_second_time(field, monkeypatch):
    def verify(region, original=rebuilding.verify):
        [recipe] = region.nodes
        other = {"kind": torch._C._functions.ExpBackward0, "saved": (*recipe.saved, None)}[field]
        original(region._replace(nodes=(recipe._replace(**{field: other}),)))

    monkeypatch.setattr(rebuilding, "verify", verify)
    assert_refused("gradient", "in the same way again", lambda: WEIGHT * X)


def test_a_gradient_that_the_engine_must_reduce():
    def gradient():
        WEIGHT.grad = None
        for _ in range(20):
            root = (WEIGHT * 2).tanh()
            torch.autograd.graph._engine_run_backward((root,), (X.repeat(2, 1),), False, False, (), True, True)
        return WEIGHT.grad

    expected = gradient()
    with impatient(), smallops.profile() as profile:
        torch.testing.assert_close(gradient(), expected)
    assert {route for name, route, _ in profile.calls if name == "backward"} == {"torch"}


def test_a_formula_that_warns_is_not_replayed(monkeypatch):
    monkeypatch.setattr(formulas, "RECORDABLE", formulas.RECORDABLE | {"TestWarnInAutograd"})
    with impatient(), pytest.warns(UserWarning, match="from backward") as caught:
        [torch._C._nn._test_warn_in_autograd(WEIGHT * 2).sum().backward() for _ in range(30)]
    assert len(caught) == 30
