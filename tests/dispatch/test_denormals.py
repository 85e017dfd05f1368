"""While a thread flushes denormals, its calls give torch's very bits, and nothing of that time outlasts it."""

import contextlib
import math
import threading

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import smallops
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning.inputs import Maker
from tests.fusion.support import replayed
from tests.patching import support as patching
from tests.support import FAST, Observation, routed, run_python

pytestmark = pytest.mark.skipif(not torch.set_flush_denormal(False), reason="torch cannot flush on this CPU")

X = torch.tensor([1e-40, -1e-40, 2e-38, 1e-20, 1.0])


@contextlib.contextmanager
def flushing():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def bits(value):
    """A comparison of floats would take a denormal for zero, or a NaN for different."""
    return [each.detach().numpy().tobytes() for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def near_the_limit(value):
    """Give a tensor of floats elements that are denormal, or whose squares, inverses or exponentials are."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.is_contiguous():
        tiny = torch.finfo(value.dtype).tiny
        pool = [tiny / 4, -tiny / 64, 1.5 * tiny, -tiny, math.sqrt(tiny) / 2, 2 / tiny, math.log(tiny) - 1, 0.5]
        value.detach().view(-1).copy_(torch.tensor(pool * value.numel(), dtype=value.dtype)[: value.numel()])
    return value


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.uninitialised])
def test_each_op_gives_torchs_bits(name):
    op = OPS[name]
    for dtype in [each for each in op.dtypes if each.is_floating_point]:
        args, kwargs = tree_map(near_the_limit, tuple(op.samples(Maker(19, dtype))[0]))
        expected = Observation(op.reference, args, kwargs, flushing())
        with routed("torch"):
            actual = Observation(FUNCTIONS[name], args, kwargs, flushing())
        assert type(actual.error) is type(expected.error)
        assert bits((actual.result, actual.tensors)) == bits((expected.result, expected.tensors))


def test_the_switch_is_read_at_each_call_and_in_each_thread():
    def in_another_thread():
        with flushing():
            barrier.wait()
            barrier.wait()

    barrier, thread = threading.Barrier(2, timeout=60), threading.Thread(target=in_another_thread)
    for _ in range(2):
        with routed(FAST):
            assert smallops.log(X)[0].item() == pytest.approx(math.log(1e-40))
        with flushing(), routed("torch"):
            assert bits(smallops.log(X)) == bits(torch.log(X))
    thread.start()
    barrier.wait()
    with routed(FAST):
        smallops.log(X)
    barrier.wait()
    thread.join()


def with_constants(x):
    folded = torch.full((5,), 1e-30) * 1e-10
    return x.log(), x.sqrt(), (x * x + folded) * 1e30, x + torch.tensor(1e-40)


@pytest.mark.parametrize("starts_flushing", [False, True])
def test_a_recording_serves_only_while_denormals_are_kept(starts_flushing):
    fused = smallops.fuse(with_constants)
    for flushes in (starts_flushing, not starts_flushing) * 2:
        if flushes:
            with flushing(), routed("torch"):
                assert all(bits(fused(X)) == bits(with_constants(X)) for _ in range(4))
        else:
            patching.warm(lambda: fused(X), 3)
            with replayed():
                torch.testing.assert_close(fused(X), with_constants(X), rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:smallops")
def test_a_fused_function_that_sets_the_switch():
    def function(x):
        with flushing():
            return x.log(), x.sqrt(), x * 1

    fused = smallops.fuse(function)
    assert all(bits(fused(X)) == bits(function(X)) for _ in range(5))


@pytest.mark.native
def test_a_backward_pass_after_the_switch_is_set():
    def function(x):
        return (x.log() * 1e-20 * 1e-20 + x.exp() * 1e-39).sum()

    def gradient(function, context):
        loss = function(x := torch.tensor([1e-3, 1.0, 2.0], requires_grad=True))
        with context():
            loss.backward()
        return bits(x.grad), type(loss.grad_fn).__name__

    fused = smallops.fuse(function)
    patching.warm(lambda: gradient(fused, contextlib.nullcontext))
    assert gradient(fused, flushing) == (gradient(function, flushing)[0], "FusedBackward")


def test_training_under_accelerate():
    def train(agent):
        optimizer = torch.optim.Adam(agent.parameters())
        for _ in range(12):
            optimizer.zero_grad()
            (agent(patching.X) * 1e-19).square().sum().backward()
            optimizer.step()
        return bits(([each.grad for each in agent.parameters()], list(optimizer.state.values()), X.log()))

    with flushing():
        expected = train(patching.Agent())
    with patching.impatient():
        agent = patching.Agent()
        patching.warm(lambda: agent(patching.X).sum().backward())
        assert patching.replayed(lambda: agent(patching.X)) == patching.if_native("Agent.forward")
        with flushing(), smallops.profile() as profile:
            assert train(agent) == expected
    assert "numba" not in profile.routes


@pytest.mark.native
def test_a_process_that_starts_out_flushing():
    program = """
        import torch
        x = torch.tensor([1e-40])
        torch.set_flush_denormal(True)
        import smallops
        print(smallops.explain(smallops.log, x).route)
        torch.set_flush_denormal(False)
        print(smallops.explain(smallops.log, x).route, round(smallops.log(x).item()))
    """
    assert run_python(program).stdout.split() == ["torch", "numba", "-92"]
