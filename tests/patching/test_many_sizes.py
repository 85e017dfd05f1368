"""Under `accelerate`, a single op that comes in ever new sizes gets one plan for them all."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import smallops
from smallops.dispatch import many_sizes, planner

pytestmark = pytest.mark.native

# `x` has a row for each step and `v` an element, `k` has a column's number for each, and `w` is square.
CALLS = """
x.sum(); x.sum(0); x.sum(1, True); v.mean(); x.mean(0); x.T.mean(1); x.amax(0); x.amin(1); x.max(); x.max(0); x.min(1)
x.argmax(); x.argmin(0); (x > 0).all(1); (x > 0).any(0); x.logsumexp(0)
x.softmax(0); x.T.log_softmax(1); functional.softmax(x, -1); functional.log_softmax(x, 0); v.cumsum(0); x.cumsum(1)
torch.cat([x, w]); torch.cat([x, x], 1); torch.stack([v, v], 1); x.gather(1, k[:, None]); w.index_select(0, k)
x.mm(w); x.T @ x; x @ w[0]; v @ x; torch.addmm(w[0], x, w); functional.linear(x, w, w[1])
functional.mse_loss(x, x * v[:, None]); x + w[0]; x - v[:, None]; v[:, None] * v; x[:, 1] / 3; x == w[0]; x != w[0]
x < w[0]; x <= w[0]; x > w[0]; x >= w[0]; torch.where(x > 0, w[0], x); x.maximum(w[0]); x.minimum(w[0])
x.T.exp(); x[:, 0].tanh()
x.abs().T.log(); -x[:, :2]; x.T.abs(); x.T.clamp(0, 1); x.T.clone(); k.sum(); k[:, None] * w[0]
"""
MODULES = {"torch": torch, "functional": functional}


def arguments(size, dtype):
    x, v, w = (torch.randn(shape, dtype=dtype) for shape in ((size, 4), (size,), (4, 4)))
    return {"x": x, "v": v, "w": w, "k": torch.randint(4, (size,))}


def with_strides(result):
    return [(each, each.stride()) for each in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize("text", [each for line in CALLS.strip().splitlines() for each in line.split("; ")])
def test_it_gives_torchs_result_at_every_size(text, monkeypatch):
    chance, code = random.Random(text), compile(text, "<call>", "eval")
    dtype = chance.choice([torch.float32, torch.float64])
    calls = [arguments(size, dtype) for size in (*chance.sample(range(5, 60), 20), *range(2, 70), 127, 128, 129)]
    expected = [with_strides(eval(code, MODULES, each)) for each in calls]
    made, make_plan = [], planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: made.append(1) or make_plan(*args))
    with smallops.accelerate(record=False), smallops.profile() as profile:
        found = [with_strides(eval(code, MODULES, each)) for each in calls]
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert set(profile.routes) == {"numba"}
    assert len(made) < 45


def test_each_op_that_may_share_a_plan_is_compared():
    words = {"add": "+", "sub": " - ", "mul": "*", "div": "/", "neg": "-x", "matmul": "@", "eq": "==", "ne": "!="}
    words |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
    assert all(words[name] in CALLS if name in words else re.search(rf"\b{name}\(", CALLS) for name in many_sizes.NAMES)


def test_a_size_at_which_torch_raises():
    with smallops.accelerate(record=False):
        for size in range(20, 40):
            torch.ones(size).gather(0, torch.tensor([7]))
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.ones(5).gather(0, torch.tensor([7]))


def test_a_call_with_fewer_operands_than_those_that_share_a_plan():
    head = torch.ones(1, 2)
    with smallops.accelerate(record=False):
        for size in range(20, 40):
            torch.cat([head, head, torch.ones(size, 2)])
        with smallops.profile() as profile:
            assert torch.cat([head]).equal(head)
    assert ("cat", "numba") in {(name.rpartition(".")[2], route) for name, route, _ in profile.calls}


def test_threads_with_a_size_each():
    def work(size):
        return all(torch.ones(size, 2).sum(0)[0].item() == size for _ in range(500))

    with smallops.accelerate(record=False), ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(2, 40)))
