"""What a recording yields: an immutable graph of ATen ops, which can be printed, run by torch and rewritten."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
