"""The ops that stand for those of `torch.linalg`."""

from smallops.ops.functions import namespace as _namespace

__all__ = list(_namespace("linalg"))

globals().update(_namespace("linalg"))
