"""What holds for every op, driven by its record."""

import inspect
import pickle
import pydoc

import pytest
import torch

import smallops
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning.inputs import Maker, typical_sample
from tests.support import check

every_op = pytest.mark.parametrize("name", OPS)


@every_op
def test_samples_take_the_fast_route_and_match_torch(name):
    op = OPS[name]
    for dtype in op.dtypes:
        for size in (5, 67):
            for args, kwargs in op.samples(Maker(size, dtype)):
                outcome = check(FUNCTIONS[name], *args, **kwargs)
                # In place, torch refuses a result that the tensor cannot hold.
                assert not isinstance(outcome, Exception) or (name.endswith("_") and dtype != op.dtypes[0])


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if "out" in op.signature.parameters])
def test_out(name):
    args, kwargs = typical_sample(OPS[name], 12)
    out = torch.zeros_like(OPS[name].twin(*args, **kwargs))
    assert isinstance(check(FUNCTIONS[name], *args, **kwargs, out=out), torch.Tensor)
    check(FUNCTIONS[name], *args, **kwargs, out=None)
    check(FUNCTIONS[name], *args, **kwargs, out=out.new_empty(0), route="torch")


@every_op
def test_arguments_can_be_named_as_in_torch(name):
    args, kwargs = typical_sample(OPS[name], 5)
    bound = OPS[name].signature.bind(*args, **kwargs)
    kinds = {key: parameter.kind for key, parameter in OPS[name].signature.parameters.items()}
    unnamed = [value for key, value in bound.arguments.items() if kinds[key] is inspect.Parameter.POSITIONAL_ONLY]
    named = dict(list(bound.arguments.items())[len(unnamed) :])
    assert not isinstance(check(FUNCTIONS[name], *unnamed, **named), Exception)


@every_op
def test_large_work_goes_to_torch(name):
    args, kwargs = typical_sample(OPS[name], 2 * max(OPS[name].max_work.values()))
    assert smallops.explain(FUNCTIONS[name], *args, **kwargs).route == "torch"


@every_op
def test_acts_like_a_function(name):
    function = pydoc.locate(f"smallops.{name}")
    assert function is FUNCTIONS[name]
    assert pickle.loads(pickle.dumps(function)) is function
    assert inspect.isroutine(function)
    assert inspect.signature(function) == OPS[name].signature
    assert OPS[name].twin_name in pydoc.render_doc(function)
