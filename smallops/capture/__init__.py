"""Runs a function once, and gives the graph of its ops and the guards under which that holds."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
