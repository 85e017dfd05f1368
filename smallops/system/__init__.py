"""What any layer needs of the process: files, signals and forks, notices, and the trust in smallops' own code."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
