"""The rest of torch works under `accelerate` as it does without."""

import collections
import copy
import io
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import smallops
from smallops.patching import patches
from tests.fusion.support import check as check_fused
from tests.patching.support import Agent, heat, if_native, replayed
from tests.support import jit, run_python

X = torch.linspace(-2, 2, 8).view(2, 4)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return (2 * self.body(x).mul(x) - 1).sum(1)


def both_ways(program):
    expected = program()
    with smallops.accelerate():
        return program(), expected


def work(net, x):
    x[:1] = x[torch.tensor([1])]
    return torch.distributions.Categorical(logits=net(x) + torch.mul(x[:, 0], 2)).log_prob(torch.tensor(1))


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
@torch.no_grad()
def test_modes_see_the_same_functions(base):
    def note(self, func, types, args=(), kwargs=None):
        self.seen.append(getattr(func, "__self__", func) if func.__name__ == "__get__" else func)
        return func(*args, **kwargs or {})

    net = Net()

    def program():
        hook = "__torch_function__" if base is TorchFunctionMode else "__torch_dispatch__"
        with type("Mode", (base,), {hook: note, "seen": []})() as mode:
            work(net, X.clone())
        return mode.seen

    seen, expected = both_ways(program)
    assert all(a is b for a, b in zip(seen, expected, strict=True))


def test_a_subclass_sees_torchs_own_functions():
    handled = {torch.mul: "function", torch.Tensor.mul: "method", torch.Tensor.__getitem__: "index"}

    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return handled[func]

    own = X.as_subclass(Own)
    with smallops.accelerate():
        results = [torch.mul(own, 2), own.mul(2), X * own, 2 * own, X[own]]
    assert results == ["function", "method", "method", "method", "index"]


def test_autograd_notices_a_change_in_place():
    with smallops.accelerate():
        weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
        product = (weight * x).sum()
        x[0] = 2
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            product.backward()


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved])
def test_copies_of_modules_and_optimizers(duplicate):
    with smallops.accelerate():
        optimizer = torch.optim.Adam((net := Net()).parameters())
        net(X).sum().backward()
        optimizer.step()
        everything = net, optimizer, torch.Tensor.mul, X.mul, nn.utils.clip_grad_norm_
        assert b"smallops" not in pickle.dumps(everything)
        assert_close(duplicate(everything)[0](X), net(X))


TOOLS = {
    "script": lambda net: jit().script(net),
    "trace": lambda net: jit().trace(net, X + 1),
    "fx": torch.fx.symbolic_trace,
    "make_fx": lambda net: torch.fx.experimental.proxy_tensor.make_fx(net)(X + 1),
    "export": lambda net: torch.export.export(net, (X + 1,)).module(),
    "compile": lambda net: torch.compile(net, fullgraph=True, backend="aot_eager"),
    "compile in place": lambda net: net.compile(fullgraph=True, backend="eager") or net,
    "vmap": lambda net: lambda x: torch.func.vmap(net)(x[:, None]),
    "grad": lambda net: torch.func.grad(lambda x: net(x).sum()),
    "jvp": lambda net: lambda x: torch.func.jvp(net, (x,), (x,)),
    "functional_call": lambda net: lambda x: torch.func.functional_call(net, {"body.0.bias": X[0]}, x),
    "autocast": lambda net: torch.autocast("cpu")(net),
}


@pytest.mark.parametrize("tool", TOOLS)
@torch.no_grad()
def test_compilers_and_transforms(tool):
    def program():
        torch.manual_seed(0)
        torch.compiler.reset()
        made = TOOLS[tool](Net())
        return [made(X), made(X * 2)], [str(node.target) for node in made.graph.nodes] if "fx" in tool else None

    (results, graph), (expected, expected_graph) = both_ways(program)
    assert_close(results, expected)
    assert graph == expected_graph


@pytest.mark.native
def test_a_compiler_that_is_first_imported_under_it():
    program = """
        import torch, smallops
        def step(net, optimizer, x):
            action = torch.distributions.Categorical(logits=(2 * net(x)).tanh(), validate_args=False).sample()
            optimizer.step()
            return net(x).sum(1).float() + x[:, 0].mul(2), action
        def graphs():
            found, net = [], torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
            torch.compiler.reset()
            compiled = torch.compile(step, backend=lambda graph, _: found.append(len(graph.graph.nodes)) or graph)
            net(torch.ones(2)).sum().backward()
            compiled(net, torch.optim.SGD(net.parameters()), torch.ones(3, 2))
            return found
        with smallops.accelerate():
            during = graphs()
        assert during == graphs(), (during, graphs())
    """
    run_python(program)


@pytest.mark.parametrize("fuses", [False, True])
def test_torchs_profiler_lists_every_op_of_a_settled_training_step(fuses):
    def listed(fuses):
        optimizer = torch.optim.Adam((agent := Agent()).parameters())
        forward = smallops.fuse(agent) if fuses else agent

        def step():
            optimizer.zero_grad()
            forward(torch.ones(2, 4) * 2).sum().backward()
            optimizer.step()

        heat(step)
        names.append(replayed(step))
        with torch.profiler.profile() as profile:
            step()
        return collections.Counter(each.name for each in profile.events())

    names = []
    expected = listed(fuses=False)
    with smallops.accelerate():
        assert listed(fuses) == expected
    assert names == [set(), if_native("fuse(Agent)" if fuses else "Agent.forward")]


def test_fuse():
    net = Net()
    with smallops.accelerate(record=False), torch.no_grad():
        check_fused(lambda x: work(net, x + 0), X)


def test_a_fused_training_step():
    def losses(fuses):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam((net := Net()).parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            (loss := net(x).sum()).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
            return loss.detach()

        return list(map(smallops.fuse(step, strict=True) if fuses else step, [X] * 5))

    with smallops.accelerate():
        fused = losses(fuses=True)
    assert_close(fused, losses(fuses=False))


def test_asking_whether_dynamo_is_on_loses_no_reference(monkeypatch):
    monkeypatch.setattr(patches, "is_dynamo_compiling", bool)  # its frame would go to the callback
    kept, frames = [lambda *_: None] * 10, torch._C._dynamo.eval_frame
    counts = [sys.getrefcount(kept[0])]
    frames.set_eval_frame(kept[0])
    answers = patches.is_compiled_or_traced(), patches.is_compiled_or_traced()
    frames.set_eval_frame(None)
    counts.append(sys.getrefcount(kept[0]))
    assert (answers, patches.is_compiled_or_traced(), counts[0]) == ((True, True), False, counts[1])
