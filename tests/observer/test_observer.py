"""The observer beside debuggers and other tools, and on each kind of bytecode."""

import argparse
import asyncio.base_events
import bdb
import cProfile
import dataclasses
import dis
import inspect
import pstats
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import smallops
from smallops.compiler.dependencies import nested
from smallops.observer import allowed, bytecode
from smallops.system.interruptions import collector_paused
from tests.fusion.support import assert_follows, assert_refused, replayed, settle, warns_once

pytestmark = pytest.mark.native

X = torch.ones(1)


# Other tools


def traced(x):
    y = x + 1
    return y * SCALE


SCALE = 2


def assert_guards_its_global(fused, monkeypatch):
    with replayed():
        assert fused(X) == 4
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert fused(X) == 6


def test_a_trace_function_still_hears_of_each_line(monkeypatch):
    def tracer(frame, event, _):
        if frame.f_code is traced.__code__:
            events.append((event, frame.f_lineno - traced.__code__.co_firstlineno))
            return tracer
        return None

    events = []
    fused = smallops.fuse(traced, strict=True)
    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        settle(fused, X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert events == [("call", 0), ("line", 1), ("line", 2), ("return", 2)] * 2
    settle(fused, X)
    assert_guards_its_global(fused, monkeypatch)


def test_a_profiler_still_counts_the_calls(monkeypatch):
    fused = smallops.fuse(traced, strict=True)
    with cProfile.Profile() as profile:
        settle(fused, X)
    assert pstats.Stats(profile).get_stats_profile().func_profiles["traced"].ncalls == "2"
    assert_guards_its_global(fused, monkeypatch)


def test_a_profile_function_sees_no_call_without_its_caller(monkeypatch):
    def profiler(frame, event, _):
        if event == "call":
            orphans.extend([frame.f_code.co_name] * bool(stack and frame.f_back is not stack[-1]))
            stack.append(frame)
        elif event == "return":
            stack.pop()

    stack = []
    orphans = []
    fused = smallops.fuse(lambda x: functional.relu(traced(x)), strict=True)
    with collector_paused():
        sys.setprofile(profiler)
        settle(fused, X)
        sys.setprofile(None)
    assert (stack, orphans) == ([], [])
    assert_guards_its_global(fused, monkeypatch)


def test_coverage_still_finds_the_lines(monkeypatch):
    measurement = pytest.importorskip("coverage").Coverage(data_file=None, include=[__file__], config_file=False)
    fused = smallops.fuse(traced, strict=True)
    first = traced.__code__.co_firstlineno

    def caller():
        settle(fused, X)
        return inspect.currentframe().f_lineno

    with measurement.collect():
        after = caller()
    assert {first + 1, first + 2, after} <= set(measurement.get_data().lines(__file__))
    settle(fused, X)
    assert_guards_its_global(fused, monkeypatch)


def test_a_debugger_sees_a_function_that_has_been_recorded():
    fused = smallops.fuse(traced, strict=True)
    settle(fused, X)
    seen = []
    sys.settrace(lambda frame, *_: seen.append(frame.f_code))
    try:
        fused(X)
    finally:
        sys.settrace(None)
    assert traced.__code__ in seen


def test_a_debugger_that_stops_inside_and_goes_on(monkeypatch):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is traced.__code__:
                stops.append(other(X))  # as at its prompt, where nothing is observed
                self.set_continue()

    stops = []
    fused = smallops.fuse(traced, strict=True)
    other = smallops.fuse(lambda x: x * SCALE, strict=True)
    settle(smallops.fuse(traced), X)  # so that the debugger does not step through a compiler
    before = sys.gettrace()
    try:
        assert [Debugger().runcall(fused, X) for _ in range(2)] == [4, 4]
    finally:
        sys.settrace(before)
    assert stops == [2, 2]
    settle(fused, X)
    assert_guards_its_global(fused, monkeypatch)
    assert other(X) == 3


@pytest.mark.filterwarnings("ignore:smallops")
def test_a_debugger_that_starts_within_a_recorded_call():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is program.__code__:
                seen.append(torch.overrides.has_torch_function([X]))
                self.set_continue()

    def program(x):
        Debugger().set_trace(sys._getframe())
        x = x + 1
        return x * 2

    seen = []
    before = sys.gettrace()
    try:
        assert smallops.fuse(program)(X) == 4
    finally:
        sys.settrace(before)
    assert seen == [False]


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.skipif(hasattr(sys, "monitoring"), reason="the observer is no trace function")
def test_a_debugger_that_takes_the_trace_function_away_unseen(monkeypatch):
    monkeypatch.setattr(allowed, "NOT_LOOKING", {*allowed.NOT_LOOKING, sys.settrace})
    fused = smallops.fuse(lambda x: sys.settrace(None) or traced(x))
    assert [fused(X) for _ in range(4)] == [4] * 4
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert fused(X) == 6


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="needs Python 3.12")
def test_other_tools_that_leave_the_observer_no_number(monkeypatch):
    settle(smallops.fuse(traced), X)  # since the probe needs a number too
    monkeypatch.setattr(sys.monitoring, "get_tool", lambda tool: "another" if tool > 2 else None)
    fused = smallops.fuse(lambda: 2 * SCALE)
    assert [fused() for _ in range(4)] == [4] * 4
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert fused() == 6


# Bytecode


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, dataclasses, nn.modules.module])
def test_the_stack_is_as_deep_on_every_path_and_within_the_frame(module):
    for code in nested(compile(inspect.getsource(module), "source", "exec")):
        listed = list(dis.get_instructions(code))
        depths = bytecode.stack_depths(code, listed)
        assert 0 <= min(depths.values()) <= max(depths.values()) <= code.co_stacksize
        for each in (each for each in listed if each.offset in depths):
            if each.opname == "RETURN_VALUE":
                assert depths[each.offset] == 1
            if "JUMP" in each.opname:
                assert depths[each.argval] == depths[each.offset] + dis.stack_effect(each.opcode, each.arg, jump=True)


def test_an_instruction_with_a_long_argument():
    names = [f"name{number}" for number in range(300)]
    exec(f"def read():\n    return {' + '.join(f'holder.{name}' for name in names)}", world := {})
    holder = world["holder"] = types.SimpleNamespace(**dict.fromkeys(names, 1))
    assert_follows(world["read"], lambda: setattr(holder, names[-1], 2))


def test_an_instruction_that_is_not_known_stops_the_recording():
    async def inner():
        return 2

    async def outer():
        return await inner()

    def program(x):
        try:
            outer().send(None)
        except StopIteration as stop:
            value = stop.value
        return x * value

    with warns_once("compiled-call"):
        assert settle(smallops.fuse(program), X) == 2


@pytest.mark.skipif("LOAD_SUPER_ATTR" not in dis.opmap, reason="needs Python 3.12")
def test_a_program_that_has_redefined_super(monkeypatch):
    class Kind:
        def scale(self):
            return super().scale

    monkeypatch.setitem(globals(), "super", lambda: types.SimpleNamespace(scale=2))
    assert_refused("unsupported", "redefined `super`", Kind().scale)
