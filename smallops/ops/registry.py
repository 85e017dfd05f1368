"""Every op, by its public name."""

import inspect
from typing import Any

import torch

from smallops.dispatch.op import Op
from smallops.dispatch.signature import Call
from smallops.dispatch.values import UnsupportedError

FLOATS = (torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.uint8)
NUMERIC = (*FLOATS, *INTEGERS)
EVERY_DTYPE = (*NUMERIC, torch.bool)

OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="Tensor | None")

OPS: dict[str, Op] = {}


def register(op: Op) -> None:
    assert op.name not in OPS, f"{op.name} is defined twice"
    OPS[op.name] = op


def bind(call: Call) -> dict[str, Any]:
    """Return a call's arguments by name, defaults included."""
    try:
        bound = call.op.signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise UnsupportedError(f"the arguments are not of the form that smallops knows ({error})") from error
    bound.apply_defaults()
    return bound.arguments
