"""The error that a user can act on."""


class ShardwiseError(Exception):
    """Shown as its message alone, with no traceback: it must name the cause and, where there is one, the fix."""
