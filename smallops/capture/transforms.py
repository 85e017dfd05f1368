"""Checks the calls within a transform of `torch.func`, such as `grad` or `vmap`.

A transform works above the dispatch mode, which so sees plain ops on plain tensors. Only the function mode meets
its *wrappers*, and can follow less of them.
"""

import numpy as np
from torch import Tensor

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs, tensors_in
from smallops.torch_internals import are_functorch_transforms_active, is_grad_wrapper, is_wrapper, unwrapped

_OUT_OF_SIGHT = {"item", "tolist", "numpy", "backward", "data", "data=", "grad=", "_grad", "_grad="}


def is_transformed(tensors: list[Tensor]) -> bool:
    """Return whether a call is part of a transform. The function that `vjp` returns keeps wrappers beyond it."""
    return are_functorch_transforms_active() or any(map(is_wrapper, tensors))


def layers_of(tensor: Tensor) -> list[Tensor]:
    return [tensor, *layers_of(unwrapped(tensor))] if is_wrapper(tensor) else [tensor]


def check_call(name: str, args: Args, kwargs: Kwargs, given: list[object]) -> None:
    """Raise `UnrecordableError` unless a call does nothing but make ops."""
    # A wrapper's graph is the transform's own. It has no hook or leaf from before the call.
    is_other_gradient = name == "grad" and not (kwargs and all(map(is_grad_wrapper, tensors_in(args))))
    if name in _OUT_OF_SIGHT or is_other_gradient:
        raise UnrecordableError(Code.MODE, f"it uses `{name.rstrip('=')}` within a function transform")
    if np.ndarray in map(type, given):
        raise UnrecordableError(Code.NUMPY, "it gives torch an array within a function transform")
