"""What the survey says of a graph, where a later check would hide a wrong answer from a whole program."""

import pytest
import torch
from torch.nn import functional as F

import smallops
from smallops.autograd import gate
from smallops.native import startup
from smallops.native.abi.libtorch import TensorImpl, VersionCounter
from smallops.native.runtime.autograd import survey
from tests.capture.test_custom_functions import Round
from tests.fusion.support import recorded
from tests.patching.support import impatient, reasons

pytestmark = pytest.mark.native

INDEX, ONE = torch.tensor([2, 0]), torch.ones(())


@pytest.fixture(autouse=True)
def _installed():
    startup.mode()
    gate.install()


def status_of(loss, gradients=(ONE,)):
    return gate._survey((loss,), gradients, (), [])


def test_it_lets_a_leaf_have_a_sparse_gradient():
    loss = F.embedding(INDEX, torch.ones(3, 3, requires_grad=True), sparse=True).sum()
    assert status_of(loss) == 0


def test_it_finds_a_fused_node_stale_if_its_call_wrote_to_what_it_saved():
    weight = torch.ones(3, requires_grad=True)
    loss = recorded(lambda: (weight.exp().mul_(2) * 3).sum())()
    assert status_of(loss) == survey.STALE


def test_it_finds_a_saved_tensor_stale_if_it_has_no_version_counter():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = recorded(lambda x: (weight * x).sum(), x)(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorImpl(x._cdata), "counter", VersionCounter(0))
        status = status_of(loss)
    assert status == survey.STALE


def test_a_saved_tensor_that_has_since_been_detached_is_torchs_error():
    weight = torch.ones(3, requires_grad=True)
    loss = recorded(lambda x: x.sin().sum(), weight * 2)(x := weight * 2)
    x.detach_()
    assert status_of(loss) == survey.STALE
    with pytest.raises(RuntimeError, match="detached in-place"):
        loss.backward()


def test_it_gives_up_comparing_very_many_tensors():
    leaves = [torch.ones((), requires_grad=True) for _ in range(1024)]
    for leaf in leaves:
        leaf.grad = torch.zeros(())
    count = survey.MAX_COMPARISONS // len(leaves)
    assert [status_of(torch.stack(leaves).sum(), (ONE,) * each) for each in (count, count + 1)] == [0, survey.UNUSUAL]


def test_it_lists_an_unknown_class_once():
    x = torch.ones((), requires_grad=True)
    loss, unclassified = torch.special.zeta(2, x) + torch.special.zeta(3, x), []
    gate._native_survey()([], unclassified, (loss,), (ONE,), ())
    assert sum("Zeta" in each.name() for each in unclassified) == 1


def test_torchs_engine_cannot_run_a_function_beside_a_fused_node():
    assert status_of(Round.apply(torch.ones((), requires_grad=True))) == survey.UNKNOWN_NODE


def test_a_pass_with_a_node_that_has_expanded_is_torchs():
    weight = torch.ones(3, requires_grad=True)
    loss = recorded(lambda: weight.sin().sum())()
    assert loss.grad_fn.next_functions
    with impatient(), smallops.profile() as profile:
        loss.backward()
    [reason] = reasons(profile, "backward")
    assert "has expanded" in reason
    assert weight.grad.equal(weight.detach().cos())
