"""Plans beyond a single elementwise step, and the cache that holds them."""

import gc
import inspect
import sys

import numpy as np
import pytest
import torch

import smallops
from smallops.dispatch import cache, planner
from smallops.dispatch import function as function_module
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.function import OpFunction
from smallops.dispatch.op import Accuracy, Op
from smallops.dispatch.program import Held
from smallops.dispatch.signature import Call
from smallops.dispatch.values import Number, UnsupportedError
from smallops.graph.ir import Layout
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.runtime import steps
from smallops.ops.iteration import RowLoop, copy
from tests.support import check, routed

pytestmark = pytest.mark.native


def define(reference, lower):
    signature = inspect.signature(reference)
    return OpFunction(
        Op("test", reference, "", signature, reference, "", lower, Accuracy.EXACT, list, (torch.float32,))
    )


def sum_and_scaled(tensors, *, scale: Number = 1.0, swap=False):
    total = sum(tensors[1:], tensors[0].clone())
    return (total * scale, total) if swap else (total, total * scale)


def lower_sum_and_scaled(plan):
    call = plan.call
    arguments = {"scale": 1.0, "swap": False, **call.op.signature.bind(*call.args, **call.kwargs).arguments}
    total, scaled = map(plan.result, AbstractEvaluation(sum_and_scaled, call.args, call.kwargs).result)
    first, *others = arguments["tensors"]
    dtype = total.dtype
    copy(plan, total, first)
    for other in others:
        RowLoop(plan, total, dtype, [(total, dtype), (other, dtype)]).map(add)
    RowLoop(plan, scaled, dtype, [(total, dtype), (plan.operand(arguments["scale"], dtype), dtype)]).map(multiply)
    return (scaled, total) if arguments["swap"] else (total, scaled)


def add(a, b):
    return a + b


def multiply(a, b):
    return a * b


def test_several_steps_and_results_from_a_list_and_keywords():
    function = define(sum_and_scaled, lower_sum_and_scaled)
    tensors = list(torch.rand(4, 3))
    for count in (1, 4, 2):
        for scale in (2.0, 3.0):
            check(function, tensors[:count], scale=scale)
            check(function, swap=True, tensors=tuple(tensors[:count]), scale=scale)


SPARE = torch.zeros(3)


def copy_after(callback):
    """Return a function that calls Python on a list's first tensor, and then copies that tensor."""

    def lower(plan):
        call = plan.call
        [source] = call.args[0]
        result = plan.result(AbstractEvaluation(torch.clone, [source], {}).result)
        plan.begin_effects()
        plan.call_python(callback, source)
        copy(plan, result, source)
        return result

    return define(lambda tensors: None, lower)


def test_memory_is_found_again_after_a_python_step():
    def move(tensor):
        tensor.data = tensor + 1
        cache.invalidate()  # the running plan must outlive this
        gc.collect()

    function, x = copy_after(move), torch.zeros(3)
    with routed("numba"):
        assert [function([x]).tolist() for _ in range(2)] == [[1, 1, 1], [2, 2, 2]]
    assert smallops.explain(function, [x]).route == "numba"
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "meddle",
    [
        lambda tensors: tensors[0].resize_(1),
        lambda tensors: tensors[0].untyped_storage().resize_(0),
        list.clear,
        lambda tensors: torch.utils.swap_tensors(tensors[0], SPARE),
    ],
)
def test_a_tensor_lost_during_a_python_step_is_an_error(meddle):
    tensors = [torch.zeros(3)]
    with pytest.raises(RuntimeError, match="resized or replaced"):
        copy_after(lambda _: meddle(tensors))(tensors)


def test_an_exception_in_a_python_step_is_raised():
    with pytest.raises(ZeroDivisionError):
        copy_after(lambda _: 1 / 0)([torch.zeros(3)])


def test_a_step_that_cannot_allocate_ends_the_call():
    def lower(plan):
        call = plan.call
        target, source = call.args
        plan.make(steps.new_array, Held(np.empty), Held((1 << 62, np.uint8)))
        plan.write(target, 1)
        copy(plan, target, source)

    function, target = define(lambda target, source: None, lower), torch.zeros(3)
    for _ in range(2):
        with pytest.raises(MemoryError):
            function(target, torch.ones(3))
    assert target.tolist() == [0, 0, 0]
    assert target._version == 0


@pytest.fixture
def planned(monkeypatch):
    """The calls for which plans are made, starting from an empty cache."""
    calls, decode = [], planner.decode
    monkeypatch.setattr(planner, "decode", lambda *args: calls.append(decode(*args)) or calls[-1])
    cache.invalidate()
    return calls


def test_dense_operands_of_any_length_share_a_few_plans(planned):
    with routed("numba"):
        for length in range(1, 2001):
            x = torch.arange(length)
            assert smallops.mul(x, 0.5).equal(x * 0.5)
    assert len(planned) == 3


def test_the_values_of_numbers_are_not_planned_for(planned):
    with routed("numba"):
        assert [smallops.mul(torch.ones(1), n / 2).item() for n in range(99)] == [n / 2 for n in range(99)]
    assert len(planned) == 1


def test_calls_that_torch_must_take_are_not_planned_for(planned):
    with routed("torch"):
        for length in range(1, 9):
            smallops.mul(torch.ones(length, 2, requires_grad=True), torch.ones(2))
            smallops.mul(torch.ones(100_000 + length, 2), torch.ones(2))
    assert not planned


@pytest.mark.parametrize("order", [1, -1])
def test_the_threshold_is_exact_whichever_length_comes_first(order, planned):
    with smallops.thresholds.override("exp", numba=100, dtype=torch.float64):
        for length, route in [(100, "numba"), (101, "torch")][::order]:
            check(smallops.exp, torch.ones(length, dtype=torch.float64), route=route)
            check(smallops.exp, torch.ones(length), route="numba")


def test_a_broadcast_that_is_large_goes_to_torch():
    assert smallops.explain(smallops.mul, torch.ones(30_000, 1), torch.ones(30_000)).route == "torch"


def test_the_cache_is_bounded(monkeypatch, planned):
    monkeypatch.setattr(cache, "MAX_BYTES", 50_000)
    for rows in range(2, 200):
        check(smallops.mul, torch.ones(rows, 2), torch.ones(2))
    assert sum(len(plan) for bucket in cache._buckets for plan in bucket) <= 50_000


def test_an_interrupt_while_planning_is_raised_and_leaves_no_plan(monkeypatch, planned):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(planner, "decode", interrupt)
        with pytest.raises(KeyboardInterrupt):
            smallops.mul(torch.ones(3), 2)
    check(smallops.mul, torch.ones(3), 2)


def test_reference_counts_are_steady():
    x, integers, number = torch.ones(3), torch.ones(3, dtype=torch.int64), 12345.5
    pair = define(sum_and_scaled, lower_sum_and_scaled)

    def calls():
        smallops.mul(x, number), smallops.mul_(x, 1), smallops.mul(x, number, out=x), pair([x, x], scale=number)
        smallops.mul(x.half(), number), smallops.explain(smallops.mul, x, number)
        try:
            smallops.floor_divide(integers, 0)
        except RuntimeError:
            return

    def counts():
        gc.collect()
        return [sys.getrefcount(item) for item in (x, integers, number, smallops.mul)], sys.getallocatedblocks()

    for _ in range(20):
        calls()
    references, blocks = counts()
    for _ in range(2000):
        calls()
    assert counts()[0] == references
    assert counts()[1] < blocks + 200


def test_ever_changing_signatures_stop_being_planned_for(monkeypatch, planned):
    monkeypatch.setattr(function_module, "_PLANS_IN_BUDGET", 5)
    exact, close = OpFunction(smallops.mul.__smallops__.op), OpFunction(smallops.exp.__smallops__.op)
    columns = [torch.ones(rows, 2)[:, :1] for rows in range(2, 40)]
    assert all(exact(x, 2.0).equal(x * 2) for x in columns)
    assert len(planned) == 5
    assert "so many signatures" in smallops.explain(exact, columns[-1], 2.0).reason
    assert smallops.explain(exact, columns[0], 2.0).route == "numba"
    with routed("numba"):  # torch's bits would differ, so history must not decide this op's route
        for x in columns:
            close(x)


@pytest.mark.native
def test_a_default_dtype_that_changes_while_a_call_is_planned(monkeypatch):
    make_plan, x = planner.make_plan, torch.ones(3, 1, 7, dtype=torch.int32)

    def while_another_thread_changes_it(*args):
        monkeypatch.undo()
        torch.set_default_dtype(torch.float64)
        try:
            return make_plan(*args)
        finally:
            torch.set_default_dtype(torch.float32)

    monkeypatch.setattr(planner, "make_plan", while_another_thread_changes_it)
    assert check(smallops.div, x, x[0]).dtype == torch.float32


@pytest.mark.parametrize("result", [torch.ones(4), torch.ones(3, dtype=torch.float64)])
def test_a_result_that_is_unlike_the_recorded_one(result):
    call = Call(smallops.neg.__smallops__.op, (), {}, (), FIRST_ARGUMENT, 0)
    with pytest.raises(UnsupportedError, match="another shape than was recorded"):
        PlanBuilder(call, [Layout.of(torch.ones(3))]).result(result)
