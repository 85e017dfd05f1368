import copy
import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import smallops
from smallops import rl
from tests.support import routed

FIELDS = {"obs": ((2,), torch.float32), "step": np.int64, "done": bool}
replay_buffers = pytest.mark.parametrize("kind", [rl.ReplayBuffer, rl.PrioritizedReplayBuffer])


def add(buffer, steps, **options):
    steps = np.asarray(steps)
    buffer.add(done=steps % 2 == 1, obs=np.stack([steps, -steps], -1) / 2, step=steps, **options)
    return buffer


def batch_of(buffer, size):
    batch = buffer.sample(size)
    return batch[0] if isinstance(batch, tuple) else batch


@replay_buffers
@pytest.mark.parametrize("numpy", [False, True])
def test_a_ring_keeps_the_latest_transitions_whole(kind, numpy):
    buffer = kind(5, FIELDS, numpy=numpy)
    with routed("numba"):
        add(buffer, 0)
        add(buffer, [1, 99, 2], mask=np.array([1, 0, 1]))
        early = batch_of(buffer, 200)
        buffer.add(tensor([1.5, -1.5]), 3, done=True)
        add(buffer, [4, 5, 6])
        late = batch_of(buffer, 200)
    assert (len(buffer), buffer["step"].tolist()) == (5, [5, 6, 2, 3, 4])
    for batch, steps in ((early, {0, 1, 2}), (late, {2, 3, 4, 5, 6})):
        assert set(batch["step"].tolist()) == steps
        assert type(batch["obs"]) is (np.ndarray if numpy else torch.Tensor)
        assert (batch["obs"][:, 1] == -batch["step"] / 2).all()
        assert (batch["done"] == batch["step"] % 2).all()
    buffer.clear()
    assert set(batch_of(add(buffer, 9), 50)["step"].tolist()) == {9}


def test_uniform_sampling_follows_torchs_generator():
    buffer = add(rl.ReplayBuffer(1_000_000, FIELDS), np.arange(1000))
    for seed in range(2):
        with routed("numba"):
            steps = buffer.sample(64, generator=torch.Generator().manual_seed(seed))["step"]
        assert steps.equal(torch.randint(1000, (64,), generator=torch.Generator().manual_seed(seed)))


def test_fields_come_from_spaces_and_examples():
    spaces = pytest.importorskip("gymnasium").spaces
    fields = {"image": spaces.Box(0, 255, (3, 3), np.uint8), "action": spaces.Discrete(3), "x": torch.ones(2).half()}
    buffer = rl.ReplayBuffer(2, fields)
    buffer.add(fields["image"].sample(), fields["action"].sample(), tensor([1.0, 2], requires_grad=True))
    forms = [(each.shape, each.dtype, each.requires_grad) for each in buffer.sample(4).values()]
    assert forms == [((4, 3, 3), torch.uint8, False), ((4,), torch.int64, False), ((4, 2), torch.half, False)]
    with pytest.raises(TypeError, match="goal"):
        rl.ReplayBuffer(2, {"goal": spaces.Dict(a=spaces.Discrete(2))})


def test_a_value_may_be_a_view_of_the_buffer():
    buffer = add(rl.ReplayBuffer(3, FIELDS), [0, 1, 2])
    add(buffer, 3)
    buffer.add(*(buffer[name][:2] for name in FIELDS))
    assert buffer["step"].tolist() == [3, 3, 1]


@replay_buffers
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"done": np.zeros(2, bool)}, r"done must have the shape \(\)"),
        ({"obs": np.zeros(3)}, r"obs must have the shape \(2,\)"),
        ({"step": 0.5}, "step holds a value"),
        ({"step": math.nan}, "step holds a value"),
        ({"done": 2}, "done holds a value"),
        ({"done": "yes"}, "done must be a tensor"),
        ({"extra": 1}, "each of the fields obs, step, done once"),
        ({"mask": np.ones(2)}, "mask must have the shape"),
    ],
)
def test_a_bad_transition_changes_nothing(kind, change, message):
    buffer = add(kind(1, FIELDS), 7)
    before = buffer.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add(**{"obs": np.zeros(2), "step": 1.0, "done": 0} | change)
    assert_close(buffer.state_dict(), before)


@replay_buffers
def test_bad_sizes(kind):
    buffer = kind(2, FIELDS)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    with pytest.raises(ValueError, match="batch of 3"):
        add(buffer, [1, 2, 3])
    with pytest.raises(TypeError, match="3 fields, not 1"):
        buffer.add(np.zeros(2))
    with pytest.raises(ValueError, match="size must be at least 1"):
        add(buffer, 1).sample(0)
    with pytest.raises(ValueError, match="capacity"):
        kind(0, FIELDS)


def test_draws_follow_priorities_and_weights_undo_them():
    torch.manual_seed(0)
    buffer = add(rl.PrioritizedReplayBuffer(6, FIELDS, alpha=0.5), [0, 1, 2, 3])
    buffer.update_priorities(tensor([0, 1, 2, 3, 1]), tensor([1.0, 50, 0, 16, 4]))
    add(buffer, 4)  # it gets the greatest priority so far
    weights = tensor([1, 2, 0, 4, 50**0.5])
    for _ in range(2):
        with routed("numba"):
            batch, indices, importance = buffer.sample(4000, beta=0.7)
        assert batch["step"].equal(indices)
        assert_close(indices.bincount() / 4000, weights / weights.sum(), atol=0.025, rtol=0)
        assert 2 not in indices
        assert_close(importance, weights[indices] ** -0.7)


@pytest.mark.parametrize("capacity", [2, 3, 5, 100_003])
def test_the_tree_does_not_drift_and_never_gives_an_empty_row(capacity):
    buffer = add(rl.PrioritizedReplayBuffer(capacity, FIELDS, alpha=1), [0, 1])
    for priority in (1e17, 0):
        buffer.update_priorities(np.array([0, 1]), np.array([1, priority], float))
    assert buffer._tree[1] == 1
    assert not buffer.sample(1000)[1].any()
    buffer.update_priorities(0, 0.0)
    with pytest.raises(ValueError, match="every priority is zero"):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("indices", "priorities"),
    [
        ([0, 1], [1, -1]),
        ([0, 1], [1, math.nan]),
        ([0, 1], [1, math.inf]),
        ([0, 2], [3, 3]),
        ([0, -1], [3, 3]),
        ([0], [3, 3]),
    ],
)
def test_bad_priorities_change_nothing(indices, priorities):
    buffer = add(rl.PrioritizedReplayBuffer(4, FIELDS), [0, 1])
    buffer.update_priorities(tensor([0, 1]), tensor([2.0, 2]))
    before = buffer.state_dict()
    with pytest.raises(ValueError, match=r"indices|priorities"):
        buffer.update_priorities(tensor(indices), tensor(priorities).float())
    assert_close(buffer.state_dict(), before)


def test_a_rollout_is_ordered_and_its_minibatches_cover_it_once():
    buffer, steps = rl.RolloutBuffer(3, 2, FIELDS), np.arange(6).reshape(3, 2)
    with routed("numba"):
        for step in steps:
            add(buffer, step)
    with pytest.raises(ValueError, match="full"):
        add(buffer, [6, 7])
    assert buffer["step"].tolist() == steps.tolist()
    batches = buffer.minibatches(2, mask=steps != 4, square=steps**2)
    with routed("numba"):
        batches = list(batches)
    assert [len(batch["obs"]) for batch in batches] == [2, 2, 1]
    assert sorted(torch.cat([batch["step"] for batch in batches]).tolist()) == [0, 1, 2, 3, 5]
    assert all(batch["square"].equal(batch["step"] ** 2) for batch in batches)
    assert [len(batch["obs"]) for batch in buffer.minibatches(4, drop_last=True)] == [4]
    with pytest.raises(ValueError, match="square must have the shape"):
        buffer.minibatches(2, square=steps.T)
    buffer.clear()
    with pytest.raises(ValueError, match="obs must have the shape"):
        add(buffer, steps[:1])
    assert buffer["obs"].shape == (0, 2, 2)


def float64(*values):
    return tensor(values, dtype=torch.float64)


ROWS = {"added": tensor(1), "fields.x": tensor([2.0])}
MOMENTS = {"mean": float64(2)[0], "var": float64(0)[0], "count": tensor(1)}
EPISODES = {"running_returns": float64(0)[0], "running_lengths": tensor(0), "episodes": tensor(1)}
X = {"x": torch.float32}

# How to make each object, how to use it, and its state in format 1 after one use. That format must always load.
STATEFUL = {
    "moments": (rl.RunningMeanStd, lambda it: it.update(2.0), MOMENTS),
    "scaler": (
        lambda: rl.RewardScaler(gamma=0.5),
        lambda it: it.scale(2.0, False),
        {**MOMENTS, "returns": float64(2)[0]},
    ),
    "episodes": (
        lambda: rl.EpisodeTracker(window=2),
        lambda it: it.update(2.0, True),
        {**EPISODES, "returns": float64(2, 0), "lengths": tensor([1, 0])},
    ),
    "rollout": (lambda: rl.RolloutBuffer(9, None, X), lambda it: it.add(2.0), ROWS),
    "replay": (lambda: rl.ReplayBuffer(3, X), lambda it: it.add(2.0), ROWS),
    "prioritised": (
        lambda: rl.PrioritizedReplayBuffer(3, X),
        lambda it: it.add(2.0),
        {**ROWS, "weights": float64(1), "greatest_weight": float64(1)[0]},
    ),
}


@pytest.mark.parametrize(("make", "use", "state"), STATEFUL.values(), ids=STATEFUL)
def test_state_is_saved_loaded_and_pickled(make, use, state):
    with torch.inference_mode():
        original, loaded = make(), make()
    use(original)
    saved = original.state_dict()
    assert_close(saved, {"version": 1, **state})
    for _ in range(4):
        use(loaded)
    torch.save(saved, file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [loaded, pickle.loads(pickle.dumps(original)), copy.deepcopy(original)]
    for each in (original, *copies):
        use(each)
        assert_close(each.state_dict(), original.state_dict())
        assert_close(vars(each).get("_tree"), vars(original).get("_tree"))
    assert_close(saved, {"version": 1, **state})


@pytest.mark.parametrize(("make", "use", "state"), STATEFUL.values(), ids=STATEFUL)
def test_a_state_that_does_not_fit_changes_nothing(make, use, state):
    holder, good = make(), {"version": 1, **state}
    before, last = holder.state_dict(), list(state)[-1]
    [counter] = state.keys() & {"count", "episodes", "added"}
    changes = [{"version": 2}, {"other": tensor(1)}, {last: torch.ones(7)}, {last: 1}, {last: state[last].half()}]
    for bad in [{}, {"version": 1}, *(good | change for change in (*changes, {counter: tensor(-1)}))]:
        with pytest.raises(ValueError, match="state"):
            holder.load_state_dict(bad)
        assert_close(holder.state_dict(), before)


def test_replaced_state_goes_to_torch():
    statistics = rl.RunningMeanStd(3)
    statistics.mean = torch.zeros(3)
    with smallops.profile() as profile:
        statistics.update(torch.ones(3))
    assert (profile.routes, statistics.mean.tolist()) == ({"torch": 1}, [1, 1, 1])


@replay_buffers
def test_another_process_gets_a_copy(kind):
    buffer = add(kind(100, FIELDS, numpy=True), [1, 2, 3])
    steps, address = buffer["step"], buffer["step"].ctypes.data
    message = bytes(ForkingPickler.dumps(buffer))  # as a pipe, a queue or a pool would send it
    assert buffer["step"].ctypes.data == address
    buffer.clear()
    received = add(pickle.loads(message), [4])
    assert (received["step"].tolist(), len(buffer), steps.tolist()) == ([1, 2, 3, 4], 0, [1, 2, 3])
    drawn = received.sample(200)
    assert set((drawn if kind is rl.ReplayBuffer else drawn[0])["step"]) == {1, 2, 3, 4}


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_fields(dtype):
    buffer, top = rl.ReplayBuffer(4, {"count": np.int64, "depth": dtype}, numpy=True), np.iinfo(dtype).max
    buffer.add(np.array([1, 2], dtype), np.array([top, 0], dtype), mask=np.array([1, 0]))
    buffer.add(3, 4)
    with pytest.raises(ValueError, match="depth holds a value"):
        buffer.add(5, -1)
    assert {name: buffer[name].tolist() for name in buffer.keys()} == {"count": [1, 3], "depth": [top, 4]}  # noqa: SIM118
    assert set(buffer.sample(50)["depth"].tolist()) == {top, 4}


def test_a_row_that_is_left_out_may_hold_anything():
    buffer = rl.ReplayBuffer(4, {"action": torch.int64})
    buffer.add(tensor([2.0, math.nan]), mask=tensor([1, 0]))
    assert buffer["action"].tolist() == [2]


def test_names_and_capacity():
    buffer = add(rl.ReplayBuffer(4, FIELDS), [1])
    assert ("obs" in buffer, "other" in buffer, list(dict(buffer))) == (True, False, list(FIELDS))
    with pytest.raises(AttributeError):
        buffer.capacity = 8


@pytest.mark.parametrize("indices", [np.array([100], np.uint8), np.array([100], np.uint32), []])
def test_indices_of_any_integer_dtype(indices):
    buffer = add(rl.PrioritizedReplayBuffer(300, FIELDS), range(300))
    buffer.update_priorities(indices, [0.0] * len(indices))
    assert buffer.state_dict()["weights"].tolist() == [float(row not in indices) for row in range(300)]


@pytest.mark.native
def test_only_tensors_and_arrays_are_checked_for_overlap():
    """The entry notes no extent for a number, so the route would depend on what the stack held before."""
    fields, added = [torch.zeros(4), torch.zeros(4), torch.zeros(4, dtype=torch.bool)], tensor(0)
    plan = smallops.explain(rl.rings.append_, fields, added, [tensor(1.0), 2.0, np.True_], None, True).plan.layout
    assert len({plan.separations[index].second for index in range(plan.separation_count)}) == 1


@pytest.mark.parametrize(
    "make", [rl.ReplayBuffer, rl.PrioritizedReplayBuffer, lambda rows, fields: rl.RolloutBuffer(rows, 3, fields)]
)
def test_a_pickle_holds_only_the_rows_that_are_filled(make):
    buffer = add(make(10**6, FIELDS), [1, 2, 3])
    loaded = pickle.loads(pickled := pickle.dumps(buffer))
    assert len(pickled) < 5000
    assert_close(*(vars(add(each, [4, 5, 6]))["_fields"] for each in (loaded, buffer)))
    assert_close(*(getattr(each, "_tree", None) for each in (loaded, buffer)))
    assert vars(loaded).keys() == vars(buffer).keys()
    assert len(add(copy.copy(buffer), [7, 8, 9])) == len(buffer) > len(loaded)
