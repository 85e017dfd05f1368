"""One time step of an LSTM, in both directions. A row of gates is input, forget, candidate and output."""

import functools
from collections.abc import Callable
from typing import Any

from smallops.kernels.floats import ONE
from smallops.kernels.rows import Row


@functools.cache
def cell_kernel(sigmoid: Callable[[Any], Any], tanh: Callable[[Any], Any]) -> Callable[..., None]:
    def lstm_cell(hidden: Row, cell: Row, gates: Row, recurrent: Row, before: Row, rows: int, width: int) -> None:
        """`gates` come as the input's share, to which the `recurrent` one is added. They are left activated."""
        for _ in range(rows):
            for part in range(4):
                own, other = gates + part * width, recurrent + part * width
                if part == 2:
                    for at in range(width):
                        own[at] = tanh(own[at] + other[at])
                else:
                    for at in range(width):
                        own[at] = sigmoid(own[at] + other[at])
            forget, candidate, emit = gates + width, gates + 2 * width, gates + 3 * width
            for at in range(width):
                state = cell[at] = forget[at] * before[at] + gates[at] * candidate[at]
                hidden[at] = emit[at] * tanh(state)
            hidden, cell, before = hidden + width, cell + width, before + width
            gates, recurrent = gates + 4 * width, recurrent + 4 * width

    return lstm_cell


def lstm_cell_backward(
    gates: Row, of_cell: Row, of_hidden: tuple[Row, Row], squashed: Row, before: Row, rows: int, width: int
) -> None:
    """Replace the activated gates by the gradients of their sums, and the cell's gradient by that of the one before."""
    from_output, from_next = of_hidden
    for row in range(rows):
        start, forget, candidate, emit = row * width, gates + width, gates + 2 * width, gates + 3 * width
        for at in range(width):
            grad, level = from_output[start + at] + from_next[start + at], squashed[start + at]
            of_cell[start + at] += grad * emit[at] * (ONE - level * level)
            emit[at] *= grad * level * (ONE - emit[at])
        for at in range(width):
            grad, admit, kept, new = of_cell[start + at], gates[at], forget[at], candidate[at]
            gates[at], candidate[at] = grad * new * admit * (ONE - admit), grad * admit * (ONE - new * new)
            forget[at], of_cell[start + at] = grad * before[start + at] * kept * (ONE - kept), grad * kept
        gates += 4 * width
