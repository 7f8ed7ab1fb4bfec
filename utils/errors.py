class UserError(ValueError):
    """A problem that the user can fix. Commands print its message, with no traceback."""
