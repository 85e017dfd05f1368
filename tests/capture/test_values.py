"""Functions that read a tensor's value, and that branch on one."""

import math

import pytest
import torch

import smallops
from smallops.graph.lowering import nodes
from tests.fusion.support import agree, randoms, recorded, recordings, replayed, warns_once


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.sum().item(),
        lambda x: (float(x[0]), int(x[1] * 9), x.argmax().item()),
        lambda x: {"loss": x.square().mean().item() / 2 + 1},
        lambda x: x / (x.abs().max().item() + 1),
        lambda x: x * math.exp(x[0].item()) - min(x[1].item(), 0.5),
        lambda x: round(x.sum().item(), 1),
        lambda x: torch.full((2,), x[0].item()),
    ],
)
def test_a_value_is_read_at_each_call(program):
    agree(lambda: program, randoms((3,)))


def test_arithmetic_that_fails_at_a_later_call():
    fused = recorded(lambda x: 1 / x.sub_(1).item(), torch.tensor(9.0))
    with pytest.raises(ZeroDivisionError):
        fused(x := torch.tensor(1.0))
    assert x == 0


def chooses(x):
    if x.sum() > 0:
        return x + 1
    return x - 1 if x[0].item() > 0 else -x


def halves(x):
    x = x.abs()
    while x.max() > 0.5:
        x = x / 2
    return x


def writes_and_draws_first(x):
    x.add_(torch.randn(3))
    if x[0] > 0:
        x.mul_(torch.rand(3))
    return x.sum()


@pytest.mark.parametrize("program", [chooses, halves, writes_and_draws_first, lambda x: x[0] > 0 and x[1] > 0])
def test_each_path_is_a_recording(program):
    agree(lambda: program, randoms((3,), count=120), replays=20)


def test_leaving_a_path_repeats_no_effect():
    def make():
        weight, log = torch.ones(2, requires_grad=True), []
        optimizer, generator = torch.optim.Adam([weight], 0.1), torch.Generator().manual_seed(0)

        def step(x):
            optimizer.zero_grad()
            (loss := (weight * x + torch.rand(2, generator=generator)).sum()).backward()
            optimizer.step()
            log.append(loss.item())
            if loss > 1:
                log.append("high")

        return step, lambda: (weight, weight._version, weight.grad, log.copy(), generator.get_state())

    agree(make, randoms((2,), count=40), replays=10)


@pytest.mark.native
def test_the_number_of_paths_is_bounded():
    fused = smallops.fuse(lambda x: sum(1 << index for index, each in enumerate(x) if each > 0))
    with warns_once("keeps-changing", "too many different paths"), recordings() as made:
        for x in torch.randn(300, 12):
            assert fused(x) == sum(1 << index for index in range(12) if x[index] > 0)
    assert len(made) < 12


@pytest.mark.native
def test_no_path_is_started_that_has_the_turn_at_which_another_was_left(monkeypatch):
    def counted(*args, original=nodes.torch_call):
        call = original(*args)
        return lambda *given: starts.append(1) or call(*given)

    def program(x):
        y = x.sinh()  # an op without a kernel
        return (1 if y[1] > 0 else 2) if y[0] > 0 else (3 if y[1] > 0 else 4)

    starts, paths = [], torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    monkeypatch.setattr(nodes, "torch_call", counted)
    fused = smallops.fuse(program, strict=True)
    for x in paths.repeat(20, 1):
        fused(x)
    for index, x in enumerate(paths):
        starts.clear()
        with replayed():
            assert fused(x) == index + 1
        assert 1 <= len(starts) <= 3  # at most one of the two plans with the other first branch starts


def moves_rows(x, i):
    row = x[i]
    x.mul_(2)
    x[-i], x[i, 1:] = row + 1, 3
    x[i - 1].add_(row)
    return row


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda index: index])
@pytest.mark.parametrize(
    "pick",
    [
        *(lambda x, i: x[i], lambda x, i: x[1, i], lambda x, i: (x + 1)[None, -i, ..., 2:5].T, moves_rows),
        lambda x, i: x[int(i) // 2 : int(i) // 2 + 4] + x[i, i].item(),
    ],
)
def test_an_index_that_is_a_value(pick, read):
    agree(lambda: lambda x: pick(x, read(x[0].argmax())) * 2, randoms((40, 40)))


@pytest.mark.parametrize(
    "pick", [lambda x, i: x[i], lambda x, i: x[i].data + 1, lambda x, i: x[:, i] + 1, lambda x, i: x[i : i + 2] + 1]
)
def test_an_index_that_it_has_to_rely_on(pick):
    agree(lambda: pick, lambda: [(torch.randn(3, 3), index % 3) for index in range(15)])


def test_an_index_that_goes_out_of_range():
    fused, x = smallops.fuse(lambda x, i: x.add_(1)[i] + 1, strict=True), torch.zeros(5)
    assert [fused(x, index) for index in range(5)] == [2, 3, 4, 5, 6]
    with pytest.raises(IndexError, match="out of bounds for dimension 0"):
        fused(x, 5)
    assert x[0] == 6


def test_a_rare_path_with_an_obstacle_leaves_the_other_fast(capsys):
    fused = recorded(lambda x: print("nan") if x.isnan().any() else x + 1, torch.ones(2))
    with warns_once("compiled-call", "print"):
        for _ in range(3):
            fused(torch.full((2,), math.nan))
    with replayed():
        fused(torch.ones(2))
    assert capsys.readouterr().out == "nan\n" * 3


def test_an_error_that_is_caught_before_any_effect():
    def program(x, index):
        try:
            return x[index]
        except IndexError:
            return -x

    fused = recorded(program, x := torch.ones(1), torch.tensor([0]))
    assert [fused(x, torch.tensor([index])) for index in (0, 1, 0)] == [1, -1, 1]
