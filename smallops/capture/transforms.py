"""Checks the calls within a transform of `torch.func`, such as `grad` or `vmap`.

A transform works above the dispatch mode, which so sees plain ops on plain tensors. Only the function mode meets
its *wrappers*, and can follow less of them.
"""

import numpy as np
import torch
from torch import Tensor

from smallops.capture.node_builder import NodeBuilder
from smallops.capture.screening import IN_A_MODE, check_call
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs, tensors_in
from smallops.observer.switches import Switches
from smallops.torch_internals import (
    are_functorch_transforms_active,
    dispatch_stack_length,
    is_grad_wrapper,
    is_wrapper,
    unwrapped,
)

_OUT_OF_SIGHT = {"item", "tolist", "numpy", "backward", "data", "data=", "grad=", "_grad", "_grad="}


def is_transformed(tensors: list[Tensor]) -> bool:
    """Return whether a call is part of a transform. The function that `vjp` returns keeps wrappers beyond it."""
    return are_functorch_transforms_active() or any(map(is_wrapper, tensors))


def layers_of(tensor: Tensor) -> list[Tensor]:
    return [tensor, *layers_of(unwrapped(tensor))] if is_wrapper(tensor) else [tensor]


def admit(nodes: NodeBuilder, switches: Switches, name: str, args: Args, kwargs: Kwargs, given: list[object]) -> None:
    """Note a call within a transform. Raise `UnrecordableError` unless it does nothing but make ops."""
    check_call(name, args, kwargs, given)
    # A wrapper's graph is the transform's own. It has no hook or leaf from before the call.
    is_other_gradient = name == "grad" and not (kwargs and all(map(is_grad_wrapper, tensors_in(args))))
    if name in _OUT_OF_SIGHT or is_other_gradient:
        raise UnrecordableError(Code.MODE, f"it uses `{name.rstrip('=')}` within a function transform")
    if np.ndarray in map(type, given):
        raise UnrecordableError(Code.NUMPY, "it gives torch an array within a function transform")
    if not nodes.status.is_asked or dispatch_stack_length() != 1 or torch.is_autocast_enabled("cpu"):
        raise UnrecordableError(Code.MODE, IN_A_MODE)
    nodes.sizes.tie()
    switches.builds_a_graph()
    for tensor in tensors_in(given):
        for layer in layers_of(tensor):
            nodes.tracker.meet(layer)
