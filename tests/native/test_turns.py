"""A thread that calls small ops hands the GIL to one that waits for it."""

import platform
import textwrap

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.native, pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")]

# With this switch interval, Python itself never takes the GIL from a thread.
PRELUDE = """
import os, sys, threading, time, torch, smallops
x, net = torch.ones(4), smallops.fuse(lambda x: (x * 2).tanh())
calls = {"op": lambda: smallops.mul(x, x), "fused": lambda: net(x)}
for call in [*calls.values()] * 5:
    call()
sys.setswitchinterval(1000)

def turns_of_a_sleeper(call, wanted=50):
    turns = []
    def sleep():
        for _ in range(wanted):
            time.sleep(1e-4)
            turns.append(None)
    threading.Thread(target=sleep, daemon=True).start()
    deadline = time.monotonic() + 20
    while len(turns) < wanted and time.monotonic() < deadline:
        call()
    return len(turns)
"""


def run(program):
    return run_python(PRELUDE + textwrap.dedent(program), timeout=120).stdout


def test_a_sleeping_thread_gets_its_turns_also_after_a_fork():
    program = """
        print([turns_of_a_sleeper(call) for call in calls.values()], flush=True)
        has_started = threading.Event()
        def spin():
            has_started.set()
            while True:
                calls["op"]()
        threading.Thread(target=spin, daemon=True).start()
        has_started.wait()
        if os.fork() == 0:  # while that thread waits for the GIL
            from smallops.native.abi.gil import GIL
            print(GIL.waiters[0] // GIL.one_waiter, turns_of_a_sleeper(calls["op"]), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(program) == "[50, 50]\n0 50\n"


def test_busy_threads_all_get_turns_but_not_at_every_call():
    program = """
        order, served = [], set()
        def work(name):
            while len(order) < 400_000 or len(served) < 4:  # on a busy machine, a thread may be slow to start
                calls["op"]()
                served.add(name)
                order.append(name)
        threads = [threading.Thread(target=work, args=(name,)) for name in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        switches = sum(a != b for a, b in zip(order, order[1:]))
        assert len(set(order)) == 4 and 8 < switches < len(order) / 20, switches
    """
    run(program)


def test_python_shuts_down_while_daemon_threads_take_turns():
    program = """
        class Last:
            def __del__(self, mul=smallops.mul, x=x, write=os.write):
                write(1, b"%d" % sum(mul(x, x).numel() for _ in range(10_000)))
        def spin(mul=smallops.mul, x=x):
            while True:
                mul(x, x)
        last = sys.modules["last"] = type(sys)("last")
        last.last, last = Last(), None
        sys.setswitchinterval(0.005)
        for _ in range(3):
            threading.Thread(target=spin, daemon=True).start()
        time.sleep(0.05)
    """
    assert run(program) == "40000"


def test_ops_work_where_the_gil_is_not_found():
    program = """
        import torch, smallops
        from smallops.native.abi import gil
        gil._SEARCHED = 0
        with smallops.profile() as profile:
            assert smallops.mul(torch.ones(1), 2) == 2
        assert profile.routes == {"numba": 1} and not gil.GIL.switches.address
    """
    run_python(program)
