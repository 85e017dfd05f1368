"""Optimizer updates of one dense parameter, each in a single pass.

As in torch, coefficients are worked out in float64 and then rounded to the parameter's dtype.
"""

import functools
from collections.abc import Callable
from typing import Any

from smallops.compiler.primitives import add_in_any_order, from_bits, like, to_bits
from smallops.compiler.structs import Pointer
from smallops.kernels.arithmetic import lerp, maximum
from smallops.kernels.floats import fabs, libm_pow, multiply_add, sqrt
from smallops.kernels.rows import BLOCK
from smallops.native.abi.plan import DECLINED, DONE

Elements = Pointer[Any]
Settings = tuple[Pointer[float], ...]


def _gradient(grad: Any, param: Any, decay: Any, maximize: bool, decays: bool) -> Any:
    grad = -grad if maximize else grad
    return multiply_add(param, decay, grad) if decays else grad


def count_step(step: Elements) -> None:
    step[0] += 1


@functools.cache
def adam_kernel(amsgrad: bool, maximize: bool, decays: bool, shrinks: bool) -> Callable[..., None]:
    """Return Adam's update. Weight decay either adds to the gradient (`decays`) or `shrinks` the parameter."""

    def adam(
        params: Elements, grads: Elements, state: tuple[Elements, ...], step: Elements, numbers: Settings, count: int
    ) -> None:
        means, squares, peaks = state
        lr, beta1, beta2, epsilon, decay = numbers[0][0], numbers[1][0], numbers[2][0], numbers[3][0], numbers[4][0]
        x = params[0]
        steps = like(lr, step[0])
        rate = like(x, -lr / (1 - libm_pow(beta1, steps)))
        unbias = like(x, 1 / sqrt(1 - libm_pow(beta2, steps)))
        for at in range(count):
            param = params[at] * like(x, 1 - lr * decay) if shrinks else params[at]
            grad = _gradient(grads[at], param, like(x, decay), maximize, decays)
            mean = lerp(means[at], grad, like(x, 1 - beta1))
            square = multiply_add(like(x, 1 - beta2) * grad, grad, squares[at] * like(x, beta2))
            means[at] = mean
            squares[at] = square
            if amsgrad:
                square = peaks[at] = maximum(peaks[at], square)
            params[at] = param + rate * mean / multiply_add(sqrt(square), unbias, like(x, epsilon))

    return adam


@functools.cache
def sgd_kernel(has_momentum: bool, nesterov: bool, maximize: bool, decays: bool) -> Callable[..., None]:
    def sgd(params: Elements, grads: Elements, velocities: Elements, numbers: Settings, count: int) -> None:
        x = params[0]
        rate = like(x, -numbers[0][0])
        momentum = like(x, numbers[1][0])
        undamped = like(x, 1 - numbers[2][0])
        decay = like(x, numbers[3][0])
        for at in range(count):
            param = params[at]
            grad = _gradient(grads[at], param, decay, maximize, decays)
            if has_momentum:
                velocity = velocities[at] = multiply_add(grad, undamped, velocities[at] * momentum)
                grad = multiply_add(velocity, momentum, grad) if nesterov else velocity
            params[at] = multiply_add(grad, rate, param)

    return sgd


@functools.cache
def rmsprop_kernel(centered: bool, has_momentum: bool, maximize: bool, decays: bool) -> Callable[..., None]:
    def rmsprop(params: Elements, grads: Elements, state: tuple[Elements, ...], numbers: Settings, count: int) -> None:
        squares, means, velocities = state
        x = params[0]
        rate = like(x, -numbers[0][0])
        alpha = like(x, numbers[1][0])
        fresh = like(x, 1 - numbers[1][0])
        epsilon = like(x, numbers[2][0])
        momentum = like(x, numbers[3][0])
        decay = like(x, numbers[4][0])
        for at in range(count):
            param = params[at]
            grad = _gradient(grads[at], param, decay, maximize, decays)
            square = squares[at] = multiply_add(fresh * grad, grad, squares[at] * alpha)
            if centered:
                mean = means[at] = lerp(means[at], grad, fresh)
                square = multiply_add(-mean, mean, square)
            scale = sqrt(square) + epsilon
            if has_momentum:
                velocity = velocities[at] = velocities[at] * momentum + grad / scale
                params[at] = multiply_add(velocity, rate, param)
            else:
                params[at] = param + rate * grad / scale

    return rmsprop


@functools.cache
def norm_kernel(order: float) -> Callable[..., None]:
    """Return a loop that adds a gradient to a running norm of order 1, 2 (squared) or infinity."""
    squared = order == 2
    summed = order <= 2

    def add_to_norm(total: Pointer[float], grads: Elements, count: int) -> None:
        if summed:
            for start in range(0, count, BLOCK):
                block = grads + start
                part = like(grads[0], 0)
                for at in range(min(count - start, BLOCK)):
                    part = add_in_any_order(part, block[at] * block[at] if squared else fabs(block[at]))
                total[0] += part
        else:
            bits = to_bits(fabs(grads[0]))  # magnitudes compare as integers, with NaN the greatest
            for at in range(count):
                bits = max(bits, to_bits(fabs(grads[at])))
            greatest = from_bits(grads[0], bits)
            if not greatest <= total[0] and total[0] == total[0]:
                total[0] = greatest

    return add_to_norm


def clip_factor(
    norm: Elements, factor: Elements, total: Pointer[float], squared: int, max_norm: Elements, limit: float
) -> int:
    """Write the norm and the clipping factor. Decline from `limit` on, where torch's total may overflow."""
    if not total[0] < limit:
        return DECLINED
    norm[0] = sqrt(total[0]) if squared else total[0]
    ratio = like(norm[0], 1) / (norm[0] + like(norm[0], 1e-6)) * max_norm[0]
    factor[0] = 1 if ratio > 1 else ratio
    return DONE


def scale(grads: Elements, factor: Elements, count: int) -> None:
    by = factor[0]
    if by != 1:
        for at in range(count):
            grads[at] *= by
