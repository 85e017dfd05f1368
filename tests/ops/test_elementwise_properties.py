"""Every elementwise op against torch, over dtypes, shapes, strides, special values and modes."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import smallops
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning.inputs import Maker
from tests import strategies
from tests.support import NATIVE, check

# The only reasons for which a small call that torch accepts may miss the fast path.
EXCUSES = ("outside the range", "no elements", "does not fit in 64 bits", "result's shape", "threshold of")


@st.composite
def calls(draw, op):
    shape, dtype = draw(strategies.shapes), draw(st.sampled_from(op.dtypes))
    args, kwargs = draw(st.sampled_from(op.samples(Maker(1, dtype))))

    def tensor(shape, usual_dtype, **options):
        mixed = draw(st.integers(0, 3)) == 0
        return draw(strategies.tensors(shape, draw(strategies.dtypes) if mixed else usual_dtype, **options))

    def vary(name, value):
        takes_number = "Number" in op.signature.parameters[name].annotation
        if takes_number and draw(st.integers(0, 3)) == 0:
            return draw(strategies.numbers)
        return tensor(draw(strategies.broadcastable(shape)), value.dtype) if isinstance(value, torch.Tensor) else value

    args = [vary(name, value) for name, value in zip(op.signature.parameters, args, strict=False)]
    kwargs = {name: vary(name, value) for name, value in kwargs.items()}
    if op.name.endswith("_"):
        args[0] = tensor(shape, dtype, writable=True)
    elif "out" in op.signature.parameters and draw(st.integers(0, 2)) == 0:
        kwargs["out"] = tensor(shape, dtype, writable=True)
    return args, kwargs


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.sizeless])
@given(data=st.data())
def test_matches_torch(name, data):
    args, kwargs = data.draw(calls(OPS[name]))
    mode = data.draw(st.sampled_from([contextlib.nullcontext, torch.no_grad, torch.inference_mode]))
    if mode is not contextlib.nullcontext and torch.is_tensor(args[0]) and args[0].is_floating_point():
        args[0] = torch.nn.Parameter(args[0])
    with mode():
        decision = smallops.explain(FUNCTIONS[name], *args, **kwargs)
        outcome = check(FUNCTIONS[name], *args, **kwargs, route=decision.route)
    if NATIVE and decision.route != "numba" and not isinstance(outcome, Exception):
        assert any(excuse in decision.reason for excuse in EXCUSES), decision.reason
