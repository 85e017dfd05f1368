"""The error of a failed command. It is apart from `common`, which imports torch, so that `run` can use it."""


class CommandError(Exception):
    """The command cannot go on. The message is for the user."""
