"""The backward pass of one layer of an LSTM. It is a routine, since torch's needs oneDNN's workspace."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.kernels.lstm import lstm_cell_backward
from smallops.ops import lstm
from smallops.ops.gemm import put_product, transposed
from smallops.ops.iteration import computed, copy, dense
from smallops.ops.lstm import at_step
from smallops.ops.routine import evaluate, new_like, routine
from smallops.ops.rows import total_columns
from smallops.ops.transcendental import TANH


def _rule(
    plan: PlanBuilder,
    input: Buffer,
    weights: Sequence[Buffer],
    gates: Buffer,
    hidden: Buffer,
    cells: Buffer,
    grads: Sequence[Buffer],
) -> Returned:
    if input.rank != 3 or hidden.rank != 3 or (len(weights), len(grads)) != (2, 3):
        raise UnsupportedError("the operands are not those of one layer")
    (steps, rows, _), width, dtype = input.shape, hidden.shape[-1], input.dtype
    lstm.check_layer(input, [at_step(hidden, 0)] * 2, weights)
    sequence, state = (steps, rows, width), (rows, width)
    shapes = (steps, rows, 4 * width), sequence, (steps + 1, rows, width), sequence, state, state
    forms = [each.layout[:2] for each in (gates, hidden, cells, *grads)]
    if steps > lstm.MAX_STEPS or forms != [(dtype, shape) for shape in shapes]:
        raise UnsupportedError(f"there are over {lstm.MAX_STEPS} steps, or the other tensors do not suit the layer")
    expected = evaluate(plan, lstm.work_of(input, weights), dtype)
    outs = tuple(map(functools.partial(new_like, plan), expected, (input.shape, state, state, None, None, None)))
    of_input, of_hidden, of_cell, *of_weights, of_bias = outs
    input, hidden, cells, of_outputs = (dense(plan, each) for each in (input, hidden, cells, grads[0]))
    squashed = computed(plan, dtype, TANH.for_dtype(dtype), lstm.later_steps(cells))
    activated, gates = gates, plan.scratch(dtype, gates.shape)
    copy(plan, gates, activated)
    copy(plan, of_hidden, grads[1])
    copy(plan, of_cell, grads[2])
    multiply = lstm.multiplier(plan, at_step(gates, 0), weights[1], steps)
    for step in reversed(range(steps)):
        own, incoming = at_step(gates, step), (at_step(of_outputs, step), of_hidden)
        plan.run(lstm_cell_backward, own, of_cell, incoming, at_step(squashed, step), at_step(cells, step), rows, width)
        multiply(of_hidden, own)
    sums = gates.reshape(steps * rows, 4 * width)
    put_product(plan, of_input, sums, weights[0])
    for out, given in zip(of_weights, (input, hidden), strict=True):
        put_product(plan, out, transposed(sums), given.reshape(steps * rows, given.shape[-1]))
    copy(plan, of_bias, total_columns(plan, sums))
    return outs


def _samples(make: TensorMaker) -> list[Sample]:
    def with_rows(rows: int) -> Sample:
        width = lstm.sample_width(make)
        kept = make(4, rows, 4 * width), make(4, rows, width), make(5, rows, width)
        grads = [make(4, rows, width), *make(2, rows, width)]
        return sample(make(4, rows, 3), lstm.sample_layer(make, 3, width)[:2], *kept, grads)

    return [with_rows(1), with_rows(5)]


@routine(_rule, _samples, ignores_grad=True, portable=False, overhead=lstm.OVERHEAD)
def lstm_backward(
    input: Tensor, weights: Sequence[Tensor], gates: Tensor, hidden: Tensor, cells: Tensor, grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return the gradients of the input, the first hidden state, the first cell, the two weights and either bias.

    `hidden` has the state before each step, and `cells` also the one after the last. `grads` are those of the output,
    the last hidden state and the last cell.
    """
    (of_outputs, of_hidden, of_cell), sums = grads, []
    for step in reversed(range(len(input))):
        (admit, forget, new, emit), level = gates[step].chunk(4, 1), cells[step + 1].tanh()
        of_hidden = of_hidden + of_outputs[step]
        of_cell = of_cell + of_hidden * emit * (1 - level * level)
        slopes = new * admit * (1 - admit), cells[step] * forget * (1 - forget), admit * (1 - new * new)
        sums.append(torch.cat([*(of_cell * each for each in slopes), of_hidden * level * emit * (1 - emit)], 1))
        of_hidden, of_cell = sums[-1] @ weights[1], of_cell * forget
    flat = torch.cat(sums[::-1])
    of_input = (flat @ weights[0]).view(input.shape).clone()
    of_weights = (flat.T @ each.flatten(0, 1) for each in (input, hidden))
    return of_input, of_hidden, of_cell.contiguous(), *of_weights, flat.sum(0)
