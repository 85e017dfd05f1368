"""Records the ops whose shapes follow from how many elements of a mask are set.

That count is first found by a few branches, so each count is a path with its own recording. There the shape is fixed.
"""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from smallops.dispatch.trees import Kwargs, tensors_in
from smallops.graph.ir import Node, Symbol, View
from smallops.torch_internals import OpOverload

aten = torch.ops.aten

_MAX_ELEMENTS = 1 << 10  # above this, torch's `nonzero` is quicker than the parts


def has_mask(indices: list[Tensor | None]) -> bool:
    """Return whether any of the indices of `aten.index` is a mask."""
    return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)


def with_counts(op: OpOverload, args: Any) -> Callable[..., object] | None:
    """Return a function of an op's arguments that reads the counts, or None if the op's shape depends on more.

    That function gets arguments that torch accepts. It returns the op's result, or None to keep the op.
    """
    if op is aten.index.Tensor:
        is_usual = (each is None or (each.dtype is not torch.uint8 and each.dim()) for each in args[1])
        return _index if all(is_usual) else None
    if op is aten.masked_select.default:
        return lambda _, mask: _only_count(mask)
    return _nonzero if op is aten.nonzero.default else None


def is_on_nothing(func: OpOverload, node: Node, kwargs: Kwargs) -> bool:
    """Return whether an op gives no elements, and would do so for any values. A mask that selects nothing has such."""
    if not node.makes or node.writes or any(each.layout.extent for each in node.makes):
        return False
    is_simple = torch.Tag.pointwise in func.tags or node.name in ("rand", "randn", "rand_like", "randn_like")
    if node.name == "index":
        is_simple |= not any(each.layout.extent for each in node.operands[1:] if type(each) is View)
    return is_simple and Symbol not in map(type, node.operands) and not tensors_in(kwargs)


def _count(x: Tensor) -> int:
    """Find the count by bisection, so that a branch which fails rules out many recordings at once."""
    count = x.count_nonzero()
    return bisect.bisect_left(range(x.numel()), True, key=lambda limit: bool(count <= limit))


def _nonzero(x: Tensor) -> Tensor | None:
    count = _count(x)
    if not count:
        return x.new_empty_strided((0, x.dim()), (1, 0), dtype=torch.int64)
    if x.dim() != 1 or len(x) > _MAX_ELEMENTS:
        return None
    is_set = x if x.dtype is torch.bool else x != 0
    ranks = is_set.cumsum(0) * is_set  # the elements that are not set all go to 0
    positions = ranks.new_zeros(count + 1).scatter_(0, ranks, torch.arange(len(x), device=x.device))
    return ranks.new_empty_strided((count, 1), (1, count)).copy_(positions[1:, None])


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    expanded: list[Tensor | None] = []
    for each in indices:
        expanded += each.nonzero().unbind(1) if each is not None and each.dtype is torch.bool else [each]
    return aten.index.Tensor(x, expanded)


def _only_count(mask: Tensor) -> None:
    _count(mask)
