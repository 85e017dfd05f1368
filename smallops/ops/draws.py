"""Random tensors. A seed gives what it gives in torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Device, GeneratorArgument, Number, UnsupportedError, broadcast_shape
from smallops.ops import stream
from smallops.ops.arithmetic import ADD
from smallops.ops.conditions import is_fraction, is_nonnegative
from smallops.ops.construction import numel_of
from smallops.ops.iteration import apply, copy, require
from smallops.ops.registry import FLOATS, INTEGERS, Rule
from smallops.ops.stepwise import op, results

_EXACT = stream.MAX_BOUND  # a float32 holds every integer up to this, too

Source = Callable[[PlanBuilder, Buffer, GeneratorArgument | None], Buffer]  # gives draws for a buffer's elements


def _results(plan: PlanBuilder, work: int, dtype: torch.dtype | None = None) -> Buffer:
    """Return `results`, evaluated with a spare generator so that planning draws nothing from the user's."""
    return results(plan, work, dtype, generator=torch.Generator())


def _check_floats(target: Buffer) -> None:
    if not (target.dtype.is_floating_point and target.is_dense and target.numel):
        raise UnsupportedError("the tensor is not contiguous, is not of floats, or has no elements")


def _uniform(plan: PlanBuilder, like: Buffer, generator: GeneratorArgument | None) -> Buffer:
    _check_floats(like)
    return stream.Draws(stream.uniforms_for(like), like.dtype, like.shape, generator).natively(plan)


def _normal(plan: PlanBuilder, like: Buffer, generator: GeneratorArgument | None) -> Buffer:
    _check_floats(like)
    return stream.Draws(stream.normals_for(like), like.dtype, like.shape, generator).either_way(plan)


def _define_factories(name: str, contents: str, source: Source) -> None:
    @op(
        name,
        summary=f"A tensor of {contents}.",
        samples=lambda make: [sample(make.size, dtype=make.dtype), sample((2, 3), generator=torch.Generator())],
        dtypes=FLOATS,
        out=False,
    )
    def of_size(
        plan: PlanBuilder,
        *size: int | Sequence[int],
        generator: GeneratorArgument | None = None,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> Buffer:
        out = _results(plan, numel_of(size))
        copy(plan, out, source(plan, out, generator))
        return out

    @op(
        f"{name}_like",
        summary=f"A tensor of {contents}, like another that is contiguous.",
        samples=lambda make: [sample(make()), sample(make(2, 3), dtype=torch.float64)],
        dtypes=FLOATS,
        differentiable=False,
        out=False,
    )
    def like(
        plan: PlanBuilder,
        input: Buffer,
        *,
        dtype: torch.dtype | None = None,
        layout: torch.layout | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> Buffer:
        out = results(plan, input.numel, reference=torch.empty_like)
        copy(plan, out, source(plan, out, None))
        return out


_define_factories("rand", "uniform draws from 0 to 1", _uniform)
_define_factories("randn", "standard normal draws", _normal)


def _fill(
    plan: PlanBuilder,
    target: Buffer,
    kind: stream.Kind,
    generator: GeneratorArgument | None,
    number: Buffer | None = None,
) -> Buffer:
    call = plan.call
    _check_floats(target)
    plan.limit_work(target.numel, target.dtype)
    evaluation = AbstractEvaluation(call.op.reference, call.args, {**call.kwargs, "generator": torch.Generator()})
    values = stream.Draws(kind, target.dtype, target.shape, generator, number).natively(plan)
    plan.write(target, evaluation.version_bumps(target))
    copy(plan, target, values)
    return target


def _in_place(name: str, *numbers: float) -> Callable[[Rule], Rule]:
    def samples(make: TensorMaker) -> list[Sample]:
        return [sample(make()), *(sample(make(), each) for each in numbers)]

    return op(reference=f"torch.Tensor.{name}", samples=samples, dtypes=FLOATS)


@_in_place("uniform_")
def uniform_(plan: PlanBuilder, input: Buffer, /, *, generator: GeneratorArgument | None = None) -> Buffer:
    """Overwrite with uniform draws from 0 to 1. Other bounds are left to torch."""
    return _fill(plan, input, stream.uniforms_for(input), generator)


@_in_place("normal_")
def normal_(plan: PlanBuilder, input: Buffer, /, *, generator: GeneratorArgument | None = None) -> Buffer:
    """Overwrite with standard normal draws. Other moments are left to torch."""
    return _fill(plan, input, stream.normals_for(input), generator)


@compiled
def _is_rate(x: Any) -> bool:
    return (x > 0) & (x < math.inf)


@_in_place("exponential_", 0.5)
def exponential_(
    plan: PlanBuilder, input: Buffer, /, lambd: Number = 1, *, generator: GeneratorArgument | None = None
) -> Buffer:
    """Overwrite with exponential draws of the rate `lambd`."""
    require(plan, _is_rate, rate := plan.operand(lambd, torch.float64))
    return _fill(plan, input, stream.EXPONENTIALS, generator, rate)


@_in_place("bernoulli_", 0.25)
def bernoulli_(
    plan: PlanBuilder, input: Buffer, /, p: Number = 0.5, *, generator: GeneratorArgument | None = None
) -> Buffer:
    """Overwrite each element with a one with probability `p`, and else a zero. A tensor for `p` is left to torch."""
    require(plan, is_fraction, probability := plan.operand(p, torch.float64))
    return _fill(plan, input, stream.COINS, generator, probability)


@compiled
def _moved(noise: Any, deviation: Any, mean: Any) -> Any:
    return noise * deviation + mean


@op(
    samples=lambda make: [sample(make(), make()), sample(make(2, 3), make(3)), sample(0.5, make())],
    dtypes=FLOATS,
    out=False,
    in_place=False,
)
def normal(
    plan: PlanBuilder, mean: Buffer | Number, std: Buffer, *, generator: GeneratorArgument | None = None
) -> Buffer:
    """Normal draws, given a tensor of deviations. A number for that is left to torch."""
    if (mean := plan.operand(mean, std.dtype)).dtype != std.dtype:
        raise UnsupportedError("the means and the deviations differ in dtype")
    out = _results(plan, math.prod(broadcast_shape([mean, std])), mean.dtype)
    require(plan, is_nonnegative, std)
    apply(plan, out, _moved, _normal(plan, out, generator), std, mean)
    return out


def _randint_samples(make: TensorMaker) -> list[Sample]:
    return [sample(5, (make.size,), dtype=make.dtype), sample(-3, 100, (2, 3))]


@op(samples=_randint_samples, dtypes=(*INTEGERS, *FLOATS), out=False)
def randint(
    plan: PlanBuilder,
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    generator: GeneratorArgument | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Buffer:
    """Integers from `low` up to but not including `high`. Bounds beyond 2 ** 24 are left to torch."""
    if size is None or high is None:
        low, high, size = 0, low, size if high is None else high  # type: ignore[assignment]
    if not (isinstance(high, int) and isinstance(size, Sequence) and -_EXACT <= low < high <= _EXACT):
        raise UnsupportedError("the bounds are not integers in order that a float32 can hold")
    out = _results(plan, math.prod(size))
    bound = plan.operand(high - low, torch.int64)
    values = stream.Draws(stream.INTEGERS, torch.int64, out.shape, generator, bound).natively(plan)
    if low:
        apply(plan, values, ADD.general, values, plan.operand(low, values.dtype))
    copy(plan, out, values)
    return out


@op(samples=lambda make: [sample(make.size, dtype=make.dtype), sample(5)], dtypes=(torch.int64, torch.int32, *FLOATS))
def randperm(
    plan: PlanBuilder,
    n: int,
    *,
    generator: GeneratorArgument | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Buffer:
    """The integers below `n`, in a random order."""
    out = _results(plan, n)
    if n > _EXACT or out.dtype == torch.uint8:
        raise UnsupportedError("there are too many, or the dtype is narrow")
    copy(plan, out, stream.Draws(stream.PERMUTATION, torch.int64, out.shape, generator).natively(plan))
    return out


@compiled
def _is_below(x: Any, limit: Any) -> bool:
    return x < limit


@op(samples=lambda make: [sample(make())], dtypes=FLOATS, out=False, in_place=False)
def bernoulli(plan: PlanBuilder, input: Buffer, *, generator: GeneratorArgument | None = None) -> Buffer:
    """A one with each of the given probabilities, and else a zero."""
    _check_floats(input)
    out = _results(plan, input.numel, input.dtype)
    require(plan, is_fraction, input)
    apply(plan, out, _is_below, _uniform(plan, out, generator), input)
    return out


@compiled
def _dropped(x: Any, noise: Any, share: Any) -> Any:
    return x * (noise / share)


@op("functional.dropout", samples=lambda make: [sample(make()), sample(make(), 0.1, False)], dtypes=FLOATS)
def dropout(plan: PlanBuilder, input: Buffer, p: float = 0.5, training: bool = True, inplace: bool = False) -> Buffer:
    """Zero each element with probability `p`, and scale up the others."""
    _check_floats(input)
    if inplace or not 0 <= p < 1 or input.requires_grad:
        raise UnsupportedError("it is in place, or `p` is not below 1")
    if p == 0 or not training:
        plan.limit_work(input.numel, input.dtype)
        return input
    out = results(plan, input.numel, input.dtype, reference=lambda input, *_, **__: input * torch.empty_like(input))
    noise = stream.Draws(stream.COINS, out.dtype, out.shape, None, plan.operand(1 - p, torch.float64)).either_way(plan)
    apply(plan, out, _dropped, input, noise, plan.operand(1 - p, out.dtype))
    return out
