"""The error that every command shows without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the file, the place and the remedy."""
