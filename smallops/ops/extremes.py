"""The greatest and least elements, and where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, broadcast_shape
from smallops.kernels import arithmetic, order
from smallops.ops.iteration import RowLoop, dense_target
from smallops.ops.registry import NUMERIC
from smallops.ops.rows import Rows, over_dims, over_one_dim, reduce_rows
from smallops.ops.stepwise import op, results

_SHORTEST_NUMPY_ROW = 512  # NumPy spends long on each row


def key_of(dtype: torch.dtype) -> order.Key:
    if dtype.is_floating_point:
        return order.float_key
    return arithmetic.identity if dtype == torch.int64 else order.int32_key


def put_values(plan: PlanBuilder, values: Buffer, matrix: Buffer, indices: Buffer) -> None:
    """Add a step that fetches from each row of a matrix the elements that dense indices name."""
    with dense_target(plan, values) as target:
        plan.run(order.values_at, target, matrix, indices, *matrix.shape, indices.numel // matrix.shape[0])


def put_extremes(
    plan: PlanBuilder, matrix: Buffer, least: bool, values: Buffer | None = None, indices: Buffer | None = None
) -> None:
    """Add the steps that find each row's first greatest or least element. NaN counts as either."""
    with dense_target(plan, indices or plan.scratch(torch.int64, matrix.shape[:1])) as found:
        if plan.route == "numpy" and (find := plan.call.op.numpy):
            plan.call_numpy(lambda rows, out: find(rows, 1, out), matrix, found.reshape(found.numel))
        else:
            key = order.falling(key_of(matrix.dtype), nan_greatest=True) if least else key_of(matrix.dtype)
            reduce_rows(plan, found, order.first_greatest(key), matrix)
        if values:
            put_values(plan, values, matrix, found)


def _matrix_and_results(
    plan: PlanBuilder, input: Buffer, dim: int | Sequence[int] | None, with_indices: bool
) -> tuple[Buffer, Any]:
    view = Rows(input, dim)
    # For the values alone, torch's own loop is vectorised and beats NumPy's.
    numpy = with_indices and view.source.is_dense and view.length >= _SHORTEST_NUMPY_ROW
    returned = results(plan, view.work, input.dtype, numpy=numpy)
    return view.matrix(plan), returned


def _define(name: str, word: str, least: bool) -> None:
    find = np.ndarray.argmin if least else np.ndarray.argmax

    @op(f"a{name}", summary=f"The {word} element, or NaN if there is one.", samples=over_dims)
    def value(plan: PlanBuilder, input: Buffer, dim: int | Sequence[int] = (), keepdim: bool = False) -> Buffer:
        matrix, out = _matrix_and_results(plan, input, dim, with_indices=False)
        put_extremes(plan, matrix, least, values=out)
        return out

    @op(
        f"arg{name}",
        summary=f"The index of the first {word} element, or of the first NaN.",
        samples=over_one_dim,
        dtypes=NUMERIC,
        differentiable=False,
        numpy=find,
    )
    def index(plan: PlanBuilder, input: Buffer, dim: int | None = None, keepdim: bool = False) -> Buffer:
        matrix, out = _matrix_and_results(plan, input, dim, with_indices=True)
        put_extremes(plan, matrix, least, indices=out)
        return out

    @op(
        name,
        summary=f"The {word} element; with `dim`, also its index; with a second tensor, `{name}imum`.",
        samples=lambda make: [*over_one_dim(make), sample(make(), make())],
        returns="Any",
        numpy=find,
    )
    def either(plan: PlanBuilder, input: Buffer, dim: int | Buffer | None = None, keepdim: bool = False) -> Returned:
        if isinstance(dim, Buffer):
            out = results(plan, int(np.prod(broadcast_shape([input, dim]))))
            loop = RowLoop(plan, out, out.dtype, [(input, out.dtype), (dim, out.dtype)])
            loop.map(arithmetic.minimum if least else arithmetic.maximum)
            return out
        matrix, returned = _matrix_and_results(plan, input, dim, with_indices=dim is not None)
        put_extremes(plan, matrix, least, *([returned] if dim is None else returned))
        return returned


_define("max", "greatest", least=False)
_define("min", "least", least=True)
