"""Where small ends: the most work for which an op's kernels beat torch."""

import torch

from smallops.dispatch.op import Op


def max_work(op: Op, dtype: torch.dtype) -> int:
    return op.max_work.get(dtype, op.max_work[None])


def ceiling(op: Op) -> int:
    """Return the work beyond which the op goes to torch whatever the dtype."""
    return max(*op.max_work.values(), op.numpy_work[1])
