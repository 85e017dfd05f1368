"""Records the layers that torch gives to oneDNN as calls of smallops' LSTM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from smallops.capture.node_builder import NodeBuilder
from smallops.capture.splicing import Splicer
from smallops.ops import OPS, lstm
from smallops.ops.lstm_backward import lstm_backward
from smallops.ops.lstm_forward import lstm_forward
from smallops.torch_internals import OpOverload, cpp_address_of

_FORWARD = "mkldnn_rnn_layer.default"
_BACKWARD = "mkldnn_rnn_layer_backward.default"
_MAX_WORK = 1 << 24  # above this, oneDNN is as quick


class Lstms:
    """Replaces the LSTM layers of one recording, and holds the tensors that stand for oneDNN's opaque workspaces."""

    def __init__(self, splicer: Splicer, nodes: NodeBuilder) -> None:
        self._splicer = splicer
        self._nodes = nodes
        self.has_onednn_layer = False  # whether any layer was left to oneDNN
        self._workspaces: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}  # by storage: a workspace and its parts

    def replacement_for(self, op: OpOverload, args: Any) -> Callable[..., object] | None:
        """Return what to call instead of an op. Forward and backward go together, since a replay fills no workspace."""
        if op.__name__ not in (_FORWARD, _BACKWARD):
            return None
        input = args[0]
        is_usual = input.dtype is torch.float32 and input.dim() == 3 and input.numel()
        if not is_usual or len(input) > lstm.MAX_STEPS or lstm.work_of(input, args[1:3]) > _MAX_WORK:
            self.has_onednn_layer = True
            return None
        return functools.partial(self._forward, op) if op.__name__ == _FORWARD else self._backward

    def parts_of(self, workspace: Tensor) -> tuple[Tensor, ...]:
        """Return the tensors that stand for a workspace, or an empty tuple for any other tensor."""
        return self._workspaces.get(cpp_address_of(workspace.untyped_storage()), (None, ()))[1]

    def _forward(self, op: OpOverload, *args: Any) -> tuple[Tensor | None, ...]:
        input, *weights, hidden, cell = operands = [each.detach() for each in args[:7]]
        reverse = args[7]
        has_biases = args[12]
        sequence = _in_order(input, reverse)
        weights = weights[: 4 if has_biases else 2]
        if not torch.is_grad_enabled():
            given = sequence, (hidden[None], cell[None]), weights, has_biases, 1, 0.0, False, False, False
            output, *lasts = cast(Any, self._splicer.splice(OPS["lstm"], OPS["lstm"].reference, given, {}))
            return _in_order(output, reverse), *(each[0].clone() for each in lasts), None
        output, gates, cells = lstm_forward(sequence, (hidden, cell), weights)
        workspace = self._workspace(op, (*operands, *args[7:]))
        # Going backwards, oneDNN's own workspace has copies of the input and the hidden states too.
        parts = gates, cells, *((sequence, hidden.clone(), output) if reverse else ())
        self._workspaces[cpp_address_of(workspace.untyped_storage())] = workspace, parts
        return _in_order(output, reverse), output[-1].clone(), cells[-1].clone(), workspace

    def _workspace(self, op: OpOverload, args: tuple[object, ...]) -> Tensor:
        """Return oneDNN's real workspace, since torch may differentiate the recorded call. No node reads it."""
        with self._nodes.unwatched, torch.enable_grad():
            self._nodes.tracker.add_constant(workspace := op(*args)[3])
        return workspace

    def _backward(self, *args: Any) -> tuple[Tensor, ...]:
        return gradients(args[:7], args[7:10], args[10:13], self.parts_of(args[-1]), reverse=args[13])


def gradients(
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    workspace: Sequence[Tensor],
    reverse: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of a layer's seven operands. Only what oneDNN's workspace would hold is read from ours."""
    input, *weights, hidden, cell = (each.detach() for each in operands)
    output, _, last_cell = (each.detach() for each in results)
    gates, cells, *copies = workspace
    input, hidden, output = copies or (input, hidden, output)
    given = [torch.zeros_like(result) if grad is None else grad for result, grad in zip(results, grads, strict=True)]
    given[0] = _in_order(given[0], reverse)
    states = torch.cat([hidden[None], output[:-1]]) if len(input) > 1 else hidden[None]
    cells = torch.cat([cell[None], *([cells[:-1]] if len(input) > 1 else []), last_cell[None]])
    of_gates, *of_state = lstm_backward(weights[1], gates, cells, given)
    # As nodes of their own, these products can be dropped if unused, or add to an earlier gradient as they go.
    flat = of_gates.reshape(-1, of_gates.shape[2])
    first, second = (flat.t() @ each.reshape(-1, each.shape[2]) for each in (input, states))
    of_input = of_gates @ weights[0]
    of_bias = flat.sum(0)
    return _in_order(of_input, reverse), first, second, of_bias, of_bias.clone(), *of_state


def _in_order(sequence: Tensor, reverse: bool) -> Tensor:
    return sequence.flip(0) if reverse else sequence
