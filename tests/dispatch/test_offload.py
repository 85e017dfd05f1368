"""The `cuda` route. Its routing is tested everywhere, with a mock for the GPU."""

import pytest
import torch

import smallops
from smallops.dispatch import offload
from smallops.ops import OPS
from smallops.tuning import crossover
from tests.support import check, routed

pytestmark = pytest.mark.native
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LARGE, SMALL = torch.rand(64, 64), torch.rand(4, 4)


@pytest.fixture
def _opted_in():
    with smallops.thresholds.override(numba=1000, cuda=100_000):
        yield


@pytest.fixture
def moved(monkeypatch, _opted_in):
    """The tensors that were sent to the mock."""
    tensors = []
    monkeypatch.setattr(offload, "available", lambda: True)
    monkeypatch.setattr(offload, "to_gpu", lambda tensor: tensors.append(tensor) or tensor.clone())
    return tensors


def test_it_is_off_until_asked_for(monkeypatch):
    monkeypatch.setattr(offload, "available", lambda: True)
    check(smallops.mm, LARGE, LARGE, route="torch")


@pytest.mark.usefixtures("_opted_in")
def test_without_a_gpu_the_call_stays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(offload, "available", lambda: False)
    check(smallops.mm, LARGE, LARGE, route="torch")
    assert "no GPU" in smallops.explain(smallops.mm, LARGE, LARGE).reason


def test_large_products_are_offloaded(moved):
    assert smallops.explain(smallops.mm, LARGE, LARGE).route == "cuda"
    assert not moved
    check(smallops.addmm, LARGE[0], LARGE, mat2=LARGE, beta=0.5, route="cuda")
    assert len(moved) == 3 * 3
    check(smallops.functional.linear, LARGE, LARGE, None, route="cuda")
    check(smallops.matmul, LARGE[None], LARGE, route="cuda")


@pytest.mark.usefixtures("moved")
def test_a_fused_product_stays_on_the_cpu():
    fused = smallops.fuse(torch.mm, strict=True)
    assert all(fused(LARGE, LARGE).equal(LARGE @ LARGE) for _ in range(3))
    assert [step.route for step in smallops.explain(fused, LARGE, LARGE).steps] == ["torch"]


def test_other_calls_are_not(moved):
    check(smallops.mm, SMALL, SMALL)
    check(smallops.mm, LARGE[:20], LARGE, route="torch")
    check(smallops.mm, LARGE.long(), LARGE.long(), route="torch")
    check(smallops.mm, LARGE.clone().requires_grad_(), LARGE, route="torch")
    check(smallops.mm, LARGE, LARGE, out=LARGE.clone(), route="torch")
    check(smallops.mul, torch.ones(200_000), 2, route="torch")
    assert not moved


@pytest.mark.usefixtures("moved")
def test_running_out_of_memory_falls_back_to_the_cpu(monkeypatch):
    def full(tensor):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(offload, "to_gpu", full)
    with smallops.profile() as profile:
        assert all(smallops.mm(LARGE, LARGE).equal(LARGE @ LARGE) for _ in range(2))
    [(_, route, reason)] = profile.calls
    assert route == "torch"
    assert "the GPU did not take it" in reason


@pytest.mark.usefixtures("moved")
def test_a_wrong_call_gets_torchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        smallops.mm(LARGE, LARGE[1:])


def test_tf32_is_not_applied_to_cpu_tensors(moved):
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert smallops.mm(LARGE, LARGE).equal(LARGE @ LARGE)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert not moved


@needs_gpu
@pytest.mark.usefixtures("_opted_in")
def test_on_a_gpu():
    assert check(smallops.mm, LARGE, LARGE, route="cuda").is_cpu
    assert "cuda" in max(crossover.measure_typical(OPS["mm"], torch.float32, crossover.QUICK, cuda=True).points).seconds


@needs_gpu
@pytest.mark.usefixtures("_opted_in")
def test_cuda_tensors_go_to_torch_with_no_copy_and_no_synchronisation():
    x = LARGE.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with routed("torch"):
            assert smallops.mm(x, x).is_cuda
            assert smallops.mul_(x, 2) is x
    finally:
        torch.cuda.set_sync_debug_mode("default")
