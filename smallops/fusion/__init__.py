"""`fuse`, which records torch code into one plan: capture -> graph -> passes -> lower -> replay."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
