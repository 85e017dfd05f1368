"""No code that a recording runs can see its modes."""

import contextlib
import itertools
import threading

import pytest
import torch
from torch import nn, overrides
from torch.testing import assert_close
from torch.utils import _python_dispatch as dispatch

import smallops
from tests.fusion.support import check, replayed

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:smallops", "ignore:.*nested tensors")]

X = torch.ones(2)

QUESTIONS = [
    lambda x: overrides.has_torch_function([x]),
    lambda x: overrides.has_torch_function_unary(x),
    lambda x: overrides.has_torch_function_variadic(*[x, x]),
    lambda x: any(map(overrides.has_torch_function_unary, [x])),
    lambda _: overrides._is_torch_function_mode_enabled(),
    lambda _: overrides._get_current_function_mode() is None,
    lambda _: len(overrides._get_current_function_mode_stack()),
    lambda _: dispatch._get_current_dispatch_mode() is None,
    lambda _: len(dispatch._get_current_dispatch_mode_stack()),
    lambda _: dispatch.is_in_torch_dispatch_mode(),
    lambda x: torch._C._dispatch_isTensorSubclassLike(x),
    lambda _: torch._C._dispatch_tls_local_include_set().has(torch._C.DispatchKey.Python),
]
OBSTACLES = [lambda _: None, lambda _: print(end=""), torch.nonzero, lambda x: x.data_ptr(), lambda x: x.to("meta")]


@pytest.mark.parametrize("obstacle", OBSTACLES)
@pytest.mark.parametrize("ask", QUESTIONS)
def test_a_question_about_modes(ask, obstacle):
    def program(x):
        obstacle(x)
        return ask(x)

    fused = smallops.fuse(program)
    assert [fused(X) for _ in range(4)] == [ask(X)] * 4


def test_the_programs_own_modes_are_seen():
    def program(x):
        with torch.device("cpu"):
            return overrides.has_torch_function([x]), len(overrides._get_current_function_mode_stack()), x + 1

    fused = smallops.fuse(program)
    for _ in range(4):
        assert_close(fused(X), program(X))
    assert not overrides._get_current_function_mode_stack()


def test_another_thread_sees_no_mode(monkeypatch):
    monkeypatch.setattr(dispatch, "_is_in_torch_dispatch_mode", False)  # whatever other tests' modes have left

    def program(x):
        (thread := threading.Thread(target=lambda: seen.append(dispatch.is_in_torch_dispatch_mode()))).start()
        thread.join()
        return x + 1

    seen = []
    smallops.fuse(program)(X)
    assert seen == [False]


def test_no_mode_of_ours_sets_the_flags_of_the_process(monkeypatch):
    """Two threads that did so at once would each restore the other's, and leave them set for good."""
    entered = []
    monkeypatch.setattr(dispatch, "set_is_in_mode_without_ignore_compile_internals", entered.append, raising=False)
    weight = torch.ones(2, requires_grad=True)
    fused = smallops.fuse(lambda x: (x * weight).cosh().sum(), strict=True)  # torch makes `cosh`, through a binding
    for _ in range(4):
        (gradient,) = torch.autograd.grad(fused(X), weight, create_graph=True)  # this rebuilds torch's nodes
    assert_close(gradient, X.sinh())
    assert not entered


def test_a_function_that_follows_the_protocol_runs_once():
    def program(x):
        calls.append(1)
        if overrides.has_torch_function_unary(x):
            return overrides.handle_torch_function(program, (x,), x)
        return x + 1

    calls = []
    fused = smallops.fuse(program, strict=True)
    assert [fused(X).sum() for _ in range(4)] == [4] * len(calls)


@torch.no_grad()
def test_an_encoder_with_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x = torch.randn(2, 4, 8)
    mask = torch.tensor([[False] * 4, [False, False, True, True]])
    program = lambda x, mask: encoder(x, src_key_padding_mask=mask).mean(1)  # noqa: E731
    fused = smallops.fuse(program)
    for _ in range(4):
        assert_close(fused(x, mask), program(x, mask))


MASKS = [
    {},
    {"padding": torch.tensor([[False, True, False], [True] * 3])},
    {"mask": torch.ones(3, 3).triu(1).bool()},
    {"mask": torch.ones(3, 3).triu(1).bool(), "padding": torch.tensor([[False, True, False], [False] * 3])},
    {"mask": torch.rand(4, 3, 3) < 0.3},
]


@pytest.mark.parametrize("masks", [*MASKS, {"mask": -torch.ones(3, 3).triu(1)}])
@pytest.mark.parametrize(("activation", "norms_first"), [("relu", False), ("gelu", True)])
@torch.no_grad()
def test_an_encoder_layer_in_evaluation(masks, activation, norms_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norms_first).eval()
    for parameter in layer.parameters():
        parameter.normal_(0, 0.5)
    fused = check(lambda x: layer(x, masks.get("mask"), masks.get("padding")), x := torch.randn(2, 3, 8), in_torch=None)
    assert "_transformer_encoder_layer_fwd" not in smallops.explain(fused, x).listing()


@pytest.mark.parametrize("masks", MASKS)
@torch.no_grad()
def test_attention_in_evaluation(masks):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    for needs, averages in itertools.product((False, True), repeat=2):

        def program(x, needs=needs, averages=averages):
            return layer(x, x, x, masks.get("padding"), needs, masks.get("mask"), averages)

        fused = smallops.fuse(program, strict=True)
        for index in range(4):
            with replayed() if index > 2 else contextlib.nullcontext():
                found = fused(x)
            assert_close(found, program(x), equal_nan=True)
        assert "_native_multi_head_attention" not in smallops.explain(fused, x).listing()
