"""Records the layers that torch gives to oneDNN as calls of smallops' LSTM."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload

from smallops.fusion.capture.recorder import Recorder
from smallops.ops import OPS, lstm
from smallops.ops.lstm_backward import lstm_backward
from smallops.ops.lstm_forward import lstm_forward

_MAX_WORK = 1 << 24  # for more, oneDNN is as quick


def replacement_for(op: OpOverload, args: Any) -> Callable[..., object] | None:
    """A layer's two directions are replaced together or not at all, since a replay leaves the workspace empty."""
    found = _REPLACEMENTS.get(op.__name__)
    if not found or args[0].dtype is not torch.float32 or args[0].dim() != 3 or not args[0].numel():
        return None
    return found if len(args[0]) <= lstm.MAX_STEPS and lstm.work_of(args[0], args[1:3]) <= _MAX_WORK else None


def _forward(recorder: Recorder, op: OpOverload, *args: Any) -> tuple[Tensor | None, ...]:
    input, *weights, hidden, cell = operands = [each.detach() for each in args[:7]]
    reverse, has_biases = args[7], args[12]
    sequence, weights = _in_order(input, reverse), weights[: 4 if has_biases else 2]
    if not torch.is_grad_enabled():
        given = sequence, (hidden[None], cell[None]), weights, has_biases, 1, 0.0, False, False, False
        output, *lasts = cast(Any, recorder.splice(OPS["lstm"], OPS["lstm"].reference, given, {}))
        return _in_order(output, reverse), *(each[0].clone() for each in lasts), None
    output, gates, cells = lstm_forward(sequence, (hidden, cell), weights)
    workspace = _workspace(recorder, op, (*operands, *args[7:]))
    # Going backwards, oneDNN's own workspace has copies of the input and the hidden states too.
    recorder.workspaces.add(workspace, (gates, cells, *((sequence, hidden.clone(), output) if reverse else ())))
    return _in_order(output, reverse), output[-1].clone(), cells[-1].clone(), workspace


def _workspace(recorder: Recorder, op: OpOverload, args: tuple[object, ...]) -> Tensor:
    """Return oneDNN's, since torch may differentiate the call that is being recorded. The graph never fills it."""
    with recorder.unwatched, torch.enable_grad():
        filled = op(*args)[3]
    workspace = torch.empty(filled.shape, dtype=filled.dtype, device="cpu")
    with recorder.unwatched:
        workspace.data.copy_(filled)
    return workspace


def _backward(recorder: Recorder, _: OpOverload, *args: Any) -> tuple[Tensor, ...]:
    return gradients(args[:7], args[7:10], args[10:13], recorder.workspaces.get(args[-1]), reverse=args[13])


def gradients(
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    workspace: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, ...]:
    """Return those of a layer's seven operands. Like oneDNN, read from the workspace only what that would have."""
    input, *weights, hidden, cell = (each.detach() for each in operands)
    output, _, last_cell = (each.detach() for each in results)
    gates, cells, *copies = workspace
    input, hidden, output = copies or (input, hidden, output)
    given = [torch.zeros_like(result) if grad is None else grad for result, grad in zip(results, grads, strict=True)]
    given[0] = _in_order(given[0], reverse)
    states = torch.cat([hidden[None], output[:-1]]) if len(input) > 1 else hidden[None]
    cells = torch.cat([cell[None], *([cells[:-1]] if len(input) > 1 else []), last_cell[None]])
    of_input, *of_state, first, second, of_bias = lstm_backward(input, weights[:2], gates, states, cells, given)
    return _in_order(of_input, reverse), first, second, of_bias, of_bias.clone(), *of_state


def _in_order(sequence: Tensor, reverse: bool) -> Tensor:
    return sequence.flip(0) if reverse else sequence


_REPLACEMENTS = {"mkldnn_rnn_layer.default": _forward, "mkldnn_rnn_layer_backward.default": _backward}
