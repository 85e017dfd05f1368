"""While smallops is frozen, nothing is planned, recorded or compiled."""

import contextlib
import types

import numpy as np
import pytest
import torch
from numba.core import event
from torch.testing import assert_close

import smallops
from smallops.compiler import code_cache
from smallops.dispatch import function
from tests.patching.support import Agent, X, heat, replayed
from tests.support import routed, run_python

pytestmark = pytest.mark.native


@contextlib.contextmanager
def frozen():
    """Freeze smallops, and check that it loads no native code and asks no dispatcher for a plan."""
    with pytest.MonkeyPatch.context() as patch, smallops.freeze():
        calls = []
        patch.setattr(code_cache, "load", lambda *args: calls.append(args))
        patch.setattr(function, "uncounted", lambda *args: calls.append(args))
        yield
    assert not calls


def test_a_call_without_a_plan_goes_to_torch():
    x = torch.ones(3, 7)
    smallops.sum(x, 0)
    with frozen():
        with routed("numba"):
            smallops.sum(x, 0)
        with routed("torch"):
            assert smallops.sum(x[:, :5].T, 1).tolist() == [3] * 5
        assert "frozen" in smallops.explain(smallops.sum, x[:, :5].T, 1).reason
    with routed("numba"):
        smallops.sum(x[:, :5].T, 1)


def test_a_fused_function_runs_as_written_when_anything_changes():
    factors = [2]
    fused = smallops.fuse(lambda x: x * factors[0], strict=True)
    heat(lambda: fused(X))
    with frozen():
        with routed("numba"):
            fused(X)
        factors[0] = 3
        assert_close(heat(lambda: (fused(X), fused(X[0])))[-1], (X * 3, X[0] * 3))


def test_under_accelerate_what_was_recorded_is_replayed_and_no_more():
    agent = Agent()
    with smallops.accelerate():
        heat(lambda: agent(X).sum().backward())
        with frozen():
            heat(lambda: (agent.act(X), agent(X[:1]), agent(X).sum().backward()))
            assert replayed(lambda: agent.act(X)) == {"Agent.forward"}
            assert replayed(lambda: agent(X[:1])) == set()
            heat(lambda: agent.act(X).sum().backward())


def test_a_kernel_refuses_new_types():
    total = smallops.kernel(lambda x: x.sum())
    total(X)
    with smallops.freeze():
        assert total(X[:1]) == pytest.approx(X[:1].sum().item())
        with pytest.raises(RuntimeError, match="frozen"):
            total(X.long())


def test_without_a_block_it_stays_on():
    run_python("""
        import torch, smallops
        smallops.accelerate()
        smallops.freeze()
        with smallops.freeze():
            pass
        assert smallops.explain(smallops.mul, torch.ones(2), 2).route == "torch"
    """)


def test_a_vectorized_function_takes_new_layouts_without_compiling_but_no_new_dtype():
    square = smallops.vectorize(lambda x: x * x)
    heat(lambda: square(torch.ones(3)))
    with smallops.freeze(), event.install_recorder("numba:compile") as compiling:
        assert square(torch.full((2, 3), 3.0)).tolist() == [[9] * 3] * 2
        assert square(torch.full((2, 3), 3.0).T[1:]).tolist() == [[9] * 2] * 2
        with pytest.raises(RuntimeError, match=r"<lambda>\(\) has not been called with these types"):
            square(torch.ones(3, dtype=torch.int64))
    assert not compiling.buffer


def test_freezing_neither_draws_nor_fails_for_the_vectorized_functions_that_exist():
    noisy = smallops.vectorize(lambda x: x + np.random.rand())
    module = types.ModuleType("settings")
    module.scale = 2.0
    scaled, square = smallops.vectorize(lambda x: x * module.scale), smallops.vectorize(lambda x: x * x)
    for each in (noisy, scaled, square):
        each(torch.ones(3))
    del module.scale

    def doubled(x):
        with smallops.freeze():
            return 2 * x

    state = torch.get_rng_state()
    assert torch.func.grad(doubled)(torch.tensor(1.0)) == 2
    assert torch.get_rng_state().equal(state)
    module.scale = 3.0
    with smallops.freeze(), pytest.raises(RuntimeError, match="present values of its globals"):
        scaled(torch.ones(3))


def test_backward_passes_that_go_to_torch_meanwhile_do_not_count_against_a_recording():
    run_python("""
        import warnings, torch, smallops
        warnings.simplefilter("error")
        fused, x = smallops.fuse(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh())), torch.ones(8, 3)
        for _ in range(20):
            fused(x)
        with smallops.freeze():
            for _ in range(100):
                fused(x).sum().backward()
        with smallops.profile() as counts:
            fused(x)
        assert counts.routes == {"numba": 1}
    """)
