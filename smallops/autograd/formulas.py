"""Which of torch's derivative formulas can be recorded.

A formula is recorded by calling its node under a dispatch mode. Some formulas ask whether a mode is on, through
`isTensorSubclassLike`, and then take another branch. Most such branches only avoid a write in place. Those of `prod`,
`cumprod` and `aminmax` give other values at infinities, so they are not listed. `as_without_a_mode` mends the one of
`max`, `min` and `median`. `tests/fuzz/formulas.py` compares every listed class with eager torch.
"""

import re
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from smallops.autograd import cpp
from smallops.autograd.cpp import Node
from smallops.capture.training import is_known_function
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args
from smallops.torch_internals import OpOverload, current_autograd_node, function_of_node, node_classes_module

# The work of each of these follows from its `_saved_` attributes and from the forms of its inputs and its edges.
_SELF_DESCRIBING = """
Abs Add Addcdiv Addcmul Addmm Addmv Alias Amax Amin Atan2 Atanh Baddbmm BinaryCrossEntropy
BinaryCrossEntropyWithLogits Bmm Cat Clamp ClampMax ClampMin Clone Cos Cumsum DiagEmbed Diagonal Div Dot Elu
Embedding Erf Exp Expand Expm1 Flip Gather Gelu Hardtanh HuberLoss IndexSelect LeakyRelu Lerp LinalgVectorNorm Log
Log1P LogSigmoid LogSoftmax Logsumexp MaskedFill Max Maximum Mean Min Minimum Mm MseLoss Mul Mv NativeLayerNorm
Neg NllLoss Permute Pow Reciprocal Relu Repeat ReshapeAlias Rsqrt Rsub SafeSoftmax Select Sigmoid Silu Sin Slice
SmoothL1Loss Softmax Softplus Split SplitWithSizes Sqrt Squeeze Stack Std Sub Sum T Tanh ToCopy Transpose Tril
Triu Unbind UnsafeSplit UnsafeSplitWithSizes UnsafeView Unsqueeze Var View Where
"""
# These can be recorded only where the op that made the node is known.
_OTHERS = """
Acos Acosh AdaptiveAvgPool2D AdaptiveMaxPool2D Addbmm Addr Angle AsStrided Asin Asinh Atan AvgPool2D AvgPool2DBackward
Bernoulli BinaryCrossEntropyBackward BlockDiag Cdist Ceil Celu Cholesky CholeskyInverse CholeskySolve Col2Im
ConstantPadNd Convolution ConvolutionBackward Copysign Cosh Cummax Cummin Deg2Rad DiagonalBackward DiagonalScatter
Digamma Dist EluBackward EmbeddingBag EmbeddingDenseBackward Erfc Erfinv EuclideanDist Exp2 Fill Floor Fmax Fmin Fmod
Frac GeluBackward Glu GluBackward GridSampler2D Hardshrink HardshrinkBackward Hardsigmoid Hardswish HardswishBackward
HardtanhBackward HuberLossBackward Hypot I0 Im2Col Index IndexAdd IndexCopy IndexFill IndexPut IndexPutImpl Kthvalue
Ldexp LeakyReluBackward Lgamma LinalgCholeskyEx LinalgCross LinalgDet LinalgEigh LinalgInvEx LinalgLu LinalgLuFactorEx
LinalgLuSolve LinalgMatrixExp LinalgQr LinalgSlogdet LinalgSolveEx LinalgSolveTriangular LinalgSvd Log10 Log2
LogSigmoidBackward LogSoftmaxBackwardData Logaddexp Logaddexp2 Logcumsumexp Logit MaskedScatter MaxPool2DWithIndices
MaxPool2DWithIndicesBackward Median Mish MkldnnRnnLayer Mode MseLossBackward MultiMarginLoss NanToNum Nanmedian Nansum
NativeBatchNorm NativeBatchNormBackward NativeDropout NativeGroupNorm NativeLayerNormBackward NllLoss2D
NllLossBackward Norm Normal Pdist PixelShuffle PixelUnshuffle Polygamma PreluKernel PreluKernelBackward Put Rad2Deg
ReflectionPad1D ReflectionPad2D Remainder Renorm ReplicationPad1D ReplicationPad2D Roll Round RreluWithNoise
ScaledDotProductFlashAttentionForCpu Scatter ScatterAdd ScatterReduce SelectBackward SelectScatter SigmoidBackward
Sign Sinc Sinh SliceBackward SliceScatter SmoothL1LossBackward SoftMarginLoss SoftmaxBackwardData SoftplusBackward
Softshrink SoftshrinkBackward Sort SpecialEntr SpecialErfcx SpecialI0E SpecialI1 SpecialI1E SpecialLogNdtr
SpecialNdtri SpecialXlog1Py StandardGamma StdMean Take Tan TanhBackward Threshold ThresholdBackward Topk Trace
TriangularSolve Trilinear Trunc Unfold Uniform UpsampleBicubic2D UpsampleBilinear2D UpsampleLinear1D UpsampleNearest1D
UpsampleNearest2D UpsampleNearestExact1D UpsampleNearestExact2D VarMean Vdot WeightNormInterface Xlogy Zero
"""
SELF_DESCRIBING = frozenset(_SELF_DESCRIBING.split())
RECORDABLE = SELF_DESCRIBING | frozenset(_OTHERS.split())

_SHARING_AMONG_TIES = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")


def op_of(kind: type) -> str:
    """Return `Add` for `AddBackward0`, and nothing for a class that torch has not generated from a formula."""
    generated = re.fullmatch(r"(\w+)Backward\d(_copy)?", kind.__name__)
    return generated[1] if generated and kind is getattr(node_classes_module, kind.__name__, None) else ""


def check(node: Node, creates_graph: bool = False) -> None:
    """Raise `UnrecordableError` unless a node is torch's own, and gives the same under a mode as without."""
    if (node := cpp.unwrapped(node)) is None:  # it has been freed, so it can only raise an error
        return
    if isinstance(node, BackwardCFunction):
        if not is_known_function(function := function_of_node(node)):
            raise UnrecordableError(Code.HOOK, f"it differentiates the Python function {function.__name__}")
        return
    name = type(node).__name__
    is_listed = op_of(type(node)) in RECORDABLE or type(node) is getattr(node_classes_module, "CopyBackwards", None)
    if not is_listed or (creates_graph and name in _SHARING_AMONG_TIES):
        raise UnrecordableError(
            Code.GRADIENT, f"it needs the gradient of {node.name()}, which a recording cannot follow"
        )


def as_without_a_mode(op: OpOverload, args: Args, node: Node | None) -> Callable[..., Tensor] | None:
    """Return a replacement for an op that a node makes only under a mode, if that would give other values.

    Under a mode, the nodes that share a gradient among ties multiply by a mask. That spreads an infinity as NaN.
    """
    if op is not torch.ops.aten.mul.Tensor or not (isinstance(args[0], Tensor) and args[0].dtype is torch.bool):
        return None
    node = node or current_autograd_node()
    return (lambda mask, share: torch.where(mask, share, 0)) if type(node).__name__ in _SHARING_AMONG_TIES else None
