"""Steps that run in chunks on torch's threads give the bits that one thread gives."""

import contextlib
import copy
import sys
import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import smallops
from smallops.native.abi import openmp, raw
from smallops.native.abi.plan import Frame, PackedPlan
from smallops.native.runtime import races, team
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning.crossover import torch_threads
from smallops.tuning.inputs import Maker
from tests.fusion.support import replayed
from tests.support import duplicate, routed, run_python

pytestmark = [pytest.mark.native, pytest.mark.skipif(sys.platform != "linux", reason="needs OpenMP on Linux")]

ALL = 1 << 30


@pytest.fixture(autouse=True)
def _many_cores(monkeypatch):
    assert openmp.is_usable()
    monkeypatch.setattr(openmp.OPENMP, "cores", 64)
    team.ACCOUNT.balance = team.ACCOUNT.pause = team.ACCOUNT.resumes_at = 0


@pytest.fixture(scope="class")
def _always_split():
    with smallops.thresholds.override(numba=ALL, serial=0):
        yield


@contextlib.contextmanager
def on_threads(count):
    """Yield a function that returns how many parallel regions the block has run."""
    before = team.ACCOUNT.regions
    with torch_threads(count):
        yield lambda: team.ACCOUNT.regions - before


def bits(value):
    return [each.detach().numpy().tobytes() for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def call_on(count, function, *args, **kwargs):
    """Return the bits of a call's results and arguments, and how many parallel regions it ran."""
    args, kwargs = tree_map(duplicate, (args, kwargs))
    torch.manual_seed(0)
    with on_threads(count) as regions:
        return bits((function(*args, **kwargs), args, kwargs)), regions()


@pytest.mark.usefixtures("_always_split")
class TestTheBits:
    @pytest.mark.filterwarnings("ignore::UserWarning")
    @pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.uninitialised])
    def test_of_every_op(self, name):
        op, function = OPS[name], FUNCTIONS[name]
        regions = 0
        for args, kwargs in op.samples(Maker(70_001 if name == "mv" else 5003, op.dtypes[0])):
            if smallops.explain(function, *args, **kwargs).route == "numba":
                expected, none = call_on(1, function, *args, **kwargs)
                found, some = call_on(3, function, *args, **kwargs)
                assert (found, none) == (expected, 0)
                regions += some
        assert regions or not op.uses_threads or name == "aten.native_layer_norm"  # its sample has one row

    @given(
        sizes=st.tuples(*[st.sampled_from([1, 2, 5, 33, 64, 101, 300])] * 3),
        batch=st.sampled_from([(), (), (5,), (2, 3)]),
        transposed=st.tuples(st.booleans(), st.booleans()),
        dtype=st.sampled_from([torch.float32, torch.float64, torch.int64]),
    )
    def test_of_products(self, sizes, batch, transposed, dtype):
        def matrices(batch, rows, columns, is_transposed):
            values = (torch.randn(*batch, rows * columns) * 9).to(dtype)
            return values.unflatten(-1, (columns, rows)).mT if is_transposed else values.unflatten(-1, (rows, columns))

        left, right = matrices(batch, *sizes[:2], transposed[0]), matrices(batch[1:], *sizes[1:], transposed[1])
        with routed("numba"):
            expected, _ = call_on(1, smallops.matmul, left, right)
            assert [call_on(count, smallops.matmul, left, right)[0] for count in (2, 7)] == [expected] * 2
            torch.testing.assert_close(smallops.matmul(left, right), left @ right, rtol=1e-3, atol=1e-1)

    @pytest.mark.parametrize(("rows", "width"), [(256, 256), (500, 40), (3, 700)])
    def test_of_fused_training(self, rows, width):
        torch.manual_seed(0)
        layer = nn.Linear(width, width)  # it is used three times, so its panels are shared
        model = nn.Sequential(layer, nn.ReLU(), layer, nn.LayerNorm(width), nn.Tanh(), layer, nn.LogSoftmax(1))
        x = torch.randn(rows, width)

        def train(count):
            net = copy.deepcopy(model)
            optimizer = torch.optim.Adam(net.parameters())

            @smallops.fuse(strict=True)
            def step():
                optimizer.zero_grad()
                y = net(x)
                ((y * x + 1).sigmoid() * y).mean().backward()
                optimizer.step()

            with on_threads(count) as regions:
                for _ in range(5):
                    step()
                before = regions()
                with replayed():
                    step()
                assert (regions() > before) == (count > 1)
            return bits([*net.parameters(), *(each.grad for each in net.parameters())])

        assert train(2) == train(5) == train(1)

    @torch.no_grad()
    def test_of_one_plan_for_many_sizes(self):
        net = nn.Sequential(nn.Linear(70, 70), nn.Tanh(), nn.Softmax(1))
        fused = smallops.fuse(net, strict=True)
        for rows in [*range(2, 60)] * 2:
            fused(torch.ones(rows, 70))
        for rows in (7, 99, 200, 256):
            x = torch.randn(rows, 70)
            with replayed():
                (expected, _), (found, regions) = (call_on(count, fused, x) for count in (1, 4))
            assert found == expected
            assert bool(regions) == (rows > 7)

    def test_where_one_chunk_declines(self):
        x = torch.randn(64, 256)
        x[-1, 0] = torch.inf
        with on_threads(4) as regions, routed("torch"):
            found = smallops.functional.layer_norm(x, (256,))
        assert regions()
        torch.testing.assert_close(found, nn.functional.layer_norm(x, (256,)), equal_nan=True)


@pytest.mark.parametrize(
    ("length", "serial", "is_split"),
    [(2048, None, False), (1 << 20, None, True), (1 << 20, 1 << 20, False), (1 << 20, 999_999, True)],
)
def test_only_work_that_pays_is_split(length, serial, is_split):
    x = torch.ones(length)
    function = smallops.tanh if length > 2048 else smallops.neg
    with smallops.thresholds.override(numba=ALL, serial=serial), on_threads(2) as regions, routed("numba"):
        for _ in range(8):
            function(x)
    assert bool(regions()) == is_split


def test_a_pause_keeps_kernels_to_one_thread():
    x = torch.ones(1 << 20)
    team.ACCOUNT.resumes_at = 1 << 62
    with smallops.thresholds.override(numba=ALL), on_threads(2) as regions, routed("numba"):
        for _ in range(8):
            smallops.tanh(x)
    assert not regions()


def test_losses_bring_pauses_that_grow_until_the_threads_pay_again():
    def pause_after(*gains):
        team.ACCOUNT.resumes_at = 0
        for gain in gains:
            team.note_region(gain, 2, 0)
        return team.ACCOUNT.resumes_at

    assert pause_after(-100_000) == pause_after(10**9, -5_000_000) == 0
    pauses = [pause_after(-20_000_000), *(pause_after(-5_000_000) for _ in range(6))]
    assert pauses == [80_000_000 * factor for factor in (1, 2, 4, 8, 16, 16, 16)]
    assert pause_after(10**9, -25_000_000) == 80_000_000


def test_a_plan_keeps_to_the_way_that_is_quicker_and_notices_a_change(monkeypatch):
    memory = raw.new_block(Frame.nbytes), raw.new_block(PackedPlan.nbytes)
    frame, plan = Frame(raw.address_of(memory[0])), PackedPlan(raw.address_of(memory[1]))
    frame.plan = plan.address

    def share_on_threads(on_one, on_several):
        ways = []
        for _ in range(2000):
            frame.threading = races.UNDECIDED
            ways.append(races.allows_threads(frame, 1, 10))
            monkeypatch.setattr(races, "now", lambda: 1 + (on_several if ways[-1] else on_one))
            if frame.lap_began:
                races.end_lap(plan, frame)
        return sum(ways[1000:]) / 1000

    assert 0 < share_on_threads(100, 200) < 0.02
    assert 0.98 < share_on_threads(200, 100) < 1


START = """
import os, signal, threading, torch
torch.set_num_threads(2)
x = torch.randn(100_000)

def start():
    global smallops, team, openmp
    import smallops
    from smallops.native.abi import openmp
    from smallops.native.runtime import team
    smallops.thresholds.set(numba=1 << 30, serial=0)
    if openmp.is_usable():
        openmp.OPENMP.cores = 2

def is_split():
    before = team.ACCOUNT.regions
    assert smallops.explain(smallops.mul, x, 3).route == "numba"
    assert (smallops.mul(x, 3).numpy() == x.numpy() * 3).all()
    return team.ACCOUNT.regions > before

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        print(work(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(program):
    return run_python(START + textwrap.dedent(program)).stdout.split()


def test_the_threads_are_torchs_own():
    program = """
        start()
        smallops.mul(x[:3], 3)
        x.exp()
        threads = set(os.listdir("/proc/self/task"))
        print(is_split(), set(os.listdir("/proc/self/task")) <= threads)
        torch.set_num_threads(1)
        print(is_split())
    """
    assert run(program) == ["True", "True", "False"]


def test_children_can_use_the_threads_after_their_parent_has():
    program = """
        start()
        def work():
            return is_split() and bool(x.exp().gt(0).all())
        print(is_split(), flush=True)
        in_a_child(lambda: work() and not in_a_child(work))
        print(work())
    """
    assert run(program) == ["True"] * 4


def test_a_child_that_was_forked_before_the_import_uses_one_thread():
    program = """
        x.exp()
        in_a_child(lambda: start() or is_split() or in_a_child(is_split) or False)
    """
    assert run(program) == ["False"] * 2


def test_within_another_parallel_region_one_thread_is_used():
    program = """
        import ctypes
        start()
        found = [is_split()]
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: found.append(is_split()))
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(openmp.OPENMP.run_on_team)(work, 0, 2, 0)
        print(*found)
    """
    assert run(program) == ["True", "False", "False"]


def test_a_thread_that_flushes_denormals_takes_no_part():
    program = """
        start()
        x = torch.full((4_000_000,), 1e-40)[:]
        smallops.mul(x[:3], 3)
        in_a_child(lambda: True)  # this ends torch's threads, and the next ones inherit the switch
        torch.set_flush_denormal(True)
        x.exp()
        torch.set_flush_denormal(False)
        print(all(is_split() for _ in range(20)))
    """
    assert run(program) == ["True", "True"]


@pytest.mark.parametrize(("size", "is_used"), [("16K", False), ("32", False), (" 1 m", True)])
def test_threads_with_small_stacks_are_left_alone(size, is_used):
    program = START + "start(); smallops.mm(*torch.ones(2, 256, 256)); print(is_split())"
    assert run_python(program, OMP_STACKSIZE=size).stdout == f"{is_used}\n"


def test_a_runtime_that_is_not_torchs_is_left_alone():
    program = """
        import smallops
        from smallops.native.abi import openmp
        torch.get_num_threads = lambda: 2  # so it does not follow the runtime's
        print(smallops.thresholds.get("mm", threads=64).numba < smallops.thresholds.get("mm", threads=1).numba)
        start()
        print(is_split())
    """
    assert run(program) == ["True", "False"]
