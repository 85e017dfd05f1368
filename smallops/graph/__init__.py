"""The immutable graph of a recorded call, and the code that prints, runs, rewrites and lowers it."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
