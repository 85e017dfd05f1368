"""Capture: runs a function once, and notes its ops and the guards under which it would make the same ones."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
