"""Helpers for every layer: files, signals and forks, notices, and which of smallops' code the observer skips."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
