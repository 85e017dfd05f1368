"""A recording relies on the way to a NumPy array and on what that holds, never on the array itself."""

import functools
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import smallops
from tests.fusion.support import agree, recorded, recordings, replayed, warns_once
from tests.patching import support as patching

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:smallops")]

X = torch.ones(2, dtype=torch.float64)
USES = [
    lambda array: X * torch.from_numpy(array).sum(),
    lambda array: X * torch.tensor(array[:1].copy()).sum(),
    lambda array: X * float(np.sort(array).ravel()[-1]) * array.item(1),
    lambda array: torch.from_numpy(X.numpy()[0] * array),
    lambda array: X * len(array) * array.itemsize * array.strides[0] * array.flags.writeable,
]


def grid():
    return np.arange(1.0, 7.0).reshape(2, 3)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("use", USES)
def test_it_can_still_be_resized(use):
    holder = types.SimpleNamespace(array=grid().copy())
    fused = recorded(lambda: use(holder.array))
    holder.array.resize(3, 1000)
    assert_close(fused(), use(holder.array))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [grid, lambda: grid().T, lambda: grid()[:, ::2]])
def test_an_equal_one_needs_no_new_recording(make, use):
    holder = types.SimpleNamespace(array=make())
    fused = recorded(lambda: use(holder.array))
    old, holder.array = holder.array, make()
    old[:] = 0
    with replayed():
        found = fused()
    assert_close(found, use(holder.array))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (grid, lambda: grid() * [1, 1, 2]),
        (grid, lambda: grid().reshape(3, 2)),
        (grid, lambda: grid().reshape(2, 3, 1)),
        (grid, lambda: grid().view(np.int64)),
        (grid, lambda: read_only(grid())),
        (lambda: grid().T, lambda: (grid() * [1, 1, 2]).T),
        (lambda: grid()[:, :2], lambda: np.pad(grid(), ((0, 0), (0, 1)))[:, :2]),
    ],
)
def test_one_that_differs(first, second, use):
    holder = types.SimpleNamespace(array=first())
    fused = recorded(lambda: use(holder.array))
    holder.array = second()
    assert_close(fused(), use(holder.array))


def test_its_address():
    holder = types.SimpleNamespace(array=(first := grid()))
    fused = smallops.fuse(lambda: holder.array.__array_interface__["data"][0])
    assert {fused() for _ in range(4)} == {first.ctypes.data}
    holder.array = grid()
    assert fused() == holder.array.ctypes.data


@pytest.mark.parametrize("view", [lambda array: array[1], lambda array: torch.from_numpy(array[1])])
def test_a_view_that_is_returned_shares_its_memory(view):
    holder = types.SimpleNamespace(array=grid())
    fused = smallops.fuse(lambda: view(holder.array))
    for _ in range(4):
        fused()
    fused()[0] = -1
    assert holder.array[1, 0] == -1


def test_a_tensor_of_a_view_with_gaps():
    array = grid()
    with warns_once("numpy", "has gaps"):
        agree(lambda: lambda: torch.tensor(array[:, 0]), lambda: [()] * 4, replays=0, strict=False)


@pytest.mark.parametrize("is_in_sight", [True, False])
def test_under_accelerate(is_in_sight):
    def scale(_, __, result, array=None):
        return result * float((agent.array if array is None else array).max())

    agent = patching.Agent()
    agent.array = np.ones(2)
    hook = agent.body.register_forward_hook(scale if is_in_sight else functools.partial(scale, array=agent.array))
    with patching.impatient():
        patching.warm(lambda: agent(patching.X))
        with recordings() as made:
            assert ("Agent.forward" in patching.replayed(lambda: agent(patching.X))) == is_in_sight
        assert not made
        hook.remove()
        agent.array.resize(1000)
