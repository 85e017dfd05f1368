"""The ATen ops of convolution and pooling. Only recordings reach them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.kernels import pooling
from smallops.ops.arithmetic import ADD
from smallops.ops.gemm import put_product
from smallops.ops.iteration import apply, copy, dense, dense_target, fill
from smallops.ops.registry import FLOATS
from smallops.ops.stepwise import op, results

_GATHERING_COST = 8  # laying an element out in a window takes as long as this many multiply-adds, if it is dense


def _each(values: Sequence[int], count: int) -> list[int]:
    """Return a setting for each dimension, where one may stand for all."""
    return list(values) * (count if len(values) == 1 else 1)


def _padded(plan: PlanBuilder, input: Buffer, padding: Sequence[int]) -> Buffer:
    if not any(padding):
        return input
    margins = [0, 0, *padding]
    shape = tuple(size + 2 * extra for size, extra in zip(input.shape, margins, strict=True))
    padded = plan.scratch(input.dtype, shape)
    fill(plan, padded, 0)
    start = sum(extra * stride for extra, stride in zip(margins, padded.strides, strict=True))
    copy(plan, padded.view(input.shape, padded.strides, start), input)
    return padded


def _image(make: TensorMaker, channels: int) -> torch.Tensor:
    side = max(5, math.isqrt(make.size // channels))
    return make(1, channels, side, side + 1)


def _convolution_samples(make: TensorMaker) -> list[Sample]:
    return [
        sample(_image(make, 4), make(8, 4, 3, 3), make(8), [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
        sample(_image(make, 4), make(6, 2, 2, 3), None, [2, 1], [1, 2], [1, 2], False, [0, 0], 2),
        sample(make(2, 3, max(4, make.size // 6)), make(5, 3, 3), make(5), [2], [1], [1], False, [0], 1),
    ]


@op("aten.convolution", samples=_convolution_samples, accuracy=Accuracy.ROUNDING, any_size=True, dtypes=FLOATS)
def convolution(
    plan: PlanBuilder,
    input: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Buffer:
    """A convolution, as the product of the weights with a matrix that has a column for each window."""
    if transposed or input.rank < 3 or weight.rank != input.rank or not input.dtype.is_floating_point:
        raise UnsupportedError("the convolution is transposed, or not of a batch of floats")
    stride, padding, dilation = (_each(each, input.rank - 2) for each in (stride, padding, dilation))
    batch, channels = input.shape[:2]
    filters, _, *window = weight.shape
    axes = zip(input.shape[2:], window, padding, dilation, stride, strict=False)  # torch has yet to check them
    count = math.prod(
        max(size + 2 * pad - gap * (w - 1) - 1, 0) // max(step, 1) + 1 for size, w, pad, gap, step in axes
    )
    gathering = _GATHERING_COST * (1 if input.strides[-1] == 1 else 4) * channels * math.prod(window)
    out = results(plan, batch * count * (weight.numel + gathering), input.dtype)

    source = _padded(plan, input, padding)
    out_sizes = out.shape[2:]
    inner, outer = ([a * b for a, b in zip(each, source.strides[2:], strict=True)] for each in (dilation, stride))
    windows = source.view((batch, channels, *window, *out_sizes), (*source.strides[:2], *inner, *outer))
    terms = weight.numel // filters
    columns = dense(plan, windows).reshape(batch, groups, terms, math.prod(out_sizes))
    with dense_target(plan, out) as target:
        put_product(plan, target, dense(plan, weight).reshape(groups, filters // groups, terms), columns)
        if bias:
            by_filter = target.reshape(batch, filters, math.prod(out_sizes))
            apply(plan, by_filter, ADD.general, by_filter, bias.unsqueeze(1))
    return out


def _axes(input: Buffer, out: Buffer, *settings: Sequence[int]) -> list[tuple[int, ...]]:
    return list(zip(input.shape[-2:], out.shape[-2:], *(_each(each, 2) for each in settings), strict=True))


def _pooling_work(input: Buffer, window: Sequence[int], stride: Sequence[int]) -> int:
    if not input.dtype.is_floating_point:
        raise UnsupportedError("the input is not of floats")
    return input.numel * max(math.prod(_each(window, 2)) // max(math.prod(_each(stride, 2)), 1), 1)


def _pooling_samples(make: TensorMaker) -> list[Sample]:
    return [sample(_image(make, 4), [2, 2]), sample(_image(make, 2)[0], [3, 2], [2], [1, 1], ceil_mode=True)]


@op("aten.max_pool2d_with_indices", samples=_pooling_samples, returns="Any", dtypes=FLOATS)
def max_pool(
    plan: PlanBuilder,
    input: Buffer,
    /,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> object:
    """The greatest element of each window, and its index."""
    out, indices = results(plan, _pooling_work(input, kernel_size, stride or kernel_size), input.dtype)
    axes = _axes(input, out, kernel_size, stride or kernel_size, padding, dilation)
    halves = all(axis[1:] == (axis[0] // 2, 2, 2, 0, 1) for axis in axes)
    with dense_target(plan, out) as values, dense_target(plan, indices) as found:
        kernel = pooling.max_pool_halving if halves else pooling.max_pool
        plan.run(kernel, values, found, dense(plan, input), math.prod(input.shape[:-2]), *axes)
    return out, indices


@op("aten.avg_pool2d", samples=_pooling_samples, accuracy=Accuracy.ROUNDING, dtypes=FLOATS)
def average_pool(
    plan: PlanBuilder,
    input: Buffer,
    /,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
) -> Buffer:
    """The mean of each window."""
    out = results(plan, _pooling_work(input, kernel_size, stride or kernel_size), input.dtype)
    axes = _axes(input, out, kernel_size, stride or kernel_size, padding, [1])
    with dense_target(plan, out) as values:
        planes = math.prod(input.shape[:-2])
        plan.run(pooling.average_pool, values, dense(plan, input), planes, *axes, count_include_pad)
    return out
