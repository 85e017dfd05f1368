"""What a function does besides its ops happens at every call, or the function runs as written."""

import contextlib
import functools
import io
import json
import logging
import os
import time
import types
import warnings

import pytest
import torch
from torch import manual_seed as seed
from torch import nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import smallops
from tests.fusion.support import check, recorded, replayed, settle, warns_once

X = torch.ones(1)


# Generators


def checkpointed(layer):
    weight = torch.ones(8, requires_grad=True)

    def step(x):
        weight.grad = None
        output = checkpoint(lambda x: layer(weight * x), x, use_reentrant=False)
        output.sum().backward()
        return output.detach(), weight.grad.clone()

    return step


def test_dropout_under_checkpoint_uses_one_mask():
    def outcome(step):
        torch.manual_seed(0)
        return [step(torch.ones(8)) for _ in range(5)], torch.get_rng_state()

    with warns_once("generator", "moves a random generator"):
        steps, stream = outcome(smallops.fuse(checkpointed(functional.dropout)))
    assert all(output.equal(grad) for output, grad in steps)
    assert_close((steps, stream), outcome(checkpointed(functional.dropout)))


def test_checkpoint_without_a_draw_is_replayed():
    check(checkpointed(torch.tanh), torch.ones(8))


@pytest.mark.parametrize(
    ("reseed", "code"),
    [
        (lambda: seed(0), "compiled-call"),
        (functools.partial(torch.set_rng_state, torch.Generator().manual_seed(0).get_state()), "generator"),
    ],
)
def test_seeding_gives_the_same_draw_each_call(reseed, code):
    fused = smallops.fuse(lambda x: (reseed(), x + torch.rand(1))[1])
    draws = []
    with warns_once(code):
        for call in range(5):
            torch.manual_seed(0 if call < 3 else call)  # at first, the seed changes nothing
            draws.append(fused(X).item())
    assert len(set(draws)) == 1


def test_a_draw_that_is_taken_back():
    def program(x):
        state = torch.get_rng_state()
        noise = torch.rand(1)
        torch.set_rng_state(state)
        return x + noise

    with warns_once("generator", "moves a random generator"):
        assert len({each.item() for each in map(smallops.fuse(program), [X] * 4)}) == 1


# State that is changed and put back


@pytest.mark.parametrize("library", [torch.optim, smallops.optim])
@pytest.mark.parametrize("rates", [[0.01] * 4, [0.01, 0.02, 0.03, 0.04, 0.05]])
def test_a_step_takes_the_settings_of_its_moment(library, rates):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = library.SGD([weight], lr=1.0)
    weight.grad = torch.ones(1)

    def step(rate):
        group = optimizer.param_groups[0]
        usual = group["lr"]
        group["lr"] = rate
        optimizer.step()
        group["lr"] = usual

    fused = smallops.fuse(step, strict=True)
    for rate in rates[:-1]:
        fused(rate)
    with replayed():
        fused(rates[-1])
    assert_close(weight.item(), -sum(rates))
    assert (optimizer.param_groups[0]["lr"], type(optimizer.param_groups[0]["lr"])) == (1, float)


def test_a_step_that_was_looked_up_earlier():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    weight.grad = torch.ones(1)
    recorded(optimizer.step)
    assert weight == -4


# Writes and caches


def test_a_write_through_a_function():
    class Meter:
        def log(self, **values):
            for name, value in values.items():
                setattr(self, name, value)

    meter = Meter()
    logged = []
    fused = smallops.fuse(lambda x: meter.log(loss=x * 1))
    for step in range(5):
        with replayed() if step > 2 else contextlib.nullcontext():
            fused(X * step)
        logged.append(meter.loss.item())
    assert logged == [0, 1, 2, 3, 4]


def test_a_class_that_is_given_what_it_inherits():
    derived = type("Derived", (base := type("Base", (), {"scale": 1}),), {})
    fused = recorded(lambda: setattr(derived, "scale", 1))
    del derived.scale
    fused()
    base.scale = 2
    assert derived.scale == 1


def test_a_cached_tensor_is_made_once():
    noise = functools.lru_cache(lambda: torch.randn(2))
    total = functools.cache(lambda: torch.zeros(2))
    fused = recorded(lambda x: (x + noise(), total().add_(x).clone()), X)
    assert_close(fused(X), (X + noise(), torch.full((2,), 5.0)))


def test_a_cache_with_an_entry_for_each_of_many_shapes():
    ramp = functools.cache(torch.arange)
    fused = smallops.fuse(lambda x: x + ramp(len(x)), strict=True)
    for length in [*range(1, 40)] * 4:
        fused(torch.ones(length))
    with replayed():
        assert fused(torch.ones(2)).tolist() == [1, 2]


def test_a_replay_keeps_a_cached_entry_fresh():
    noise = functools.lru_cache(2)(lambda _: torch.randn(1))
    fused = recorded(lambda x: x * noise("used"), X)
    first = fused(X)
    for other in range(4):
        noise(other)
        assert fused(X) == first


def test_a_replay_uses_cached_entries_in_the_functions_order():
    noise = functools.lru_cache(2)(lambda _: torch.randn(1))
    kept = recorded(lambda x: (x * noise("last"), x * noise("first"), x * noise("last")), X)(X)[0]
    noise("evicting")
    assert noise("last") == kept


# torch's switches


def trainer():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.125)

    def step(x):
        optimizer.zero_grad()
        (weight * weight * x).sum().backward()
        optimizer.step()

    return weight, step


@pytest.mark.filterwarnings("ignore:(Anomaly|Error detected)")
def test_anomaly_mode_that_is_turned_on_later():
    weight, step = trainer()
    fused = recorded(step, X)
    before = weight.item()
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan"):
        fused(X * torch.nan)
    assert weight.item() == before


@pytest.mark.parametrize("hooked", [[False] * 4 + [True] * 2, [True] * 3 + [False] * 4])
def test_saved_tensors_hooks_of_the_caller(hooked):
    def weights(wrap):
        weight, step = trainer()
        step = wrap(step)
        for is_hooked in hooked:
            with saved_tensors_hooks(lambda t: t.detach() * 2, lambda t: t) if is_hooked else contextlib.nullcontext():
                step(X / 8)
            yield weight.item()

    with warns_once("mode", "saved_tensors_hooks"):
        assert_close(list(weights(smallops.fuse)), list(weights(lambda step: step)))


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_a_parameters_node(register):
    weight, step = trainer()
    fused = recorded(step, X)
    calls = []
    torch.ones(1, requires_grad=True).register_hook(print)  # one elsewhere is no matter
    with replayed():
        fused(X)
    node = get_gradient_edge(weight).node
    with getattr(node, register)(lambda *_: calls.append(1)), warns_once("hook", "has a gradient hook"):
        for _ in range(3):
            fused(X)
    assert len(calls) == 3
    with replayed():
        fused(X)


@torch.no_grad()
def test_cached_parametrizations():
    layer = nn.Linear(1, 1, bias=False)
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    fused = recorded(layer, X)
    with parametrize.cached():
        before = fused(X)
        layer.parametrizations.weight.original.add_(1)
        assert [fused(X) for _ in range(4)] == [before] * 4
    assert_close(fused(X), layer(X))
    assert fused(X) != before

    def twice(x):
        with parametrize.cached():
            return layer(layer(x))

    assert_close(recorded(twice, X)(X), twice(X))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_empty_in_deterministic_mode(dtype):
    fused = recorded(lambda x: torch.empty(3, dtype=dtype), X)
    torch.use_deterministic_algorithms(True)
    try:
        settle(fused, X)
        with replayed():
            assert_close(fused(X), torch.empty(3, dtype=dtype), equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_setting_that_the_function_asks_for():
    fused = recorded(lambda x: x * torch.is_anomaly_enabled(), X)
    with torch.autograd.set_detect_anomaly(True):
        assert fused(X) == 1


# The world outside


def test_printing(capsys):
    fused = smallops.fuse(lambda x: print("called") or x + 1)
    with warns_once("compiled-call", "calls `print`"):
        for _ in range(4):
            fused(X)
    assert capsys.readouterr().out == "called\n" * 4


def test_printing_now_and_then_leaves_the_other_calls_fast(capsys):
    fused = smallops.fuse(lambda x, step: (step % 5 or print(step), x + 1)[1])
    with warns_once("compiled-call", "calls `print`"):
        for step in range(1, 11):
            fused(X, step)
    with replayed():
        fused(X, 11)
    assert capsys.readouterr().out == "5\n10\n"


def test_logging_that_is_turned_on_later():
    logger = logging.Logger("quiet", logging.WARNING)
    stream = io.StringIO()
    logger.addHandler(logging.StreamHandler(stream))
    fused = recorded(lambda x: logger.info("called") or x + 1, X)
    logger.setLevel(logging.INFO)
    logger._cache.clear()  # as `setLevel` does for a logger that has a manager
    with warns_once("compiled-call", "by way of `Logger.info`"):
        for _ in range(4):
            fused(X)
    assert stream.getvalue() == "called\n" * 4


def test_files(tmp_path):
    (path := tmp_path / "log").write_text("")

    def program(x):
        with open(path, "a") as file:
            file.write("a")
        return x * len(path.read_text())

    with warns_once("compiled-call", "calls `open`"):
        assert list(map(smallops.fuse(program), [X] * 4)) == [1, 2, 3, 4]


def test_the_clock():
    fused = smallops.fuse(lambda x: x.long() * time.perf_counter_ns())
    with warns_once("compiled-call", "calls `time.perf_counter_ns`"):
        assert len({fused(X).item() for _ in range(4)}) == 4


def test_the_environment(monkeypatch):
    fused = recorded(lambda x: x * len(os.environ.get("SMALLOPS_TEST_TEXT", "")), X)
    monkeypatch.setenv("SMALLOPS_TEST_TEXT", "abc")
    assert fused(X) == 3


@pytest.mark.parametrize(("action", "count"), [("ignore", 0), ("default", 1), ("always", 4)])
def test_a_warning_is_shown_as_often_as_the_filters_say(action, count):
    fused = smallops.fuse(lambda x: warnings.warn("mine", stacklevel=1) or x + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        for _ in range(3):
            fused(X)
        with replayed() if action != "always" else contextlib.nullcontext():
            fused(X)
    assert sum(str(each.message) == "mine" for each in caught) == count


def test_output_during_lazy_initialisation_is_no_obstacle(capsys):
    holder = types.SimpleNamespace(table=None)

    def program(x):
        if holder.table is None:
            print("building")
            holder.table = torch.ones(1)
        return x + holder.table

    fused = smallops.fuse(program, strict=True)
    fused(X)
    settle(fused, X)
    with replayed():
        assert fused(X) == 2
    assert capsys.readouterr().out == "building\n"


# Errors that leave through the function's own blocks


@contextlib.contextmanager
def counting(calls):
    try:
        yield
    finally:
        calls.add_(1)


def with_finally(table, index, calls):
    try:
        return table[index]
    finally:
        calls.add_(1)


def with_manager(table, index, calls):
    with counting(calls):
        return table[index]


@pytest.mark.parametrize("program", [with_finally, with_manager])
@pytest.mark.parametrize("size", [3, 1 << 22])
def test_cleanup_runs_after_an_error(program, size):
    table = torch.ones(3)
    calls = torch.zeros(())
    fused = recorded(program, table, torch.zeros(size, dtype=torch.int64), calls)
    with pytest.raises(IndexError):
        fused(table, torch.full((size,), 3), calls)
    assert calls == 5


@pytest.mark.parametrize("program", [with_finally, with_manager])
def test_cleanup_runs_after_a_write_and_an_error(program):
    table = torch.ones(3)
    calls = torch.zeros(())
    fused = recorded(lambda index: program(table.add_(1), index, calls), torch.tensor([0]))
    with pytest.raises(IndexError):
        fused(torch.tensor([3]))
    assert (calls, table[0]) == (5, 6)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.filterwarnings("ignore:smallops")
def test_an_error_that_only_a_later_call_suppresses(writes):
    def program(table, index):
        with contextlib.suppress(IndexError):
            return (table.add_(1) if writes else table)[index]
        return -table[:1]

    fused = smallops.fuse(program)
    for index in (0, 0, 0, 3):
        assert fused(torch.ones(3), torch.tensor([index])) == program(torch.ones(3), torch.tensor([index]))


# What leaves the call


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize("first", [0, 3])
def test_a_changing_number_that_is_stored_as_a_key(first):
    history = {}
    seen = set()

    def program(x, step):
        if step >= first:
            history[step] = 1
            seen.add(step)
        return {step: x + 1}

    fused = smallops.fuse(program)
    for step in range(6):
        assert list(map(type, fused(X, step))) == [int]
    assert list(json.loads(json.dumps(history))) == [str(step) for step in range(first, 6)]
    assert set(map(type, seen)) == {int}


def test_a_changing_number_that_is_stored_in_a_class():
    kind = type("Settings", (), {"step": 0})
    fused = smallops.fuse(lambda step: step > 1 and (setattr(kind, "step", step), kind.step)[0])
    for step in range(3):
        fused(step)
    assert (kind.step, type(kind.step)) == (2, int)


def test_a_changing_number_that_is_stored_as_a_default():
    readers = []
    fused = smallops.fuse(lambda step: step > 1 and readers.append(lambda value=step: value))
    for step in range(3):
        fused(step)
    assert [type(read()) for read in readers] == [int]


def test_a_changing_number_that_is_written_out_now_and_then():
    stream = io.StringIO()

    def program(x, step):
        if step > 3:
            print(end="")
            stream.write(json.dumps({"step": step}))
        return x + step

    fused = smallops.fuse(program)
    with warns_once("compiled-call", "calls `print`"):
        assert [fused(X, step) for step in range(5)] == [1, 2, 3, 4, 5]
    assert stream.getvalue() == '{"step": 4}'


def test_a_state_dict_keeps_its_metadata():
    net = nn.Sequential(nn.BatchNorm1d(2))
    state = recorded(lambda: net.state_dict())()
    assert state._metadata == net.state_dict()._metadata
    assert_close(state, net.state_dict())
