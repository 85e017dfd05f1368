# Written by `make generate` from the op records.

from typing import Literal, TypeAlias

from torch import Tensor

from smallops.dispatch.diagnostics import explain as explain
from smallops.dispatch.diagnostics import profile as profile

Number: TypeAlias = int | float

__version__: str

def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The absolute value.

    The arguments, the result and the errors are those of `torch.abs`.
    """

def abs_(input: Tensor, /) -> Tensor:
    """`abs`, in place.

    The arguments, the result and the errors are those of `Tensor.abs_`.
    """

def add(input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input + alpha * other`.

    The arguments, the result and the errors are those of `torch.add`.
    """

def add_(input: Tensor, /, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """`add`, in place.

    The arguments, the result and the errors are those of `Tensor.add_`.
    """

def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input + value * tensor1 / tensor2`.

    The arguments, the result and the errors are those of `torch.addcdiv`.
    """

def addcdiv_(input: Tensor, /, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`addcdiv`, in place.

    The arguments, the result and the errors are those of `Tensor.addcdiv_`.
    """

def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input + value * tensor1 * tensor2`.

    The arguments, the result and the errors are those of `torch.addcmul`.
    """

def addcmul_(input: Tensor, /, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`addcmul`, in place.

    The arguments, the result and the errors are those of `Tensor.addcmul_`.
    """

def atan2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point (`other`, `input`).

    The arguments, the result and the errors are those of `torch.atan2`.
    """

def atan2_(input: Tensor, /, other: Tensor) -> Tensor:
    """`atan2`, in place.

    The arguments, the result and the errors are those of `Tensor.atan2_`.
    """

def atanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent.

    The arguments, the result and the errors are those of `torch.atanh`.
    """

def atanh_(input: Tensor, /) -> Tensor:
    """`atanh`, in place.

    The arguments, the result and the errors are those of `Tensor.atanh_`.
    """

def bitwise_and(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input & other`.

    The arguments, the result and the errors are those of `torch.bitwise_and`.
    """

def bitwise_and_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`bitwise_and`, in place.

    The arguments, the result and the errors are those of `Tensor.bitwise_and_`.
    """

def bitwise_left_shift(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input << other`.

    The arguments, the result and the errors are those of `torch.bitwise_left_shift`.
    """

def bitwise_left_shift_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`bitwise_left_shift`, in place.

    The arguments, the result and the errors are those of `Tensor.bitwise_left_shift_`.
    """

def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`~input`.

    The arguments, the result and the errors are those of `torch.bitwise_not`.
    """

def bitwise_not_(input: Tensor, /) -> Tensor:
    """`bitwise_not`, in place.

    The arguments, the result and the errors are those of `Tensor.bitwise_not_`.
    """

def bitwise_or(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input | other`.

    The arguments, the result and the errors are those of `torch.bitwise_or`.
    """

def bitwise_or_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`bitwise_or`, in place.

    The arguments, the result and the errors are those of `Tensor.bitwise_or_`.
    """

def bitwise_right_shift(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input >> other`.

    The arguments, the result and the errors are those of `torch.bitwise_right_shift`.
    """

def bitwise_right_shift_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`bitwise_right_shift`, in place.

    The arguments, the result and the errors are those of `Tensor.bitwise_right_shift_`.
    """

def bitwise_xor(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input ^ other`.

    The arguments, the result and the errors are those of `torch.bitwise_xor`.
    """

def bitwise_xor_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`bitwise_xor`, in place.

    The arguments, the result and the errors are those of `Tensor.bitwise_xor_`.
    """

def ceil(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Round up.

    The arguments, the result and the errors are those of `torch.ceil`.
    """

def ceil_(input: Tensor, /) -> Tensor:
    """`ceil`, in place.

    The arguments, the result and the errors are those of `Tensor.ceil_`.
    """

def clamp(
    input: Tensor, min: Tensor | Number | None = None, max: Tensor | Number | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Raise elements to `min`, then lower them to `max`.

    The arguments, the result and the errors are those of `torch.clamp`.
    """

def clamp_(input: Tensor, /, min: Tensor | Number | None = None, max: Tensor | Number | None = None) -> Tensor:
    """`clamp`, in place.

    The arguments, the result and the errors are those of `Tensor.clamp_`.
    """

def clamp_max(input: Tensor, max: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Lower elements to `max`.

    The arguments, the result and the errors are those of `torch.clamp_max`.
    """

def clamp_max_(input: Tensor, /, max: Tensor | Number) -> Tensor:
    """`clamp_max`, in place.

    The arguments, the result and the errors are those of `Tensor.clamp_max_`.
    """

def clamp_min(input: Tensor, min: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Raise elements to `min`.

    The arguments, the result and the errors are those of `torch.clamp_min`.
    """

def clamp_min_(input: Tensor, /, min: Tensor | Number) -> Tensor:
    """`clamp_min`, in place.

    The arguments, the result and the errors are those of `Tensor.clamp_min_`.
    """

def clip(
    input: Tensor, min: Tensor | Number | None = None, max: Tensor | Number | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Raise elements to `min`, then lower them to `max`.

    The arguments, the result and the errors are those of `torch.clip`.
    """

def clip_(input: Tensor, /, min: Tensor | Number | None = None, max: Tensor | Number | None = None) -> Tensor:
    """`clip`, in place.

    The arguments, the result and the errors are those of `Tensor.clip_`.
    """

def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The cosine.

    The arguments, the result and the errors are those of `torch.cos`.
    """

def cos_(input: Tensor, /) -> Tensor:
    """`cos`, in place.

    The arguments, the result and the errors are those of `Tensor.cos_`.
    """

def div(
    input: Tensor | Number,
    other: Tensor | Number,
    *,
    rounding_mode: Literal["trunc", "floor"] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input / other`, optionally rounded toward zero or down.

    The arguments, the result and the errors are those of `torch.div`.
    """

def div_(input: Tensor, /, other: Tensor | Number, *, rounding_mode: Literal["trunc", "floor"] | None = None) -> Tensor:
    """`div`, in place.

    The arguments, the result and the errors are those of `Tensor.div_`.
    """

def eq(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input == other`.

    The arguments, the result and the errors are those of `torch.eq`.
    """

def eq_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`eq`, in place.

    The arguments, the result and the errors are those of `Tensor.eq_`.
    """

def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The error function.

    The arguments, the result and the errors are those of `torch.erf`.
    """

def erf_(input: Tensor, /) -> Tensor:
    """`erf`, in place.

    The arguments, the result and the errors are those of `Tensor.erf_`.
    """

def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The exponential.

    The arguments, the result and the errors are those of `torch.exp`.
    """

def exp_(input: Tensor, /) -> Tensor:
    """`exp`, in place.

    The arguments, the result and the errors are those of `Tensor.exp_`.
    """

def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) - 1`, accurate near zero.

    The arguments, the result and the errors are those of `torch.expm1`.
    """

def expm1_(input: Tensor, /) -> Tensor:
    """`expm1`, in place.

    The arguments, the result and the errors are those of `Tensor.expm1_`.
    """

def floor(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Round down.

    The arguments, the result and the errors are those of `torch.floor`.
    """

def floor_(input: Tensor, /) -> Tensor:
    """`floor`, in place.

    The arguments, the result and the errors are those of `Tensor.floor_`.
    """

def floor_divide(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input // other`.

    The arguments, the result and the errors are those of `torch.floor_divide`.
    """

def floor_divide_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`floor_divide`, in place.

    The arguments, the result and the errors are those of `Tensor.floor_divide_`.
    """

def ge(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input >= other`.

    The arguments, the result and the errors are those of `torch.ge`.
    """

def ge_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`ge`, in place.

    The arguments, the result and the errors are those of `Tensor.ge_`.
    """

def gt(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input > other`.

    The arguments, the result and the errors are those of `torch.gt`.
    """

def gt_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`gt`, in place.

    The arguments, the result and the errors are those of `Tensor.gt_`.
    """

def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither NaN nor infinite.

    The arguments, the result and the errors are those of `torch.isfinite`.
    """

def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite.

    The arguments, the result and the errors are those of `torch.isinf`.
    """

def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN.

    The arguments, the result and the errors are those of `torch.isnan`.
    """

def le(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input <= other`.

    The arguments, the result and the errors are those of `torch.le`.
    """

def le_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`le`, in place.

    The arguments, the result and the errors are those of `Tensor.le_`.
    """

def lerp(input: Tensor, end: Tensor, weight: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input + weight * (end - input)`.

    The arguments, the result and the errors are those of `torch.lerp`.
    """

def lerp_(input: Tensor, /, end: Tensor, weight: Tensor | Number) -> Tensor:
    """`lerp`, in place.

    The arguments, the result and the errors are those of `Tensor.lerp_`.
    """

def log(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm.

    The arguments, the result and the errors are those of `torch.log`.
    """

def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + input)`, accurate near zero.

    The arguments, the result and the errors are those of `torch.log1p`.
    """

def log1p_(input: Tensor, /) -> Tensor:
    """`log1p`, in place.

    The arguments, the result and the errors are those of `Tensor.log1p_`.
    """

def log_(input: Tensor, /) -> Tensor:
    """`log`, in place.

    The arguments, the result and the errors are those of `Tensor.log_`.
    """

def logical_and(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether both elements are non-zero.

    The arguments, the result and the errors are those of `torch.logical_and`.
    """

def logical_and_(input: Tensor, /, other: Tensor) -> Tensor:
    """`logical_and`, in place.

    The arguments, the result and the errors are those of `Tensor.logical_and_`.
    """

def logical_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is zero.

    The arguments, the result and the errors are those of `torch.logical_not`.
    """

def logical_not_(input: Tensor, /) -> Tensor:
    """`logical_not`, in place.

    The arguments, the result and the errors are those of `Tensor.logical_not_`.
    """

def logical_or(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether either element is non-zero.

    The arguments, the result and the errors are those of `torch.logical_or`.
    """

def logical_or_(input: Tensor, /, other: Tensor) -> Tensor:
    """`logical_or`, in place.

    The arguments, the result and the errors are those of `Tensor.logical_or_`.
    """

def logical_xor(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether just one of the elements is non-zero.

    The arguments, the result and the errors are those of `torch.logical_xor`.
    """

def logical_xor_(input: Tensor, /, other: Tensor) -> Tensor:
    """`logical_xor`, in place.

    The arguments, the result and the errors are those of `Tensor.logical_xor_`.
    """

def lt(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input < other`.

    The arguments, the result and the errors are those of `torch.lt`.
    """

def lt_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`lt`, in place.

    The arguments, the result and the errors are those of `Tensor.lt_`.
    """

def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The greater of two elements, or NaN if either is.

    The arguments, the result and the errors are those of `torch.maximum`.
    """

def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The lesser of two elements, or NaN if either is.

    The arguments, the result and the errors are those of `torch.minimum`.
    """

def mul(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input * other`.

    The arguments, the result and the errors are those of `torch.mul`.
    """

def mul_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`mul`, in place.

    The arguments, the result and the errors are those of `Tensor.mul_`.
    """

def nan_to_num(
    input: Tensor,
    nan: Number | None = 0.0,
    posinf: Number | None = None,
    neginf: Number | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Replace NaN and the infinities, by default with zero and the extreme finite values.

    The arguments, the result and the errors are those of `torch.nan_to_num`.
    """

def nan_to_num_(
    input: Tensor, /, nan: Number | None = 0.0, posinf: Number | None = None, neginf: Number | None = None
) -> Tensor:
    """`nan_to_num`, in place.

    The arguments, the result and the errors are those of `Tensor.nan_to_num_`.
    """

def ne(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input != other`.

    The arguments, the result and the errors are those of `torch.ne`.
    """

def ne_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`ne`, in place.

    The arguments, the result and the errors are those of `Tensor.ne_`.
    """

def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`-input`.

    The arguments, the result and the errors are those of `torch.neg`.
    """

def neg_(input: Tensor, /) -> Tensor:
    """`neg`, in place.

    The arguments, the result and the errors are those of `Tensor.neg_`.
    """

def pow(input: Tensor | Number, exponent: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`.

    The arguments, the result and the errors are those of `torch.pow`.
    """

def pow_(input: Tensor, /, exponent: Tensor | Number) -> Tensor:
    """`pow`, in place.

    The arguments, the result and the errors are those of `Tensor.pow_`.
    """

def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / input`.

    The arguments, the result and the errors are those of `torch.reciprocal`.
    """

def reciprocal_(input: Tensor, /) -> Tensor:
    """`reciprocal`, in place.

    The arguments, the result and the errors are those of `Tensor.reciprocal_`.
    """

def remainder(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input % other`, with the sign of `other`.

    The arguments, the result and the errors are those of `torch.remainder`.
    """

def remainder_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`remainder`, in place.

    The arguments, the result and the errors are those of `Tensor.remainder_`.
    """

def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """Round to a number of decimal places. Ties go to the even digit.

    The arguments, the result and the errors are those of `torch.round`.
    """

def round_(input: Tensor, /, *, decimals: int = 0) -> Tensor:
    """`round`, in place.

    The arguments, the result and the errors are those of `Tensor.round_`.
    """

def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / sqrt(input)`.

    The arguments, the result and the errors are those of `torch.rsqrt`.
    """

def rsqrt_(input: Tensor, /) -> Tensor:
    """`rsqrt`, in place.

    The arguments, the result and the errors are those of `Tensor.rsqrt_`.
    """

def rsub(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`.

    The arguments, the result and the errors are those of `torch.rsub`.
    """

def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-input))`.

    The arguments, the result and the errors are those of `torch.sigmoid`.
    """

def sigmoid_(input: Tensor, /) -> Tensor:
    """`sigmoid`, in place.

    The arguments, the result and the errors are those of `Tensor.sigmoid_`.
    """

def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1. The sign of NaN is 0.

    The arguments, the result and the errors are those of `torch.sign`.
    """

def sign_(input: Tensor, /) -> Tensor:
    """`sign`, in place.

    The arguments, the result and the errors are those of `Tensor.sign_`.
    """

def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sine.

    The arguments, the result and the errors are those of `torch.sin`.
    """

def sin_(input: Tensor, /) -> Tensor:
    """`sin`, in place.

    The arguments, the result and the errors are those of `Tensor.sin_`.
    """

def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The square root.

    The arguments, the result and the errors are those of `torch.sqrt`.
    """

def sqrt_(input: Tensor, /) -> Tensor:
    """`sqrt`, in place.

    The arguments, the result and the errors are those of `Tensor.sqrt_`.
    """

def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input * input`.

    The arguments, the result and the errors are those of `torch.square`.
    """

def square_(input: Tensor, /) -> Tensor:
    """`square`, in place.

    The arguments, the result and the errors are those of `Tensor.square_`.
    """

def sub(input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input - alpha * other`.

    The arguments, the result and the errors are those of `torch.sub`.
    """

def sub_(input: Tensor, /, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """`sub`, in place.

    The arguments, the result and the errors are those of `Tensor.sub_`.
    """

def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent.

    The arguments, the result and the errors are those of `torch.tanh`.
    """

def tanh_(input: Tensor, /) -> Tensor:
    """`tanh`, in place.

    The arguments, the result and the errors are those of `Tensor.tanh_`.
    """

def true_divide(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input / other`, in floating point.

    The arguments, the result and the errors are those of `torch.true_divide`.
    """

def true_divide_(input: Tensor, /, other: Tensor | Number) -> Tensor:
    """`true_divide`, in place.

    The arguments, the result and the errors are those of `Tensor.true_divide_`.
    """

def trunc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Round toward zero.

    The arguments, the result and the errors are those of `torch.trunc`.
    """

def trunc_(input: Tensor, /) -> Tensor:
    """`trunc`, in place.

    The arguments, the result and the errors are those of `Tensor.trunc_`.
    """

def where(condition: Tensor, input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere.

    The arguments, the result and the errors are those of `torch.where`.
    """
