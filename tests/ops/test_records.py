"""What holds for every op, driven by its record."""

import dataclasses
import inspect
import operator
import pickle
import pydoc

import pytest
import torch
from torch.utils._pytree import tree_map

import smallops
from smallops.compiler.dependencies import Dependencies
from smallops.dispatch import thresholds
from smallops.dispatch.function import OpFunction
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.ops.routine import Routine
from smallops.tuning.inputs import Maker, typical_sample
from tests.support import check

every_op = pytest.mark.parametrize("name", OPS)


@every_op
def test_samples_take_the_fast_route_and_match_torch(name):
    op = OPS[name]
    for dtype in op.dtypes:
        for size in (5, 67):
            for index, (args, kwargs) in enumerate(op.samples(Maker(size, dtype))):
                typical = index == 0 and dtype == op.dtypes[0]
                # In place, a result may be of a shape or a dtype that the tensor cannot hold.
                outcome = check(
                    FUNCTIONS[name], *args, **kwargs, route=None if op.functional and not typical else "numba"
                )
                assert not isinstance(outcome, Exception) or (op.functional and not typical)


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if "out" in op.signature.parameters])
def test_out(name):
    accepted = 0
    for args, kwargs in OPS[name].samples(Maker(12, OPS[name].dtypes[0])):
        result = OPS[name].reference(*args, **kwargs)
        exact = result if isinstance(result, torch.Tensor) else tuple(result)
        out = tree_map(strided_like, exact)
        warns = name == "matmul" and (args[0].dim(), args[1].dim()) == (1, 2)  # that it has resized `out`
        route = "torch" if warns else "numba"
        accepted += not isinstance(check(FUNCTIONS[name], *args, **kwargs, out=exact, route=route), Exception)
        check(FUNCTIONS[name], *args, **kwargs, out=out, route=None if name == "matmul" else "numba")  # it restrides
        check(FUNCTIONS[name], *args, **kwargs, out=None)
        check(FUNCTIONS[name], *args, **kwargs, out=tree_map(lambda tensor: tensor.new_empty(0), out), route="torch")
    assert accepted


def strided_like(tensor):
    return tensor.new_zeros((*tensor.shape, 2))[..., 1]


# torch names the arguments of these by which overload is meant.
@pytest.mark.parametrize(
    "name", sorted(OPS.keys() - {"to", "zeros", "ones", "empty", "arange", "rand", "randn", "randint"})
)
def test_arguments_can_be_named_as_in_torch(name):
    args, kwargs = typical_sample(OPS[name], 5)
    bound = OPS[name].signature.bind(*args, **kwargs)
    kinds = {key: parameter.kind for key, parameter in OPS[name].signature.parameters.items()}
    unnamed = [value for key, value in bound.arguments.items() if kinds[key] is inspect.Parameter.POSITIONAL_ONLY]
    named = dict(list(bound.arguments.items())[len(unnamed) :])
    assert not isinstance(check(FUNCTIONS[name], *unnamed, **named), Exception)


@pytest.mark.parametrize("name", sorted(OPS.keys() - {"item", "normal_"}))  # their samples stay small
def test_large_work_goes_to_torch(name):
    args, kwargs = typical_sample(OPS[name], 2 * thresholds.ceiling(OPS[name]))
    assert smallops.explain(FUNCTIONS[name], *args, **kwargs).route == "torch"


@pytest.mark.parametrize("name", [name for name in OPS if not name.startswith("aten.")])
def test_acts_like_a_function(name):
    function = FUNCTIONS[name]
    assert pydoc.locate(f"smallops.{name}") is function or isinstance(OPS[name], Routine)  # some are behind a class
    assert pickle.loads(pickle.dumps(function)) is function
    assert inspect.isroutine(function)
    assert inspect.signature(function) == OPS[name].signature
    text = " ".join(pydoc.render_doc(function).split())
    assert OPS[name].summary
    assert " ".join(OPS[name].summary.split()) in text
    assert isinstance(OPS[name], Routine) or f"those of `{OPS[name].reference_name}`" in text


def test_the_aten_overloads_of_the_records_exist():
    names = [name for op in OPS.values() for name in op.aten]
    assert all(callable(operator.attrgetter(name)(torch.ops.aten)) for name in names)
    assert len(names) > 20


@pytest.mark.native
@every_op
def test_a_program_that_can_decline_says_so(name):
    """Or `fuse` would drop it when its result is unused, and with it torch's error."""
    function = OpFunction(dataclasses.replace(OPS[name], inlined=True))
    for args, kwargs in OPS[name].samples(Maker(12, OPS[name].dtypes[0])):
        if (plan := smallops.explain(function, *args, **kwargs).plan) and plan.program:
            with_status = (step.kernel for step in plan.program.steps if step.kernel.__annotations__["return"])
            parts = Dependencies(*with_status).items
            declines = any("DECLINED" in each.__code__.co_names for each in parts if inspect.isfunction(each))
            assert plan.program.may_decline == declines
