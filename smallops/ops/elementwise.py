"""The elementwise family. Given a formula, it supplies promotion, broadcasting, `out=` and `op_`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Op, Sample, TensorMaker, sample
from smallops.dispatch.rehearsal import count_version_bumps, rehearse
from smallops.dispatch.signature import Call
from smallops.dispatch.values import Buffer, Number, NumberArgument, Tensor, UnsupportedError
from smallops.ops.iteration import RowLoop
from smallops.ops.registry import EVERY_DTYPE, OUT, bind, register

Scalar = Callable[..., Any]  # native code that maps elements to an element
Rule = Callable[..., "Map"]

CHEAP = 32768  # the threshold of an op that costs little more than its memory traffic


@dataclass(frozen=True)
class Formula:
    """What an op does to one element: `general`, unless the dtype has a function of its own."""

    general: Scalar
    float32: Scalar | None = None
    integer: Scalar | None = None  # also for bool, unless that has one
    boolean: Scalar | None = None
    integer_domain: Scalar | None = None  # torch raises an error for integers that fail this test

    def for_dtype(self, dtype: torch.dtype) -> Scalar:
        if dtype.is_floating_point:
            return (self.float32 if dtype == torch.float32 else None) or self.general
        return (self.boolean if dtype == torch.bool else None) or self.integer or self.general


class As(NamedTuple):
    """An operand that the formula takes in a dtype of its own, rather than the promoted one."""

    operand: Any
    dtype: torch.dtype


class Map:
    """What a rule returns: a formula, and the operands to which it is applied."""

    def __init__(self, formula: Formula | Scalar, *operands: Any) -> None:
        self.formula = formula if isinstance(formula, Formula) else Formula(formula)
        self.operands = operands


def elementwise(
    *aliases: str,
    name: str = "",
    summary: str = "",
    accuracy: Accuracy = Accuracy.EXACT,
    dtypes: tuple[torch.dtype, ...] = EVERY_DTYPE,
    samples: Callable[[TensorMaker], list[Sample]] | None = None,
    max_work: int = CHEAP,
    max_work_float64: int | None = None,
    out: bool = True,
) -> Callable[[Rule], Rule]:
    """Register a rule as the op of its name, and as the in-place op if torch has one.

    The rule's parameters and docstring become the op's. It is called when planning, with
    descriptions of the arguments, and picks the formula.
    """

    def define(rule: Rule) -> Rule:
        parameters = list(inspect.signature(rule).parameters.values())
        required = sum(parameter.default is parameter.empty for parameter in parameters)

        def lower(plan: PlanBuilder, call: Call) -> Buffer:
            arguments = bind(call)
            written = arguments.pop("out", None)
            return _lower(plan, call, rule, arguments, written)

        for public_name in (name or rule.__name__, *aliases):
            op = Op(
                name=public_name,
                twin=getattr(torch, public_name),
                twin_name=f"torch.{public_name}",
                signature=inspect.Signature(parameters + [OUT] * out, return_annotation="Tensor"),
                summary=summary or rule.__doc__ or "",
                lower=lower,
                accuracy=accuracy,
                samples=samples or (lambda make: [sample(*(make() for _ in range(required)))]),
                max_work={None: max_work, torch.float64: max_work_float64 or max_work},
                dtypes=dtypes,
                sizeless=True,
            )
            register(op)
            if hasattr(torch.Tensor, f"{public_name}_"):
                register(_in_place(op, rule))
        return rule

    return define


def unary(name: str, summary: str, formula: Formula | Scalar, **options: Any) -> None:
    def rule(input: Tensor) -> Map:
        return Map(formula, input)

    elementwise(name=name, summary=summary, **options)(rule)


def binary(name: str, summary: str, formula: Formula | Scalar, **options: Any) -> None:
    """Register an op of two operands, either of which may be a number where torch allows it."""

    def rule(input: Tensor | Number, other: Tensor | Number) -> Map:
        return Map(formula, input, other)

    elementwise(name=name, summary=summary, **{"samples": tensor_or_number, **options})(rule)


def of_two_tensors(name: str, summary: str, formula: Formula | Scalar, **options: Any) -> None:
    def rule(input: Tensor, other: Tensor) -> Map:
        return Map(formula, input, other)

    elementwise(name=name, summary=summary, **options)(rule)


def tensor_or_number(make: TensorMaker) -> list[Sample]:
    return [sample(make(), make()), sample(make(), True if make.dtype == torch.bool else 2)]


def _in_place(op: Op, rule: Rule) -> Op:
    first, *others = inspect.signature(rule).parameters.values()

    def lower(plan: PlanBuilder, call: Call) -> Buffer:
        arguments = bind(call)
        return _lower(plan, call, rule, arguments, arguments[first.name], functional=op.twin)

    return replace(
        op,
        name=f"{op.name}_",
        twin=getattr(torch.Tensor, f"{op.name}_"),
        twin_name=f"Tensor.{op.name}_",
        signature=op.signature.replace(
            parameters=[first.replace(kind=first.POSITIONAL_ONLY, annotation="Tensor"), *others]
        ),
        summary=f"`{op.name}`, in place.",
        lower=lower,
    )


def _lower(
    plan: PlanBuilder,
    call: Call,
    rule: Rule,
    arguments: dict[str, Any],
    written: Any,
    functional: Callable[..., Any] | None = None,
) -> Buffer:
    shape = _broadcast_shape([value for value in arguments.values() if isinstance(value, Buffer)])
    plan.limit_work(math.prod(shape))  # before the rehearsal, which would do that work
    inputs_only = {name: value for name, value in call.kwargs.items() if name != "out"}
    expected = rehearse(functional or call.op.twin, call.args, inputs_only)
    if written is None:
        target, bumps = plan.result(expected), 0
    elif isinstance(written, Buffer) and written.shape == shape:
        target, bumps = written, count_version_bumps(call.op.twin, call.args, call.kwargs, written)
    else:
        raise UnsupportedError("the tensor that is written does not have the result's shape")

    mapped = rule(**arguments)
    dtype = _promoted_dtype(mapped.operands) if expected.dtype == torch.bool else expected.dtype
    plan.limit_work(math.prod(shape), dtype)
    inputs = [_input(plan, operand, dtype) for operand in mapped.operands]
    if not target.numel:
        raise UnsupportedError("there are no elements")
    loop = RowLoop(plan, target, expected.dtype, inputs)
    if mapped.formula.integer_domain and not dtype.is_floating_point:
        loop.check(mapped.formula.integer_domain)
    if written is not None:
        plan.write(target, bumps, elementwise=True)
    loop.map(mapped.formula.for_dtype(dtype))
    return target


def _broadcast_shape(tensors: Sequence[Buffer]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError as error:
        raise UnsupportedError("the shapes do not broadcast") from error


def _promoted_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Return the dtype in which an op that gives bools looks at its operands."""
    promoted = [operand for operand in operands if not isinstance(operand, As)][:2]
    return rehearse(torch.result_type, [promoted[0], promoted[-1]], {})


def _input(plan: PlanBuilder, operand: Any, dtype: torch.dtype) -> tuple[Buffer, torch.dtype]:
    value, wanted = operand if isinstance(operand, As) else (operand, dtype)
    if isinstance(value, NumberArgument) and not value.fits(dtype):
        wanted = dtype  # which `plan.number` refuses: torch checks the range of the promoted dtype
    return (value if isinstance(value, Buffer) else plan.number(value, wanted)), wanted
