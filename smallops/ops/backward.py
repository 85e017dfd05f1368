"""The elementwise ops of the backward pass. Only recordings reach them."""

from __future__ import annotations

from typing import Any

from smallops.compiler.primitives import compiled, like
from smallops.dispatch.op import Accuracy, sample
from smallops.dispatch.values import Buffer, Number
from smallops.kernels.floats import ONE, multiply_add
from smallops.ops.elementwise import Map, elementwise
from smallops.ops.registry import FLOATS


@compiled
def through_tanh(grad: Any, y: Any) -> Any:
    return grad * multiply_add(-y, y, like(y, 1))


@compiled
def _through_sigmoid(grad: Any, y: Any) -> Any:
    return grad * (ONE - y) * y


@compiled
def through_threshold(grad: Any, x: Any, threshold: Any) -> Any:
    return like(grad, 0) if x <= threshold else grad


@elementwise("aten.tanh_backward", accuracy=Accuracy.ROUNDING, dtypes=FLOATS)
def tanh_backward(grad_output: Buffer, output: Buffer) -> Map:
    """The gradient through `tanh`."""
    return Map(through_tanh, grad_output, output)


@elementwise("aten.sigmoid_backward", accuracy=Accuracy.ROUNDING, dtypes=FLOATS)
def sigmoid_backward(grad_output: Buffer, output: Buffer) -> Map:
    """The gradient through `sigmoid`."""
    return Map(_through_sigmoid, grad_output, output)


@elementwise("aten.threshold_backward", samples=lambda make: [sample(make(), make(), 0.5)], dtypes=FLOATS)
def threshold_backward(grad_output: Buffer, input: Buffer, threshold: Number, /) -> Map:
    """The gradient through `relu`."""
    return Map(through_threshold, grad_output, input, threshold)
