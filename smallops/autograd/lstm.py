"""The node that stands for oneDNN's LSTM layer when torch's nodes are made again.

torch's own needs a workspace that only oneDNN's forward pass can fill. A replay has kept smallops' gates instead.
"""

from typing import Any

import torch
from torch import Tensor

from smallops.capture import lstm

NODE = "MkldnnRnnLayerBackward0"
_OPERANDS = ("input", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_")
SAVED = tuple(f"_saved_{name}" for name in (*_OPERANDS, "result0", "result1", "result2", "result3"))


class Layer(torch.autograd.Function):
    """An LSTM layer whose results are given, and whose backward pass is smallops' own.

    It takes the op's arguments, its results, and how many tensors to save: torch's, with the workspace's parts last.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        *arguments, results, count = args
        ctx.options = arguments[len(_OPERANDS) :]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[results[3]] * max(count, 1))
        return tuple(results[:3])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        unused = (None,) * (len(ctx.options) + 2)
        operands = saved[: len(_OPERANDS)]
        results = saved[len(_OPERANDS) : len(SAVED) - 1]
        workspace = saved[len(SAVED) - 1 :]
        if all(each is None for each in grads):
            return (None,) * len(_OPERANDS) + unused
        if torch.is_grad_enabled():  # torch's formula for a second derivative needs only the operands
            return torch.ops.aten.mkldnn_rnn_layer(*operands, *ctx.options)[0].grad_fn(*grads) + unused
        return lstm.gradients(operands, results, grads, workspace, reverse=ctx.options[0]) + unused
