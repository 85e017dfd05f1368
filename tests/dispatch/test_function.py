import copy

import pytest
import torch

import smallops
from tests.support import FAST, routed, run_python


def test_an_op_does_not_bind_as_a_method():
    class Layer:
        activation = smallops.tanh

    with routed("numba"):
        assert Layer().activation(torch.zeros(1)) == 0
        assert copy.deepcopy(Layer.activation).__call__(torch.zeros(1)) == 0


@pytest.mark.parametrize("called_before", [False, True])
def test_torch_compile_with_fullgraph(called_before):
    run_python(f"""
        import torch, smallops
        from smallops import tanh
        def function(xp, tanh, x):
            y = xp.add(tanh(x), x, alpha=2)
            return (smallops.mul_ if xp is smallops else torch.Tensor.mul_)(y, 3)
        x = torch.rand(5)
        if {called_before}:
            function(smallops, tanh, x)
        compiled = torch.compile(lambda x: function(smallops, tanh, x), fullgraph=True, backend="aot_eager")
        for _ in range(2):
            torch.testing.assert_close(compiled(x), function(torch, torch.tanh, x))
    """)


def test_torch_compile_does_not_trace_the_planner():
    run_python(f"""
        import torch, smallops
        from torch._dynamo.utils import counters
        @torch.compiler.disable(recursive=False)
        def eager(x):
            return smallops.mul(x, x.t())
        x = torch.rand(3, 3)
        smallops.mul(x, 2)
        with smallops.profile() as profile:
            assert torch.compile(lambda x: eager(x), backend="eager")(x).equal(x * x.t())
        assert profile.routes == {{{FAST!r}: 1}} or {FAST!r} == "torch"
        assert counters["stats"]["unique_graphs"] <= ({FAST!r} == "torch"), counters
    """)
