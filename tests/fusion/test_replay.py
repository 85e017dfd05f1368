"""Each native check of a replay, in a case where it is the only one that can notice."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops.graph.lowering import nodes
from tests.fusion.support import check, recorded, replayed, settle

pytestmark = pytest.mark.native

X = torch.arange(3)


def test_an_equal_number_of_another_type():
    factor = 2
    fused = recorded(lambda x: x * factor, X)
    factor = 2.0
    assert fused(X).dtype == torch.float32


def test_a_value_that_comes_or_goes():
    @dataclasses.dataclass(slots=True, init=False)
    class Options:
        factor: int

    absent, present = Options(), Options()
    present.factor = 2
    functions = [recorded(lambda x, each=each: x * getattr(each, "factor", 1), X) for each in (absent, present)]
    absent.factor = 3
    del present.factor
    assert [fused(X)[1] for fused in functions] == [3, 1]


def test_the_same_value_under_another_key():
    settings = {"factor": 2}
    fused = recorded(lambda x: x * settings.get("factor", 1), X)
    settings.clear()
    settings["other"] = 2
    assert fused(X)[1] == 1


def test_a_variable_that_is_deleted():
    inner = eval("lambda x: x * factor", {"factor": 2})
    fused = recorded(eval("lambda x: inner(x) * factor", {"inner": inner, "factor": 2}), X)
    inner.__globals__.clear()
    with pytest.raises(NameError):
        fused(X)


def test_a_changing_number_that_takes_another_branch():
    fused = smallops.fuse(lambda x, n: x + n if n > 0 else x * n)
    assert [fused(X, n)[2] for n in (1, 2, 3, 0)] == [3, 4, 5, 0]


def test_a_found_tensor_of_another_form():
    weight = torch.ones(3)
    fused = recorded(lambda: weight * 2)
    weight.data = torch.ones(1)
    assert fused().tolist() == [2]
    weight.requires_grad_()
    assert fused().requires_grad


def test_a_gradient_that_is_gone():
    weight = torch.ones(3, requires_grad=True)
    fused = recorded(lambda: (weight * 2).sum().backward())
    weight.grad = None
    fused()
    assert weight.grad.tolist() == [2, 2, 2]


def test_arguments_that_come_to_overlap():
    fused, memory = recorded(lambda a, b: a.add_(b), torch.ones(3), torch.ones(3)), torch.ones(4)
    with pytest.raises(RuntimeError, match="single memory location"):
        fused(memory[1:], memory[:-1])


def test_a_step_that_no_longer_gives_a_tensor():
    maybe = smallops.kernel(lambda x: x.copy() if x[0] == 0 else None)
    fused = recorded(lambda x: x if (y := maybe(x)) is None else y * 2, X)
    assert_close(fused(X + 1), X + 1)


def test_a_step_that_gives_a_subclass(monkeypatch):
    def torch_call(*args, original=nodes.torch_call):
        call = original(*args)
        return lambda *objects: tuple(each.as_subclass(Marked) for each in call(*objects))

    class Marked(torch.Tensor):
        pass

    monkeypatch.setattr(nodes, "torch_call", torch_call)
    fused = smallops.fuse(lambda x: x.cosh())
    settle(fused, x := torch.ones(2))
    assert type(fused(x)) is torch.Tensor


def test_an_equal_value_of_another_type():
    factor = True
    fused = recorded(lambda x: x * factor, X.bool())
    factor = 1
    assert fused(X.bool()).dtype == torch.int64


def test_a_step_that_gives_another_shape():
    head = smallops.kernel(lambda x: x[: x[-1]].copy())
    fused = recorded(lambda x: head(x).sum(), X)
    assert fused(X + 1) == 6


def test_a_value_that_is_no_longer_valid():
    fused = recorded(lambda x: torch.distributions.Normal(x, x).mean + 1, torch.ones(1))
    with pytest.raises(ValueError, match="scale"):
        fused(-torch.ones(1))


@pytest.mark.parametrize("view", [lambda y: y.squeeze(0), lambda y: y[0, :1]])
def test_a_view_made_without_grad_forbids_a_write_with_it(view):
    with torch.no_grad():
        fused = recorded(lambda x: view(x + 1), torch.ones(1, 2))
        with replayed():
            result = fused(torch.ones(1, 2))
    with pytest.raises(RuntimeError, match="no_grad mode"):
        result.mul_(torch.ones((), requires_grad=True))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("view", [lambda y: y.view(-1), lambda y: y[0], lambda y: y.unbind()[1]])
def test_a_view_of_integers_is_a_view(view, mode):
    fused = smallops.fuse(lambda x: view(x.argmax(1, keepdim=True)))
    with mode():
        settle(fused, x := torch.eye(3))
        with replayed():
            result = fused(x)
    assert result.equal(view(x.argmax(1, keepdim=True)))
    with pytest.raises(RuntimeError, match="Can't detach views"):
        result.detach_()


VIEWS = {
    "a row": lambda y: y[-1],
    "a detached row": lambda y: y[-1].detach(),
    "a row's data": lambda y: y[1].data,
    "a row of the data": lambda y: (y.data[1], y),
    "a transpose": lambda y: y.t(),
    "the same shape": lambda y: y[...],
    "another shape": lambda y: y.view(1, -1),
    "a row of a detached transpose": lambda y: y.t().detach()[1],
    "a product in three dimensions": lambda y: (y.expand(2, 3, 4).clone() @ y.t())[1],
    "a base that is changed afterwards": lambda y: (y[1], y.unsqueeze_(0))[0],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_has_torchs_base_and_place_in_its_storage(name, mode):
    with mode():
        check(lambda x: VIEWS[name](x + 1), torch.rand(3, 4))
