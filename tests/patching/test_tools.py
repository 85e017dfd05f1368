"""Debuggers stop in recorded code, and tools see no frame of smallops' around a method that runs as written."""

import _thread
import bdb
import contextlib
import cProfile
import pstats
import queue
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributions, nn

import smallops
from smallops.dispatch.decisions import Reason
from smallops.native.abi import vectorcalls
from smallops.native.abi.cpython import object_at
from smallops.native.runtime.inlining import INLINING
from smallops.patching.switch import SWITCH
from tests.patching.support import X, heat, reasons, replayed, warm
from tests.support import routed

pytestmark = pytest.mark.native

OURS = str(Path(smallops.__file__).parent)


def squash(x):
    return torch.tanh(x) * 2 + 1


class Net(nn.Module):
    def forward(self, x, then=None):
        return then() if then else squash(x)

    def act(self, x, then=None):
        return then() if then else squash(x)


def stops_in_squash(call, **options):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            stops.extend([frame.f_lineno] * (frame.f_code is squash.__code__))
            self.set_continue()

    stops, before, debugger = [], sys.gettrace(), Debugger(**options)
    debugger.set_break(__file__, squash.__code__.co_firstlineno + 1)
    try:
        debugger.runcall(lambda: warm(call, 3))
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)
    return len(stops)


@pytest.mark.parametrize("options", [{}, {"backend": "monitoring"}][: 1 + (sys.version_info >= (3, 14))])
def test_a_breakpoint_is_reached_and_the_recordings_are_kept(options):
    net, fused = Net(), smallops.fuse(squash, strict=True)
    calls = {"Net.forward": lambda: net(X), "Net.act": lambda: net.act(X), "fuse(squash)": lambda: fused(X)}
    with smallops.accelerate():
        for name, call in calls.items():
            heat(call)
            assert stops_in_squash(call, **options) == 3
            assert replayed(call) == {name}


@contextlib.contextmanager
def tracing():
    before = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        yield
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def holding_the_debuggers_number():
    sys.monitoring.use_tool_id(sys.monitoring.DEBUGGER_ID, "a debugger")
    try:
        yield
    finally:
        sys.monitoring.free_tool_id(sys.monitoring.DEBUGGER_ID)


@pytest.mark.parametrize("debugger", [tracing, holding_the_debuggers_number][: 1 + hasattr(sys, "monitoring")])
def test_nothing_is_recorded_under_a_debugger_but_single_ops_are_fast(debugger):
    net, fused = Net(), smallops.fuse(squash, strict=True)
    with smallops.accelerate(), debugger():
        assert not replayed(lambda: heat(lambda: (net(X), fused(X))))
        assert smallops.explain(fused, X).cause is Reason.DEBUGGED
        with routed("numba"):
            smallops.mul(X, X)
    assert smallops.explain(fused, X).route == "numba"


@pytest.mark.parametrize("watcher", [tracing, torch.overrides.BaseTorchFunctionMode])
def test_a_call_that_is_watched_goes_straight_to_its_method(watcher):
    net = Net()
    with smallops.accelerate():
        heat(lambda: net(X))
        assert replayed(lambda: net(X)) == {"Net.forward"}
        with watcher(), smallops.profile() as profile:
            net(X)
    assert not reasons(profile, "Net.forward")


# Python 3.11 would run a method within its own loop, so a lookup wraps a hot one.


@pytest.fixture
def hot_net():
    if vectorcalls.ARE_ALWAYS_HONOURED:
        pytest.skip("this Python needs no wrapper")
    net = Net()
    with smallops.accelerate():
        heat(lambda: net.act(X))
        assert is_wrapped(net)
        yield net


def is_wrapped(net):
    """A wrapper refers to the caller, and lasts while the call's arguments are worked out."""
    caller, counts = object_at(INLINING.caller), []
    counts.append(sys.getrefcount(caller))
    net.act(X, counts.append(sys.getrefcount(caller)))
    return counts[0] != counts[1]


def test_a_method_is_not_wrapped_for_a_debugger(hot_net):
    with tracing():
        assert not is_wrapped(hot_net)


def test_a_method_is_not_wrapped_for_a_module_that_is_not_hot(hot_net):
    assert not is_wrapped(Net())


def test_a_method_is_not_wrapped_once_its_hook_is_gone(hot_net):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(SWITCH.hook_table.hooks, id(Net.act))  # as while another thread ends `accelerate`
        assert not is_wrapped(hot_net)


def test_a_method_is_not_wrapped_for_a_thread_that_runs_no_python(hot_net):
    found = queue.SimpleQueue()
    _thread.start_new_thread(list, (map(found.put, map(getattr, [hot_net], ["act"])),))
    assert found.get().__func__ is Net.act


# Frames


def files_on_the_stack():
    return [frame.filename for frame in traceback.extract_stack()]


@pytest.mark.parametrize("call", [lambda net, *args: net(*args), lambda net, *args: net.act(X, *args[1:])])
def test_a_call_that_runs_as_written_has_the_frames_of_a_plain_one(call):
    def look():
        with warnings.catch_warnings(record=True) as caught, cProfile.Profile() as profile:
            warnings.simplefilter("always")
            stacks = warm(lambda: call(net, X, files_on_the_stack), 20)
            call(net, X, lambda: warnings.warn("a warning", stacklevel=3))
        profiled = {file for file, _, _ in pstats.Stats(profile).stats if file.startswith(OURS)}
        return stacks, [(each.filename, each.lineno) for each in caught], profiled

    net = Net()
    expected = look()
    with smallops.accelerate():
        heat(lambda: call(net, X))
        heat(lambda: call(net, X, files_on_the_stack))  # smallops finds that such a call cannot be recorded
        assert look() == expected
        assert replayed(lambda: call(net, X))


def test_an_error_in_a_distribution_has_no_frame_of_smallops():
    def fail():
        with pytest.raises(ValueError, match="within the support") as caught:
            policy.log_prob(torch.tensor(3))
        return [entry.name for entry in caught.traceback]

    policy = distributions.Categorical(torch.ones(3))
    expected = fail()
    with smallops.accelerate():
        heat(lambda: policy.log_prob(torch.tensor(1)))
        assert replayed(lambda: policy.log_prob(torch.tensor(1))) == {"Categorical.log_prob"}
        assert heat(fail)[-1] == expected
