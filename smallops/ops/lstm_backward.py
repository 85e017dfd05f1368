"""The backward pass of one layer of an LSTM. It is a routine, since torch's needs oneDNN's workspace."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.kernels.lstm import lstm_cell_backward
from smallops.ops import lstm
from smallops.ops.iteration import computed, copy, dense
from smallops.ops.lstm import at_step
from smallops.ops.routine import evaluate, new_like, routine
from smallops.ops.transcendental import TANH


def _rule(plan: PlanBuilder, weight: Buffer, gates: Buffer, cells: Buffer, grads: Sequence[Buffer]) -> Returned:
    if gates.rank != 3 or weight.rank != 2 or len(grads) != 3:
        raise UnsupportedError("the operands are not those of one layer")
    steps, rows, _ = gates.shape
    width = weight.shape[1]
    dtype = gates.dtype
    state = rows, width
    shapes = (4 * width, width), (steps, rows, 4 * width), (steps + 1, *state), (steps, *state), state, state
    forms = [each.layout[:2] for each in (weight, gates, cells, *grads)]
    if steps > lstm.MAX_STEPS or forms != [(dtype, shape) for shape in shapes]:
        raise UnsupportedError(f"there are over {lstm.MAX_STEPS} steps, or the other tensors do not suit the layer")
    expected = evaluate(plan, lstm.work_of(gates, [weight]), dtype)
    outs = tuple(new_like(plan, each, shape) for each, shape in zip(expected, (gates.shape, state, state), strict=True))
    sums, of_hidden, of_cell = outs
    cells = dense(plan, cells)
    of_outputs = dense(plan, grads[0])
    squashed = computed(plan, dtype, TANH.for_dtype(dtype), lstm.later_steps(cells))
    copy(plan, sums, gates)
    copy(plan, of_hidden, grads[1])
    copy(plan, of_cell, grads[2])
    multiply = lstm.multiplier(plan, at_step(sums, 0), weight, steps)
    for step in reversed(range(steps)):
        own = at_step(sums, step)
        incoming = (at_step(of_outputs, step), of_hidden)
        plan.run(lstm_cell_backward, own, of_cell, incoming, at_step(squashed, step), at_step(cells, step), rows, width)
        multiply(of_hidden, own)
    return outs


def _samples(make: TensorMaker) -> list[Sample]:
    def with_rows(rows: int) -> Sample:
        width = lstm.sample_width(make)
        grads = [make(4, rows, width), *make(2, rows, width)]
        return sample(lstm.sample_layer(make, 3, width)[1], make(4, rows, 4 * width), make(5, rows, width), grads)

    return [with_rows(1), with_rows(5)]


@routine(_rule, _samples, ignores_grad=True, portable=False, overhead=lstm.OVERHEAD)
def lstm_backward(weight: Tensor, gates: Tensor, cells: Tensor, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the gradients of each step's gates before their activation, of the first hidden state and the first cell.

    `weight` is the recurrent one. `cells` has the cell before each step, and the one after the last. `grads` are those
    of the output, the last hidden state and the last cell.
    """
    of_outputs, of_hidden, of_cell = grads
    sums = []
    for step in reversed(range(len(gates))):
        admit, forget, new, emit = gates[step].chunk(4, 1)
        level = cells[step + 1].tanh()
        of_hidden = of_hidden + of_outputs[step]
        of_cell = of_cell + of_hidden * emit * (1 - level * level)
        slopes = new * admit * (1 - admit), cells[step] * forget * (1 - forget), admit * (1 - new * new)
        sums.append(torch.cat([*(of_cell * each for each in slopes), of_hidden * level * emit * (1 - emit)], 1))
        of_hidden = sums[-1] @ weight
        of_cell = of_cell * forget
    return torch.stack(sums[::-1]), of_hidden, of_cell.contiguous()
