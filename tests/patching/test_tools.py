"""Debuggers stop in recorded code, and tools see no frame of smallops' around a method that runs as written."""

import bdb
import contextlib
import cProfile
import pstats
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributions, nn

import smallops
from smallops.dispatch.decisions import Reason
from tests.patching.support import X, impatient, replayed, warm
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
    with impatient():
        for name, call in calls.items():
            warm(call)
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
    with impatient(), debugger():
        assert not replayed(lambda: warm(lambda: (net(X), fused(X))))
        assert smallops.explain(fused, X).cause is Reason.DEBUGGED
        with routed("numba"):
            smallops.mul(X, X)
    assert smallops.explain(fused, X).route == "numba"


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
    with impatient():
        warm(lambda: call(net, X))
        look()  # smallops finds that such a call cannot be recorded
        assert look() == expected
        assert replayed(lambda: call(net, X))


def test_an_error_in_a_distribution_has_no_frame_of_smallops():
    def fail():
        with pytest.raises(ValueError, match="within the support") as caught:
            policy.log_prob(torch.tensor(3))
        return [entry.name for entry in caught.traceback]

    policy = distributions.Categorical(torch.ones(3))
    expected = fail()
    with impatient():
        warm(lambda: policy.log_prob(torch.tensor(1)))
        assert replayed(lambda: policy.log_prob(torch.tensor(1))) == {"Categorical.log_prob"}
        assert warm(fail)[-1] == expected
