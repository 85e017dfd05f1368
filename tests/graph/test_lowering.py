"""Lowering works from the graph alone, so it takes nodes that no recording made."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import smallops
from smallops.dispatch.values import UnsupportedError
from smallops.graph import passes
from smallops.graph.ir import Layout, Node, Output, Root
from smallops.graph.lowering.memory import Arena
from smallops.graph.lowering.outputs import Attached
from tests.fusion.support import check, recorded, settle, warns_once

pytestmark = pytest.mark.native

X = torch.tensor([1.0, -2.0, 3.0])


@pytest.mark.parametrize(
    ("op", "route"), [(torch.ops.aten.exp.default, "numba"), (torch.ops.aten.cosh.default, "torch")]
)
def test_a_node_that_a_pass_made(monkeypatch, op, route):
    def swap(graph):
        [old] = graph.nodes
        return dataclasses.replace(graph, nodes=(Node("new", op, old.args, results=old.results),))

    monkeypatch.setattr(passes, "PASSES", (swap, *passes.PASSES))
    fused = recorded(lambda x: x.neg()[None], X)
    assert_close(fused(X), op(X)[None])
    assert [step.route for step in smallops.explain(fused, X).steps] == [route]


def test_scratch_memory_is_used_again():
    def scratch(length):
        def chain(x):
            for _ in range(length):
                x = x.tanh()
            return x

        return smallops.explain(smallops.fuse(chain), X).plan.layout.scratch_size

    assert 0 < scratch(4) == scratch(40)


def test_an_arena_gives_the_lowest_range_that_fits():
    arena = Arena()
    assert [arena.take(size) for size in (1, 100, 64)] == [0, 64, 192]
    arena.give_back(64)
    assert [arena.take(size) for size in (129, 64, 0)] == [256, 64, 128]
    assert arena.size == 448


@pytest.mark.parametrize(
    ("program", "in_torch"),
    [
        (lambda x: x.view(1, 3, 2, 2, 2, 2).permute(0, 2, 4, 1, 3, 5).reshape(4, 12).sum(1).exp(), ["clone", "sum"]),
        (lambda x: (x.cosh().sum(), (x.view(1, 3, 2, 2, 2, 2) * 2).view(-1) + 1), ["cosh", "mul", "add"]),
        (lambda x: torch.empty(1, 3, 2, 2, 2, 2).view(-1).copy_(x), ["empty", "copy_"]),
    ],
)
def test_no_kernel_uses_a_view_of_a_tensor_that_has_too_many_dimensions(program, in_torch):
    check(program, torch.linspace(0, 1, 48), in_torch=in_torch)


def test_a_pass_that_gives_a_kernel_such_a_view(monkeypatch):
    def to_kernels(graph):
        nodes = (dataclasses.replace(each, left_to_torch="") for each in graph.nodes)
        return dataclasses.replace(graph, nodes=tuple(nodes))

    monkeypatch.setattr(passes, "PASSES", (to_kernels,))
    fused = smallops.fuse(lambda x: (x.view(1, 1, 1, 1, 1, 3) * 2).view(-1) + 1)
    with warns_once("unsupported", "a tensor that only torch can"):
        assert [fused(X).tolist() for _ in range(4)] == [[3, -3, 7]] * 4


def before_lowering(monkeypatch, meddle):
    """Have something happen between a recording and its lowering, as another thread might."""
    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, lambda graph: (meddle(), graph)[1]))


def test_a_default_dtype_that_changes_before_lowering(monkeypatch):
    before_lowering(monkeypatch, lambda: torch.set_default_dtype(torch.float64))
    try:
        with warns_once("unsupported", "changed the default dtype"):
            assert_close(settle(smallops.fuse(lambda x: x / 2), X.long()), X.float() / 2)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_array_that_dies_before_lowering(monkeypatch):
    arrays = [np.ones(3, np.float32)]
    before_lowering(monkeypatch, arrays.clear)
    with warns_once("unsupported", "an array that it has used is gone"):
        assert_close(settle(smallops.fuse(lambda x: x + torch.from_numpy(arrays[0])), X), X + 1)


def test_a_view_that_needs_grad_is_not_made_without_its_node():
    view = dataclasses.replace(Output.whole(Root(Layout.of(X))), needs_grad=True, is_derived=True)
    attached = Attached([view], made := {}, made.get)
    with pytest.raises(UnsupportedError, match="needs a view that it returns"):
        attached[0]
    attached[0] = "its slot"
    assert attached[0] == "its slot"
