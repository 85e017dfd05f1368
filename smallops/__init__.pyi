# Written by `make generate` from the op records.

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Generator, Tensor

from smallops import functional as functional
from smallops import linalg as linalg
from smallops import optim as optim
from smallops import rl as rl
from smallops import thresholds as thresholds
from smallops.dispatch.diagnostics import explain as explain
from smallops.dispatch.diagnostics import profile as profile
from smallops.dispatch.freezing import freeze as freeze
from smallops.fusion.decorator import fuse as fuse
from smallops.jit import kernel as kernel
from smallops.jit import vectorize as vectorize
from smallops.patching.switch import accelerate as accelerate

__version__: str

_Number: TypeAlias = int | float

def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The absolute value.

    The arguments, the result and the errors are those of `torch.abs`.
    """

def abs_(input: Tensor, /) -> Tensor:
    """`abs`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.abs_`.
    """

def add(input: Tensor | _Number, other: Tensor | _Number, *, alpha: _Number = 1, out: Tensor | None = None) -> Tensor:
    """`input + alpha * other`.

    The arguments, the result and the errors are those of `torch.add`.
    """

def add_(input: Tensor, /, other: Tensor | _Number, *, alpha: _Number = 1) -> Tensor:
    """`add`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.add_`.
    """

def addcdiv(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: _Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input + value * tensor1 / tensor2`.

    The arguments, the result and the errors are those of `torch.addcdiv`.
    """

def addcdiv_(input: Tensor, /, tensor1: Tensor, tensor2: Tensor, *, value: _Number = 1) -> Tensor:
    """`addcdiv`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.addcdiv_`.
    """

def addcmul(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: _Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input + value * tensor1 * tensor2`.

    The arguments, the result and the errors are those of `torch.addcmul`.
    """

def addcmul_(input: Tensor, /, tensor1: Tensor, tensor2: Tensor, *, value: _Number = 1) -> Tensor:
    """`addcmul`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.addcmul_`.
    """

def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: _Number = 1, alpha: _Number = 1, out: Tensor | None = None
) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`.

    The arguments, the result and the errors are those of `torch.addmm`.
    """

def addmm_(input: Tensor, /, mat1: Tensor, mat2: Tensor, *, beta: _Number = 1, alpha: _Number = 1) -> Tensor:
    """`addmm`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.addmm_`.
    """

def all(
    input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Whether every element is non-zero.

    The arguments, the result and the errors are those of `torch.all`.
    """

def amax(input: Tensor, dim: int | Sequence[int] = (), keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The greatest element, or NaN if there is one.

    The arguments, the result and the errors are those of `torch.amax`.
    """

def amin(input: Tensor, dim: int | Sequence[int] = (), keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The least element, or NaN if there is one.

    The arguments, the result and the errors are those of `torch.amin`.
    """

def any(
    input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Whether any element is non-zero.

    The arguments, the result and the errors are those of `torch.any`.
    """

def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Evenly spaced values. Those that a float cannot hold exactly are left to torch.

    The arguments, the result and the errors are those of `torch.arange`.
    """

def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The index of the first greatest element, or of the first NaN.

    The arguments, the result and the errors are those of `torch.argmax`.
    """

def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The index of the first least element, or of the first NaN.

    The arguments, the result and the errors are those of `torch.argmin`.
    """

def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The indices that `sort` gives.

    The arguments, the result and the errors are those of `torch.argsort`.
    """

def as_tensor(data: Any, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    """Like `tensor`, but with no copy of a tensor or an array that has the dtype. Only torch can share an array.

    The arguments, the result and the errors are those of `torch.as_tensor`.
    """

def atan2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point (`other`, `input`).

    The arguments, the result and the errors are those of `torch.atan2`.
    """

def atan2_(input: Tensor, /, other: Tensor) -> Tensor:
    """`atan2`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.atan2_`.
    """

def atanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent.

    The arguments, the result and the errors are those of `torch.atanh`.
    """

def atanh_(input: Tensor, /) -> Tensor:
    """`atanh`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.atanh_`.
    """

def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: _Number = 1, alpha: _Number = 1, out: Tensor | None = None
) -> Tensor:
    """`addmm` for two batches of matrices.

    The arguments, the result and the errors are those of `torch.baddbmm`.
    """

def baddbmm_(input: Tensor, /, batch1: Tensor, batch2: Tensor, *, beta: _Number = 1, alpha: _Number = 1) -> Tensor:
    """`baddbmm`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.baddbmm_`.
    """

def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    """A one with each of the given probabilities, and else a zero.

    The arguments, the result and the errors are those of `torch.bernoulli`.
    """

def bernoulli_(input: Tensor, /, p: _Number = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Overwrite each element with a one with probability `p`, and else a zero. A tensor for `p` is left to torch.

    The arguments, the result and the errors are those of `torch.Tensor.bernoulli_`.
    """

def bitwise_and(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input & other`.

    The arguments, the result and the errors are those of `torch.bitwise_and`.
    """

def bitwise_and_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`bitwise_and`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.bitwise_and_`.
    """

def bitwise_left_shift(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input << other`.

    The arguments, the result and the errors are those of `torch.bitwise_left_shift`.
    """

def bitwise_left_shift_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`bitwise_left_shift`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.bitwise_left_shift_`.
    """

def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`~input`.

    The arguments, the result and the errors are those of `torch.bitwise_not`.
    """

def bitwise_not_(input: Tensor, /) -> Tensor:
    """`bitwise_not`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.bitwise_not_`.
    """

def bitwise_or(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input | other`.

    The arguments, the result and the errors are those of `torch.bitwise_or`.
    """

def bitwise_or_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`bitwise_or`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.bitwise_or_`.
    """

def bitwise_right_shift(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input >> other`.

    The arguments, the result and the errors are those of `torch.bitwise_right_shift`.
    """

def bitwise_right_shift_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`bitwise_right_shift`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.bitwise_right_shift_`.
    """

def bitwise_xor(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input ^ other`.

    The arguments, the result and the errors are those of `torch.bitwise_xor`.
    """

def bitwise_xor_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`bitwise_xor`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.bitwise_xor_`.
    """

def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The products of two batches of matrices.

    The arguments, the result and the errors are those of `torch.bmm`.
    """

def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Tensors joined along a dimension.

    The arguments, the result and the errors are those of `torch.cat`.
    """

def ceil(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Round up.

    The arguments, the result and the errors are those of `torch.ceil`.
    """

def ceil_(input: Tensor, /) -> Tensor:
    """`ceil`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.ceil_`.
    """

def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Solve linear systems, given the Cholesky factors of their matrices.

    The arguments, the result and the errors are those of `torch.cholesky_solve`.
    """

def clamp(
    input: Tensor,
    min: Tensor | _Number | None = None,
    max: Tensor | _Number | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Raise elements to `min`, then lower them to `max`.

    The arguments, the result and the errors are those of `torch.clamp`.
    """

def clamp_(input: Tensor, /, min: Tensor | _Number | None = None, max: Tensor | _Number | None = None) -> Tensor:
    """`clamp`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.clamp_`.
    """

def clamp_max(input: Tensor, max: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """Lower elements to `max`.

    The arguments, the result and the errors are those of `torch.clamp_max`.
    """

def clamp_max_(input: Tensor, /, max: Tensor | _Number) -> Tensor:
    """`clamp_max`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.clamp_max_`.
    """

def clamp_min(input: Tensor, min: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """Raise elements to `min`.

    The arguments, the result and the errors are those of `torch.clamp_min`.
    """

def clamp_min_(input: Tensor, /, min: Tensor | _Number) -> Tensor:
    """`clamp_min`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.clamp_min_`.
    """

def clip(
    input: Tensor,
    min: Tensor | _Number | None = None,
    max: Tensor | _Number | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Raise elements to `min`, then lower them to `max`.

    The arguments, the result and the errors are those of `torch.clip`.
    """

def clip_(input: Tensor, /, min: Tensor | _Number | None = None, max: Tensor | _Number | None = None) -> Tensor:
    """`clip`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.clip_`.
    """

def clone(input: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    """A copy.

    The arguments, the result and the errors are those of `torch.clone`.
    """

def copy_(input: Tensor, /, other: Tensor, non_blocking: bool = False) -> Tensor:
    """Overwrite with another tensor, broadcast and cast.

    The arguments, the result and the errors are those of `torch.Tensor.copy_`.
    """

def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The cosine.

    The arguments, the result and the errors are those of `torch.cos`.
    """

def cos_(input: Tensor, /) -> Tensor:
    """`cos`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.cos_`.
    """

def count_nonzero(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """The number of non-zero elements.

    The arguments, the result and the errors are those of `torch.count_nonzero`.
    """

def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """Running products.

    The arguments, the result and the errors are those of `torch.cumprod`.
    """

def cumprod_(input: Tensor, /, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """`cumprod`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.cumprod_`.
    """

def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """Running sums.

    The arguments, the result and the errors are those of `torch.cumsum`.
    """

def cumsum_(input: Tensor, /, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """`cumsum`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.cumsum_`.
    """

def diag(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """A matrix with a vector on a diagonal, or a copy of a matrix's diagonal.

    The arguments, the result and the errors are those of `torch.diag`.
    """

def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices with the input's last dimension on a diagonal, and zeros elsewhere.

    The arguments, the result and the errors are those of `torch.diag_embed`.
    """

def div(
    input: Tensor | _Number,
    other: Tensor | _Number,
    *,
    rounding_mode: Literal["trunc", "floor"] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input / other`, optionally rounded toward zero or down.

    The arguments, the result and the errors are those of `torch.div`.
    """

def div_(
    input: Tensor, /, other: Tensor | _Number, *, rounding_mode: Literal["trunc", "floor"] | None = None
) -> Tensor:
    """`div`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.div_`.
    """

def dot(input: Tensor, tensor: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inner product of two vectors.

    The arguments, the result and the errors are those of `torch.dot`.
    """

def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A tensor of unspecified values.

    The arguments, the result and the errors are those of `torch.empty`.
    """

def empty_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """A tensor of unspecified values, laid out like another.

    The arguments, the result and the errors are those of `torch.empty_like`.
    """

def eq(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input == other`.

    The arguments, the result and the errors are those of `torch.eq`.
    """

def eq_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`eq`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.eq_`.
    """

def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The error function.

    The arguments, the result and the errors are those of `torch.erf`.
    """

def erf_(input: Tensor, /) -> Tensor:
    """`erf`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.erf_`.
    """

def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The exponential.

    The arguments, the result and the errors are those of `torch.exp`.
    """

def exp_(input: Tensor, /) -> Tensor:
    """`exp`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.exp_`.
    """

def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) - 1`, accurate near zero.

    The arguments, the result and the errors are those of `torch.expm1`.
    """

def expm1_(input: Tensor, /) -> Tensor:
    """`expm1`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.expm1_`.
    """

def exponential_(input: Tensor, /, lambd: _Number = 1, *, generator: Generator | None = None) -> Tensor:
    """Overwrite with exponential draws of the rate `lambd`.

    The arguments, the result and the errors are those of `torch.Tensor.exponential_`.
    """

def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A matrix with ones on its diagonal and zeros elsewhere.

    The arguments, the result and the errors are those of `torch.eye`.
    """

def fill_(input: Tensor, /, value: Tensor | _Number) -> Tensor:
    """Overwrite with one value.

    The arguments, the result and the errors are those of `torch.Tensor.fill_`.
    """

def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """A copy in the opposite order along some dimensions.

    The arguments, the result and the errors are those of `torch.flip`.
    """

def floor(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Round down.

    The arguments, the result and the errors are those of `torch.floor`.
    """

def floor_(input: Tensor, /) -> Tensor:
    """`floor`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.floor_`.
    """

def floor_divide(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input // other`.

    The arguments, the result and the errors are those of `torch.floor_divide`.
    """

def floor_divide_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`floor_divide`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.floor_divide_`.
    """

def full(
    size: Sequence[int],
    fill_value: _Number,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A tensor of one value.

    The arguments, the result and the errors are those of `torch.full`.
    """

def full_like(
    input: Tensor,
    fill_value: _Number,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """A tensor of one value, laid out like another.

    The arguments, the result and the errors are those of `torch.full_like`.
    """

def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Tensor:
    """For each index, the element at its position but for the coordinate along `dim`.

    The arguments, the result and the errors are those of `torch.gather`.
    """

def ge(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input >= other`.

    The arguments, the result and the errors are those of `torch.ge`.
    """

def ge_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`ge`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.ge_`.
    """

def getitem(input: Tensor, index: Any, /) -> Tensor:
    """`input[index]`, by tensors, arrays or lists of indices, or by a mask. Views are left to torch.

    The arguments, the result and the errors are those of `operator.getitem`.
    """

def gt(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input > other`.

    The arguments, the result and the errors are those of `torch.gt`.
    """

def gt_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`gt`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.gt_`.
    """

def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: _Number = 1, out: Tensor | None = None
) -> Tensor:
    """A copy with `alpha` times the slices of `source` added to those that `index_select` would read.

    The arguments, the result and the errors are those of `torch.index_add`.
    """

def index_add_(input: Tensor, /, dim: int, index: Tensor, source: Tensor, *, alpha: _Number = 1) -> Tensor:
    """`index_add`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.index_add_`.
    """

def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy with the slices that `index_select` would read replaced by those of `source`.

    The arguments, the result and the errors are those of `torch.index_copy`.
    """

def index_copy_(input: Tensor, /, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_copy`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.index_copy_`.
    """

def index_fill(input: Tensor, dim: int, index: Tensor, value: _Number) -> Tensor:
    """A copy with the slices that `index_select` would read set to one number.

    The arguments, the result and the errors are those of `torch.index_fill`.
    """

def index_fill_(input: Tensor, /, dim: int, index: Tensor, value: _Number) -> Tensor:
    """`index_fill`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.index_fill_`.
    """

def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: Literal[True]) -> Tensor:
    """A copy with values added at some indices, as for the gradient of indexing. Masks are left to torch.

    The arguments, the result and the errors are those of `torch.index_put`.
    """

def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The slices with the given indices along a dimension.

    The arguments, the result and the errors are those of `torch.index_select`.
    """

def inverse(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of each matrix.

    The arguments, the result and the errors are those of `torch.inverse`.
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

def item(input: Tensor, /) -> Any:
    """The only element, as a Python number.

    The arguments, the result and the errors are those of `torch.Tensor.item`.
    """

def le(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input <= other`.

    The arguments, the result and the errors are those of `torch.le`.
    """

def le_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`le`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.le_`.
    """

def lerp(input: Tensor, end: Tensor, weight: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input + weight * (end - input)`.

    The arguments, the result and the errors are those of `torch.lerp`.
    """

def lerp_(input: Tensor, /, end: Tensor, weight: Tensor | _Number) -> Tensor:
    """`lerp`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.lerp_`.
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

    The arguments, the result and the errors are those of `torch.Tensor.log1p_`.
    """

def log_(input: Tensor, /) -> Tensor:
    """`log`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.log_`.
    """

def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of `softmax`.

    The arguments, the result and the errors are those of `torch.log_softmax`.
    """

def logical_and(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether both elements are non-zero.

    The arguments, the result and the errors are those of `torch.logical_and`.
    """

def logical_and_(input: Tensor, /, other: Tensor) -> Tensor:
    """`logical_and`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.logical_and_`.
    """

def logical_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is zero.

    The arguments, the result and the errors are those of `torch.logical_not`.
    """

def logical_not_(input: Tensor, /) -> Tensor:
    """`logical_not`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.logical_not_`.
    """

def logical_or(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether either element is non-zero.

    The arguments, the result and the errors are those of `torch.logical_or`.
    """

def logical_or_(input: Tensor, /, other: Tensor) -> Tensor:
    """`logical_or`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.logical_or_`.
    """

def logical_xor(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether just one of the elements is non-zero.

    The arguments, the result and the errors are those of `torch.logical_xor`.
    """

def logical_xor_(input: Tensor, /, other: Tensor) -> Tensor:
    """`logical_xor`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.logical_xor_`.
    """

def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of the sum of exponentials.

    The arguments, the result and the errors are those of `torch.logsumexp`.
    """

def lstm(
    input: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """What `nn.LSTM` calls. Dropout, projections, packed sequences and over 256 steps of all layers are torch's.

    The arguments, the result and the errors are those of `torch.lstm`.
    """

def lt(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input < other`.

    The arguments, the result and the errors are those of `torch.lt`.
    """

def lt_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`lt`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.lt_`.
    """

def masked_fill(input: Tensor, mask: Tensor, value: Tensor | _Number) -> Tensor:
    """`value` where `mask` holds, and `input` elsewhere.

    The arguments, the result and the errors are those of `torch.masked_fill`.
    """

def masked_fill_(input: Tensor, /, mask: Tensor, value: Tensor | _Number) -> Tensor:
    """`masked_fill`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.masked_fill_`.
    """

def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix product, broadcast over leading dimensions.

    The arguments, the result and the errors are those of `torch.matmul`.
    """

def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, out: Any = None) -> Any:
    """The greatest element; with `dim`, also its index; with a second tensor, `maximum`.

    The arguments, the result and the errors are those of `torch.max`.
    """

def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The greater of two elements, or NaN if either is.

    The arguments, the result and the errors are those of `torch.maximum`.
    """

def mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean.

    The arguments, the result and the errors are those of `torch.mean`.
    """

def median(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Any = None) -> Any:
    """The lower median, or NaN if there is one; with `dim`, also its index.

    The arguments, the result and the errors are those of `torch.median`.
    """

def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, out: Any = None) -> Any:
    """The least element; with `dim`, also its index; with a second tensor, `minimum`.

    The arguments, the result and the errors are those of `torch.min`.
    """

def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The lesser of two elements, or NaN if either is.

    The arguments, the result and the errors are those of `torch.minimum`.
    """

def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of two matrices.

    The arguments, the result and the errors are those of `torch.mm`.
    """

def mul(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input * other`.

    The arguments, the result and the errors are those of `torch.mul`.
    """

def mul_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`mul`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.mul_`.
    """

def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Indices drawn from each row of weights. Several without replacement are left to torch.

    The arguments, the result and the errors are those of `torch.multinomial`.
    """

def mv(input: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of a matrix and a vector.

    The arguments, the result and the errors are those of `torch.mv`.
    """

def nan_to_num(
    input: Tensor,
    nan: _Number | None = 0.0,
    posinf: _Number | None = None,
    neginf: _Number | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Replace NaN and the infinities, by default with zero and the extreme finite values.

    The arguments, the result and the errors are those of `torch.nan_to_num`.
    """

def nan_to_num_(
    input: Tensor, /, nan: _Number | None = 0.0, posinf: _Number | None = None, neginf: _Number | None = None
) -> Tensor:
    """`nan_to_num`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.nan_to_num_`.
    """

def ne(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input != other`.

    The arguments, the result and the errors are those of `torch.ne`.
    """

def ne_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`ne`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.ne_`.
    """

def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`-input`.

    The arguments, the result and the errors are those of `torch.neg`.
    """

def neg_(input: Tensor, /) -> Tensor:
    """`neg`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.neg_`.
    """

def norm(
    input: Tensor,
    p: float | Literal["fro"] | None = "fro",
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The vector norm of any order. The nuclear norm is left to torch.

    The arguments, the result and the errors are those of `torch.norm`.
    """

def normal(mean: Tensor | _Number, std: Tensor, *, generator: Generator | None = None) -> Tensor:
    """Normal draws, given a tensor of deviations. A number for that is left to torch.

    The arguments, the result and the errors are those of `torch.normal`.
    """

def normal_(input: Tensor, /, *, generator: Generator | None = None) -> Tensor:
    """Overwrite with standard normal draws. Other moments are left to torch.

    The arguments, the result and the errors are those of `torch.Tensor.normal_`.
    """

def ones(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A tensor of ones.

    The arguments, the result and the errors are those of `torch.ones`.
    """

def ones_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """A tensor of ones, laid out like another.

    The arguments, the result and the errors are those of `torch.ones_like`.
    """

def outer(input: Tensor, vec2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The outer product of two vectors.

    The arguments, the result and the errors are those of `torch.outer`.
    """

def pow(input: Tensor | _Number, exponent: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`.

    The arguments, the result and the errors are those of `torch.pow`.
    """

def pow_(input: Tensor, /, exponent: Tensor | _Number) -> Tensor:
    """`pow`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.pow_`.
    """

def prod(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product.

    The arguments, the result and the errors are those of `torch.prod`.
    """

def rand(
    *size: int | Sequence[int],
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of uniform draws from 0 to 1.

    The arguments, the result and the errors are those of `torch.rand`.
    """

def rand_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """A tensor of uniform draws from 0 to 1, like another that is contiguous.

    The arguments, the result and the errors are those of `torch.rand_like`.
    """

def randint(
    low: int = 0,
    high: int | Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Integers from `low` up to but not including `high`. Bounds beyond 2 ** 24 are left to torch.

    The arguments, the result and the errors are those of `torch.randint`.
    """

def randn(
    *size: int | Sequence[int],
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of standard normal draws.

    The arguments, the result and the errors are those of `torch.randn`.
    """

def randn_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """A tensor of standard normal draws, like another that is contiguous.

    The arguments, the result and the errors are those of `torch.randn_like`.
    """

def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The integers below `n`, in a random order.

    The arguments, the result and the errors are those of `torch.randperm`.
    """

def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / input`.

    The arguments, the result and the errors are those of `torch.reciprocal`.
    """

def reciprocal_(input: Tensor, /) -> Tensor:
    """`reciprocal`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.reciprocal_`.
    """

def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`.

    The arguments, the result and the errors are those of `torch.relu`.
    """

def relu_(input: Tensor, /) -> Tensor:
    """`relu`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.relu_`.
    """

def remainder(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input % other`, with the sign of `other`.

    The arguments, the result and the errors are those of `torch.remainder`.
    """

def remainder_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`remainder`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.remainder_`.
    """

def roll(input: Tensor, shifts: _Number | Sequence[_Number], dims: int | Sequence[int] = ()) -> Tensor:
    """Elements moved along dimensions, with those that fall off one end put at the other.

    The arguments, the result and the errors are those of `torch.roll`.
    """

def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """Round to a number of decimal places. Ties go to the even digit.

    The arguments, the result and the errors are those of `torch.round`.
    """

def round_(input: Tensor, /, *, decimals: int = 0) -> Tensor:
    """`round`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.round_`.
    """

def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / sqrt(input)`.

    The arguments, the result and the errors are those of `torch.rsqrt`.
    """

def rsqrt_(input: Tensor, /) -> Tensor:
    """`rsqrt`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.rsqrt_`.
    """

def rsub(input: Tensor, other: Tensor | _Number, *, alpha: _Number = 1) -> Tensor:
    """`other - alpha * input`.

    The arguments, the result and the errors are those of `torch.rsub`.
    """

def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | _Number | None = None,
    *,
    value: _Number | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A copy with the elements that `gather` would read replaced. `reduce=` is left to torch.

    The arguments, the result and the errors are those of `torch.scatter`.
    """

def scatter_(
    input: Tensor, /, dim: int, index: Tensor, src: Tensor | _Number | None = None, *, value: _Number | None = None
) -> Tensor:
    """`scatter`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.scatter_`.
    """

def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy with `src` added to the elements that `gather` would read.

    The arguments, the result and the errors are those of `torch.scatter_add`.
    """

def scatter_add_(input: Tensor, /, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.scatter_add_`.
    """

def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: Literal["sum", "prod", "amax", "amin"],
    *,
    include_self: Literal[True] = True,
    out: Tensor | None = None,
) -> Tensor:
    """`scatter_add` with another reduction. A mean, and leaving out the old elements, are left to torch.

    The arguments, the result and the errors are those of `torch.scatter_reduce`.
    """

def scatter_reduce_(
    input: Tensor,
    /,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: Literal["sum", "prod", "amax", "amin"],
    *,
    include_self: Literal[True] = True,
) -> Tensor:
    """`scatter_reduce`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.scatter_reduce_`.
    """

def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | _Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right"] | None = None,
    sorter: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Where values would be inserted into a sorted sequence.

    The arguments, the result and the errors are those of `torch.searchsorted`.
    """

def setitem(input: Tensor, index: Any, value: Tensor | _Number, /) -> None:
    """`input[index] = value`, by integers, a slice, tensors, arrays or lists of indices, or a mask.

    The arguments, the result and the errors are those of `operator.setitem`.
    """

def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-input))`.

    The arguments, the result and the errors are those of `torch.sigmoid`.
    """

def sigmoid_(input: Tensor, /) -> Tensor:
    """`sigmoid`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.sigmoid_`.
    """

def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1. The sign of NaN is 0.

    The arguments, the result and the errors are those of `torch.sign`.
    """

def sign_(input: Tensor, /) -> Tensor:
    """`sign`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.sign_`.
    """

def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sine.

    The arguments, the result and the errors are those of `torch.sin`.
    """

def sin_(input: Tensor, /) -> Tensor:
    """`sin`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.sin_`.
    """

def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
    """Exponentials, scaled to sum to one along a dimension.

    The arguments, the result and the errors are those of `torch.softmax`.
    """

def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False, out: Any = None
) -> torch.return_types.sort:
    """The elements in order, NaN last, and their indices. Without `stable=True`, ties are left to torch.

    The arguments, the result and the errors are those of `torch.sort`.
    """

def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The square root.

    The arguments, the result and the errors are those of `torch.sqrt`.
    """

def sqrt_(input: Tensor, /) -> Tensor:
    """`sqrt`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.sqrt_`.
    """

def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input * input`.

    The arguments, the result and the errors are those of `torch.square`.
    """

def square_(input: Tensor, /) -> Tensor:
    """`square`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.square_`.
    """

def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Tensors joined along a new dimension.

    The arguments, the result and the errors are those of `torch.stack`.
    """

def std(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The standard deviation.

    The arguments, the result and the errors are those of `torch.std`.
    """

def std_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean.

    The arguments, the result and the errors are those of `torch.std_mean`.
    """

def sub(input: Tensor | _Number, other: Tensor | _Number, *, alpha: _Number = 1, out: Tensor | None = None) -> Tensor:
    """`input - alpha * other`.

    The arguments, the result and the errors are those of `torch.sub`.
    """

def sub_(input: Tensor, /, other: Tensor | _Number, *, alpha: _Number = 1) -> Tensor:
    """`sub`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.sub_`.
    """

def sum(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum.

    The arguments, the result and the errors are those of `torch.sum`.
    """

def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent.

    The arguments, the result and the errors are those of `torch.tanh`.
    """

def tanh_(input: Tensor, /) -> Tensor:
    """`tanh`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.tanh_`.
    """

def tensor(
    data: Any,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A copy of a NumPy array, a number, or nested lists of either.

    The arguments, the result and the errors are those of `torch.tensor`.
    """

def to(
    input: Tensor,
    /,
    device: torch.device | str | torch.dtype | Tensor | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    *,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """The tensor in another dtype, or itself. Moves to other devices are left to torch.

    The arguments, the result and the errors are those of `torch.Tensor.to`.
    """

def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: Literal[True] = True, *, out: Any = None
) -> torch.return_types.topk:
    """The `k` greatest or least elements and their indices. Ties and `sorted=False` are left to torch.

    The arguments, the result and the errors are those of `torch.topk`.
    """

def tril(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """The elements on and below a diagonal, and zeros above it.

    The arguments, the result and the errors are those of `torch.tril`.
    """

def tril_(input: Tensor, /, diagonal: int = 0) -> Tensor:
    """`tril`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.tril_`.
    """

def triu(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """The elements on and above a diagonal, and zeros below it.

    The arguments, the result and the errors are those of `torch.triu`.
    """

def triu_(input: Tensor, /, diagonal: int = 0) -> Tensor:
    """`triu`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.triu_`.
    """

def true_divide(input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input / other`, in floating point.

    The arguments, the result and the errors are those of `torch.true_divide`.
    """

def true_divide_(input: Tensor, /, other: Tensor | _Number) -> Tensor:
    """`true_divide`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.true_divide_`.
    """

def trunc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Round toward zero.

    The arguments, the result and the errors are those of `torch.trunc`.
    """

def trunc_(input: Tensor, /) -> Tensor:
    """`trunc`, in place.

    The arguments, the result and the errors are those of `torch.Tensor.trunc_`.
    """

def uniform_(input: Tensor, /, *, generator: Generator | None = None) -> Tensor:
    """Overwrite with uniform draws from 0 to 1. Other bounds are left to torch.

    The arguments, the result and the errors are those of `torch.Tensor.uniform_`.
    """

def var(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The variance.

    The arguments, the result and the errors are those of `torch.var`.
    """

def var_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean.

    The arguments, the result and the errors are those of `torch.var_mean`.
    """

def where(condition: Tensor, input: Tensor | _Number, other: Tensor | _Number, *, out: Tensor | None = None) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere.

    The arguments, the result and the errors are those of `torch.where`.
    """

def zero_(input: Tensor, /) -> Tensor:
    """Overwrite with zeros.

    The arguments, the result and the errors are those of `torch.Tensor.zero_`.
    """

def zeros(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A tensor of zeros.

    The arguments, the result and the errors are those of `torch.zeros`.
    """

def zeros_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """A tensor of zeros, laid out like another.

    The arguments, the result and the errors are those of `torch.zeros_like`.
    """
