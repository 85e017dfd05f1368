"""Conversions between tensors, NumPy arrays and lists within a fused function."""

import types

import numpy as np
import pytest
import torch

import smallops
from tests.fusion.support import agree, randoms, recorded, replayed, warns_once


def arrays(*shape, dtype=np.float32):
    return lambda: [[(np.random.randn(*shape) * 2).astype(dtype)] for _ in range(6)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8])
@pytest.mark.parametrize(
    "convert",
    [
        *(torch.from_numpy, torch.as_tensor, torch.tensor, torch.asarray),
        lambda a: torch.as_tensor(a, dtype=torch.float32, device="cpu"),
        lambda a: torch.tensor(a, dtype=torch.float64),
        lambda a: torch.FloatTensor(a.astype(np.float32)),
        lambda a: torch.Tensor(a),
        lambda a: torch.from_numpy(a.reshape(1, -1)),
        lambda a: torch.from_numpy(a[None, 1:].T),
        lambda a: torch.tensor(np.array([a, a * 2])),
        lambda a: torch.as_tensor((a - a.mean()) / (a.std() + 1)),
        lambda a: torch.tensor(a.tolist()),
    ],
)
def test_an_array_argument(convert, dtype):
    agree(lambda: lambda a: convert(a) * 2, arrays(3, 2, dtype=dtype))


@pytest.mark.parametrize(
    "read",
    [
        *(lambda y: y.numpy(), lambda y: y.detach().cpu().numpy(), lambda y: y[1].numpy(), lambda y: y.T.numpy()),
        *(lambda y: y.tolist(), lambda y: y[0].tolist()[1] + 1, lambda y: y.argmax(1).tolist()),
        *(lambda y: y.numpy()[0], lambda y: y.numpy().flatten(), lambda y: np.clip(y.numpy(), -1, 1) * 2),
        *(lambda y: y.numpy().argmax(), lambda y: int(np.argmax(y.numpy())), lambda y: float(y.numpy()[0, 0])),
    ],
)
def test_on_the_way_out(read):
    agree(lambda: lambda x: read(x * 2), randoms((2, 3)))


def test_a_returned_array_is_never_overwritten():
    fused = recorded(lambda x: (x + 1).numpy(), torch.ones(2))
    assert [each.tolist() for each in [fused(torch.full((2,), float(n))) for n in range(3)]] == [[1, 1], [2, 2], [3, 3]]


def test_memory_is_shared_as_in_torch():
    fused = recorded(lambda a, x: (torch.from_numpy(a), torch.tensor(a), x.numpy()), np.ones(2), torch.ones(2))
    shared, copied, array = fused(a := np.ones(2), x := torch.ones(2))
    a.fill(5), x.fill_(7)
    assert (shared.tolist(), copied.tolist(), array.tolist()) == ([5, 5], [1, 1], [7, 7])


def test_a_write_reaches_the_array():
    agree(lambda: lambda a: torch.from_numpy(a).mul_(2).sum(), arrays(3))


@pytest.mark.parametrize(
    "index", [lambda x, i: x[i], lambda x, i: x[:, i], lambda x, i: x[i, i], lambda x, i: x[i[1:]]]
)
@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist])
def test_indices(index, kind):
    agree(lambda: index, lambda: [(torch.randn(5, 5), kind(np.random.permutation(5)[:3] + 0)) for _ in range(12)])


def test_an_index_out_of_range():
    fused = recorded(lambda x, i: x[i], torch.ones(3), np.array([0]))
    with pytest.raises(IndexError):
        fused(torch.ones(3), np.array([3]))


def test_an_array_that_it_finds_is_read_at_each_call():
    def make():
        order, data = np.arange(8), torch.randn(8)
        return lambda start: data[order[start : start + 4]], lambda: np.random.shuffle(order)

    agree(make, lambda: [[start] for start in (0, 4) * 6])


def test_an_array_that_is_rebound():
    def make():
        env = types.SimpleNamespace(obs=np.zeros(3))
        return lambda: torch.as_tensor(env.obs) + 1, lambda: setattr(env, "obs", np.random.randn(3))

    agree(make, lambda: [()] * 6)


@pytest.mark.parametrize("convert", [torch.tensor, torch.as_tensor, torch.FloatTensor, lambda a: torch.tensor([a, a])])
def test_a_list_of_numbers(convert):
    agree(lambda: lambda values: convert(values) + 1, lambda: [[np.random.randn(4).tolist()] for _ in range(6)])


def test_a_list_of_arrays():
    agree(
        lambda: lambda rows: torch.tensor(np.stack(rows)) + 1, lambda: [[list(np.random.randn(4, 2))] for _ in range(6)]
    )


def test_a_loop_over_an_array():
    def program(deltas):
        advantage, advantages = 0.0, []
        for delta in deltas.detach().numpy()[::-1]:
            advantage = 0.9 * advantage + delta[0]
            advantages.append([advantage])
        advantages.reverse()
        return torch.tensor(advantages, dtype=torch.float) * deltas

    agree(lambda: program, randoms((5, 1)))


def test_a_constant_array():
    scale = np.array([1.0, 2.0])
    agree(lambda: lambda x: x * torch.from_numpy(scale) + torch.tensor(np.arange(2) * scale), randoms((2,)))


@pytest.mark.parametrize(
    ("reason", "program"),
    [
        (("numpy", "NumPy array that changes"), lambda a: a.sort()),
        (("numpy", "NumPy array that changes"), lambda a: a.__setitem__(0, 1)),
        (("numpy", "NumPy read what it has written"), lambda a: (torch.from_numpy(a).add_(1), a * 2)[1]),
    ],
)
def test_what_numpy_changes_or_misses_runs_as_written(reason, program):
    with warns_once(*reason):
        agree(lambda: program, arrays(3), replays=0, strict=False)


def test_an_array_and_a_written_tensor_that_share_memory_later():
    fused = smallops.fuse(lambda a, x: (x.add_(1), a * 2)[1])
    for _ in range(3):
        fused(np.ones(2, np.float32), torch.ones(2))
    assert fused((x := torch.ones(2)).numpy(), x).tolist() == [4, 4]


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
def test_a_tensor_of_a_list_of_arrays():
    agree(
        lambda: lambda rows: torch.tensor(rows, dtype=torch.float) + 1,
        lambda: [[list(np.random.randn(4, 2))] for _ in range(5)],
    )


def test_an_array_that_is_changed_and_put_back():
    def program(x):
        shared = torch.from_numpy(array := np.ones(2))
        array[0] = 5
        result, array[0] = x + shared, 1
        return result

    with warns_once("numpy", "changes a NumPy array"):
        agree(lambda: program, randoms((2,)), replays=0, strict=False)


def test_errstate_within_the_function():
    def step(x, scale):
        try:
            with np.errstate(divide="raise"):
                inverse = 1 / scale
        except FloatingPointError:
            inverse = np.zeros(2)
        return x * torch.from_numpy(inverse)

    fused = recorded(step, torch.ones(2), np.ones(2))
    with warns_once("error"):
        assert fused(torch.ones(2), np.zeros(2)).tolist() == [0, 0]


@pytest.mark.filterwarnings("error")
def test_an_error_that_the_function_has_numpy_ignore():
    def step(scale):
        with np.errstate(divide="ignore"):
            return torch.from_numpy(1 / scale)

    fused = recorded(step, np.ones(1))
    with replayed():
        assert fused(np.zeros(1)).isinf()


@pytest.mark.parametrize(
    "use", [lambda mask, x: torch.from_numpy(mask * x), lambda mask, x: torch.from_numpy(mask) * 2]
)
def test_an_array_that_is_written_and_put_back(use):
    def step(x):
        mask[:1][0] = 1
        result = use(mask, x)
        mask[0] = 0
        return result

    mask, fused = np.zeros(2), smallops.fuse(step)
    with warns_once("numpy", "puts it back"):
        assert [fused(np.full(2, 2.0)).tolist() for _ in range(5)] == [[2, 0]] * 5
