"""Records the layers that torch gives to oneDNN as calls of smallops' LSTM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from smallops.dispatch.function import op_of
from smallops.fusion.capture.recorder import Recorder
from smallops.ops import OPS, lstm
from smallops.ops.lstm_backward import lstm_backward

_MAX_WORK = 1 << 24  # for more, oneDNN is as quick


def replacement_for(op: OpOverload, args: Any) -> Callable[..., object] | None:
    """A layer's two directions are replaced together or not at all, since a replay leaves the workspace empty."""
    found = _REPLACEMENTS.get(op.__name__)
    if not found or args[0].dtype is not torch.float32 or args[0].dim() != 3 or not args[0].numel():
        return None
    return found if len(args[0]) <= lstm.MAX_STEPS and lstm.work_of(args[0], args[1:3]) <= _MAX_WORK else None


def _forward(recorder: Recorder, op: OpOverload, *args: Any) -> tuple[Tensor | None, ...]:
    input, *weights, hidden, cell = (each.detach() for each in args[:7])
    reverse, has_biases = args[7], args[12]
    state, options = (hidden[None], cell[None]), (has_biases, 1, 0.0, False, False, False)
    given = _in_order(input, reverse), state, weights[: 4 if has_biases else 2], *options
    output, *lasts = _spliced(recorder, OPS["lstm"], given)
    workspace = (
        _workspace(recorder, op, (input, *weights, hidden, cell, *args[7:])) if torch.is_grad_enabled() else None
    )
    return _in_order(output, reverse), *(each[0].clone() for each in lasts), workspace


def _workspace(recorder: Recorder, op: OpOverload, args: tuple[object, ...]) -> Tensor:
    """Return oneDNN's, since torch may differentiate the call that is being recorded. The graph never fills it."""
    with recorder.unwatched, torch.enable_grad():
        filled = op(*args)[3]
    workspace = torch.empty(filled.shape, dtype=filled.dtype, device="cpu")
    with recorder.unwatched:
        workspace.data.copy_(filled)
    return workspace


def _backward(recorder: Recorder, _: OpOverload, *args: Any) -> tuple[Tensor, ...]:
    input, *weights, hidden, cell = (each.detach() for each in args[:7])
    reverse, has_biases = args[13], args[17]
    grads = [
        torch.zeros_like(result) if grad is None else grad for result, grad in zip(args[7:10], args[10:13], strict=True)
    ]
    grads[0] = _in_order(grads[0], reverse)
    given = _in_order(input, reverse), (hidden, cell), weights[: 4 if has_biases else 2], grads
    of_input, *of_state, first, second, of_bias = _spliced(recorder, op_of(lstm_backward), given)
    return _in_order(of_input, reverse), first, second, of_bias, of_bias.clone(), *of_state


def _spliced(recorder: Recorder, op: Any, args: tuple[object, ...]) -> Any:
    with torch.no_grad():
        return recorder.splice(op, op.reference, args, {})


def _in_order(sequence: Tensor, reverse: bool) -> Tensor:
    return sequence.flip(0) if reverse else sequence


_REPLACEMENTS = {"mkldnn_rnn_layer.default": _forward, "mkldnn_rnn_layer_backward.default": _backward}
