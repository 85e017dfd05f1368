"""Other threads and signal handlers are no part of a recording, and do a replay no harm."""

import contextlib
import functools
import gc
import signal
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import smallops
from smallops.observer import atomic_updates
from tests.fusion.support import replayed, settle
from tests.support import run_python

pytestmark = pytest.mark.native
needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")

X = torch.ones(1)


@contextlib.contextmanager
def meanwhile(work):
    stop, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not stop.is_set():
            work()
            time.sleep(0)

    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def alarm(handler, delay, interval=0.0):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay, interval)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@torch.no_grad()
def test_weights_that_another_thread_moves():
    net = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2))
    x, fused = torch.randn(64, 8), smallops.fuse(net, strict=True)
    expected = settle(fused, x)

    def move():
        for param in net.parameters():
            old, param.data = param.data, param.data.clone()
            del old
            torch.full_like(param, 1e30)  # which is likely to get the memory just freed

    with meanwhile(move), replayed():
        assert sum(not fused(x).equal(expected) for _ in range(5000)) == 0


@pytest.mark.parametrize("draw", [np.random.rand, functools.partial(torch.rand, 1)])
def test_another_threads_draws_are_not_the_functions(draw):
    fused = smallops.fuse(lambda x: x + torch.rand(1).floor(), strict=True)
    with meanwhile(draw):
        settle(fused, X)
        with replayed():
            assert fused(X) == 1


def test_state_that_another_thread_changes_during_the_first_calls():
    settings = {"count": 0}
    fused = smallops.fuse(lambda x: x * min(settings["count"], 0) + x + x, strict=True)
    with meanwhile(lambda: settings.update(count=settings["count"] + 1)):
        assert [fused(X) for _ in range(3)] == [2] * 3
    settle(fused, X)
    with replayed():
        assert fused(X) == 2


def test_threads_that_record_at_once_each_see_their_own_state():
    def work(scale):
        settings = {"scale": scale}
        for _ in range(10):
            fused = smallops.fuse(lambda x: x * settings["scale"], strict=True)
            settle(fused, X)
            settings["scale"] += 1
            agreed.append(fused(X).item() == settings["scale"] and len(fused.__smallops__.store.plans) == 1)

    agreed, threads = [], [threading.Thread(target=work, args=[scale]) for scale in (0, 100, 200)]
    with meanwhile(lambda: None):
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
    assert agreed == [True] * 30


class TimeOut:
    def __call__(self, *_):
        raise TimeoutError


def time_out(*_):
    raise TimeoutError


@needs_timer
@pytest.mark.parametrize("handler", [time_out, TimeOut(), functools.partial(time_out, None)])
def test_every_exception_of_a_signal_handler_is_raised(handler):
    net = nn.Linear(4, 4)
    optimizer, x = torch.optim.Adam(net.parameters()), torch.ones(4)
    fused = smallops.fuse(lambda: (optimizer.zero_grad(), net(x).sum().backward(), optimizer.step()), strict=True)
    for _ in range(3):
        fused()
    gc.collect()  # or a finalizer of another test's garbage could swallow the exception

    def until_it_fires():
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            fused()
        time.sleep(0.05)

    for trial in range(100):
        with pytest.raises(TimeoutError), alarm(handler, 1e-4 + trial * 1e-6):
            until_it_fires()


@needs_timer
def test_a_handler_that_fires_while_recording():
    total, firings = torch.zeros(1), []

    def program(x):
        for _ in range(200):
            x = x + 1
        return x

    fused = smallops.fuse(program, strict=True)
    with alarm(lambda *_: firings.append(total.add_(1)), 1e-3, 1e-3):
        settle(fused, X)
    with replayed():
        assert [fused(X) for _ in range(3)] == [201] * 3
    assert total == len(firings) > 0


@needs_timer
@pytest.mark.filterwarnings("ignore:smallops")
def test_a_function_that_waits_for_a_signal():
    with pytest.raises(TimeoutError), alarm(time_out, 0.01):
        smallops.fuse(lambda: time.sleep(60))()
    flags = []

    def spin():
        while not flags:
            pass

    with alarm(lambda *_: flags.append(1), 0.01):
        smallops.fuse(spin)()
    assert flags == [1]


@needs_timer
def test_handlers_are_as_the_call_leaves_them(tmp_path):
    (tmp_path / "installs.py").write_text("import signal\nsignal.signal(signal.SIGTERM, print)\n")
    program = f"""
        import faulthandler, signal, sys, torch, smallops
        sys.path.insert(0, {str(tmp_path)!r})
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        def program(x):
            import installs
            return x + 1
        smallops.fuse(program)(torch.ones(1))
        assert signal.getsignal(signal.SIGTERM) is print
        signal.raise_signal(signal.SIGUSR1)
    """
    output = run_python(program).stdout
    assert ("most recent call" in output, "handled" in output) == (True, True)


@needs_timer
def test_ctrl_c_stops_a_recording_at_once():
    def program(x):
        for _ in range(40_000):
            x.add_(1)

    previous, x = signal.signal(signal.SIGINT, signal.default_int_handler), torch.zeros(1)
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        smallops.fuse(program)(x)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert x < 40_000
    assert not torch._C._len_torch_dispatch_stack()


def by_item(stats):
    stats["steps"] += 1


def by_attribute(stats):
    stats["tally"].steps = (stats["tally"].steps + 1) % 10**9


@pytest.mark.parametrize("count", [by_item, by_attribute])
@pytest.mark.filterwarnings("ignore:smallops")
def test_a_recorded_call_loses_no_update(count):
    def program(x):
        count(stats)
        return x + 1

    def work():
        count(stats)
        others.append(1)

    stats, others = {"steps": 0, "tally": types.SimpleNamespace(steps=0)}, []
    with meanwhile(work):
        interval = sys.getswitchinterval()
        for _ in range(15):
            settle(smallops.fuse(program), X)
        assert sys.getswitchinterval() == interval
    assert stats["steps"] + stats["tally"].steps == 30 + len(others) > 60


@pytest.mark.parametrize("others", [0, 1])
def test_a_recorded_update_hands_the_gil_round_only_if_there_are_other_threads(others, monkeypatch):
    def program():
        stats["steps"] += 1

    stats, pauses = {"steps": 0}, []
    monkeypatch.setattr(
        atomic_updates, "_thread", types.SimpleNamespace(_count=lambda: others, get_ident=threading.get_ident)
    )
    monkeypatch.setattr(atomic_updates, "time", types.SimpleNamespace(sleep=pauses.append))
    smallops.fuse(program, strict=True)()
    assert len(pauses) == others
