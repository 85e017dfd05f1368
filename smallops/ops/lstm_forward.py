"""The forward pass of one layer of an LSTM, with what `lstm_backward` needs of it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.ops import lstm
from smallops.ops.iteration import copy
from smallops.ops.routine import evaluate, new_like, routine


def _rule(plan: PlanBuilder, input: Buffer, state: Sequence[Buffer], weights: Sequence[Buffer]) -> Returned:
    if input.rank != 3 or len(state) != 2 or len(weights) not in (2, 4) or input.shape[0] > lstm.MAX_STEPS:
        raise UnsupportedError(f"the operands are not those of one layer, or there are over {lstm.MAX_STEPS} steps")
    lstm.check_layer(input, state, weights)
    expected = evaluate(plan, lstm.work_of(input, weights), input.dtype)
    outs = tuple(new_like(plan, each, (*input.shape[:2], each.shape[2])) for each in expected)
    gates, hidden, cells = lstm.put_layer(plan, input, state, weights)
    for out, found in zip(outs, (lstm.later_steps(hidden), gates, lstm.later_steps(cells)), strict=True):
        copy(plan, out, found)
    return outs


def _samples(make: TensorMaker) -> list[Sample]:
    def with_rows(rows: int, count: int) -> Sample:
        width = lstm.sample_width(make)
        return sample(make(4, rows, 3), tuple(make(2, rows, width)), lstm.sample_layer(make, 3, width)[:count])

    return [with_rows(1, 4), with_rows(5, 2)]


@routine(_rule, _samples, ignores_grad=True, portable=False, overhead=lstm.OVERHEAD)
def lstm_forward(input: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the hidden state, the activated gates and the cell, each for every step."""
    hidden, cell = state
    steps = []
    for share in torch.nn.functional.linear(input, weights[0], weights[2] + weights[3] if weights[2:] else None):
        admit, forget, new, emit = (share + hidden @ weights[1].T).chunk(4, 1)
        admit, forget, new, emit = gates = admit.sigmoid(), forget.sigmoid(), new.tanh(), emit.sigmoid()
        cell = forget * cell + admit * new
        hidden = emit * cell.tanh()
        steps.append((hidden, torch.cat(gates, 1), cell))
    return tuple(torch.stack(each) for each in zip(*steps, strict=True))
