"""The native side of `rl.checks`."""

from typing import Any

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.values import Buffer, Number, UnsupportedError
from smallops.kernels import indexing
from smallops.ops.conditions import is_fraction, is_positive
from smallops.ops.iteration import computed, dense, require


def fraction(plan: PlanBuilder, value: Number) -> Buffer:
    number = plan.operand(value, torch.float64)
    require(plan, is_fraction, number)
    return number


def positive(plan: PlanBuilder, value: Buffer | Number, dtype: torch.dtype = torch.float64) -> Buffer:
    number = plan.operand(value, dtype)
    require(plan, is_positive, number)
    return number


def no_nan(plan: PlanBuilder, values: Buffer) -> None:
    require(plan, _is_number, values)


def in_range(plan: PlanBuilder, indices: Buffer, limit: Buffer) -> None:
    require(plan, indexing.in_range, indices, plan.operand(0, torch.int64), limit)


def floats(values: Buffer) -> None:
    if not values.dtype.is_floating_point:
        raise UnsupportedError("the values are not floats")


def state(shape: tuple[int, ...], dtype: torch.dtype, *tensors: Buffer) -> None:
    """Require the form that the kernels expect of an object's tensors, since a program can replace those."""
    if not all(each.shape == shape and each.dtype == dtype and each.is_dense for each in tensors):
        raise UnsupportedError("the state is not in its usual form")


def float_dtype(*buffers: Buffer | None) -> torch.dtype:
    """Return the dtype whose threshold applies."""
    return torch.float64 if any(each and each.dtype == torch.float64 for each in buffers) else torch.float32


def kept(plan: PlanBuilder, mask: Buffer | None, shape: tuple[int, ...]) -> Buffer:
    """Return a mask as dense flags. Without one, all are set."""
    return dense(plan, (mask or plan.operand(True, torch.bool)).expand(shape), torch.bool)


def ended(plan: PlanBuilder, terminated: Buffer, truncated: Buffer | None) -> Buffer:
    return computed(plan, torch.bool, _either, terminated, truncated or terminated)


@compiled
def _is_number(x: Any) -> bool:
    return x == x


@compiled
def _either(a: Any, b: Any) -> bool:
    return (a != 0) | (b != 0)
