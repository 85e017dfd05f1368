"""Under `accelerate`, a `DataLoader` gives the batches that it would without."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import smallops

X = torch.arange(60.0).view(10, 6)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] * 2,)


def batches(make):
    torch.manual_seed(0)
    found = [each for batch in make() for each in batch]
    return found, [(each.stride(), each.requires_grad, each._is_view()) for each in found], torch.rand(1)


def stacks(make):
    """Compare the batches, and return whether any was stacked from rows."""
    expected = batches(make)
    with smallops.accelerate(), pytest.MonkeyPatch.context() as patch:
        calls, stack = [], torch.stack
        patch.setattr(torch, "stack", lambda *args, **kwargs: calls.append(1) or stack(*args, **kwargs))
        assert_close(batches(make), expected)
    return bool(calls)


@pytest.mark.native
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("shape", [(10, 6), (10, 1, 2, 3), (10, 6, 1, 1), (10, 1, 6, 1, 1), (10, 0)])
def test_a_batch_of_tensors_is_gathered(shape, size):
    dataset = TensorDataset(torch.randn(shape), torch.arange(10), X[:, 0] > 9, X.half())
    assert not stacks(lambda: DataLoader(dataset, size, shuffle=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Doubled(X), 4),
        lambda: DataLoader(Subset(TensorDataset(X), [3, 1]), 4),
        lambda: DataLoader(TensorDataset(X), 4, collate_fn=lambda rows: default_collate(rows[::-1])),
        lambda: DataLoader(TensorDataset(X.clone().requires_grad_()), 4),
        lambda: DataLoader(TensorDataset(X.view(10, 2, 3, 1).contiguous(memory_format=torch.channels_last)), 4),
        lambda: DataLoader(TensorDataset(X[0].to(torch.uint16)), 4),
        lambda: DataLoader(TensorDataset(X), batch_sampler=[[-1, 0]]),
        lambda: DataLoader(TensorDataset(X), batch_sampler=[[True, True]]),
    ],
)
def test_any_other_batch_is_torchs(make):
    assert stacks(make)


@pytest.mark.parametrize("kind", [torch.Tensor, tuple])
def test_the_programs_way_to_collate_is_kept(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda rows, **_: torch.zeros(1, len(rows)))
    stacks(lambda: DataLoader(TensorDataset(X), 4))


def test_an_index_out_of_range_is_torchs_error():
    with smallops.accelerate(), pytest.raises(IndexError, match="index 10 is out of bounds for dimension 0"):
        next(iter(DataLoader(TensorDataset(X), batch_sampler=[[0, 10]])))


def test_a_batch_of_indices_may_be_an_iterator():
    assert stacks(lambda: DataLoader(TensorDataset(X), batch_sampler=[iter([3, 1])]))
