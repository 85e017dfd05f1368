"""Draws of indices from weights. The randomness is torch's, so a seed gives what it gives in torch."""

from __future__ import annotations

import math
from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError
from smallops.kernels import order, rows
from smallops.ops import stream
from smallops.ops.extremes import put_extremes
from smallops.ops.iteration import apply, require
from smallops.ops.registry import FLOATS
from smallops.ops.rows import reduce_rows, sample_matrix
from smallops.ops.stepwise import op, results


@compiled
def _is_weight(x: Any) -> bool:
    return (x >= 0) & (x < math.inf)


@compiled
def _is_total(x: Any) -> bool:
    return (x > 0) & (x < 1e38)


def put_choices(plan: PlanBuilder, out: Buffer, weights: Buffer, generator: GeneratorArgument | None) -> None:
    """Add the steps that draw an index from each row of weights, as `torch.multinomial` draws one."""
    rate = plan.operand(1, torch.float64)
    noise = stream.Draws(stream.EXPONENTIALS, weights.dtype, weights.shape, generator, rate).either_way(plan)
    apply(plan, noise, _score, weights, noise)
    put_extremes(plan, noise, least=False, indices=out)


@compiled
def _score(weight: Any, noise: Any) -> Any:
    """Return a weight's score. With exponential noise, the index of a row's greatest score is a draw from it."""
    return weight / noise if weight > 0 else weight


def _samples(make: TensorMaker) -> list[Sample]:
    return [sample(make(), 1), sample(sample_matrix(make), 1, True), sample(sample_matrix(make), 5, replacement=True)]


@op(samples=_samples, dtypes=FLOATS, differentiable=False)
def multinomial(
    plan: PlanBuilder,
    input: Buffer,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: GeneratorArgument | None = None,
) -> Buffer:
    """Indices drawn from each row of weights. Several without replacement are left to torch."""
    if not (input.is_dense and (num_samples == 1 or replacement)):
        raise UnsupportedError("the weights are not contiguous, or several are drawn without replacement")
    count = math.prod(input.shape[:-1])
    out = results(plan, max(input.numel, count * num_samples), input.dtype, generator=torch.Generator())
    weights = input.reshape(count, input.shape[-1])

    totals = plan.scratch(input.dtype, (count,))
    require(plan, _is_weight, weights)
    reduce_rows(plan, totals, rows.float_total, weights)
    require(plan, _is_total, totals)

    if num_samples == 1:
        put_choices(plan, out, weights, generator)
    else:
        shares = plan.scratch(input.dtype, weights.shape)
        plan.run(rows.cumulative_shares, shares, weights, *weights.shape)
        noise = stream.Draws(stream.DOUBLES, torch.float64, out.shape, generator).either_way(plan)
        plan.run(order.search_sorted, out, shares, noise, *weights.shape, num_samples, False)
    return out
