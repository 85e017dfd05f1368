"""The ops that stand for those of `torch.nn.functional`."""

from smallops.ops.functions import namespace as _namespace

__all__ = list(_namespace("functional"))

globals().update(_namespace("functional"))
