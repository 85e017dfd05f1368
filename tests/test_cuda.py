"""Programs that use a GPU, wholly or in part, do what they do in plain torch."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import smallops
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning.inputs import typical_sample
from tests.patching.support import Agent, both_ways, impatient, training, warm
from tests.support import routed, run_python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cuda", copy=True), tree)


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def outcome(function, sample):
    args, kwargs = on_gpu(tuple(sample))
    torch.manual_seed(0)
    try:
        result = function(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:  # torch has some ops for the CPU alone
        return str(error)
    return result, [each for each in args if isinstance(each, torch.Tensor)]


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.uninitialised])
def test_an_op_gives_torchs_result(name):
    sample = typical_sample(OPS[name], 12)
    expected = outcome(OPS[name].reference, sample)
    for _ in range(3):
        found = outcome(FUNCTIONS[name], sample)
        assert found == expected if isinstance(expected, str) else assert_close(found, expected) is None


@pytest.mark.parametrize("name", [name for name in OPS if name.startswith("rl.") and not OPS[name].draws])
def test_a_routine_agrees_with_its_kernel(name):
    args, kwargs = sample = typical_sample(OPS[name], 12)
    found, _ = outcome(FUNCTIONS[name], sample)
    assert_close(found, FUNCTIONS[name](*args, **kwargs), check_device=False)


def test_nothing_waits_for_the_gpu():
    agent, x = Agent().cuda(), torch.ones(2, 4, device="cuda")
    optimizer = smallops.optim.Adam(agent.parameters())
    with impatient(), never_waiting():
        for _ in range(40):
            optimizer.zero_grad()
            smallops.mul(agent(x), 2).sum().backward()
            smallops.optim.clip_grad_norm_(agent.parameters(), 1.0)
            optimizer.step()
    assert optimizer.state[agent.body[0].bias]["step"] == 40


def test_training_gives_the_same_bits():
    def train():
        agent = Agent().cuda()
        optimizer = torch.optim.Adam(agent.parameters())
        for _ in range(40):
            optimizer.zero_grad()
            agent.act(torch.randn(2, 4).cuda()).sum().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
        return agent.state_dict(), torch.rand(1), torch.rand(1, device="cuda")

    expected = train()
    with impatient():
        assert_close(train(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("first", ["cpu", "cuda"])
def test_a_graph_may_cross_between_a_recorded_module_and_the_gpu(first):
    def make_step():
        agent, outer = Agent(), nn.Linear(*((3, 1) if first == "cpu" else (4, 4))).cuda()
        through = (lambda x: outer(agent(x).cuda())) if first == "cpu" else (lambda x: agent(outer(x.cuda()).cpu()))
        return training(nn.ModuleList([agent, outer]), through)

    both_ways(make_step, ["Agent.forward"])


def test_a_recorded_module_may_move_to_the_gpu_and_back():
    agent, x = Agent(), torch.ones(2, 4)
    expected = agent(x)
    with impatient():
        for device in ("cpu", "cuda", "cpu"):
            agent.to(device)
            found = warm(lambda: agent(x.to(device)))[-1]  # noqa: B023
            assert_close(found, expected.to(device))
            with pytest.raises(RuntimeError, match="device"):
                agent(x.to("cuda" if device == "cpu" else "cpu"))


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.cuda() * 2).cpu() + 1,
        lambda x: x.to("cuda", non_blocking=True),
        lambda x: x + torch.rand(3, device="cuda").cpu(),
        lambda x: x + torch.rand(3, device="cuda").sum().item(),
        lambda x: (x * 2, torch.rand(3, device="cuda"))[0],
        lambda x: torch.tensor([1.0, 2], device="cuda") * x.sum(),
        lambda x: torch.zeros_like(x, device="cuda"),
        lambda x: x.new_ones(2, device="cuda"),
        lambda x: (x * 2).pin_memory(),
        lambda x: torch.zeros(3, pin_memory=True).add_(x),
        lambda x: (torch.cuda.manual_seed(1), x * 2)[1],
        lambda x: x * torch.cuda.current_stream().query(),
    ],
)
def test_a_fused_function_may_use_the_gpu(function):
    def run(call):
        torch.manual_seed(0)
        results = []
        for step in range(5):
            torch.cuda.synchronize()
            results.append((call(torch.full([3], step / 2)), torch.rand(1, device="cuda")))
        return results, [result.is_pinned() for result, _ in results]

    assert_close(run(smallops.fuse(function)), run(function))


@pytest.mark.native
def test_fuse_says_why_it_leaves_a_tensor_on_the_gpu():
    assert smallops.explain(smallops.fuse(torch.tanh), torch.ones(3, device="cuda")).code == "unusual-tensor"


def test_pinned_memory_stays_pinned_and_is_not_passed_on():
    pinned = torch.ones(3).pin_memory()
    for _ in range(3):
        with routed("numba"):
            assert not smallops.mul(pinned, 2).is_pinned()
            assert smallops.add_(pinned, 1).is_pinned()
        assert smallops.zeros(3, pin_memory=True).is_pinned()
    assert pinned.tolist() == [4, 4, 4]


def test_a_result_may_die_while_the_gpu_still_copies_it():
    ones, busy = torch.ones(256), torch.ones(4096, 4096, device="cuda")
    for _ in range(20):
        busy @ busy
    copies = [smallops.mul(ones, step).to("cuda", non_blocking=True) for step in range(20)]
    assert [each.unique().item() for each in copies] == list(range(20))


def test_a_cuda_graph_is_captured():
    agent, x = Agent().cuda().requires_grad_(False), torch.ones(2, 4, device="cuda")
    with impatient():
        warm(lambda: agent(x))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = warm(lambda: smallops.mul(agent(x), 2))[-1]
        x.fill_(3)
        graph.replay()
    assert_close(result, agent(x) * 2)


def test_autocast_for_the_gpu_leaves_the_cpu_in_float32():
    agent, x = Agent(), torch.ones(2, 4)
    moved = copy.deepcopy(agent).cuda()

    def run():
        with torch.autocast("cuda"):
            return warm(lambda: (agent(x), moved(x.cuda())))[-1]

    expected = run()
    with impatient():
        warm(lambda: agent(x))
        assert_close(run(), expected)


@pytest.mark.parametrize("setting", ["set_default_device('cuda')", "set_default_tensor_type(torch.cuda.FloatTensor)"])
def test_the_gpu_may_become_the_default(setting):
    run_python(f"""
        import torch, smallops
        smallops.accelerate()
        fused, x = smallops.fuse(lambda x: (x * 2, torch.ones(2))[1]), torch.ones(2)
        makers = [lambda: torch.zeros(2), lambda: torch.tensor([1.0]), lambda: torch.rand(2), lambda: smallops.ones(2)]
        makers += [lambda: torch.arange(3), lambda: torch.as_tensor([1]), lambda: fused(x)]
        makers += [lambda: torch.full([2], x[0])]
        assert all(make().is_cpu for make in makers * 200)
        torch.{setting}
        assert all(make().is_cuda for make in makers * 3)
        assert (x * 2).is_cpu and torch.zeros_like(x).is_cpu
    """)


def test_a_model_may_stay_on_the_cpu_while_the_default_type_is_the_gpus():
    run_python("""
        import copy, torch, smallops
        from tests.patching.support import Agent, impatient
        def train(agent):
            optimizer = torch.optim.SGD(agent.parameters(), 0.1)
            for step in range(40):
                optimizer.zero_grad()
                agent(x * step / 40).square().sum().backward()
                optimizer.step()
            return agent.state_dict()
        agent, x = Agent(), torch.ones(2, 4)
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        expected = train(copy.deepcopy(agent))
        with impatient():
            torch.testing.assert_close(train(agent), expected)
    """)


def test_work_on_the_cpu_does_not_start_cuda():
    """A process that has started it cannot use it in a forked child."""
    run_python("""
        import torch, smallops
        from tests.patching.support import Agent, impatient, training, warm
        with impatient():
            agent = Agent()
            warm(training(agent, agent.act))
        warm(lambda fused=smallops.fuse(lambda x: x + torch.rand(2)): fused(torch.ones(2)))
        assert not torch.cuda.is_initialized()
    """)
