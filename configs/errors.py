"""The two failures that a user is told about in one line, without a traceback."""


class InputError(ValueError):
    """Bad input (exit 2). The message names the file, key or value, and the fix."""


class IntegrityError(RuntimeError):
    """Something stored failed its checks (exit 3)."""
