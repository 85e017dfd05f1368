"""Every op that works element by element against torch, over dtypes, shapes, strides, special values and modes."""

import contextlib

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning.inputs import Maker
from tests import strategies
from tests.support import check_any_route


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
    if op.name.endswith("_") or op.signature.bind(*args, **kwargs).arguments.get("inplace"):
        args[0] = tensor(shape, dtype, writable=True)
    elif "out" in op.signature.parameters and draw(st.integers(0, 2)) == 0:
        kwargs["out"] = tensor(shape, dtype, writable=True)
    return args, kwargs


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.polymorphic])
@given(data=st.data())
def test_matches_torch(name, data):
    args, kwargs = data.draw(calls(OPS[name]))
    mode = data.draw(st.sampled_from([contextlib.nullcontext, torch.no_grad, torch.inference_mode]))
    if mode is not contextlib.nullcontext and torch.is_tensor(args[0]) and args[0].is_floating_point():
        args[0] = torch.nn.Parameter(args[0])
    if name.startswith(("remainder", "floor_divide", "div")):
        assume(not quotient_overflows(*args))
    with mode():
        check_any_route(FUNCTIONS[name], *args, **kwargs)


def quotient_overflows(a, b):
    """For those, torch gives NaN in its vectorised loop, and the right value after it."""
    a, b = (torch.as_tensor(x if torch.is_tensor(x) else float(x)).detach().float().abs().flatten() for x in (a, b))
    return (a[a.isfinite(), None] / b[b > 0]).isinf().any()
