"""`fuse`: when a function's calls are recorded, and which recording replays each."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
