"""The error with which a recording stops."""


class UnrecordableError(RuntimeError):
    """A call cannot be fused. The message says why."""
