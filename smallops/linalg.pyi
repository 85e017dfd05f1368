# Written by `make generate` from the op records.

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

_Number: TypeAlias = int | float

def cholesky(input: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """The triangular factor of each positive-definite matrix.

    The arguments, the result and the errors are those of `torch.linalg.cholesky`.
    """

def inv(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of each matrix.

    The arguments, the result and the errors are those of `torch.linalg.inv`.
    """

def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """Solve square linear systems.

    The arguments, the result and the errors are those of `torch.linalg.solve`.
    """

def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Tensor | None = None
) -> Tensor:
    """Solve linear systems whose matrices are triangular.

    The arguments, the result and the errors are those of `torch.linalg.solve_triangular`.
    """

def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The vector norm of any order.

    The arguments, the result and the errors are those of `torch.linalg.vector_norm`.
    """
