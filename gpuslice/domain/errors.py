"""The one kind of failure that commands show without a traceback."""


class UserError(Exception):
    """Something that the user or operator can mend. The message names the cause."""
