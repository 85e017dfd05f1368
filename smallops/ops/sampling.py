"""Random draws. The randomness is torch's, so a seed gives what it gives in torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Generator, Tensor, UnsupportedError
from smallops.kernels import order, rows
from smallops.ops.arithmetic import TRUE_DIVIDE
from smallops.ops.extremes import put_extremes
from smallops.ops.general import op, results
from smallops.ops.iteration import apply, require
from smallops.ops.registry import FLOATS
from smallops.ops.rows import reduce_rows, sample_matrix


def _is_weight(x: Any) -> bool:
    return (x >= 0) & (x < math.inf)


def _is_total(x: Any) -> bool:
    return (x > 0) & (x < 1e38)


def _draw(plan: PlanBuilder, fill: Callable[..., Any], noise: Buffer, generator: Generator | None) -> None:
    plan.begin_effects()
    if generator:
        plan.call_python(lambda tensor, source: fill(tensor, generator=source), noise, generator)
    else:
        plan.call_python(fill, noise)


def _samples(make: TensorMaker) -> list[Sample]:
    return [sample(make(), 1), sample(sample_matrix(make), 1, True), sample(sample_matrix(make), 5, replacement=True)]


@op(samples=_samples, dtypes=FLOATS)
def multinomial(
    plan: PlanBuilder, input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn from each row of weights. Several without replacement are left to torch."""
    if not (input.is_dense and (num_samples == 1 or replacement)):
        raise UnsupportedError("the weights are not contiguous, or several are drawn without replacement")
    count = math.prod(input.shape[:-1])
    out = results(plan, max(input.numel, count * num_samples), input.dtype, generator=torch.Generator())
    weights = input.reshape(count, input.shape[-1])
    noise = plan.result(
        torch.empty(weights.shape, dtype=input.dtype)
        if num_samples == 1
        else torch.empty(out.shape, dtype=torch.float64)
    )

    totals = plan.scratch(input.dtype, (count,))
    require(plan, _is_weight, weights)
    reduce_rows(plan, totals, rows.float_total, weights)
    require(plan, _is_total, totals)

    if num_samples == 1:  # the greatest of weight / exponential noise is a draw from the weights
        _draw(plan, torch.Tensor.exponential_, noise, generator)
        apply(plan, noise, TRUE_DIVIDE.general, weights, noise)
        put_extremes(plan, noise, least=False, indices=out)
    else:
        shares = plan.scratch(input.dtype, weights.shape)
        plan.run(rows.cumulative_shares, shares, weights, *weights.shape)
        _draw(plan, torch.Tensor.uniform_, noise, generator)
        plan.run(order.search_sorted, out, shares, noise, *weights.shape, num_samples, False)
    return out
