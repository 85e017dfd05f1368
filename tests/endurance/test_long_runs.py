"""Long runs, interruptions and endings. Each has a process of its own."""

import sys
import textwrap

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.native, pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and signals")]

PRELUDE = """
import contextlib, gc, itertools, os, signal, sys, threading, warnings, torch, smallops
torch.set_num_threads(1)
def memory():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


def run(program, timeout=300, **environment):
    return run_python(PRELUDE + textwrap.dedent(program), timeout=timeout, **environment)


@pytest.mark.parametrize("calls", [1_000_000, pytest.param(100_000_000, marks=pytest.mark.slow)])
def test_memory_and_reference_counts_stay_flat(calls):
    run(
        f"""
        x, index, number, leaf = torch.ones(5), torch.tensor([1]), 1234.5, torch.ones(5, requires_grad=True)
        fused = smallops.fuse(lambda x, index, number: {{"y": (x * number).cosh()[index], "z": x[1:]}})
        outside, valid = torch.tensor([9]), smallops.fuse(lambda x: torch.distributions.Normal(x, x).mean + 1)
        failing = [
            lambda: smallops.getitem(x, outside), lambda: smallops.floor_divide(index, 0), lambda: x + "a",
            lambda: fused(x, outside, 0.5), lambda: valid(x - 2), lambda: smallops.rl.td_targets(x, x, x, gamma=number),
        ]
        def thousand_calls(round):
            kept = []
            for _ in range(141):
                kept += smallops.mul(x, number), smallops.max(x, 0), smallops.cat([x, x]), x[index]
                x.mul_(1), x.sum().item()
            leaf * x, fused(x, index, 1 / (round + 2)), valid(x), smallops.rl.sample_categorical(x), x.sort()
            for call in failing:
                try:
                    call()
                except (IndexError, RuntimeError, TypeError, ValueError):
                    continue
                raise AssertionError
        def counts():
            gc.collect()
            return [sys.getrefcount(each) for each in (x, index, number, leaf, outside, fused, smallops.mul)]
        with smallops.accelerate():
            for round in range(400):  # until the distribution's constructor has been recorded
                thousand_calls(round)
            before, references = memory(), counts()
            for round in range({calls} // 1000):
                thousand_calls(round)
            assert counts() == references
            assert memory() - before < 2 << 20, memory() - before
    """,
        timeout=1800,
    )


@pytest.mark.slow
def test_100_000_shapes_stay_within_the_cap():
    run(
        """
        source = torch.ones(47, 47, 47)
        def churn(function, limit):
            for a, b, c in itertools.product(range(1, limit + 1), repeat=3):
                function(source[:a, :b, :c], 2.0)
        smallops.thresholds.set(numba=1 << 17)
        churn(smallops.pow, 9), churn(torch.pow, 47)
        before = memory()
        churn(smallops.pow, 47)  # it is not exact, so it never stops planning
        assert smallops.explain(smallops.pow, source[:46, :46, :46], 2.0).route == "numba"
        assert memory() - before < 32 << 20, memory() - before
    """,
        timeout=1800,
    )


def test_ctrl_c_at_any_moment():
    """It strikes in calls, in planning and in recording."""
    run("""
        import random
        net, x, armed = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), torch.ones(2, 3), False
        optimizer = torch.optim.SGD(net.parameters(), 0.0)
        def step(x):
            optimizer.zero_grad()
            (loss := net(x).sum()).backward()
            optimizer.step()
            return loss.detach()
        def work():
            smallops.thresholds.reset()
            fused = smallops.fuse(step)
            return [smallops.sum(x), fused(x), fused(x)]
        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt
        expected, interrupted = work(), 0
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda _: None
        while interrupted < 200:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.03))
                for _ in range(5):
                    work()
                armed = False
            except KeyboardInterrupt:
                armed, interrupted = False, interrupted + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()
            assert torch.is_grad_enabled() and "step" not in vars(optimizer)
            with smallops.profile() as profile:
                assert work() == expected
            assert profile.routes["numba"] == 3, profile
    """)


def test_finalizers_may_call_smallops_whatever_it_is_doing(tmp_path):
    """With a cold cache, they run while it starts, compiles, plans and records."""
    program = """
        x, results, fused = torch.ones(3), [], smallops.fuse(lambda x: x * 3)
        class Cycle:
            def __init__(self):
                self.me = self
            def __del__(self):
                results.append(smallops.add(x, 1).tolist() + fused(x).tolist())
                if wanted:
                    Cycle()
        wanted = True
        Cycle()
        gc.set_threshold(100)
        other = smallops.fuse(lambda y: (y - 1).abs())
        assert all(other(smallops.neg(torch.ones(n))).tolist() == [2] * n for n in range(1, 20) for _ in range(2))
        wanted = False
        assert len(results) > 10 and all(each == [2, 2, 2, 3, 3, 3] for each in results), results
    """
    assert "Exception ignored" not in run(program, SMALLOPS_CACHE_DIR=str(tmp_path)).stderr


def test_the_interpreter_exits_cleanly_with_everything_in_use():
    program = """
        smallops.accelerate()
        fused, x = smallops.fuse(lambda x: x + 1), torch.ones(1)
        class Last:
            def __del__(self, fused=fused, x=x, index=torch.tensor([0]), write=os.write):
                write(1, b"%d" % (fused(x) * 2)[index].item())
        def spin():
            while True:
                smallops.mul(x, 2)
        Last(), smallops.mul(x, 2)
        threading.Thread(target=spin, daemon=True).start()
        smallops.last = Last()
    """
    done = run(program)
    assert (done.stdout[:1], done.stderr) == ("4", "")


def test_deep_recursion_through_a_function_that_cannot_be_recorded():
    run("""
        import numpy
        warnings.simplefilter("ignore")
        @smallops.fuse
        def count(x, array, n):
            return count(x + 1, array, n - 1) if n else x
        assert count(torch.zeros(()), numpy.ones(1), 200) == 200
    """)


def test_a_fork_and_a_time_out_while_a_kernel_compiles():
    run("""
        import time
        from smallops.compiler import code_cache, backend
        x, compiling, compile_object = torch.ones(3), threading.Event(), backend.compile_object
        smallops.neg(x)
        def slowly(*args):
            compiling.set()
            time.sleep(0.5)
            return compile_object(*args)
        code_cache.read, backend.compile_object = lambda _: None, slowly

        threading.Thread(target=smallops.abs, args=[x]).start()
        compiling.wait()
        if not (child := os.fork()):
            signal.alarm(100)
            os._exit(smallops.explain(smallops.floor, x).route != "numba")
        assert os.waitpid(child, 0)[1] == 0

        def time_out(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, time_out)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with contextlib.suppress(TimeoutError):
            smallops.ceil(x)
            sys.exit("the time-out was swallowed")
        assert smallops.explain(smallops.ceil, x).route == "numba"
    """)
