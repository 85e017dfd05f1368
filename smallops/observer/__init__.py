"""Observes the Python that a recorded call runs, and guards each piece of state that it reads."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
