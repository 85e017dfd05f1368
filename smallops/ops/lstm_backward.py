"""The backward pass of one layer of an LSTM. torch's needs a workspace that only oneDNN can fill, so this is a routine.

It makes the forward pass again, which is quicker than keeping its gates as tensors.
"""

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
from smallops.ops.gemm import put_product, transposed
from smallops.ops.iteration import computed, copy, dense
from smallops.ops.lstm import at_step
from smallops.ops.routine import evaluate, new_like, routine
from smallops.ops.rows import total_columns
from smallops.ops.transcendental import TANH


def _rule(
    plan: PlanBuilder, input: Buffer, state: Sequence[Buffer], weights: Sequence[Buffer], grads: Sequence[Buffer]
) -> Returned:
    if input.rank != 3 or (len(state), len(grads)) != (2, 3) or len(weights) not in (2, 4):
        raise UnsupportedError("the operands are not those of one layer")
    lstm.check_layer(input, state, weights)
    (steps, rows, _), width, dtype = input.shape, state[0].shape[-1], input.dtype
    shapes = (steps, rows, width), (rows, width), (rows, width)
    if steps > lstm.MAX_STEPS or [each.layout[:2] for each in grads] != [(dtype, shape) for shape in shapes]:
        raise UnsupportedError(f"there are over {lstm.MAX_STEPS} steps, or the gradients do not suit the layer")
    outs = tuple(new_like(plan, each) for each in evaluate(plan, lstm.work_of(input, weights), dtype))
    of_input, of_hidden, of_cell, *of_weights, of_bias = outs
    gates, hidden, cells = lstm.put_layer(plan, input := dense(plan, input), state, weights)
    squashed, of_outputs = computed(plan, dtype, TANH.for_dtype(dtype), lstm.later_steps(cells)), dense(plan, grads[0])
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
    def with_rows(rows: int, count: int) -> Sample:
        width = lstm.sample_width(make)
        state, grads = tuple(make(2, rows, width)), [make(4, rows, width), *make(2, rows, width)]
        return sample(make(4, rows, 3), state, lstm.sample_layer(make, 3, width)[:count], grads)

    return [with_rows(1, 4), with_rows(5, 2)]


@routine(_rule, _samples, ignores_grad=True, portable=False)
def lstm_backward(
    input: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return the gradients of the input, the hidden state, the cell, the two weights and either bias.

    `grads` are those of the output, the last hidden state and the last cell.
    """
    (hidden, cell), history = state, []
    for share in torch.nn.functional.linear(input, weights[0], weights[2] + weights[3] if weights[2:] else None):
        admit, forget, new, emit = (share + hidden @ weights[1].T).chunk(4, 1)
        admit, forget, new, emit = admit.sigmoid(), forget.sigmoid(), new.tanh(), emit.sigmoid()
        level = (after := forget * cell + admit * new).tanh()
        history.append((hidden, cell, admit, forget, new, emit, level))
        hidden, cell = emit * level, after
    (of_outputs, of_hidden, of_cell), sums = grads, []
    for grad, (_, cell, admit, forget, new, emit, level) in zip(of_outputs.flip(0), reversed(history), strict=True):
        of_hidden = of_hidden + grad
        of_cell = of_cell + of_hidden * emit * (1 - level * level)
        slopes = new * admit * (1 - admit), cell * forget * (1 - forget), admit * (1 - new * new)
        sums.append(torch.cat([*(of_cell * each for each in slopes), of_hidden * level * emit * (1 - emit)], 1))
        of_hidden, of_cell = sums[-1] @ weights[1], of_cell * forget
    flat, earlier = torch.cat(sums[::-1]), torch.cat([each[0] for each in history])
    of_input = (flat @ weights[0]).view(input.shape).clone()
    return of_input, of_hidden, of_cell.contiguous(), flat.T @ input.flatten(0, 1), flat.T @ earlier, flat.sum(0)
