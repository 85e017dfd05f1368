"""The LSTM of `torch.nn.LSTM`. Its work is the multiply-adds of its products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Accuracy, Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.kernels.lstm import cell_kernel
from smallops.ops import gemm
from smallops.ops.arithmetic import ADD
from smallops.ops.iteration import computed, copy, dense
from smallops.ops.registry import FLOATS
from smallops.ops.stepwise import op, results
from smallops.ops.transcendental import SIGMOID, TANH

OVERHEAD = 100  # oneDNN sets a layer up at each call
MAX_STEPS = 256  # time steps over all layers, since each adds its own steps to the plan
_MIN_REUSES = 4


def work_of(input: Any, weights: Sequence[Any]) -> int:
    """Return the multiply-adds of an LSTM's products. The arguments may be tensors or buffers."""
    matrices = [each for each in weights if len(each.shape) == 2]
    return input.shape[0] * input.shape[1] * sum(each.shape[0] * each.shape[1] for each in matrices)


def at_step(sequence: Buffer, step: int) -> Buffer:
    return sequence.view(sequence.shape[1:], sequence.strides[1:], step * sequence.strides[0])


def later_steps(sequence: Buffer) -> Buffer:
    return sequence.view((sequence.shape[0] - 1, *sequence.shape[1:]), sequence.strides, sequence.strides[0])


def multiplier(plan: PlanBuilder, left: Buffer, right: Buffer, uses: int) -> Callable[[Buffer, Buffer], None]:
    """Return a function that plans `out = rows @ right` for rows like `left`. If `uses` is high, `right` is packed."""
    panels = None
    method = gemm.method_for(left, right)
    if uses >= _MIN_REUSES and method.kernel == "tiles" and not method.is_transposed:
        gemm.put_panels(plan, panels := plan.scratch(right.dtype, (gemm.panel_size(right),)), right)
    elif uses >= _MIN_REUSES and gemm.method_for(left, right.view(right.shape, (right.shape[1], 1))) < method:
        right = dense(plan, right)
    return lambda out, rows: gemm.put_product(plan, out, rows, right, panels=panels)


def put_layer(plan: PlanBuilder, input: Buffer, state: Sequence[Buffer], weights: Sequence[Buffer]) -> list[Buffer]:
    """Add a layer's steps. Return its activated gates, hidden states and cells. The last two begin with `state`."""
    steps, rows, _ = input.shape
    width = state[0].shape[-1]
    dtype = input.dtype
    gates = plan.scratch(dtype, (steps, rows, 4 * width))
    recurrent = plan.scratch(dtype, (rows, 4 * width))
    hidden, cells = (plan.scratch(dtype, (steps + 1, rows, width)) for _ in range(2))
    for sequence, first in zip((hidden, cells), state, strict=True):
        copy(plan, at_step(sequence, 0), first)
    bias = computed(plan, dtype, ADD.general, *weights[2:]) if weights[2:] else None
    gemm.put_product(plan, gates, dense(plan, input), gemm.transposed(weights[0]), gemm.Epilogue(bias))
    multiply = multiplier(plan, at_step(hidden, 0), gemm.transposed(weights[1]), steps)
    kernel = cell_kernel(SIGMOID.for_dtype(dtype), TANH.for_dtype(dtype))
    for step in range(steps):
        multiply(recurrent, at_step(hidden, step))
        after = at_step(hidden, step + 1), at_step(cells, step + 1)
        plan.run(kernel, *after, at_step(gates, step), recurrent, at_step(cells, step), rows, width)
    return [gates, hidden, cells]


def check_layer(input: Buffer, state: Sequence[Buffer], weights: Sequence[Buffer]) -> None:
    """Check a layer's shapes. Abstract evaluation cannot, since oneDNN trusts the shapes that it is given."""
    width = weights[1].shape[-1] if weights[1].rank else 0
    shapes = [(input.shape[1], width)] * 2 + [(4 * width, input.shape[2]), (4 * width, width), *[(4 * width,)] * 2]
    if any(each.layout[:2] != (input.dtype, shape) for each, shape in zip((*state, *weights), shapes, strict=False)):
        raise UnsupportedError("the state or the weights do not suit the input")


def sample_layer(make: TensorMaker, inputs: int, width: int) -> list[torch.Tensor]:
    shapes = (4 * width, inputs), (4 * width, width), (4 * width,), (4 * width,)
    return [(make(*shape) - 0.5) / shape[-1] for shape in shapes]


def sample_width(make: TensorMaker) -> int:
    return max(2, round(make.size**0.5 / 2))


def _samples(make: TensorMaker) -> list[Sample]:
    width = sample_width(make)
    deep = [each for inputs in (3, 3, 2 * width, 2 * width) for each in sample_layer(make, inputs, width)[:2]]
    return [
        sample(make(4, 1, 3), tuple(make(2, 1, 1, width)), sample_layer(make, 3, width), True, 1, 0.0, *[False] * 3),
        sample(make(5, 2, 3), tuple(make(2, 4, 5, width)), deep, False, 2, 0.5, False, True, True),
    ]


@op(
    samples=_samples,
    accuracy=Accuracy.ROUNDING,
    dtypes=FLOATS,
    returns="tuple[Tensor, Tensor, Tensor]",
    out=False,
    overhead=OVERHEAD,
)
def lstm(
    plan: PlanBuilder,
    input: Buffer,
    hx: Sequence[Buffer],
    params: Sequence[Buffer],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Returned:
    """What `nn.LSTM` calls. Dropout, projections, packed sequences and over 256 steps of all layers are torch's."""
    sides = 1 + bidirectional
    count = 4 if has_biases else 2
    is_plain = input.rank == 3 and input.dtype.is_floating_point and not (dropout and train)
    if not is_plain or num_layers < 1 or len(params) != num_layers * sides * count or len(hx) != 2:
        raise UnsupportedError("the input is not a batch of floats, or there is dropout or a projection")
    source = input.permute((1, 0, 2)) if batch_first else input
    steps, rows, _ = source.shape
    layers = [params[at : at + count] for at in range(0, len(params), count)]
    if steps * len(layers) > MAX_STEPS or any(each.rank != 3 or each.shape[0] != len(layers) for each in hx):
        raise UnsupportedError(f"there are over {MAX_STEPS} steps, or the state does not suit the layers")
    states = [[at_step(each, index) for each in hx] for index in range(len(layers))]
    width = hx[0].shape[-1]
    for index, (state, weights) in enumerate(zip(states, layers, strict=True)):
        check_layer(source if index < sides else source.view((steps, rows, sides * width), (0, 0, 0)), state, weights)

    out, *lasts = outs = results(plan, work_of(source, params), input.dtype)
    for layer in range(num_layers):
        target = plan.scratch(out.dtype, (steps, rows, sides * width)) if layer < num_layers - 1 else out
        target = target.permute((1, 0, 2)) if batch_first and target is out else target
        for side in range(sides):
            index = layer * sides + side
            half = target.view((steps, rows, width), target.strides, side * width * target.strides[2])
            _, *sequences = put_layer(plan, source.flipped(0) if side else source, states[index], layers[index])
            outputs = later_steps(sequences[0])
            copy(plan, half, outputs.flipped(0) if side else outputs)
            for last, sequence in zip(lasts, sequences, strict=True):
                copy(plan, at_step(last, index), at_step(sequence, steps))
        source = target
    return outs
