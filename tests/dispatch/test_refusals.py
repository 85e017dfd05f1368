"""The guards that every planner shares, and those of portable mode, each on its own."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import smallops
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.decisions import Reason
from smallops.dispatch.description import Description
from smallops.dispatch.function import OpFunction
from smallops.dispatch.signature import Call
from smallops.dispatch.values import Buffer, NumberArgument, UnsupportedError, ndarray
from smallops.native.abi import tags
from smallops.native.abi.plan import FIRST_ARGUMENT, MAX_SLOTS
from smallops.native.runtime import replay
from smallops.ops import OPS
from tests.native.test_refusals import ARGUMENTS
from tests.support import check

VECTOR = Buffer(torch.float32, (3,), (1,), FIRST_ARGUMENT)

STEPS = {
    "too many slots": lambda plan: [plan.new_slot() for _ in range(MAX_SLOTS)],
    "a kernel on halves": lambda plan: plan.run(replay.require_true, Buffer(torch.half, (), (), FIRST_ARGUMENT)),
    "work in halves": lambda plan: plan.limit_work(1, torch.half),
    "scratch of halves": lambda plan: plan.scratch(torch.half, ()),
    "new halves": lambda plan: plan.new(torch.half, ()),
    "six new dimensions": lambda plan: plan.new(torch.float32, (1,) * 6),
    "a result of halves": lambda plan: plan.result(torch.ones(1).half()),
    "a result of six dimensions": lambda plan: plan.result(torch.ones([1] * 6)),
    "a result further into its storage": lambda plan: plan.result(torch.ones(4)[1:]),
    "a result with grad": lambda plan: plan.result(torch.ones(1, requires_grad=True)),
    "a result elsewhere": lambda plan: plan.result(torch.ones(1, device="meta")),
    "a result that borrows memory": lambda plan: plan.result(torch.from_numpy(np.ones(1))),
    "a polymorphic result in another order": lambda plan: plan.result(torch.ones(2, 2).T),
    "a number out of range": lambda plan: plan.operand(NumberArgument(int, tags.FITS_32_BITS, 0), torch.uint8),
    "a write that overlaps itself": lambda plan: plan.write(VECTOR.view((3,), (0,)), 1),
    "a write to a read-only array": lambda plan: plan.write(ndarray(torch.float32, (3,), (1,), 0, read_only=True), 0),
    "an operator that torch lacks": lambda _: AbstractEvaluation(torch.Tensor.__add__, [VECTOR, "text"], {}),
    "a call of which torch warns": lambda _: AbstractEvaluation(torch.var, [VECTOR], {"correction": 3}),
    "a write that resizes": lambda _: AbstractEvaluation(torch.Tensor.resize_, [VECTOR, 2], {}).version_bumps(VECTOR),
}


@pytest.mark.parametrize("name", STEPS)
def test_what_a_plan_cannot_hold(name):
    plan = PlanBuilder(Call(OPS["neg"], (VECTOR,), {}, (VECTOR,), FIRST_ARGUMENT + 1, length=3))
    with pytest.raises(UnsupportedError):
        STEPS[name](plan)


@pytest.mark.native
def test_an_op_in_a_recording_does_not_take_the_numpy_route():
    inlined, x = OpFunction(replace(OPS["argmax"], inlined=True)), torch.arange(40_000.0)
    check(smallops.argmax, x, route="numpy")
    assert "large enough for the numpy route" in smallops.explain(inlined, x).reason
    assert all(inlined(x).equal(x.argmax()) for _ in range(3))


PORTABLE = {
    **{name: (ARGUMENTS[name][0], Reason.UNUSUAL_TENSOR) for name in ("negated", "half", "six dimensions")},
    **{name: ARGUMENTS[name] for name in ("grad", "misaligned", "shrunken")},
    **{name: case for name, case in ARGUMENTS.items() if case[1] is Reason.UNUSUAL_ARRAY},
    "text": (lambda: "text", Reason.UNKNOWN_TYPE),
}


def reason(*args, **kwargs):
    with pytest.raises(UnsupportedError) as raised:
        Description(OPS["rl.normalize_advantages"], args, kwargs)
    return str(raised.value)


@pytest.mark.parametrize("name", PORTABLE)
def test_the_arguments_of_portable_mode(name):
    make, cause = PORTABLE[name]
    assert reason(make()) == cause.text


def test_the_calls_of_portable_mode():
    x = torch.ones(3)
    assert reason(x, x, x, x) == reason(x, advantages=x) == Reason.TOO_MANY_ARGUMENTS.text
    assert "too large" in reason(x, epsilon=2**40)
    with torch.autocast("cpu"):
        assert reason(x) == Reason.WATCHED.text
