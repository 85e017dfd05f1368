"""A recording relies on where it finds a NumPy array and on its contents, never on the array's identity."""

import collections
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import smallops
from tests.fusion.support import agree, assert_follows, assert_refused, recorded, recordings, replayed, warns_once
from tests.patching import support as patching
from tests.support import run_python

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:smallops")]

X = torch.ones(2, dtype=torch.float64)
USES = [
    lambda array: X * torch.from_numpy(array).sum(),
    lambda array: X * torch.tensor(array[:1].copy()).sum(),
    lambda array: X * float(np.sort(array).ravel()[-1]) * array.item(1),
    lambda array: torch.from_numpy(X.numpy()[0] * array),
    lambda array: X * len(array.T) * array.T.strides[-1],
    lambda array: X * len(array) * array.itemsize * array.strides[0] * array.flags.writeable,
]


def grid():
    return np.arange(1.0, 7.0).reshape(2, 3)


OTHER = grid()


def resize(holder, *shape):
    array = vars(holder).pop("array")  # from Python 3.14 on, NumPy takes an attribute for a second reference
    array.resize(shape)
    holder.array = array


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("use", USES)
def test_it_can_still_be_resized(use):
    holder = types.SimpleNamespace(array=grid().copy())
    fused = recorded(lambda: use(holder.array))
    resize(holder, 3, 1000)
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
        (grid, lambda: np.arange(1.0, 10.0).reshape(3, 3)),
        (lambda: np.arange(1.0, 7.0), lambda: np.arange(1.0, 7.0).reshape(6, 1).copy()),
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


@pytest.mark.parametrize(
    "view", [lambda a: a[1], lambda a: torch.from_numpy(a[1]), lambda a: torch.from_numpy(a[1]).numpy()]
)
def test_a_view_that_is_returned_shares_its_memory(view):
    holder = types.SimpleNamespace(array=grid())
    fused = smallops.fuse(lambda: view(holder.array))
    for _ in range(4):
        fused()
    fused()[0] = -1
    assert holder.array[1, 0] == -1


@pytest.mark.parametrize("part", [lambda a, _: a[0], lambda a, row: a[row], lambda a, row: a * row])
def test_a_backward_pass_sees_a_later_write(part):
    def make():
        array, weight, results = grid(), torch.ones(3, dtype=torch.float64, requires_grad=True), []

        def program(row):
            results.append((shared := part(array, row), (torch.from_numpy(shared) * weight).tanh().sum()))

        def gradient():
            shared, loss = results.pop()
            shared /= 2
            return torch.autograd.grad(loss, weight)

        def without_the_array(row):
            results.append((array, (torch.from_numpy(part(array, row)) * weight).tanh().sum()))

        return without_the_array if part(array, 0).base is not None else program, gradient

    agree(make, lambda: [[row % 2] for row in range(8)], replays=0, strict=False)


@pytest.mark.parametrize("read", [lambda array, _: float(array.sum()), lambda array, n: array * n])
def test_one_that_comes_to_share_memory_with_a_written_tensor(read):
    def program(n):
        holder.tensor.add_(1)
        return read(holder.array, n)

    holder = types.SimpleNamespace(array=np.zeros(2, np.float32)[:], tensor=torch.zeros(2))
    fused = smallops.fuse(program)
    for n in range(5):
        fused(n)
    with replayed():
        fused(5)
    holder.array = holder.tensor.zero_().numpy()
    assert np.sum(fused(1)) == 2


@pytest.mark.parametrize("array", [np.ma.ones(2), np.ones(2, np.float16)])
def test_an_unusual_one_beside_a_write(array):
    assert_refused("numpy", "might overlap", lambda tensor=X.clone(): tensor.add_(np.ndarray.item(array, 0)))  # noqa: B008


def test_what_its_bytes_do_not_tell():
    fields, array = np.array([(1, 2)], "f4,f4"), grid()
    assert_follows(lambda: float(fields["f0"][0]), lambda: setattr(fields.dtype, "names", ("f1", "f0")))
    assert_refused("compiled-call", "", lambda: np.may_share_memory(array, OTHER))
    if hasattr(np.dtypes, "StringDType"):
        words = np.array(["long" * 10], np.dtypes.StringDType())
        assert_refused("hidden-state", "whose state", lambda: words[0])


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
@pytest.mark.parametrize(
    "program",
    [
        lambda a: torch.arange(9.0)[a],
        lambda a: torch.arange(9.0)[np.array([])],
        lambda a: torch.tensor(np.broadcast_to(OTHER, (2, 2, 3))),
        lambda a: torch.as_tensor(np.lib.stride_tricks.as_strided(OTHER, (2, 3), (0, 8))) + 1,
        lambda a: torch.tensor([a * 100, a], dtype=torch.uint8),
        lambda a: torch.tensor([a[:0], a[:0]]),
        lambda a: torch.LongTensor([a.astype(np.float32)]),
        lambda a: torch.asarray(scalar := a[0, 0, ...]).data_ptr() == scalar.ctypes.data,
        lambda a: (a.T * OTHER.T.__pos__()).strides + (a * OTHER.T.copy().T).strides,
        lambda a: (a[:, :2] @ np.eye(2) * OTHER[:, :2].T.copy().T).strides,
    ],
)
def test_unusual_conversions(program):
    def outcome(function, array):
        try:
            return repr(function(array))
        except (RuntimeError, TypeError) as error:
            return repr(error)

    fused = smallops.fuse(program)
    for shift in range(4):
        assert outcome(fused, grid() + shift % 2) == outcome(program, grid() + shift % 2)


def test_a_copy_of_a_read_only_array_gives_no_warning():
    run_python("""
        import numpy as np, torch, warnings, smallops
        from tests.fusion.support import recorded
        warnings.simplefilter("error")
        array = np.frombuffer(bytes(16))
        assert recorded(lambda given: torch.tensor(given) + torch.tensor(array[:]), array)(array).tolist() == [0, 0]
    """)


def test_a_tensor_of_a_view_with_gaps():
    array = grid()
    with warns_once("numpy", "has gaps"):
        agree(lambda: lambda: torch.tensor(array[:, 0]), lambda: [()] * 4, replays=0, strict=False)


@pytest.mark.parametrize("is_in_sight", [True, False])
def test_under_accelerate(is_in_sight):
    def scale(_, __, result):
        return result * float((agent.array if is_in_sight else queue[0]).max())

    agent = patching.Agent()
    agent.array = np.ones(2)
    queue = collections.deque([agent.array])
    agent.body.register_forward_hook(scale)
    with patching.impatient():
        patching.warm(lambda: agent(patching.X))
        with recordings() as made:
            assert ("Agent.forward" in patching.replayed(lambda: agent(patching.X))) == is_in_sight
        assert not made
        queue.clear()
        resize(agent, 1000)
