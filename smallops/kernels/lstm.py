"""One time step of an LSTM, in both directions. A row of gates is input, forget, candidate and output."""

import functools
from collections.abc import Callable
from typing import Any

from smallops.kernels.floats import ONE
from smallops.kernels.rows import Row


@functools.cache
def cell_kernel(sigmoid: Callable[[Any], Any], tanh: Callable[[Any], Any]) -> Callable[..., None]:
    def lstm_cell(hidden: Row, cell: Row, gates: Row, recurrent: Row, before: Row, rows: int, width: int) -> None:
        """Add the `recurrent` product to the input's product in `gates`, activate those, and write the new state."""
        for _ in range(rows):
            for part in range(4):
                own = gates + part * width
                other = recurrent + part * width
                if part == 2:
                    for at in range(width):
                        own[at] = tanh(own[at] + other[at])
                else:
                    for at in range(width):
                        own[at] = sigmoid(own[at] + other[at])
            forget = gates + width
            candidate = gates + 2 * width
            emit = gates + 3 * width
            for at in range(width):
                state = cell[at] = forget[at] * before[at] + gates[at] * candidate[at]
                hidden[at] = emit[at] * tanh(state)
            hidden += width
            cell += width
            before += width
            gates += 4 * width
            recurrent += 4 * width

    return lstm_cell


def lstm_cell_backward(
    gates: Row, of_cell: Row, of_hidden: tuple[Row, Row], squashed: Row, before: Row, rows: int, width: int
) -> None:
    """Replace the activated gates by their gradients before activation, and `of_cell` by the previous cell's."""
    from_output, from_next = of_hidden
    for row in range(rows):
        start = row * width
        forget = gates + width
        candidate = gates + 2 * width
        emit = gates + 3 * width
        for at in range(width):
            grad = from_output[start + at] + from_next[start + at]
            level = squashed[start + at]
            of_cell[start + at] += grad * emit[at] * (ONE - level * level)
            emit[at] *= grad * level * (ONE - emit[at])
        for at in range(width):
            grad = of_cell[start + at]
            admit = gates[at]
            kept = forget[at]
            new = candidate[at]
            gates[at] = grad * new * admit * (ONE - admit)
            candidate[at] = grad * admit * (ONE - new * new)
            forget[at] = grad * before[start + at] * kept * (ONE - kept)
            of_cell[start + at] = grad * kept
        gates += 4 * width
