"""How a command fails."""


class CommandError(Exception):
    """The command cannot go on. The message is for the user."""
