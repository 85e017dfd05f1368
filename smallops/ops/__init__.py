"""The op records, by family. Importing this package fills `registry.OPS`."""

from smallops.ops import arithmetic, comparison, selection, transcendental
from smallops.ops.registry import OPS

__all__ = ["OPS", "arithmetic", "comparison", "selection", "transcendental"]
