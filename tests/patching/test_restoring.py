"""`accelerate` nests, and leaves no trace."""

import ctypes
import functools
import gc

import pytest
import torch
from torch import nn

import smallops
from tests.support import NATIVE, run_python

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))


def family(kind):
    return {kind}.union(*map(family, type.__subclasses__(kind)))


def state():
    gc.collect()
    roots = torch.Tensor, nn.Module, torch.optim.Optimizer, torch.distributions.Distribution
    classes = set().union(*map(family, roots))
    modules = torch, torch.autograd, nn.functional, nn.utils, nn.utils.clip_grad
    attributes = {each: {name: id(value) for name, value in vars(each).items()} for each in (*classes, *modules)}
    return attributes, {each: [_get_slot(each, slot) for slot in range(1, 82)] for each in classes}


def is_on():
    x = torch.ones(3)
    with smallops.profile() as profile:
        assert (2 * x).tolist() == [2, 2, 2]
    return profile.routes == {"numba": 1}


def test_it_nests_and_restores_everything_after_an_exception():
    with smallops.accelerate():  # whatever it imports or loads
        assert is_on() == NATIVE
    before = state()

    def fail():
        with smallops.accelerate():
            with smallops.accelerate():
                assert (state() != before) == NATIVE
            assert is_on() == NATIVE
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert not is_on()
    assert state() == before


def test_the_names_in_torch_and_functional_are_left_alone():
    before = state()[0]
    with smallops.accelerate():
        during = state()[0]
    assert all(during[module] == before[module] for module in (torch, nn.functional))


def test_tensors_do_not_become_sequences():
    with smallops.accelerate():

        class Made(torch.Tensor):
            pass

        items = [torch.tensor(1.0), nn.Parameter(torch.tensor(2.0), False), torch.tensor(3.0).as_subclass(Made)]
        assert torch.tensor(items).tolist() == [1, 2, 3]
    assert torch.tensor(items).tolist() == [1, 2, 3]


def test_a_programs_own_patches_stay(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "tanh", lambda _: "before", raising=False)
    with smallops.accelerate():
        assert torch.ones(1).tanh() == "before"
        torch.Tensor.exp = lambda _: "during"
    try:
        assert (torch.ones(1).tanh(), torch.ones(1).exp()) == ("before", "during")
    finally:
        del torch.Tensor.exp


def test_what_a_program_kept_goes_back_to_torch():
    net = nn.Linear(2, 2)
    with smallops.accelerate():
        optimizer, clip = torch.optim.SGD(net.parameters()), nn.utils.clip_grad_norm_
        torch.optim.lr_scheduler.StepLR(optimizer, 1)  # it keeps `step`
    with smallops.profile() as profile:
        net(torch.ones(2)).sum().backward()
        clip(net.parameters(), 1.0)
        optimizer.step()
    assert not profile.routes


@pytest.mark.native
def test_called_once_it_stays_on_and_imports_no_compiler():
    run_python("""
        import gc, sys, torch, smallops
        smallops.accelerate()
        with smallops.accelerate():
            gc.collect()
        with smallops.profile() as profile:
            torch.ones(3) * 2
        assert profile.routes == {"numba": 2} and "torch._dynamo" not in sys.modules
    """)


@pytest.mark.native
def test_an_optimizer_first_made_under_it_runs_its_hooks_afterwards():
    program = """
        import torch, smallops
        class Own(torch.optim.RMSprop): pass
        with smallops.accelerate():
            optimizers = [kind([torch.ones(1, requires_grad=True)]) for kind in (torch.optim.Adam, Own)]
            for each in optimizers:
                each.register_step_post_hook(lambda *_: print(end="x"))
                each.step()
        for each in optimizers:
            each.step()
    """
    assert run_python(program).stdout == "xxxx"


def test_one_object_nests_in_itself_and_serves_again():
    with (block := smallops.accelerate()):
        with block:
            pass
        assert is_on() == NATIVE
    assert not is_on()
    with block:
        assert is_on() == NATIVE
    assert not is_on()


def test_as_a_decorator():
    decorated = smallops.accelerate()(is_on)
    assert [is_on(), decorated(), is_on()] == [False, NATIVE, False]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.optim.Optimizer, "zero_grad"),
        (torch.optim.SGD, "step"),
        (torch.autograd, "_engine_run_backward"),
        (nn.Module, "train"),
        (nn.utils, "clip_grad_norm_"),
        (nn.utils.clip_grad, "clip_grad_value_"),
        (torch.Tensor, "tanh"),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_patch_in_disguise_stays(owner, name, wrapped, monkeypatch):
    own = functools.wraps(getattr(owner, name))(lambda *_: None)
    own = torch.no_grad()(own) if wrapped else own
    monkeypatch.setattr(owner, name, own)
    with smallops.accelerate():
        assert getattr(torch.optim.SGD if name == "zero_grad" else owner, name) is own
