"""Each guard of a recording refuses for its own reason, so that none is hidden behind another."""

import collections
import contextlib
import dataclasses
import functools
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import smallops
from smallops import rl
from smallops.capture.dispatch_mode import _interleave
from smallops.capture.tracking import Tracker
from smallops.dispatch.function import OpFunction
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.fusion import budget, lifecycle
from smallops.graph.ir import Layout
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.observer.state import State
from smallops.observer.tape import Tape
from smallops.observer.tracing import call_muted
from smallops.observer.variables import Variables
from smallops.optim.optimizers import STEPS
from tests.fusion.support import first_code, recordings, replayed, settle

pytestmark = pytest.mark.native


class Subclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: grad * 2)


def within(context):
    def program(x):
        with context():
            return x + 1

    return program


def finding(make, use=lambda x, value: x + value):
    return lambda: functools.partial(lambda value, x: use(x, value), make())


def weight():
    return torch.ones(2, requires_grad=True)


def hooked_weight():
    (leaf := weight()).register_hook(lambda grad: grad)
    return leaf


def optimizer(kind=torch.optim.SGD, hook=False):
    made = kind([leaf := weight()])
    leaf.grad = torch.ones(2)
    made.step()
    if hook:
        made.register_step_post_hook(lambda *_: None)
    return made


def unseen(make, use):
    """Return a maker of a program that gets an object by a way that the observer does not see."""

    def program(value, x):
        return use(x, call_muted(lambda: value[0]))

    return lambda: functools.partial(program, [make()])


@pytest.fixture(autouse=True)
def _nothing_left_behind():
    yield
    torch.set_grad_enabled(True)


# By the code and some words of the reason, functions that make the program.
REFUSED = {
    ("unknown-op", "it calls prims"): [lambda: lambda x: torch.ops.prims.neg(x)],
    ("hook", "steps an optimizer that"): [
        finding(lambda: optimizer(hook=True), lambda _, each: each.step()),
    ],
    ("dynamic-shape", "`_unique2` gives depends"): [lambda: lambda x: x.unique()],
    ("raw-values", "legacy constructor"): [lambda: lambda x: x + torch.Tensor(range(2))],
    ("tensor-metadata", "resizes a tensor"): [lambda: lambda x: (x + 1).resize_(1)],
    ("limit", "list of more than 10,000"): [lambda: lambda x: x.repeat(9999).tolist()],
    ("raw-values", "uses `.tensor_split`"): [lambda: lambda x: x.tensor_split(x[:1].long())],
    ("numpy", "NumPy arrays that it cannot follow"): [
        lambda: lambda x: x.new_tensor(np.ones(2)),
        lambda: lambda x: rl.normal_entropy(x, np.ones(2)),
    ],
    ("raw-values", "`gru` reads a tensor's values outside"): [
        lambda: (
            lambda x: torch.gru(
                x[:, None], torch.tensor([2]), x.view(1, 2, 1), [torch.ones(3, 1)] * 2, False, 1, 0.0, False, False
            )
        )
    ],
    ("raw-values", "list of tensors"): [
        lambda: lambda x: x.new_tensor([x[0]]),
        lambda: lambda x: x.new([x[0]]),
        lambda: lambda x: torch.tensor(collections.deque([x[0]])),
        lambda: lambda x: torch.as_tensor([collections.UserList([x[0]])]),
        lambda: lambda x: x[[x[0].long()]],
        lambda: lambda x: x[None][[0, 0], list(x.long())],
        lambda: lambda x: x[None].__setitem__((slice(None), [x[0].long()]), 0),
    ],
    ("mode", "enters a torch mode"): [lambda: within(lambda: torch.autocast("cpu"))],
    ("compiled-call", "by way of `TorchDispatchMode.__enter__`"): [lambda: within(Passing)],
    ("tensor-metadata", "assigns to `.data`"): [lambda: lambda x: setattr(x, "data", x + 1)],
    ("mode", "settings changed"): [lambda: lambda x: torch.set_grad_enabled(False) and None],
    ("result", "is a new leaf"): [lambda: lambda x: (x + 1).requires_grad_()],
    ("result", "is a new Parameter"): [lambda: lambda x: nn.Parameter(x + 1, False)],
    ("raw-values", "gives a value of a tensor"): [finding(rl.EpisodeTracker, lambda x, each: each.update(x[0], x[1]))],
    ("generator", "generator from a place"): [lambda: lambda x: torch.rand(2, generator=torch.Generator())],
    ("state-change", "makes an optimizer"): [finding(weight, lambda _, w: smallops.optim.SGD([w]).step())],
    ("hidden-state", "tensor from a place"): [unseen(lambda: torch.ones(2), torch.add)],
    ("unusual-tensor", "not on the CPU, or of a type"): [
        finding(lambda: torch.ones(2).as_subclass(Subclass)),
        finding(lambda: torch._neg_view(torch.ones(2))),
        finding(lambda: torch.ones(2).half()),
    ],
    ("unusual-tensor", "makes a tensor that is not"): [lambda: lambda x: x.to("meta")],
    ("tensor-metadata", "views a tensor as another dtype"): [
        lambda: lambda x: x.view(torch.int32) + 1,
        *(
            finding(
                lambda: torch.ones(6)[2:4], lambda x, y, at=at: x + torch.ops.aten.as_strided.default(y, [2], [1], at)
            )
            for at in (0, 4)
        ),
    ],
    ("gradient", "gradient of a view"): [finding(weight, lambda _, w: w.detach().grad)],
    ("tensor-metadata", "changes the shape, the memory"): [finding(weight, lambda x, w: x.add_(w).detach())],
    ("outer-graph", "no op has made"): [finding(weight, lambda x, w: w.backward(x))],
    ("hook", "straight from a `Function`"): [finding(weight, lambda _, w: Twice.apply(w))],
    ("outer-graph", "made before the call"): [finding(lambda: weight() * 2, lambda _, y: y.sum().backward())],
    ("hook", "gradient hook"): [finding(hooked_weight, lambda _, w: w.sum().backward())],
}


@pytest.mark.parametrize(
    ("code", "words", "make"), [(*key, make) for key, makers in REFUSED.items() for make in makers]
)
def test_the_reason_is_its_own(code, words, make):
    with pytest.raises(RuntimeError, match="cannot be recorded") as raised:
        settle(smallops.fuse(make(), strict=True), torch.ones(2))
    assert (first_code(raised.value), words in str(raised.value)) == (code, True), raised.value


@pytest.mark.filterwarnings("ignore:smallops")
def test_explain_gives_the_code():
    fused, x = smallops.fuse(torch.unique), torch.ones(2)
    assert smallops.explain(fused, x).code == "dynamic-shape"
    fused(x)
    assert smallops.explain(fused, x).code == "dynamic-shape"
    assert smallops.explain(smallops.fuse(torch.neg), x).code is None


def test_the_manual_lists_each_code():
    manual = (Path(__file__).parents[2] / "docs" / "fuse-limits.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?m)^\| `([a-z-]+)` \|", manual)) == set(Code)


def test_too_many_ops(monkeypatch):
    monkeypatch.setattr(budget, "MAX_NODES", 2)
    monkeypatch.setattr(lifecycle, "MAX_NODES", 2)
    with pytest.raises(RuntimeError, match="more than 2 ops"):
        smallops.fuse(lambda x: x + 1 + 1 + 1, strict=True)(torch.ones(2))


def test_explain_stops_at_what_it_could_not_take_back():
    x = torch.ones(2)
    assert smallops.explain(smallops.fuse(lambda x: x.numpy().fill(0)), x).route == "torch"
    assert x.tolist() == [1, 1]


def test_a_check_that_fails_while_recording_is_not_relied_on():
    def program(x):
        with contextlib.suppress(ValueError):
            return torch.distributions.Normal(x, x).mean + 1
        return x * 0

    fused = smallops.fuse(program, strict=True)
    assert [fused(torch.tensor(value)) for value in (-1.0, 1.0, 2.0)] == [0, 2, 3]


def test_a_failed_check_after_a_write_does_not_write_twice():
    fused = smallops.fuse(lambda x: torch.distributions.Normal(x, x.sub_(1)).mean + 1, strict=True)
    settle(fused, x := torch.tensor(3.0))
    with pytest.raises(ValueError, match="scale"):
        fused(x)
    assert x == 0


def test_whether_two_arguments_are_one():
    fused, x = smallops.fuse(lambda a, b: a + b, strict=True), torch.ones(())
    assert [fused(x, x), fused(x, x * 2)] == [2, 3]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("had_one", [False, True])
def test_a_gradient_hook_that_comes_later(register, had_one):
    leaf = weight()
    if had_one:
        getattr(leaf, register)(lambda _: None).remove()
    fused = smallops.fuse(lambda: (leaf * 2).sum().backward(), strict=True)
    fused(), fused()
    getattr(leaf, register)(lambda _: None)
    with pytest.raises(RuntimeError, match="gradient hook"):
        fused()


def test_a_gradient_that_comes_later():
    leaf = weight()
    fused = smallops.fuse(lambda: (leaf * 2).sum().backward(), strict=True)
    fused(), fused()
    assert leaf.grad.tolist() == [4, 4]


@pytest.mark.parametrize("adds", [False, True])
def test_an_optimizers_groups(adds):
    stepper, other = optimizer(), optimizer()
    fused = smallops.fuse(lambda: stepper.step(), strict=True)
    settle(fused)
    with replayed():
        fused()
    stepper.param_groups[adds:] = other.param_groups
    before = other.param_groups[0]["params"][0].clone()
    fused()
    assert not other.param_groups[0]["params"][0].equal(before)


def test_a_scheduler_hears_of_the_first_step():
    stepper = optimizer()
    torch.optim.lr_scheduler.StepLR(stepper, 1)
    with recordings() as made:
        smallops.fuse(lambda: stepper.step(), strict=True)()
    assert (stepper._opt_called, len(made)) == (True, 1)


def test_a_list_that_grows():
    items = [1]
    fused = smallops.fuse(lambda x: x * sum(items), strict=True)
    fused(x := torch.ones(()))
    items.append(2)
    assert fused(x) == 3


def test_only_separate_columns_of_one_matrix_interleave():
    matrix = torch.ones(3, 6)
    left, right = matrix.chunk(2, 1)
    assert _interleave(left, right)
    assert not _interleave(left, matrix[:, 1:4])
    assert not _interleave(left, matrix[:, 3:5])
    assert not _interleave(left[0], right[0])
    assert not _interleave(matrix[:, 0:3:2], matrix[:, 2:5:2])
    assert not _interleave(torch._neg_view(left), right)
    assert not _interleave(left, torch._neg_view(right))


@pytest.mark.parametrize(
    ("words", "function", "args"),
    [
        ("other than tensors", smallops.item, [torch.ones(1)]),
        ("reads Python objects", smallops.tensor, [[1.0, 2.0]]),
        ("depends on values", smallops.getitem, [torch.ones(2), torch.ones(2).bool()]),
        ("hands an argument", smallops.as_tensor, [np.ones(2)]),
    ],
)
def test_steps_that_cannot_move_into_a_longer_plan(words, function, args):
    inlined = OpFunction(dataclasses.replace(function.__smallops__.op, inlined=True))
    assert words in smallops.explain(inlined, *args).reason


def test_a_result_with_gaps_keeps_the_memory_between_them():
    fused = smallops.fuse(lambda x: (x + 1)[::2], strict=True)
    assert [fused(torch.ones(4)).as_strided((3,), (1,)).tolist() for _ in range(2)] == [[2, 2, 2]] * 2
    assert not Layout.of(torch.ones(4)[::2]).is_compact


def test_strict_stops_where_it_finds_the_obstacle():
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        smallops.fuse(lambda x: x.fill_(len(x.repeat_interleave(x.long()))), strict=True)(x := torch.ones(2))
    assert x.tolist() == [1, 1]


def test_validation_that_is_turned_on_later():
    torch.distributions.Distribution.set_default_validate_args(False)
    fused = smallops.fuse(lambda x: torch.distributions.Normal(x, x).mean + 1, strict=True)
    assert fused(-torch.ones(())) == 0
    torch.distributions.Distribution.set_default_validate_args(True)
    fused(torch.ones(()))
    with pytest.raises(ValueError, match="Expected parameter scale"):  # torch's own, since nothing was written
        fused(-torch.ones(()))


def test_memory_that_changes_hands_unseen():
    tracker = Tracker(
        {FIRST_ARGUMENT: (x := torch.ones(2))}, State({}, Variables(0, None, tape := Tape(print)), tape), None
    )
    with pytest.raises(UnrecordableError, match="already in use"):
        tracker.add_result(x.detach(), [])
    x.data = torch.ones(2)
    with pytest.raises(UnrecordableError, match="the memory"):
        tracker.check_inputs()


@pytest.mark.filterwarnings("ignore:smallops")
def test_a_step_that_is_no_part_of_the_recording_is_torchs(monkeypatch):
    stepper, taken = optimizer(), []
    monkeypatch.setitem(STEPS, torch.optim.SGD, lambda _: taken.append(1))
    smallops.fuse(lambda x: (x.unique(), stepper.step()))(torch.ones(1))
    smallops.fuse(lambda: ((thread := threading.Thread(target=stepper.step)).start(), thread.join()))()
    assert not taken
