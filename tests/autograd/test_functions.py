"""Backward plans that stand for the Python of an `autograd.Function`, within a fused node or by itself."""

import collections
import contextlib
import functools
import logging
import operator
import random
import sys
import types
import warnings
import weakref

import numba
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

import smallops
from smallops.autograd import formulas
from smallops.dispatch.obstacles import UnrecordableError
from tests.capture.test_custom_functions import SETTINGS, USES, Exp, Reverse, Round, Spike
from tests.patching.support import heat, impatient, reasons, replayed, warm
from tests.support import NATIVE

BY_PLANS = {"it runs by plans"} if NATIVE else set()


class Net(nn.Module):
    """Uses a function within its `forward`, which is recorded, or else after it."""

    def __init__(self, use, is_within):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.inner, self.outer = (use, torch.clone) if is_within else (torch.clone, use)

    def forward(self, x):
        return self.second(self.inner(self.first(x).tanh())) * x


def step(net, passes=lambda loss: loss.backward()):
    net.zero_grad()
    found = passes(net.outer(net(torch.randn(2, 3))).square().sum())
    return found, [each.grad for each in net.parameters()]


def agree(make_step, count=30):
    """Compare a run with a plain one, and return the profile of a later step."""
    expected = warm(make_step(), count), torch.rand(1)
    with impatient():
        assert_close((warm(call := make_step(), count), torch.rand(1)), expected)
        with smallops.profile() as profile:
            call()
    return profile


either_way = pytest.mark.parametrize("is_within", [True, False], ids=["within a method", "outside"])


class Linear(Function):
    @staticmethod
    def forward(ctx, x, name, weight, bias=None):
        ctx.save_for_backward(x, weight, bias)
        ctx.shape, ctx.options = x.shape, (name, 1)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight, bias = ctx.saved_tensors
        assert (bias, ctx.options[0]) == (None, "name")
        return (gradient @ weight).reshape(ctx.shape), None, gradient.T @ x if ctx.needs_input_grad[2] else None, None


class Clipped(Spike):
    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.5] = 0
        return gradient


class Broadcast(Function):
    forward = staticmethod(lambda _, x, y: x + y.float())
    backward = staticmethod(lambda _, gradient: (gradient, gradient * 2, None))


class Blocking(Round):
    backward = staticmethod(lambda _, gradient: None)


WEIGHT = nn.Parameter(torch.eye(3) + 0.1)
PLANNED = {
    **{name: USES[name] for name in ("a surrogate gradient", "gradient reversal", "straight through", "setup_context")},
    "its input as its result": USES["its input as its result"],
    "a saved weight, and other arguments": lambda x: Linear.apply(x, "name", WEIGHT, None),
    "a weight that needs no grad": lambda x: Linear.apply(x, "name", x.new_ones(3, 3), None),
    "a mask": Clipped.apply,
    "a gradient to be summed and cast": lambda x: Broadcast.apply(x, x[0].double()),
    "no gradient": lambda x: Blocking.apply(x) + x,
}


@either_way
@pytest.mark.parametrize("name", PLANNED)
def test_a_pass_runs_by_plans(name, is_within):
    profile = agree(lambda: functools.partial(step, Net(PLANNED[name], is_within)))
    assert reasons(profile, "backward") <= {*BY_PLANS, "some of its nodes are torch's"}
    assert bool(reasons(profile, "backward")) == any("one plan" in each for each in reasons(profile, "Net.forward"))


@either_way
@pytest.mark.parametrize("name", sorted(USES.keys() - PLANNED.keys() - {"a second derivative"}))
def test_other_uses_give_torchs_gradients(name, is_within):
    agree(lambda: functools.partial(step, Net(USES[name], is_within)))


@pytest.mark.native
def test_at_default_settings():
    net = Net(Spike.apply, is_within=True)
    with smallops.accelerate():
        heat(lambda: step(net))
        with smallops.profile() as profile:
            assert replayed(lambda: step(net)) == {"Net.forward"}
    assert reasons(profile, "backward") == BY_PLANS


def test_outside_accelerate():
    def run(fuse):
        net = Net(Spike.apply, is_within=True)
        forward = fuse(net)
        for _ in range(40):
            with smallops.profile() as profile:
                forward(torch.randn(2, 3)).sum().backward()
        return net.first.weight.grad, profile.routes

    (found, routes), (expected, _) = run(smallops.fuse), run(lambda net: net)
    assert_close(found, expected)
    assert not NATIVE or routes == {"numba": 2}


def second_derivative(loss, net):
    [slope] = torch.autograd.grad(loss, net.first.bias, create_graph=True)
    slope.square().sum().backward()


def with_a_hook(loss, _):
    seen = []
    loss.register_hook(lambda gradient: seen.append(gradient.item()))
    loss.backward()
    return seen


def twice(loss, _):
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def by_its_node(loss, _):
    pending = [loss.grad_fn]
    while not hasattr(pending[0], "scale"):
        pending = pending[1:] + [node for node, _ in pending[0].next_functions if node]
    node = pending[0]
    assert type(node) is Exp._backward_cls
    node.scale = 5
    found = node.needs_input_grad, node.saved_tensors[0].clone()
    loss.backward()
    return found


@either_way
@pytest.mark.parametrize(
    "passes",
    [
        second_derivative,
        with_a_hook,
        twice,
        by_its_node,
        lambda loss, net: torch.autograd.grad(loss, net.first.bias),
        lambda loss, net: loss.backward(inputs=[net.second.bias]),
    ],
)
def test_more_may_be_asked_once_there_are_plans(passes, is_within):
    def make_step():
        net, counts = Net(lambda x: Exp.apply(x / 9), is_within), iter(range(100))
        return lambda: step(net) if next(counts) % 16 < 14 else step(net, lambda loss: passes(loss, net))

    agree(make_step, 32)


@either_way
@pytest.mark.parametrize("period", [1, 10])
def test_what_backward_reads_may_change_after_forward(is_within, period, monkeypatch):
    def make_step():
        net, counts = Net(Spike.apply, is_within), iter(range(100))

        def passes(loss):
            monkeypatch.setattr(SETTINGS, "slope", float(next(counts) // period))
            loss.backward()

        return lambda: step(net, passes)

    assert reasons(agree(make_step, 45), "backward") == BY_PLANS


@either_way
def test_backward_may_be_replaced_after_forward(is_within, monkeypatch):
    net = Net(Spike.apply, is_within)

    def passes(loss):
        monkeypatch.setattr(Spike, "backward", Blocking.backward)
        loss.backward()

    with impatient():
        warm(lambda: step(net))
        step(net, passes)
    assert net.first.weight.grad is None


@either_way
def test_a_number_in_the_context_may_change_at_each_call(is_within):
    def make_step():
        schedule = types.SimpleNamespace(weight=1.0)
        net = Net(lambda x: Reverse.apply(x, schedule.weight), is_within)
        return lambda: (step(net), setattr(schedule, "weight", schedule.weight * 0.9))

    assert reasons(agree(make_step, 60), "backward") == BY_PLANS


@either_way
def test_a_tensor_in_the_context(is_within):
    class Masked(Function):
        forward = staticmethod(lambda ctx, x: setattr(ctx, "mask", x > 0) or x.sign())
        backward = staticmethod(lambda ctx, gradient: gradient * ctx.mask)

    assert reasons(agree(lambda: functools.partial(step, Net(Masked.apply, is_within)), 60), "backward") == BY_PLANS


@either_way
def test_a_class_that_each_call_makes(is_within):
    def use(x):
        factor = x.detach().sum()

        class Scaled(Round):
            backward = staticmethod(lambda _, gradient: gradient * factor)

        return Scaled.apply(x)

    agree(lambda: functools.partial(step, Net(use, is_within)))


@functools.lru_cache
def cached(_):
    return 2


@contextlib.contextmanager
def counting(state):
    try:
        yield
    finally:
        state.count += 1


def with_a_handler(state, ctx):
    try:
        print(end="")
    except BaseException:
        state.count += 1


def in_a_block(state, ctx):
    with counting(state):
        print(end="")


class Mortal:
    def __init__(self, state):
        self.state = state

    def __del__(self):
        self.state.count += 1


TRACES = {
    "an attribute": lambda state, ctx: setattr(state, "count", state.count + 1),
    "a list": lambda state, ctx: state.items.append(1),
    "a deque": lambda state, ctx: state.queue.extendleft([1]),
    "a set": lambda state, ctx: state.members.symmetric_difference_update({1}),
    "an iterator": lambda state, ctx: next(state.counter),
    "an array": lambda state, ctx: np.add(state.array, 1, out=state.array),
    "a bytearray": lambda state, ctx: state.bytes.append(1),
    "a tensor": lambda state, ctx: state.tensor.add_(1),
    "a saved tensor": lambda state, ctx: ctx.saved_tensors[1].add_(1),
    "its node": lambda state, ctx: setattr(ctx, "seen", True),
    "its node's dict": lambda state, ctx: vars(ctx).update(seen=True),
    "the nodes behind it": lambda state, ctx: ctx.next_functions[0][0].metadata.update(seen=True),
    "a saved weight's flag": lambda state, ctx: ctx.saved_tensors[1].requires_grad_(),
    "a finalizer": lambda state, ctx: (Mortal(state), print(end="")),
    "a cache": lambda state, ctx: cached(1),
    "a print": lambda state, ctx: print("back"),
    "a log": lambda state, ctx: logging.getLogger(__name__).warning("back"),
    "a warning": lambda state, ctx: warnings.warn("back", stacklevel=1),
    "torch's generator": lambda state, ctx: torch.rand(1),
    "Python's generator": lambda state, ctx: random.random(),
    "a handler": with_a_handler,
    "a block": in_a_block,
}


@either_way
@pytest.mark.parametrize("name", TRACES)
def test_a_rehearsal_leaves_no_trace(name, is_within, capsys, caplog):
    class Tracing(Function):
        @staticmethod
        def forward(ctx, x, other):
            ctx.save_for_backward(x, other)
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            TRACES[name](state, ctx)
            return gradient, None

    def passes(loss):
        loss.backward(retain_graph=True)
        nodes = [loss.grad_fn]
        for node in nodes if "node" in name and len(state.items) > 10 else ():
            nodes += [each for each, _ in node.next_functions if each]
        state.items.append(state.saved.requires_grad)
        state.saved.requires_grad_(False)
        state.items.append(sum(hasattr(node, "seen") + len(node.metadata) for node in nodes))

    def run():
        vars(state).update(count=0, items=[], queue=collections.deque(), members=set(), counter=iter(range(99)))
        vars(state).update(array=np.zeros(1), bytes=bytearray(), tensor=torch.zeros(1), saved=torch.zeros(1))
        random.seed(0), cached.cache_clear(), caplog.clear()
        net = Net(lambda x: Tracing.apply(x, state.saved), is_within)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            warm(lambda: step(net, passes), 15)
        draws = random.random(), torch.rand(1).item(), next(state.counter)
        output = capsys.readouterr().out, len(caplog.records), len(heard), cached.cache_info()
        return repr({**vars(state), "counter": None}), state.saved._version, draws, output

    state = types.SimpleNamespace()
    expected = run()
    with impatient():
        assert run() == expected


NOTES, FACTORS = weakref.WeakKeyDictionary(), WeakIdKeyDictionary({WEIGHT: 3})
QUESTIONS = {
    "an attribute of a saved tensor": lambda ctx, weight: getattr(weight, "factor", 1),
    "its type": lambda ctx, weight: 1 + isinstance(weight, nn.Parameter),
    "its gradient": lambda ctx, weight: 1 + (weight.grad is None),
    "its identity": lambda ctx, weight: 1 + (weight is WEIGHT),
    "a node": lambda ctx, weight: 1 + (ctx.saved_tensors[0].grad_fn is None),
    "whether it is a leaf": lambda ctx, weight: 1 + ctx.saved_tensors[0].is_leaf,
    "the pass": lambda ctx, weight: 1 + (torch._C._current_graph_task_id() < 0),
    "the pass's options": lambda ctx, weight: 1 + torch._C._autograd._get_current_graph_task_keep_graph(),
    "a note on its node": lambda ctx, weight: NOTES.get(ctx, 1),
    "a note on a tensor": lambda ctx, weight: FACTORS.get(weight, 1),
}


@either_way
@pytest.mark.parametrize("name", QUESTIONS)
def test_backward_cannot_tell_the_copies(name, is_within, monkeypatch):
    class Asking(Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            if name == "a note on its node":
                NOTES[ctx] = 3
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * QUESTIONS[name](ctx, ctx.saved_tensors[1]), None

    monkeypatch.setattr(WEIGHT, "factor", 3, raising=False)
    WEIGHT.grad = torch.ones(3, 3)
    agree(lambda: functools.partial(step, Net(lambda x: Asking.apply(x, WEIGHT), is_within)), 15)


def function_of(forward, backward):
    return type("Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


def saving(make):
    return lambda ctx, x: ctx.save_for_backward(*make(x)) or x * x


def with_a_graph(ctx, x):
    with torch.enable_grad():
        ctx.save_for_backward(leaf := x.detach().requires_grad_(), result := leaf.sin())
    return result.detach()


def tripling(gradients, _):
    return (3 * gradients[0],)


def hooked(x):
    (result := Round.apply(x)).grad_fn.register_hook(tripling)
    return result


def passed_on(_, gradient):
    return gradient


def with_saving_hooks(x):
    with torch.autograd.graph.save_on_cpu():
        return x.sin()


twins = function_of(lambda _, x: (x * 2, x * 3), lambda _, first, second: first * (1 + (first is second)))
by_strides = function_of(lambda _, x: x * 2, lambda _, gradient: gradient * (1 + gradient.stride(0)))
UNUSUAL = {
    "a hook on its node": hooked,
    "a hook that forward adds": function_of(lambda ctx, x: ctx.register_hook(tripling) and x * x, passed_on),
    "metadata": function_of(
        lambda ctx, x: ctx.metadata.update(factor=3) or x * x, lambda ctx, g: g * ctx.metadata.get("factor", 1)
    ),
    "an assigned needs_input_grad": function_of(
        lambda ctx, x: setattr(ctx, "needs_input_grad", (3,)) or x * x, lambda ctx, g: g * ctx.needs_input_grad[0]
    ),
    "a write to what it saved": function_of(saving(lambda x: [x.sin()]), lambda ctx, g: ctx.saved_tensors[0].mul_(g)),
    "the memory of what it saved": function_of(
        saving(lambda x: [x.sin()]), lambda ctx, g: g * ctx.saved_tensors[0].as_strided((2, 3), (3, 1), 0)
    ),
    "one tensor saved twice": function_of(
        saving(lambda x: [x, x]), lambda ctx, g: g * (1 + operator.is_(*ctx.saved_tensors))
    ),
    "a saved graph": function_of(with_a_graph, lambda ctx, g: torch.autograd.grad(*ctx.saved_tensors[::-1], g)),
    "one gradient for two results": lambda x: torch.add(*twins(x)),
    "the strides of a gradient": lambda x: by_strides(x).sum(0) * x,
    "a checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "hooks for saved tensors": with_saving_hooks,
}


@either_way
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_node_gives_torchs_gradients(name, is_within):
    agree(lambda: functools.partial(step, Net(UNUSUAL[name], is_within)), 15)


def asking(question):
    return function_of(lambda _, x: x * 2, lambda _, gradient: gradient * bool(question(gradient)))


one = numba.njit(lambda: 1)


def holding(value):
    return function_of(lambda ctx, x: setattr(ctx, "held", value) or x * 2, passed_on)


@pytest.mark.native
@pytest.mark.parametrize(
    ("words", "use"),
    [
        ("has a list, a dict or an array", holding([1])),
        ("has a list, a dict or an array", holding(np.ones(1))),
        ("on the identity", asking(weakref.ref)),
        ("on the identity", asking(id)),
        ("on the identity", asking(object.__hash__)),
        ("which Numba compiled", asking(lambda _: one())),
        ("one of its results has no gradient", lambda x: twins(x)[0]),
        ("not known to do the same", function_of(lambda _, x: x * 2, lambda _, g: g * len({g.dim(), 0}))),
        ("not known to do the same", function_of(lambda _, x: x * 2, lambda _, g: torch.fliplr(g))),
    ],
)
def test_a_rehearsal_gives_no_plan(words, use):
    [reason] = reasons(agree(lambda: functools.partial(step, Net(use, is_within=False)), 8), "backward")
    assert words in reason


@pytest.mark.parametrize("wrap", [lambda grad: grad, lambda grad: (grad,)])
def test_a_context_may_hold_a_gradient_to_which_the_pass_adds(wrap):
    scaled = function_of(
        lambda ctx, x, held: setattr(ctx, "held", held) or x * 2, lambda ctx, g: (g * ctx.held[0], None)
    )

    def make_step():
        torch.manual_seed(0)
        first, second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
        second.grad = torch.zeros(3)
        return lambda: ((scaled(first, wrap(second.grad)) * second).sum().backward(), first.grad.clone())

    agree(make_step, 15)


@either_way
@pytest.mark.parametrize(
    "returned",
    [
        lambda g: g * 1j,
        lambda g: 1 / 0,
        lambda g: (g, g),
        lambda g: (),
        lambda g: g[:, :2],
        lambda g: 1,
        lambda g: sys.exit(),
    ],
)
def test_an_error_is_torchs_own(returned, is_within):
    class Failing(Round):
        backward = staticmethod(lambda _, gradient: returned(gradient) if state.fails else gradient)

    def run():
        net = Net(Failing.apply, is_within)
        state.fails = False
        warm(lambda: step(net), 15)
        state.fails = True
        outcomes = []
        for _ in range(3):
            with pytest.raises((RuntimeError, ZeroDivisionError, TypeError, SystemExit)) as caught:
                step(net)
            outcomes.append((repr(caught.value), [each.grad is None for each in net.parameters()]))
        return outcomes

    state = types.SimpleNamespace()
    expected = run()
    with impatient():
        assert run() == expected


@either_way
def test_a_debugger_sees_backward(is_within):
    net, seen = Net(Spike.apply, is_within), []

    def passes(loss):
        sys.settrace(lambda frame, *_: seen.append(frame.f_code))
        try:
            loss.backward()
        finally:
            sys.settrace(None)

    with impatient():
        warm(lambda: step(net))
        step(net, passes)
    assert Spike.backward.__code__ in seen


@pytest.mark.native
def test_with_recording_off_backward_runs_as_written():
    net = Net(Spike.apply, is_within=False)
    with smallops.accelerate(record=False):
        heat(lambda: step(net))
        with smallops.profile() as profile:
            step(net)
    assert reasons(profile, "backward") == {"it has a `Function`, and a debugger is on or recording is off"}


@pytest.mark.skipif(not hasattr(Function, "clear_saved_tensors_on_access"), reason="needs a newer torch")
@either_way
def test_a_function_that_frees_its_saved_tensors_as_it_reads_them(is_within):
    class Clearing(Spike):
        clear_saved_tensors_on_access = True

    profile = agree(lambda: functools.partial(step, Net(Clearing.apply, is_within)))
    assert "it runs by plans" not in reasons(profile, "backward")


@pytest.mark.native
def test_an_unobserved_function_has_no_formula_that_can_be_recorded():
    with pytest.raises(UnrecordableError, match="Python function Spike"):
        formulas.check(Spike.apply(torch.ones(2, requires_grad=True)).grad_fn)


@pytest.mark.skipif(not hasattr(Function, "clear_saved_tensors_on_access"), reason="needs a newer torch")
def test_a_fused_step_through_a_function_that_frees_its_saved_tensors():
    class Clearing(Spike):
        clear_saved_tensors_on_access = True

    net = Net(Clearing.apply, is_within=True)
    expected = warm(lambda: step(net), 6)
    net = Net(Clearing.apply, is_within=True)
    assert_close(warm(smallops.fuse(lambda: step(net)), 6), expected)
