"""Finds the quickest way to call an ATen op from Python. `torch.ops` takes twice as long as torch's own bindings."""

from collections.abc import Callable

import torch

from smallops.dispatch.modes import QuietDispatchMode
from smallops.dispatch.sizes import recorded
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped
from smallops.dispatch.warned import Overheard, listening
from smallops.graph.ir import Form, Symbol, View
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import (
    OpOverload,
    TensorBase,
    cpp_function_of,
    linalg_functions,
    nn_functions,
    special_functions,
    variable_functions,
)

_NAMESPACES = variable_functions, nn_functions, linalg_functions, special_functions, TensorBase


class _InterceptedError(Exception):
    """Stops a call at its first op. The error's arguments are the op, its args and its kwargs."""


class _Intercepting(QuietDispatchMode):
    def __torch_dispatch__(self, func: object, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        raise _InterceptedError(func, args, kwargs or {})


def binding_for(op: OpOverload, args: Args, kwargs: Kwargs) -> Callable[..., object]:
    """Return a function that calls an op. It is a binding only if a trial shows that it passes on these operands."""
    args, kwargs = mapped(_example, (args, kwargs))
    for binding in filter(None, (getattr(each, op.overloadpacket.__name__, None) for each in _NAMESPACES)):
        if _first_op(binding, args, kwargs) == _described(op, args, kwargs):
            return binding
    return cpp_function_of(op)


def _example(leaf: object) -> object:
    if isinstance(leaf, View | Form):
        return recorded(leaf.layout).new_tensor()
    return leaf.example if type(leaf) is Symbol else recorded(leaf)


def _first_op(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    heard: list[Overheard] = []
    try:
        with _Intercepting():
            listening(function, heard.append)(*args, **kwargs)
    except _InterceptedError as call:
        return None if heard else _described(*call.args)
    except Exception as error:  # the binding takes other arguments
        raise_if_from_a_signal(error)
    return None


def _described(op: object, args: Args, kwargs: Kwargs) -> object:
    operands = [id(each) if isinstance(each, torch.Tensor) else (type(each), each) for each in leaves((args, kwargs))]
    return op, len(args), list(kwargs), operands
