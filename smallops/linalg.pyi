# Written by `make generate` from the op records.

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

_Number: TypeAlias = int | float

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
