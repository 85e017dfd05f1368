"""The elementwise family. Given a formula, it supplies promotion, broadcasting, `out=` and `op_`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import NumberUse, Sample, TensorMaker, sample
from smallops.dispatch.program import Pointwise
from smallops.dispatch.values import Buffer, Number, NumberArgument, UnsupportedError, broadcast_shape
from smallops.ops.iteration import RowLoop
from smallops.ops.registry import Rule, register

_GATHERING_COST = 16  # the work per element of copying a strided operand to scratch, which torch need not do

Scalar = Callable[..., object]  # native code that maps elements to an element


@dataclass(frozen=True)
class Formula:
    """The functions that an op applies to each element. `general` serves every dtype that has none of its own."""

    general: Scalar
    float32: Scalar | None = None
    integer: Scalar | None = None  # also for bool, unless that has one
    boolean: Scalar | None = None
    integer_domain: Scalar | None = None  # torch raises an error for integers that fail this test
    float32_domain: Scalar | None = None  # `float32` is right only for elements that pass this test

    def for_dtype(self, dtype: torch.dtype) -> Scalar:
        if dtype.is_floating_point:
            return (self.float32 if dtype == torch.float32 else None) or self.general
        return (self.boolean if dtype == torch.bool else None) or self.integer or self.general


def built_on(build: Callable[..., Scalar], *parts: Formula) -> Formula:
    """Return the formula that `build` makes of others, in each precision."""
    return Formula(build(*(part.general for part in parts)), build(*(part.float32 for part in parts)))


class As(NamedTuple):
    """An operand that the formula takes in a dtype of its own, rather than the promoted one."""

    operand: Any
    dtype: torch.dtype


class Map:
    """A formula and the operands to apply it to. An elementwise rule returns one."""

    def __init__(self, formula: Formula | Scalar, *operands: object) -> None:
        self.formula = formula if isinstance(formula, Formula) else Formula(formula)
        self.operands = operands


def elementwise(*names: str, **options: Any) -> Callable[[Rule], Rule]:
    """Register a rule that picks a formula. The options are those of `registry.register`."""

    def define(rule: Rule) -> Rule:
        required = sum(each.default is each.empty for each in inspect.signature(rule).parameters.values())
        options.setdefault("samples", lambda make: [sample(*(make() for _ in range(required)))])
        options.setdefault("numbers", NumberUse.OPERAND)
        options.setdefault("overwrites", True)
        register(rule, _lower, names=names, polymorphic=True, uses_threads=True, **options)
        return rule

    return define


def unary(name: str, summary: str, formula: Formula | Scalar, **options: object) -> None:
    def rule(input: Buffer) -> Map:
        return Map(formula, input)

    elementwise(name, summary=summary, **options)(rule)


def binary(name: str, summary: str, formula: Formula | Scalar, **options: object) -> None:
    """Register an op of two operands, either of which may be a number where torch allows it."""

    def rule(input: Buffer | Number, other: Buffer | Number) -> Map:
        return Map(formula, input, other)

    elementwise(name, summary=summary, **{"samples": tensor_or_number, **options})(rule)


def of_two_tensors(name: str, summary: str, formula: Formula | Scalar, **options: object) -> None:
    def rule(input: Buffer, other: Buffer) -> Map:
        return Map(formula, input, other)

    elementwise(name, summary=summary, **options)(rule)


def tensor_or_number(make: TensorMaker) -> list[Sample]:
    return [sample(make(), make()), sample(make(), True if make.dtype == torch.bool else 2)]


def _lower(plan: PlanBuilder, rule: Rule, bound: inspect.BoundArguments) -> Buffer:
    call = plan.call
    mapped = rule(*bound.args, **bound.kwargs)
    formula = mapped.formula
    written = bound.arguments["input"] if bound.arguments.get("inplace") else call.written
    shape = broadcast_shape(value for value in bound.arguments.values() if isinstance(value, Buffer))
    plan.limit_work(math.prod(shape))  # before the abstract evaluation, which would do that work
    expected = AbstractEvaluation((call.op.functional or call.op).reference, call.args, call.inputs_by_keyword).result
    if written is None:
        target = plan.result(expected)
    elif type(written) is Buffer and written.shape == shape:
        target = written
        plan.evaluation = plan.evaluate_call()
    else:
        raise UnsupportedError("the tensor that is written does not have the result's shape")

    dtype = _promoted_dtype(mapped.operands) if expected.dtype == torch.bool else expected.dtype
    plan.limit_work(math.prod(shape), dtype)
    inputs = [_input(plan, operand, dtype) for operand in mapped.operands]
    if not target.numel:
        raise UnsupportedError("there are no elements")
    loop = RowLoop(plan, target, expected.dtype, inputs)
    if loop.gathers:
        plan.limit_work(_GATHERING_COST * loop.gathers * target.numel, dtype)
    if formula.integer_domain and not dtype.is_floating_point:
        loop.check(formula.integer_domain)
    if written is not None:
        plan.write(target, plan.evaluation.version_bumps(target), elementwise=True)
    domain = formula.float32_domain if dtype == torch.float32 else None
    if domain:
        loop.map(formula.general, shortcut=(domain, formula.for_dtype(dtype)))
    else:
        loop.map(formula.for_dtype(dtype))
        operands = tuple(each.operand if isinstance(each, As) else each for each in mapped.operands)
        plan.formula = Pointwise(formula.for_dtype(dtype), operands, tuple(wanted for _, wanted in inputs))
    return target


def _promoted_dtype(operands: Sequence[object]) -> torch.dtype:
    """Return the dtype in which an op that gives bools looks at its operands."""
    promoted = [operand for operand in operands if not isinstance(operand, As)][:2]
    return AbstractEvaluation(torch.result_type, [promoted[0], promoted[-1]], {}).result


def _input(plan: PlanBuilder, operand: Any, dtype: torch.dtype) -> tuple[Buffer, torch.dtype]:
    value, wanted = operand if isinstance(operand, As) else (operand, dtype)
    if isinstance(value, NumberArgument) and not value.fits(dtype):
        wanted = dtype  # so that `plan.operand` refuses it, since torch checks the range of the promoted dtype
    return plan.operand(value, wanted), wanted
