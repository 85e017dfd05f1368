"""Routines: ops that torch has no function for, and whose reference is therefore written in torch code.

That *definition* gives a routine its parameters, its docstring and its errors, and gets every call that has no plan.
A *rule* adds the steps that compute the same.
"""

import functools
import inspect
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch

from smallops.dispatch import active_recording, diagnostics
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.decisions import Decision
from smallops.dispatch.function import Explainer, OpFunction, op_of
from smallops.dispatch.op import OPS, Accuracy, Op, Sample, TensorMaker, parameters_taking
from smallops.dispatch.program import Returned
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.values import Buffer, NumberArgument, UnsupportedError, ndarray
from smallops.native.abi.probe import TORCH_DTYPES
from smallops.ops.functions import FUNCTIONS
from smallops.ops.registry import FLOATS, Rule, bind, check_kinds

F = TypeVar("F", bound=Callable[..., Any])

# A tensor, a NumPy array or a number. The definition is given a tensor, and the rule `Data`.
Array: TypeAlias = Any
Data: TypeAlias = Buffer | ndarray


class Routine(Op):
    constants = (np.True_, np.False_)  # what indexing an array of flags gives

    @property
    def doc(self) -> str:
        return self.summary


def routine(
    rule: Rule, samples: Callable[[TensorMaker], list[Sample]], accuracy: Accuracy = Accuracy.ROUNDING, **fields: Any
) -> Callable[[F], F]:
    """Make an op of a definition in torch. The rule takes the plan, then all the same arguments by name."""

    def define(definition: F) -> F:
        arrays = parameters_taking(rule, ndarray)

        def lower(plan: PlanBuilder) -> object:
            bound = bind(plan.call)
            bound.apply_defaults()
            bound.arguments.update({name: _as_data(plan, bound.arguments[name]) for name in arrays})
            check_kinds(rule, bound)
            return _with_scalars(plan, rule(plan, **bound.arguments))

        reference = _for_any_kind(definition, rule)
        reference = torch.no_grad()(reference) if fields.get("ignores_grad") else reference

        @functools.wraps(definition)
        def unless_recording(*args: object, **kwargs: object) -> object:
            recorder = active_recording.current()
            return recorder.splice(op, reference, args, kwargs) if recorder else reference(*args, **kwargs)

        op = Routine(
            name=f"{definition.__module__.split('.')[1]}.{definition.__name__}",
            reference=unless_recording,
            reference_name="",
            signature=inspect.signature(definition),
            rule=rule,
            summary=inspect.getdoc(definition) or "",
            lower=lower,
            accuracy=accuracy,
            samples=samples,
            **{"dtypes": FLOATS, "any_size": True, "portable": True, **fields},
        )
        OPS[op.name] = op
        function = FUNCTIONS[op.name] = OpFunction(op)
        function.__module__ = definition.__module__
        return cast(F, function)

    return define


def calls(function: Callable[..., object], listed: Callable[[Any], object], lists: int = 1) -> Callable[[F], F]:
    """Let `explain` see through a wrapper of a routine, which applies `listed` to its first `lists` arguments."""

    def mark(wrapper: F) -> F:
        def explain(args: Args, kwargs: Kwargs) -> Decision:
            bound = inspect.signature(wrapper).bind(*args, **kwargs)
            bound.apply_defaults()
            return diagnostics.explain(function, *map(listed, bound.args[:lists]), *bound.args[lists:])

        vars(wrapper).update(__smallops__=Explainer(explain, op_of(function)))
        return wrapper

    return mark


# For definitions


def as_tensor(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    """Return an `Array` as a tensor. On the CPU, it shares an array's memory wherever torch can."""
    if isinstance(value, torch.Tensor):
        return value
    try:
        array = np.asarray(value)
        has_odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        if has_odd_strides or not (array.flags.behaved and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(array).to(device)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor, a NumPy array or a number, not {reprlib.repr(value)}") from error


def _for_any_kind(definition: Callable[..., Any], rule: Rule) -> Callable[..., object]:
    """Let a definition take arrays and numbers where its rule does. Unless given a tensor, it returns arrays."""
    arrays, lists, optional = (parameters_taking(rule, kind) for kind in (ndarray, Sequence, type(None)))
    if not arrays:
        return definition
    parameters = inspect.signature(definition).parameters
    names: dict[str | int, str] = {name: name for name in arrays}
    names |= {index: name for index, name in enumerate(parameters) if name in arrays}

    @functools.wraps(definition)
    def reference(*args: object, **kwargs: object) -> object:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        tensors = [given[key] for key in given if key in names and isinstance(given[key], torch.Tensor)]
        device = tensors[0].device if tensors else None
        for key, name in names.items():
            if key in given and name in lists:
                given[key] = [as_tensor(f"{name}[{index}]", item) for index, item in enumerate(given[key])]
            elif key in given and not (given[key] is None and name in optional):
                given[key] = as_tensor(name, given[key], device)
        result = definition(*[given[index] for index in range(len(args))], **{name: given[name] for name in kwargs})
        several = isinstance(result, tuple)
        finished = tuple(_finished(each, numpy=not tensors) for each in (result if several else [result]))
        return finished if several else finished[0]

    return reference


def _finished(result: object, numpy: bool) -> object:
    if not isinstance(result, torch.Tensor):
        return result
    if not numpy:
        return result.contiguous()
    array = result.contiguous().numpy(force=True)
    return array if array.ndim else array[()]  # as in NumPy, a scalar, which can be a key or an environment's action


# For rules


def _with_scalars(plan: PlanBuilder, returned: Any) -> Returned:
    if isinstance(returned, tuple):
        return tuple(_with_scalars(plan, each) for each in returned)
    is_scalar = isinstance(returned, ndarray) and not returned.rank
    return plan.call_python(operator.itemgetter(()), returned) if is_scalar else returned


def _as_data(plan: PlanBuilder, value: object) -> object:
    """Return a number as a buffer of the dtype that NumPy would give it."""
    if isinstance(value, list | tuple):
        return [_as_data(plan, item) for item in value]
    if isinstance(value, NumberArgument | np.bool_):
        dtype = TORCH_DTYPES[np.dtype(value.kind if isinstance(value, NumberArgument) else bool)]
        return plan.operand(cast(Any, value), dtype)
    return value


def evaluate(
    plan: PlanBuilder,
    work: int,
    dtype: torch.dtype,
    smaller: Mapping[Buffer, Buffer] | None = None,
    zeros: Sequence[Any] = (),
) -> list[Any]:
    """Check the work against the threshold, and return what the definition gives for dummies.

    The dummies hold 1, or 0 for the arguments in `zeros`. `smaller` is as in `AbstractEvaluation`.
    """
    if work == 0 or any(tensor.numel == 0 for tensor in plan.call.tensors):
        raise UnsupportedError("there are no elements")
    plan.limit_work(work, dtype)
    arguments = bind(plan.call).arguments
    if "generator" in plan.call.op.signature.parameters:
        arguments["generator"] = torch.Generator()
    plan.evaluation = AbstractEvaluation(
        plan.call.op.reference, (), arguments, 1, smaller, [each.slot for each in zeros]
    )
    result = plan.evaluation.result
    return list(result) if isinstance(result, tuple) else [result]


def evaluate_in_miniature(plan: PlanBuilder, worked_on: Sequence[Buffer], zeros: Sequence[object] = ()) -> list[Any]:
    """Like `evaluate`, on lists of tensors with one element each. The rule must compare their shapes itself."""
    if not worked_on:
        raise UnsupportedError("there are no elements")
    smaller = {each: each.corner() for each in plan.call.tensors}
    dtype = worked_on[0].dtype if worked_on[0].dtype.is_floating_point else torch.float32
    return evaluate(plan, sum(each.numel for each in worked_on), dtype, smaller, zeros)


def new_like(plan: PlanBuilder, expected: Any, shape: tuple[int, ...] | None = None) -> Buffer:
    """Add a new tensor or array like one that `evaluate` returned, by default with the same shape."""
    array = isinstance(expected, np.ndarray | np.generic)
    dtype = torch.from_numpy(np.asarray(expected)).dtype if array else expected.dtype
    return plan.new(dtype, tuple(expected.shape) if shape is None else shape, array)


def write(plan: PlanBuilder, *targets: Buffer, beside: Sequence[Buffer] | None = None) -> None:
    """Declare that the steps from here on change some arguments, as the definition did on the dummies."""
    for target in targets:
        if not target.permute(target.memory_order).is_dense:
            raise UnsupportedError("a tensor that is written has gaps between its elements")
        plan.write(target, plan.evaluation.version_bumps(target), beside=beside)


def alike(*buffers: Buffer) -> None:
    """Leave the call to the definition unless some buffers have one shape."""
    if len({buffer.shape for buffer in buffers}) > 1:
        raise UnsupportedError("the shapes differ")
