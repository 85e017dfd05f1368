"""From a call to a plan: the op record, signatures, the planner and its cache, and diagnostics."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
