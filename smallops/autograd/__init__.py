"""Backward passes: the fused nodes that replays make, and the plans that stand for torch's nodes."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
