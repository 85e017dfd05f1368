import pytest
import torch

import smallops
from smallops.autograd import fused_nodes
from smallops.kernels import loops
from smallops.observer.state import State
from tests.fuzz import fuzzer, gradients, records, sizes, state, surprises, unmodified
from tests.fuzz import loops as fused_loops
from tests.support import run_python
from tools.generate import ROOT

pytestmark = pytest.mark.native


def test_random_programs_agree_with_torch():
    *_, counts = fuzzer.fuzz(range(1000), fuse_one_in=4)
    assert counts["sampled calls", "numba"] > 2 * counts["sampled calls", "torch"]
    assert counts["fused", "numba"] > 200


def test_random_samples_of_every_record_agree_with_torch():
    routes = records.fuzz(range(600))
    assert routes["numba"] > 2 * routes["torch"]


def test_the_canaries_notice_a_kernel_that_writes_too_far(monkeypatch):
    copy = loops.copy

    def overrunning(target, source, planes, rows, columns):
        copy(target, source, planes, rows, columns)
        target[rows[0] * columns[0]] = 0

    monkeypatch.setattr(loops, "copy", overrunning)
    monkeypatch.setattr(fuzzer, "_damage", type(fuzzer._damage)())
    with fuzzer.scratch_between_canaries():
        smallops.sum(torch.ones(3, 3), 0)
    with pytest.raises(AssertionError, match="outside its scratch"):
        fuzzer.compare([], [], "sum")


def test_random_backward_passes_agree_with_torch():
    replays = gradients.fuzz(range(105))
    assert sum(count * programs for count, programs in replays.items()) > 250


def test_random_surprises_to_trained_modules_agree_with_torch():
    counts = surprises.fuzz(range(150))
    assert all(counts[way, True] > 40 for way in ("fuse", "accelerate", "both")), counts


def test_the_surprises_notice_a_node_that_does_not_give_way(monkeypatch):
    monkeypatch.setattr(fused_nodes, "expand", lambda _: None)
    with pytest.raises(AssertionError, match="seed"):
        surprises.fuzz(range(30))


def test_gradients_agree_with_torch_at_ties_zeros_infinities_and_nan():
    """It needs a process of its own, since importing torch's samples freezes the flags of `torch.backends`."""
    program = """
        from tests.fuzz import formulas
        counts, failures = formulas.fuzz(2, [*formulas.OTHERS, *formulas.COMMON])
        assert not failures, failures
        assert len(counts) > 70, counts
    """
    run_python(program, timeout=900, PYTHONPATH=str(ROOT))


def test_random_modules_train_alike_under_accelerate():
    counts = unmodified.fuzz(range(30))
    assert counts["backward", True] > 100
    assert counts["Net.forward", True] > 100


def test_random_programs_of_changing_sizes_agree_with_torch():
    counts = sizes.fuzz(range(150))
    assert min(counts[True, False], counts[True, True]) > 12


def test_random_loops_over_fused_functions_agree_with_torch():
    assert fused_loops.fuzz(range(120))[True] > 10


def test_random_uses_of_python_state_agree_with_python():
    counts = state.fuzz(range(400))
    assert counts["programs replayed"] > 0.7 * counts["programs"]
    assert counts["calls replayed"] > 0.35 * counts["calls"]


def test_the_state_fuzzer_notices_a_missing_guard(monkeypatch):
    monkeypatch.setattr(State, "contents", lambda *_: None)
    with pytest.raises(AssertionError, match="seed"):
        state.fuzz(range(200))
