"""Which of autograd's nodes may be in a plan, and which may at least be called outside torch's engine."""

import array
import re
import sys
from typing import Any

import torch

from smallops.fusion.autograd import Fused
from smallops.native.abi.autograd import address_of, saved_address
from smallops.native.compiler.structs import keep_forever
from smallops.native.runtime.walk import FUSED, LEAF, MAX_OPERANDS, OPAQUE, PLANNED, Kind

# The work of each of these follows from its `_saved_` attributes and from the forms of its inputs and its edges.
_PLANNED = """
Abs Add Addcdiv Addcmul Addmm Addmv Alias Amax Amin Atan2 Atanh Baddbmm BinaryCrossEntropy
BinaryCrossEntropyWithLogits Bmm Cat Clamp ClampMax ClampMin Clone Cos Cumsum DiagEmbed Diagonal Div Dot Elu
Embedding Erf Exp Expand Expm1 Flip Gather Gelu Hardtanh HuberLoss IndexSelect LeakyRelu Lerp LinalgVectorNorm Log
Log1P LogSigmoid LogSoftmax Logsumexp MaskedFill Max Maximum Mean Min Minimum Mm MseLoss Mul Mv NativeLayerNorm
Neg NllLoss Permute Pow Reciprocal Relu Repeat ReshapeAlias Rsqrt Rsub SafeSoftmax Select Sigmoid Silu Sin Slice
SmoothL1Loss Softmax Softplus Split SplitWithSizes Sqrt Squeeze Stack Std Sub Sum T Tanh ToCopy Transpose Tril
Triu Unbind UnsafeSplit UnsafeSplitWithSizes UnsafeView Unsqueeze Var View Where
"""
PLANNED_OPS = frozenset(_PLANNED.split())
_WITH_NUMBERS = ("MulBackward0", "DivBackward0")  # their formulas have no constant to mistake for the number
_HAND_WRITTEN = ("CopySlices", "CopyBackwards")
_MAX_OFFSET = 1 << 12

KINDS: dict[type, bytes] = {}
FUSED_NODE: Any = Fused._backward_cls


def classify(node: Any) -> bytes | None:
    """Add a node's class to `KINDS`. Return None if a pass that meets it is torch's."""
    kind, name = type(node), type(node).__name__
    generated = re.fullmatch(r"(\w+)Backward\d", name)
    if kind is FUSED_NODE:
        return _add(kind, FUSED)
    if kind is not getattr(torch._C._functions, name, None):
        return None
    if name == "AccumulateGrad":
        return _add(kind, LEAF)
    if not (generated or name in _HAND_WRITTEN):
        return None

    attributes = [each for each in vars(kind) if each.startswith("_saved_")]
    tensors = [each for each in attributes if f"_raw{each}" in vars(kind)]
    singles = [each for each in tensors if not isinstance(getattr(node, f"_raw{each}"), tuple)]
    offsets = [saved_address(node, f"_raw{each}") - address_of(node) for each in singles]
    if not all(0 < each < _MAX_OFFSET for each in offsets):
        return None
    treatment = PLANNED if generated and generated[1] in PLANNED_OPS and singles == tensors else OPAQUE
    names = tuple(sys.intern(each) for each in attributes if each not in tensors)
    return _add(kind, treatment, names, offsets)


def _add(kind: type, treatment: int, names: tuple[str, ...] = (), offsets: list[int] | None = None) -> bytes:
    words = Kind.pack(
        treatment=treatment,
        takes_numbers=kind.__name__ in _WITH_NUMBERS,
        max_idle_edges=1 if kind.__name__.startswith("Cat") else MAX_OPERANDS,  # it hides the sizes of its parts
        names=keep_forever(names),
        saved_count=len(offsets or ()),
        saved_offsets=offsets or [],
    )
    return KINDS.setdefault(kind, array.array("q", words).tobytes())
