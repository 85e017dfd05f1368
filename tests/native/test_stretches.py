"""A long call lets go of the GIL, and whatever other threads then do to its tensors, their memory stays."""

import sys
import textwrap

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.native, pytest.mark.skipif(sys.platform == "win32", reason="needs `clock_gettime`")]

PRELUDE = """
import contextlib, ctypes, os, sys, threading, time, weakref
import numpy as np, torch, smallops
from smallops.native.abi.deleters import DELETERS, Owner
from smallops.native.abi.libtorch import PyTensor
from smallops.native.runtime.leases import ALL_LEASES

torch.set_num_threads(1)
smallops.thresholds.set(numba=1 << 30)
sys.setswitchinterval(1000)  # so Python itself never takes the GIL from a thread
SIDE = 700
eye = torch.eye(SIDE)
assert smallops.explain(smallops.mm, eye, eye).route == "numba"

def during(call, action, tries=30):
    '''Repeat a call until another thread can act in its midst. Return whether it did, and the last result or error.'''
    acted, is_over = [], False
    def watch():
        while not is_over:
            if ALL_LEASES.next:
                return acted.append(action())
            time.sleep(1e-4)
    (thread := threading.Thread(target=watch)).start()
    for _ in range(tries):
        try:
            result = call()
        except RuntimeError as error:
            result = error
        if acted:
            break
        time.sleep(1e-3)
    is_over = True
    thread.join()
    return bool(acted), result

def has_its_own_deleter(tensor):
    return Owner(PyTensor(id(tensor)).impl.storage.address).deleter in DELETERS.usual.read(2)
"""


def run(program):
    """Run a program in which memory is unmapped as soon as it is freed, so that using it then would crash."""
    return run_python(PRELUDE + textwrap.dedent(program), MALLOC_MMAP_THRESHOLD_="65536").stdout


def test_long_calls_let_other_threads_run_and_short_ones_do_not():
    program = """
        x, small, shared = torch.rand(SIDE, SIDE), torch.rand(128, 128), torch.rand(SIDE, SIDE).share_memory_()
        many_short_steps = smallops.fuse(lambda y: [y := y.tanh() for _ in range(300)][-1])
        for call in (lambda: smallops.mm(x, eye), lambda: many_short_steps(small), lambda: smallops.mm(shared, eye)):
            [call() for _ in range(4)]
            print(during(call, bool)[0])
        print(has_its_own_deleter(x), not ALL_LEASES.next)
    """
    assert run(program).split() == ["True", "True", "False", "True", "True"]


def test_memory_outlives_what_other_threads_do_to_its_tensor():
    program = """
        changes = {
            "data": lambda x: setattr(x, "data", torch.zeros(SIDE, SIDE)),
            "set_": lambda x: x.set_(torch.zeros(SIDE, SIDE)),
            "share": lambda x: x.share_memory_(),
            "grow": lambda x: x.resize_(3 * SIDE, SIDE).fill_(1),
            "free": lambda x: x.untyped_storage().resize_(0),
            "swap": lambda x: torch.utils.swap_tensors(x, torch.zeros(SIDE, SIDE)),
        }
        for name, change in changes.items():
            smallops.thresholds.set(numba=1 << 30)  # a plan that has met a change keeps the GIL from then on
            x = torch.rand(SIDE, SIDE)
            expected = x.clone()
            has_acted, result = during(lambda: smallops.mm(x, eye), lambda: change(x))
            if name == "free":  # torch then gets the call
                print(name, has_acted and type(result) is RuntimeError)
            else:
                print(name, has_acted and any(map(result.equal, (expected, x))))
    """
    assert run(program).split()[1::2] == ["True"] * 6


def test_a_tensor_that_gets_another_layout_is_not_read_with_the_old_one():
    program = """
        weight = torch.rand(SIDE, SIDE)
        fused = smallops.fuse(lambda x: (first := x @ weight, first @ weight), strict=True)
        expected = [fused(eye) for _ in range(4)][-1]
        has_acted, found = during(lambda: fused(eye), lambda: setattr(weight, "data", weight.T.contiguous().T))
        torch.testing.assert_close(found, expected)
        print(has_acted)
        target = torch.ones(2000, 2000)
        print(during(lambda: smallops.tanh_(target), lambda: setattr(target, "data", target.T))[1])
    """
    assert run(program).splitlines() == ["True", "a tensor was resized or replaced while smallops was using it"]


def test_an_op_that_writes_only_some_elements_keeps_the_gil():
    program = """
        x, mask, first = torch.ones(3_000_000), torch.zeros(3_000_000, dtype=torch.bool), torch.tensor([0])
        for function, *rest in ((smallops.masked_fill_, mask, 2), (smallops.scatter_, 0, first, 2), (smallops.abs_,)):
            print(smallops.explain(function, x, *rest).route, during(lambda: function(x, *rest), bool)[0])
    """
    assert run(program).split() == ["numba", "False"] * 2 + ["numba", "True"]


def test_memory_is_freed_once_the_call_has_done_with_it():
    program = """
        array = np.ones((SIDE, SIDE), np.float32)
        x, reference, seen = torch.from_numpy(array), weakref.ref(array), []
        del array
        def replace():
            x.data = eye
            seen.append(reference() is not None)
        has_acted, result = during(lambda: smallops.mm(x, x), replace)
        print(has_acted, *seen, bool(result.eq(SIDE).all()), reference() is None)
    """
    assert run(program).split() == ["True"] * 4


def test_calls_in_several_threads_may_share_memory_that_keeps_being_replaced():
    program = """
        x, wrong = torch.ones(300, 300), []
        def work():
            for _ in range(300):
                wrong.append(not smallops.mm(x, x).eq(300).all())
        threads = [threading.Thread(target=work) for _ in range(3)]
        [each.start() for each in threads]
        while any(each.is_alive() for each in threads):
            x.data = torch.ones(300, 300)
            time.sleep(1e-4)
        print(len(wrong), any(wrong), has_its_own_deleter(x))
    """
    assert run(program).split() == ["900", "False", "True"]


def test_an_argument_outlives_being_taken_out_of_its_list():
    program = """
        fused = smallops.fuse(lambda pair: (pair[0] @ pair[1]).sum(), strict=True)
        pair = [torch.ones(SIDE, SIDE), eye]
        reference = weakref.ref(pair[0])
        [fused(pair) for _ in range(4)]
        has_acted, result = during(lambda: fused(pair), pair.clear)
        print(has_acted, result.item() == SIDE**2, reference() is None)
    """
    assert run(program).split() == ["True"] * 3


def test_the_gil_is_kept_while_a_write_may_be_taken_back():
    program = """
        total = torch.zeros(())
        @smallops.fuse(strict=True)
        def step(x):
            total.sub_(1)
            return 1 if (x @ x).sum() > 0 else 0
        [step(eye) for _ in range(5)]
        print(smallops.explain(step, eye).route, during(lambda: step(eye), bool)[0])
    """
    assert run(program).split() == ["numba", "False"]


@pytest.mark.parametrize("length", [300_000, 3_000_000])
def test_threads_that_add_to_one_gradient_lose_nothing(length):
    program = f"""
        weight = torch.ones({length}, requires_grad=True)
        weight.grad = torch.zeros_like(weight)
        in_torch = lambda: (weight * 2).sum().backward()
        step = smallops.fuse(in_torch, strict=True)
        [step() for _ in range(5)]
        def work(call):
            for _ in range(count):
                call()
                time.sleep(1e-3)
        count = 3 * 10**8 // {length}
        threads = [threading.Thread(target=work, args=(each,)) for each in (step, step, in_torch)]
        with smallops.profile() as profile:
            [each.start() for each in threads], [each.join() for each in threads]
        print(profile.routes["numba"] > 0, bool(weight.grad.eq(10 + 6 * count).all()), smallops.explain(step).route)
    """
    assert run(program).split() == ["True", "True", "numba"]


def test_after_a_conflict_a_plan_keeps_the_gil():
    program = """
        class Agent:
            calls = 0
            def act(self, x):
                self.calls += 1
                return x @ x
        agent, made = Agent(), []
        fused = smallops.fuse(agent.act, strict=True)
        def call():
            made.append(1)
            return fused(eye)
        def count():
            agent.calls += 1
            made.append(1)
        [call() for _ in range(6)]
        print(during(call, count)[0], agent.calls == len(made), during(call, count)[0])
    """
    assert run(program).split() == ["True", "True", "False"]


def test_a_fork_and_the_end_of_the_process_may_come_in_the_midst_of_a_call():
    program = """
        x = torch.rand(SIDE, SIDE)
        smallops.mm(x, eye)
        def work(x=x):
            while True:
                smallops.mm(x, eye)
        threading.Thread(target=work, daemon=True).start()
        while not ALL_LEASES.next:
            time.sleep(1e-4)
        if not os.fork():
            print(not ALL_LEASES.next, during(lambda: smallops.mm(x, eye), bool)[0], has_its_own_deleter(x), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(program).split() == ["True"] * 3
